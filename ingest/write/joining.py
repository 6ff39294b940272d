"""Committing to a store with joined series: in the order of the files, without holes, and with time going on."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from shardwin.errors import ShardwinError, ShardwinWarning, printable
from shardwin.ingest.plan.catalog import PlannedPart
from shardwin.ingest.report import Messages
from shardwin.ingest.tasks import Progress, results_of
from shardwin.ingest.upkeep.common import sorted_parts, stale_results
from shardwin.ingest.write.part import PartResult
from shardwin.io.storage import Storage
from shardwin.io.tasks import Runner
from shardwin.store.index import PartIndex
from shardwin.store.manifest import Manifest
from shardwin.store.overview import plain_time
from shardwin.store.reindex import reindex
from shardwin.store.schema import TimeAxis
from shardwin.store.segment import record_of
from shardwin.store.series import ALL, ids_in, natural_rank, rows_by_series
from shardwin.store.write.writer import StoreWriter

Ended = Sequence[tuple[PlannedPart, PartResult]]


class _PieceEnds(NamedTuple):
    """The first and last time of one file's rows of a series. `repeats` says that some rows have equal times."""

    path: str
    name: str
    first: Any
    last: Any
    repeats: bool


class _Clash(NamedTuple):
    series: str
    earlier: _PieceEnds
    later: _PieceEnds

    def in_words(self, axis: TimeAxis) -> str:
        what = "overlaps" if self.later.last >= self.earlier.first else "steps back"
        return (
            f"time {what} at a join of the series {self.series!r}: {self.earlier.path} ends at "
            f"{plain_time(self.earlier.last, axis)}, and {self.later.path} begins at "
            f"{plain_time(self.later.first, axis)}. Files are joined in the order of their names, and an append goes "
            "last. Trim one of them, or pass --series if they hold different series. To add a file that belongs "
            "earlier, first `shardwin remove` those after it."
        )


class _SeriesEnds:
    """The last piece of each series, in parts that are given in order."""

    def __init__(self) -> None:
        self.order: tuple[int, ...] = ()
        self.pieces: dict[str, _PieceEnds] = {}

    def follow(self, parts: Iterable[PartIndex]) -> _Clash | None:
        """Take these parts in, unless time does not go on in them. It may stand still where it does so in a file."""
        pieces: dict[str, _PieceEnds] = {}
        order = self.order
        for part in parts:
            order = part.order
            for series, piece in _pieces_of(part):
                before = pieces.get(series) or self.pieces.get(series)
                if before and part.series_times is not None:
                    may_repeat = before.repeats or piece.repeats
                    if piece.first < before.last or (piece.first == before.last and not may_repeat):
                        return _Clash(series, before, piece)
                pieces[series] = piece
        self.pieces |= pieces
        self.order = order
        return None


