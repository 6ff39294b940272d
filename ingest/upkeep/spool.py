"""A function's results for joined series, on their way into the stored parts.

A function takes a whole series, whose rows lie in many parts, and a part has rows of many series. So tasks first write
the results series by series, as parts that no version lists and that the writer sweeps away.
"""

import uuid
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwin.ingest.tasks import Progress, results_of
from shardwin.ingest.upkeep.functions import SeriesJob, StoredSeries, series_by_part
from shardwin.io.storage import Storage
from shardwin.io.tasks import Runner
from shardwin.store.index import PartIndex
from shardwin.store.read.snapshot import Snapshot
from shardwin.store.schema import ClassName, Schema
from shardwin.store.series import names_as_read
from shardwin.store.shards import ShardedArray, part_array
from shardwin.store.write.amend import BLOCK_ROWS
from shardwin.store.write.shard_writer import ShardWriter

StoredValues = Callable[[int, int], NDArray[Any]]
"""Reads the values that one series has in the store now, from one row to another."""


@dataclass(frozen=True)
class Spooled:
    """The results for some rows of a series are the rows `start` to `stop` of `array`.

    `names` has the label that each id stands for, and `inputs` are the fields that the function read.
    """

    series: str
    array: ShardedArray
    start: int
    stop: int
    names: Mapping[int, ClassName]
    inputs: Set[str]

    def blocks(self) -> Iterator[NDArray[Any]]:
        for first in range(self.start, self.stop, BLOCK_ROWS):
            yield self.array.read(first, min(first + BLOCK_ROWS, self.stop))


class _Wanted(NamedTuple):
    """A series whose results are needed from the row `first` on, and before that if they differ from `stored`."""

    series: StoredSeries
    first: int
    stored: StoredValues | None


def spool(
    runner: Runner,
    snapshot: Snapshot,
    schema: Schema,
    field: str,
    paths: Collection[str],
    job: SeriesJob,
    quiet: bool,
    stored: Mapping[str, StoredValues] | None = None,
) -> dict[str, list[Spooled]]:
    """Compute the results for each series of the parts with these `paths`, and return where each part's values lie.

    A row's result may depend on later rows. So with the `stored` values of each series, any other part whose values
    now come out differently is returned too.
    """
    storage = snapshot.storage
    assert storage is not None
    first_wanted: dict[str, int] = {}
    for index, pieces in _pieces_by_part(snapshot):
        for name, first, _ in pieces if index.path in paths else ():
            first_wanted.setdefault(name, first)
    groups = [
        [_Wanted(s, first_wanted[s.name], (stored or {}).get(s.name)) for s in some if s.name in first_wanted]
        for some in series_by_part(snapshot)
    ]
    groups = list(filter(None, groups))
    tasks = [partial(_write, storage, schema, field, job, group) for group in groups]
    sizes = [schema.spec(field).row_bytes * sum(each.series.rows for each in group) for group in groups]
    results = results_of(runner, "series", tasks, sizes, quiet=quiet)
    tails = {tail.series: (first, tail) for some in results for first, tail in some}
    found = {}
    for index, pieces in _pieces_by_part(snapshot):
        if any(name in tails and tails[name][0] < stop for name, _, stop in pieces):
            record = index.arrays.get(field)
            own = part_array(storage, schema, field, record, index.rows) if record else None
            found[index.path] = list(_values_of_part(pieces, tails, own))
    return found


def _pieces_by_part(snapshot: Snapshot) -> Iterator[tuple[PartIndex, list[tuple[str, int, int]]]]:
    """Yield each stored part with its pieces: the name of the series, and the piece's start and stop in that."""
    done = Counter[str]()
    for index in snapshot.indexes:
        pieces = []
        for name, rows in zip(names_as_read(index, joined=True), index.series_rows.tolist(), strict=True):
            pieces.append((name, done[name], done[name] + rows))
            done[name] += rows
        yield index, pieces


def _values_of_part(
    pieces: Sequence[tuple[str, int, int]], tails: Mapping[str, tuple[int, Spooled]], own: ShardedArray | None
) -> Iterator[Spooled]:
    """Yield where the values of a part lie: in the spooled tails of its series, and before those in its `own` array."""
    row = 0
    for name, start, stop in pieces:
        first, tail = tails.get(name, (stop, None))
        cut = min(max(first, start), stop)
        if start < cut:
            assert own is not None
            yield Spooled(name, own, row, row + cut - start, {}, frozenset())
        if tail and cut < stop:
            yield replace(tail, start=tail.start + cut - first, stop=tail.start + stop - first)
        row += stop - start


def _write(
    storage: Storage, schema: Schema, field: str, job: SeriesJob, group: Sequence[_Wanted], progress: Progress
) -> list[tuple[int, Spooled]]:
    """The task. Return, for each series, the row from which on its results were written, and where they lie."""
    found = []
    written = 0
    with ShardWriter(storage, f"parts/{uuid.uuid4().hex[:16]}/spool", schema, field) as writer:
        for series, first, stored in group:
            blocks, names = job(series)
            done = 0
            for block in blocks:
                progress.advance(block.nbytes)
                if stored and done < first:
                    before = stored(done, min(done + len(block), first))
                    first = min([first, *(done + _differing(before, block[: len(before)])[:1]).tolist()])
                writer.append(block[max(first - done, 0) :])
                done += len(block)
            found.append((first, series, written, names))
            written += series.rows - first
        record = writer.finish()
    array = part_array(storage, schema, field, record, written)
    return [
        (first, Spooled(series.name, array, start, start + series.rows - first, names, series.inputs))
        for first, series, start, names in found
    ]


def _differing(old: NDArray[Any], new: NDArray[Any]) -> NDArray[np.intp]:
    return np.flatnonzero((old != new) & ~(np.isnan(old) & np.isnan(new)))
