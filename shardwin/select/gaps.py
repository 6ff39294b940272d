"""Finding the gaps in time that windows must not cross."""

from collections.abc import Iterator
from itertools import groupby, islice

import numpy as np

from shardwin.arithmetic import Ints
from shardwin.corpus.spans import Spans
from shardwin.corpus.times import gap_rows
from shardwin.parts.snapshot import Part, Snapshot
from shardwin.store.index import time_steps
from shardwin.store.schema import TIME
from shardwin.tasks.runner import Runner

_BYTES_PER_ROW = 128
_MOST_TASK_ROWS = 2**18


def find_gaps(
    snapshot: Snapshot, spans: Spans, longest: float, runner: Runner, memory: int
) -> Iterator[Ints]:
    """Yield the corpus rows that follow a step longer than `longest` inside one of `spans`, some at a time.

    Only blocks that have such a step are read. Every row may follow a gap, so they are never all held.
    """
    block = snapshot.schema.block_rows
    blocks_at_once = max(memory // _BYTES_PER_ROW // block, 1)
    blocks_per_task = max(min(blocks_at_once // runner.threads, _MOST_TASK_ROWS // block), 1)

    def tasks() -> Iterator[tuple[Part, int, list[tuple[int, int]]]]:
        for part, found in groupby(
            gap_rows(snapshot, spans, longest), lambda rows: snapshot.part_at(rows[0])
        ):
            while ranges := list(islice(found, blocks_per_task)):
                yield snapshot.parts[part], int(snapshot.part_starts[part]), ranges

    def scan(task: tuple[Part, int, list[tuple[int, int]]]) -> Ints:
        return runner.run("shardwin-scan", _scan, *task, longest)

    for rows in runner.spawn_each(scan, tasks(), min(blocks_at_once, runner.threads)):
        span = np.maximum(np.searchsorted(spans.starts, rows, "right") - 1, 0)
        yield rows[(rows > spans.starts[span]) & (rows < spans.stops[span])]


def _scan(part: Part, origin: int, ranges: list[tuple[int, int]], longest: float) -> Ints:
    rows = []
    for start, stop in ranges:
        times = part.read(TIME, start - origin, stop - origin)
        rows.append(start + np.flatnonzero(time_steps(times, times[0]) > longest))
    return np.concatenate(rows)
