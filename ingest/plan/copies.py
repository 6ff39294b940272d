"""Sources that have the contents of another, so that their rows would be in the store twice."""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack

import numpy as np

from shardwin.ingest.options import Options
from shardwin.ingest.plan.plan import IngestPlan
from shardwin.ingest.plan.records import Record, same_as_original
from shardwin.ingest.sources.paths import PACKED, path_values
from shardwin.ingest.sources.text.lines import unpacked
from shardwin.store.index import PartIndex
from shardwin.store.read.parts import StoredPart
from shardwin.store.schema import FEATURES, Schema
from shardwin.store.write.writer import StoreWriter

_SHOWN = 4
_LEAVE_OUT = "Delete it, or leave it out of the sources."
_ANYWAY = "To store it all the same, name the file itself and pass --replace."


class Originals:
    """The sources that earlier commands added or removed, but for those that `plan` replaces, and `plan`'s own."""

    def __init__(self, store: StoreWriter, plan: IngestPlan, options: Options) -> None:
        read = {source.name for source in plan.sources}
        self._stored: dict[tuple[int, int], list[Record]] = {}
        self._unpacked: dict[tuple[str, int], Record] = {}
        for part in (part for part in store.parts.values() if part.order[0] != plan.command):
            for record, rows in _with_rows(part):
                if record["name"] not in read:
                    self._stored.setdefault((record["size"], record["digest"]), []).append(record)
                    self._unpacked[_without_packing(record["path"]), rows] = record
        removed = store.manifest.ingest.get("removed", ()) if store.manifest else ()
        self._removed = {(record["size"], record["digest"]): record for record in removed}
        self._new = {source.path for source in plan.sources}
        self._store = store
        self._insisted = plan.insisted
        self._options = options

    def copies_in(self, part: PartIndex, schema: Schema) -> Iterator[tuple[str, str]]:
        """Yield the path of each of a new part's sources that repeats an original, with the reason to refuse it."""
        rows = StoredPart(self._store.storage, schema, part.arrays, part.rows)
        for record, (start, stop) in zip(part.sources, part.source_rows().values(), strict=True):
            reason = record["path"] not in self._insisted and self._why_a_copy(record, stop - start)
            if reason and not _is_at_rest(rows, start, stop):
                yield record["path"], f"it has the same contents as {reason} {_ANYWAY}"

    def _why_a_copy(self, record: Record, rows: int) -> str | None:
        """Name the source that the file repeats. One that was compressed since shows by its path and its rows."""
        path = record["path"]
        key = record["size"], record["digest"]
        first = next((each for each in self._stored.get(key, ()) if self._repeats(record, each)), None)
        packed = self._unpacked.get((plain := _without_packing(path), rows))
        if first := first or (packed if packed and packed["path"] != path else None):
            return f"{first['path']}, which is in the store already. {_LEAVE_OUT}"
        if plain != path and plain in self._new and _unpacks_to(path, plain):
            return f"{plain}, which is among the sources too. {_LEAVE_OUT}"
        if key in self._removed and key not in self._stored and not path_values(path, self._options):
            return f"{self._removed[key]['name']}, which `shardwin remove` took out."
        return None

    def _repeats(self, record: Record, first: Record) -> bool:
        """Equal files give other rows if their labels differ, or the values that their paths give."""
        return (
            all(record[key] == first[key] for key in ("meaning", "labels"))
            and path_values(record["path"], self._options) == path_values(first["path"], self._options)
            and same_as_original(record["path"], first) is not False
        )


def _with_rows(part: PartIndex) -> Iterator[tuple[Record, int]]:
    return zip(part.sources, (stop - start for start, stop in part.source_rows().values()), strict=True)


def _is_at_rest(part: StoredPart, start: int, stop: int) -> bool:
    """Whether no feature changes in these rows. A sensor at rest, or a dead one, gives such a file again and again."""
    first = part.read(FEATURES, start, min(start + 1, stop))
    step = part.schema.chunk_rows
    chunks = (part.read(FEATURES, row, min(row + step, stop)) for row in range(start, stop, step))
    return all(np.array_equal(rows, np.broadcast_to(first, rows.shape), equal_nan=True) for rows in chunks)


def _unpacks_to(packed: str, plain: str) -> bool:
    """Whether a compressed file holds the bytes of a plain one. Files that are not local are taken to."""
    if not os.path.isfile(packed) or not os.path.isfile(plain):
        return True
    with ExitStack() as stack:
        one, other = (unpacked(stack.enter_context(open(path, "rb")), stack) for path in (packed, plain))
        while block := one.read(2**20):
            if block != other.read(len(block)):
                return False
        return not other.read(1)


def _without_packing(path: str) -> str:
    stem, suffix = os.path.splitext(path)
    return stem if suffix.lower() in PACKED else path


def twin_warnings(parts: Iterable[PartIndex], ingested: Collection[str]) -> list[str]:
    """Return warnings about just `ingested` sources that have the same contents as another."""
    records = [record for part in sorted(parts, key=lambda part: part.order) for record in part.sources]
    firsts: dict[tuple[int, int, int], Record] = {}
    pairs: list[str] = []
    for record in sorted(records, key=lambda record: record["path"] in ingested):
        first = firsts.setdefault((record["size"], record["digest"], record["meaning"]), record)
        suspect = first is not record and record["path"] in ingested and len(pairs) <= _SHOWN
        # Among many files of one size, some digests are equal by chance.
        if suspect and same_as_original(record["path"], first) is not False:
            pairs.append(f"{record['name']!r} and {first['name']!r}")
    if not pairs:
        return []
    shown = "; ".join(pairs[:_SHOWN]) + "; and more" * (len(pairs) > _SHOWN)
    return [
        f"Some sources have the same contents, so their rows are in the store twice: {shown}. "
        "Take one of each pair out with `shardwin remove`, since a split by series that parts them is an error."
    ]
