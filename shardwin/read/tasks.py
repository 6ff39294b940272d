"""The read tasks. They need NumPy and no torch, and work on all their groups at once.

Beside a busy Python thread every NumPy call that releases the GIL waits up to 5 ms to get it back, so the
number of calls per group matters as much as the work in them.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.arithmetic import Ints
from shardwin.read.destination import ChunkRange, Destination, RemoteRows, read_ranges
from shardwin.select.classify import TaskGroups, classify, window_times
from shardwin.select.rule import Fetch, WindowRule
from shardwin.select.thinning import DrawFinder
from shardwin.store.shards import ReadCost


@dataclass(frozen=True)
class ReadSpec:
    """What every task of a pass is after."""

    rule: WindowRule
    fetches: Sequence[Fetch]
    times: bool


@dataclass
class ReadResult:
    """Of each window: its start in the buffer, its class and its time, as far as they were asked for.

    `shifts` turn each visit's buffer rows into corpus rows. `rows` come from a task in another process.
    """

    cost: ReadCost = field(default_factory=ReadCost)
    seconds: float = 0.0
    rows: list[RemoteRows] = field(default_factory=list)
    starts: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    shifts: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    classes: NDArray[np.int32] = field(default_factory=lambda: np.empty(0, np.int32))
    times: NDArray[Any] | None = None


@dataclass(frozen=True)
class VisitedGroups:
    """One visit to each of `groups`, for `sizes` draws. Those are at `places` among all that `finder` finds."""

    groups: TaskGroups
    sizes: Ints
    finder: DrawFinder
    places: Ints


def timed(task: Callable[..., ReadResult], *args: Any) -> ReadResult:
    """Note how long `task` takes where it runs, apart from the way there and back."""
    began = time.perf_counter()
    result = task(*args)
    result.seconds = time.perf_counter() - began
    return result


def read_visits(
    spec: ReadSpec, visited: VisitedGroups, slots: Ints, slot_rows: int, destination: Destination | None
) -> ReadResult:
    """Find the windows of some visits, and read the chunks that they need into the visits' slots."""
    rule = spec.rule
    groups = visited.groups
    size = rule.schema.chunk_rows
    result = ReadResult()

    class_runs = classify(rule, groups, result.cost)
    anchors = visited.finder.drawn(groups.anchors, class_runs, size)[visited.places]
    rows = groups.anchors.rows(anchors)
    result.classes = class_runs.at(anchors).astype(np.int32)
    if spec.times:
        result.times = window_times(rule, groups, rows, visited.sizes, result.cost)

    # A slot begins with the first chunk that any window of its group could need.
    first_chunks = np.maximum(groups.starts - groups.origins - rule.geometry.anchor, 0) // size
    result.shifts = groups.origins + first_chunks * size - slots * slot_rows
    result.starts = rows - np.repeat(result.shifts + rule.geometry.anchor, visited.sizes)

    # Laid out with a spare chunk after each slot, the chunks of all visits are marked in one go.
    width = slot_rows // size + 1
    starts = result.starts + np.repeat(
        np.arange(len(slots)) * width * size - slots * slot_rows, visited.sizes
    )
    ranges = []
    for fetch in spec.fetches:
        for begin, end in _union((starts + fetch.first) // size, (starts + fetch.last) // size + 1):
            visit, chunk = divmod(begin, width)
            first = int(first_chunks[visit]) + chunk
            row = int(slots[visit]) * slot_rows + chunk * size
            ranges.append(ChunkRange(groups.parts[visit], fetch, first, first + end - begin, row))
    result.rows = read_ranges(rule.schema, ranges, destination, result.cost, result.starts)
    return result


def read_chunks(spec: ReadSpec, ranges: Sequence[ChunkRange], destination: Destination | None) -> ReadResult:
    """Read rows that will stay in the buffer."""
    result = ReadResult()
    result.rows = read_ranges(spec.rule.schema, ranges, destination, result.cost)
    return result


def read_labels(spec: ReadSpec, groups: TaskGroups) -> ReadResult:
    """The class and the time of every anchor of groups that will stay in the buffer."""
    result = ReadResult()
    class_runs = classify(spec.rule, groups, result.cost)
    total = groups.anchors.moved.total
    result.classes = np.repeat(class_runs.classes.astype(np.int32), class_runs.lengths(total))
    if spec.times:
        rows = groups.anchors.rows(np.arange(total))
        result.times = window_times(spec.rule, groups, rows, groups.anchors.sizes, result.cost)
    return result


def _union(begins: Ints, ends: Ints) -> list[list[int]]:
    """The union of ranges of small numbers, given in any order, as [begin, end] pairs."""
    size = int(ends.max()) + 1
    covered = (np.bincount(begins, minlength=size) - np.bincount(ends, minlength=size)).cumsum() > 0
    runs: list[list[int]] = np.flatnonzero(np.diff(covered, prepend=False)).reshape(-1, 2).tolist()
    return runs
