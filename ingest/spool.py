"""A function's results for joined series, on their way into the stored parts.

A function takes a whole series, whose rows lie in many parts, and a part has rows of many series. So tasks first write
the results series by series into the store, as parts that no version lists and that the writer sweeps away.
"""

import uuid
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from numpy.typing import NDArray

from shardwin.ingest.functions import StoredSeries, series_by_part
from shardwin.ingest.tasks import Progress, results_of
from shardwin.parts.snapshot import Snapshot
from shardwin.storage.protocol import Storage
from shardwin.store.schema import ClassName, Schema
from shardwin.store.series import names_as_read
from shardwin.store.shards import ShardedArray, part_array
from shardwin.store.write.label_writer import BLOCK_ROWS
from shardwin.store.write.shard_writer import ShardWriter
from shardwin.tasks.runner import Runner

SeriesJob = Callable[[StoredSeries], tuple[Iterator[NDArray[Any]], Mapping[int, ClassName]]]
"""Gives a series' rows of a field and, once those have been taken, the label that each id among them stands for."""


@dataclass(frozen=True)
class Spooled:
    """The results for some rows of a series are the rows `start` to `stop` of `array`."""

    series: str
    array: ShardedArray
    start: int
    stop: int
    names: Mapping[int, ClassName]

    def blocks(self) -> Iterator[NDArray[Any]]:
        for first in range(self.start, self.stop, BLOCK_ROWS):
            yield self.array.read(first, min(first + BLOCK_ROWS, self.stop))


def spool(
    runner: Runner,
    snapshot: Snapshot,
    schema: Schema,
    field: str,
    paths: Collection[str],
    job: SeriesJob,
    quiet: bool,
) -> dict[str, list[Spooled]]:
    """For the stored parts with these `paths`, the results for each of their series."""
    assert snapshot.storage is not None
    pieces: dict[str, list[tuple[str, int, int]]] = {path: [] for path in paths}
    first_wanted: dict[str, int] = {}
    done = Counter[str]()
    for index in snapshot.indexes:
        for name, rows in zip(names_as_read(index, joined=True), index.series_rows.tolist(), strict=True):
            if index.path in pieces:
                pieces[index.path].append((name, done[name], rows))
                first_wanted.setdefault(name, done[name])
            done[name] += rows
    groups = [
        [(s, first_wanted[s.name]) for s in some if s.name in first_wanted]
        for some in series_by_part(snapshot)
    ]
    groups = list(filter(None, groups))
    tasks = [partial(_write, snapshot.storage, schema, field, job, group) for group in groups]
    sizes = [schema.spec(field).row_bytes * sum(series.rows for series, _ in group) for group in groups]
    wholes = {
        each.series: each for some in results_of(runner, "series", tasks, sizes, quiet=quiet) for each in some
    }
    return {
        path: [
            replace(wholes[name], start=wholes[name].start + first, stop=wholes[name].start + first + rows)
            for name, first, rows in own
        ]
        for path, own in pieces.items()
    }


def _write(
    storage: Storage,
    schema: Schema,
    field: str,
    job: SeriesJob,
    group: Sequence[tuple[StoredSeries, int]],
    progress: Progress,
) -> list[Spooled]:
    """A task. Each series comes with its first wanted row, and each result starts where its row 0 would lie."""
    found = []
    written = 0
    with ShardWriter(storage, f"parts/{uuid.uuid4().hex[:16]}/spool", schema, field) as writer:
        for series, first in group:
            blocks, names = job(series)
            found.append((series.name, written - first, names))
            done = 0
            for block in blocks:
                progress.advance(block.nbytes)
                writer.append(block[max(first - done, 0) :])
                done += len(block)
            written += series.rows - first
        record = writer.finish()
    array = part_array(storage, schema, field, record, written)
    return [Spooled(name, array, start, start, names) for name, start, names in found]