class Joining:
    """Stands between the tasks and the commits. `write` writes a part at once."""

    def __init__(
        self, store: StoreWriter, plans: Sequence[PlannedPart], write: Callable[[PlannedPart], PartResult]
    ) -> None:
        assert store.manifest is not None
        self._store = store
        self._axis = store.manifest.schema.time
        self._plans = plans
        self._write = write
        self._ends = _SeriesEnds()
        self._ends.follow(sorted_parts(store))
        self._out_of_turn = False

    def accepted(self, rounds: Iterable[Ended]) -> Iterator[Ended]:
        """Yield what may be committed, up to a source that fails. Commit each before asking for the next.

        The parts that replace others come first, and together: two neighbours may have been corrected at once.
        """
        replacing = [planned for planned in self._plans if planned.replaces]
        steps = [replacing] * bool(replacing) + [[planned] for planned in self._plans if not planned.replaces]
        results: dict[int, PartResult] = {}
        for ended in rounds:
            results |= {id(planned): result for planned, result in ended}
            while steps and all(id(planned) in results for planned in steps[0]):
                step = [(planned, results.pop(id(planned))) for planned in steps.pop(0)]
                if step[0][0].replaces:
                    yield self._replaced(step)
                    continue
                ((planned, result),) = step
                cut = self._first_refused(planned, result)
                if cut is not None:
                    yield [self._up_to(cut, planned, result, [each for (each,) in steps])]
                    return
                yield step

    def _replaced(self, ended: Ended) -> Ended:
        new = {planned.replaces: result.part for planned, result in ended if result.part}
        ends = _SeriesEnds()
        clash = ends.follow(new.get(part.path, part) for part in sorted_parts(self._store))
        if clash is None:
            self._ends = ends
            return ended
        assert self._axis is not None
        refused = []
        for planned, result in ended:
            failures = {source.path: clash.in_words(self._axis) for source in planned.sources}
            refused.append((planned, PartResult(failures=failures | result.failures)))
        return refused

    def _first_refused(self, planned: PlannedPart, result: PartResult) -> int | None:
        """Return the index of the first source that must stay out. Its reason is among the result's failures."""
        paths = [source.path for source in planned.sources]
        if result.part and (clash := self._clash(result.part)):
            assert self._axis is not None
            blamed = clash.later.path if clash.later.path in paths else clash.earlier.path
            result.failures[blamed] = clash.in_words(self._axis)
        return next((position for position, path in enumerate(paths) if path in result.failures), None)

    def _clash(self, part: PartIndex) -> _Clash | None:
        if part.order > self._ends.order:
            self._warn_of_order(part)
            return self._ends.follow([part])
        # An unfinished ingest is run again, with a new file among those that it had added.
        self._ends = _SeriesEnds()
        return self._ends.follow(sorted([*self._store.parts.values(), part], key=lambda each: each.order))

    def _up_to(
        self, cut: int, planned: PlannedPart, result: PartResult, later: Sequence[PlannedPart]
    ) -> tuple[PlannedPart, PartResult]:
        """The part without the refused source and all after it. Added now, those would come before it for good."""
        refused = planned.sources[cut].path
        waiting = [*planned.sources[cut:], *(source for each in later for source in each.sources)]
        reason = f"it is joined after {refused}. Mend that one, or take it out of the sources."
        failures = {source.path: reason for source in waiting} | result.failures
        planned = replace(planned, sources=planned.sources[:cut])
        shorter = self._write(planned) if cut else PartResult()
        if shorter.failures:  # They have changed in the meantime, and so the joins are unchecked.
            shorter = PartResult(
                failures={source.path: reason for source in planned.sources} | shorter.failures
            )
        shorter.failures |= failures
        return planned, shorter

    def _warn_of_order(self, part: PartIndex) -> None:
        """Warn if names show that a file has come late or is missing. Without times, nothing else can show that."""
        for series, piece in _pieces_of(part) if self._axis is None else ():
            before = self._ends.pieces.get(series)
            if before and not self._out_of_turn and (doubt := self._doubt_about_join(before, piece)):
                self._out_of_turn = True
                warnings.warn(printable(doubt), ShardwinWarning, stacklevel=1)

    def _doubt_about_join(self, before: _PieceEnds, piece: _PieceEnds) -> str | None:
        earlier = natural_rank(before.name)
        later = natural_rank(piece.name)
        join = f"{piece.path} is joined after {before.path}"
        if later < earlier:
            return f"{join}, although its name comes first. If its rows do too, ingest into a new store."
        return None


def join_stored_series(store: StoreWriter, runner: Runner, messages: Messages) -> None:
    """Make a store's series joined ones, unless they are. Only its labels and times are read."""
    manifest = store.manifest
    assert manifest is not None
    if manifest.schema.joined:
        return
    if not all(part.sources for part in store.parts.values()):
        raise ShardwinError(
            "The store does not know its source files, so its series cannot be joined. Use a new store."
        )
    joined = replace(manifest, schema=replace(manifest.schema, joined=True))
    old = sorted_parts(store)
    tasks = [partial(_indexed_again, store.storage, joined, part) for part in old]
    parts = results_of(runner, "join", tasks, [4 * part.rows for part in old], quiet=messages.quiet)
    if clash := _SeriesEnds().follow(parts):
        assert manifest.schema.time is not None
        raise ShardwinError(
            printable(f"The store's series cannot be joined: {clash.in_words(manifest.schema.time)}")
        )
    if len(rows_by_series(joined.schema, parts)) < sum(len(part.series_names) for part in parts):
        for doubt in stale_results(manifest.schema, "before the series were joined"):
            warnings.warn(printable(doubt), ShardwinWarning, stacklevel=1)
    store.amend(parts, joined.schema)
    messages.say(f"Joined the series that the store had: version {manifest.version + 1}.")


def _indexed_again(storage: Storage, manifest: Manifest, part: PartIndex, progress: Progress) -> PartIndex:
    return reindex(storage, manifest, part.path, record_of(part))


def _pieces_of(part: PartIndex) -> Iterator[tuple[str, _PieceEnds]]:
    for position, (source, text) in enumerate(ids_in(part)):
        first, last, repeats = (0, 0, 0) if part.series_times is None else part.series_times[position]
        yield text or ALL, _PieceEnds(source["path"], source["name"], first, last, bool(repeats))
