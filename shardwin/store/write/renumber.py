"""Carrying a store's roster from one version to the next."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count

from shardwin.io.storage import Storage
from shardwin.store.index import PartIndex
from shardwin.store.manifest import Manifest
from shardwin.store.roster import Hole, Roster, RosterEntry, runs_of
from shardwin.store.series import ALL, id_names, ids_in, metadata_of, natural_rank

_FEW_PIECES = 64

_Stems = Mapping[str, tuple[str, str]]
"""By the name of each series in corpus order, the name of its source and its id. A joined series has no source."""


def next_roster(
    storage: Storage, old: Manifest, before: Sequence[PartIndex], new: Manifest, after: Sequence[PartIndex]
) -> Roster:
    """Return the roster of the version `new`, which has the parts `after`. Both lists are in corpus order."""
    was = _stems(before, old.schema.joined)
    is_same = old.schema.joined == new.schema.joined and list(map(id, before)) == list(map(id, after))
    now = was if is_same else _stems(after, new.schema.joined)
    roster = old.roster or replace(Roster.by_position(len(was), True), holes=_holes_by_name(old, before))
    numbers = dict(zip(was, roster.numbers(len(was)).tolist(), strict=True))
    settled = {name: number for name, number in numbers.items() if number < roster.count}
    given = {each.name: each.number for each in roster.gone} | settled
    given = {name: given[name] for name in now if name in given}

    # A series may go on under another name: after a late join, or if a replaced file's clock is set back at
    # another row.
    leaving = {name: was[name] for name in settled if name not in now}
    if new.schema.joined and not old.schema.joined:
        leaving = {name: ("", text or ALL) for name, (_, text) in leaving.items()}
    by_stem: dict[tuple[str, str], deque[str]] = defaultdict(deque)
    for name in sorted(leaving, key=settled.__getitem__):
        by_stem[leaving[name]].append(name)
    for name, stem in now.items() if leaving else ():
        if name not in given and by_stem.get(stem):
            former = by_stem[stem].popleft()
            given[name] = settled[former]
            del leaving[former]

    # The further pieces of a late join follow their id in a split, and are forgotten. But a release dealt each piece,
    # and where they are few, its split may by chance have kept every id on one side.
    if new.schema.joined and not old.schema.joined and (not roster.inherited or len(leaving) > _FEW_PIECES):
        leaving = {}
    gone = [each for each in roster.gone if each.name not in now]
    if leaving:
        metadata = dict(zip(was, metadata_of(storage, old, before), strict=False))
        gone += [RosterEntry(settled[name], name, metadata[name]) for name in leaving]
    unused = count(roster.count)
    runs = runs_of([given[name] if name in given else next(unused) for name in now])
    total = next(unused) if new.complete else roster.count
    return replace(
        roster,
        runs=runs,
        count=total,
        founding=roster.founding or total,
        ids=tuple(dict.fromkeys([*roster.ids, *id_names(old, before), *id_names(new, after)])),
        gone=tuple(sorted(gone, key=lambda each: each.number)),
        holes=tuple(_next_holes(roster.holes, before, after)),
    )


def brings_back(roster: Roster, parts: Sequence[PartIndex], joined: bool) -> bool:
    """Whether these new parts have a series or a source that was removed."""
    sources = {record["name"] for part in parts for record in part.sources}
    if any(hole.source in sources for hole in roster.holes):
        return True
    return bool(roster.gone and _stems(parts, joined).keys() & {each.name for each in roster.gone})


def _stems(parts: Sequence[PartIndex], joined: bool) -> _Stems:
    if joined:
        names = dict.fromkeys(text or ALL for part in parts for _, text in ids_in(part))
        return {name: ("", name) for name in names}
    return {
        name: (source.get("name", name), text)
        for part in parts
        for name, (source, text) in zip(part.series_names, ids_in(part), strict=True)
    }


def _next_holes(
    holes: Sequence[Hole], before: Sequence[PartIndex], after: Sequence[PartIndex]
) -> Iterator[Hole]:
    """Yield the holes in the order in which their rows lay. They are kept before a late join too."""
    records = {record["name"]: record for part in after for record in part.sources}
    behind: dict[str, list[Hole]] = defaultdict(list)
    for hole in holes:
        behind[hole.after].append(hole)
    last = None
    for part in before:
        for record, positions in zip(part.sources, part.source_series().values(), strict=True):
            name = record["name"]
            if name not in records:
                if last is not None:
                    yield Hole(last, name, _ids_at(part, positions))
            else:
                newly = set(records[name].get("removed", ())) - set(record.get("removed", ()))
                if newly:
                    names = list(part.series_names)
                    yield Hole(name, None, _ids_at(part, [i for i in positions if names[i] in newly]))
                last = name
            neighbour = last
            for hole in behind.get(name, ()):
                if hole.source in records:
                    neighbour = hole.source
                elif neighbour is not None:
                    yield replace(hole, after=neighbour)


def _ids_at(part: PartIndex, positions: Sequence[int]) -> list[str]:
    texts = [text or ALL for _, text in ids_in(part)]
    return list(dict.fromkeys(texts[position] for position in positions))


def _holes_by_name(manifest: Manifest, parts: Sequence[PartIndex]) -> tuple[Hole, ...]:
    """Return the holes of a store without a roster, which kept only the names of the sources that were removed."""
    removed = [record["name"] for record in manifest.ingest.get("removed", ())]
    names = {each["name"] for part in parts for each in part.sources if removed}
    holes = []
    last = None
    for name in sorted({*names, *removed}, key=natural_rank):
        if name in names:
            last = name
        elif last is not None:
            holes.append(Hole(last, name, None))
    return tuple(holes)
