"""Committing to a store with joined series: in the order of the files, and up to the first that does not fit."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial

from shardwin.errors import ShardwinError, printable
from shardwin.ingest.options import Options
from shardwin.ingest.plan.catalog import PlannedPart
from shardwin.ingest.plan.order import first_unordered, unknown_order
from shardwin.ingest.plan.plan import IngestPlan
from shardwin.ingest.report import Messages
from shardwin.ingest.tasks import Progress, results_of
from shardwin.ingest.upkeep.common import commit_with_changed_series, sorted_parts
from shardwin.ingest.write.joins import Clash, SeriesEnds, Spellings
from shardwin.ingest.write.part import PartResult
from shardwin.io.storage import Storage
from shardwin.io.tasks import Runner
from shardwin.store.index import PartIndex
from shardwin.store.manifest import Manifest
from shardwin.store.reindex import reindex
from shardwin.store.segment import record_of
from shardwin.store.series import names_as_read
from shardwin.store.write.writer import StoreWriter

Ended = Sequence[tuple[PlannedPart, PartResult]]


def refuse_unknown_order(plan: IngestPlan, options: Options) -> None:
    """Raise before any row is read, if all new files would be one series without times, and in a guessed order."""
    new = [source for planned in plan.parts if not planned.replaces for source in planned.sources]
    first = first_unordered([source.name for source in new])
    if first is not None and not options.given("series") and not options.given("series_from"):
        reason = unknown_order(new[first].path, new[first + 1].path)
        raise ShardwinError(printable(f"The files cannot be joined: {reason}"))


class Joining:
    """Stands between the tasks and the commits. `write` writes a part at once."""

    def __init__(
        self, store: StoreWriter, plan: IngestPlan, write: Callable[[PlannedPart], PartResult]
    ) -> None:
        assert store.manifest is not None
        self._store = store
        self._axis = store.manifest.schema.time
        self._plans = plan.parts
        self._insisted = plan.insisted
        self._write = write
        self._placed = {record["name"] for part in store.parts.values() for record in part.sources}
        self._ends = SeriesEnds(self._axis)
        self._ends.follow(sorted_parts(store), self._placed)
        self._spellings = Spellings(self._ends.pieces)

    def accepted(self, rounds: Iterable[Ended]) -> Iterator[Ended]:
        """Yield what may be committed, up to a source that fails. Commit each before asking for the next.

        The parts that replace others come first, and together: two neighbours may have been corrected at once.
        """
        replacing = [planned for planned in self._plans if planned.replaces]
        new = [planned for planned in self._plans if not planned.replaces]
        names = [source.name for planned in new for source in planned.sources]
        # Only the ids in such files show whether their order matters, so none is committed before all are read.
        is_doubtful = self._axis is None and first_unordered(names) is not None
        steps = [replacing] * bool(replacing) + ([new] if is_doubtful else [[planned] for planned in new])
        results: dict[int, PartResult] = {}
        for ended in rounds:
            results |= {id(planned): result for planned, result in ended}
            while steps and all(id(planned) in results for planned in steps[0]):
                step = [(planned, results.pop(id(planned))) for planned in steps.pop(0)]
                if step[0][0].replaces:
                    yield self._replaced(step)
                    continue
                if is_doubtful and (clash := deepcopy(self._ends).follow(_parts_of(step))):
                    yield _all_refused(step, clash)
                    return
                for position, (planned, result) in enumerate(step):
                    cut = self._first_refused(planned, result)
                    if cut is not None:
                        later = [each for each, _ in step[position + 1 :]] + [each for (each,) in steps]
                        yield [self._up_to(cut, planned, result, later)]
                        return
                    yield [(planned, result)]

    def _replaced(self, ended: Ended) -> Ended:
        new = {planned.replaces: result.part for planned, result in ended if result.part}
        ends = SeriesEnds(self._axis)
        clash = ends.follow((new.get(part.path, part) for part in sorted_parts(self._store)), self._placed)
        spellings = Spellings(ends.pieces.keys() & self._ends.pieces.keys())
        if clash := clash or spellings.follow(list(new.values()), self._insisted):
            return _all_refused(ended, clash)
        self._ends = ends
        self._spellings = spellings
        return ended

    def _first_refused(self, planned: PlannedPart, result: PartResult) -> int | None:
        """Return the index of the first source that must stay out. Its reason is among the result's failures."""
        paths = [source.path for source in planned.sources]
        if result.part:
            clashes = self._clash(result.part), self._spellings.follow([result.part], self._insisted)
            for clash in filter(None, clashes):
                result.failures.setdefault(
                    clash.later if clash.later in paths else clash.earlier, clash.reason
                )
        return next((position for position, path in enumerate(paths) if path in result.failures), None)

    def _clash(self, part: PartIndex) -> Clash | None:
        if part.order > self._ends.order:
            return self._ends.follow([part])
        # An unfinished ingest is run again, with a new file among those that it had added.
        self._ends = SeriesEnds(self._axis)
        parts = sorted([*self._store.parts.values(), part], key=lambda each: each.order)
        return self._ends.follow(parts, self._placed)

    def _up_to(
        self, cut: int, planned: PlannedPart, result: PartResult, later: Sequence[PlannedPart]
    ) -> tuple[PlannedPart, PartResult]:
        """Return the part without the refused source and all after it, which would else come before it for good."""
        refused = planned.sources[cut].path
        waiting = [*planned.sources[cut:], *(source for each in later for source in each.sources)]
        reason = (
            f"it is joined after {refused}. Mend that one, or take it out of the sources if no row of the series is "
            "missing without it."
        )
        failures = {source.path: reason for source in waiting} | result.failures
        planned = replace(planned, sources=planned.sources[:cut])
        shorter = self._write(planned) if cut else PartResult()
        if shorter.failures:  # They have changed in the meantime, and so the joins are unchecked.
            shorter = PartResult(
                failures={source.path: reason for source in planned.sources} | shorter.failures
            )
        shorter.failures |= failures
        return planned, shorter


def _parts_of(ended: Ended) -> list[PartIndex]:
    return [result.part for _, result in ended if result.part]


def _all_refused(ended: Ended, clash: Clash) -> Ended:
    return [
        (
            planned,
            PartResult(failures={source.path: clash.reason for source in planned.sources} | result.failures),
        )
        for planned, result in ended
    ]


def join_stored_series(
    store: StoreWriter, runner: Runner, insisted: Collection[str], messages: Messages
) -> None:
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
    if clash := SeriesEnds(manifest.schema.time).follow(parts) or Spellings(()).follow(parts, insisted):
        advice = "A file that you correct must be ingested again with --replace before the series are joined."
        raise ShardwinError(printable(f"The store's series cannot be joined: {clash.reason} {advice}"))
    pieces = Counter(name for part in parts for name in names_as_read(part, joined=True))
    grown = [name for name, count in pieces.items() if count > 1]
    commit_with_changed_series(store, joined, parts, [part.path for part in old], grown, "were joined")
    messages.say(f"Joined the series that the store had: version {manifest.version + 1}.")


def _indexed_again(storage: Storage, manifest: Manifest, part: PartIndex, progress: Progress) -> PartIndex:
    return reindex(storage, manifest, part.path, record_of(part))
