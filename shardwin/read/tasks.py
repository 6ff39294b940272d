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

from shardwin.arithmetic import Ints, owners
from shardwin.parts.bulk import for_single_windows
from shardwin.parts.part import Part
from shardwin.read.destination import Destination, RemoteRows, RowRange, read_ranges
from shardwin.read.wanted import WantedDraws
from shardwin.select.classify import TaskGroups, classify, window_times
from shardwin.select.known_runs import KnownRuns
from shardwin.select.rule import Fetch, WindowRule
from shardwin.store.shards import ReadCost


@dataclass(frozen=True)
class ReadSpec:
    """What every task of a pass is after."""

    rule: WindowRule
    fetches: Sequence[Fetch]
    times: bool
    whole_chunks: bool = True
    known: KnownRuns = field(default_factory=KnownRuns)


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


def timed(task: Callable[..., ReadResult], *args: Any) -> ReadResult:
    """Note how long `task` takes where it runs, apart from the way there and back."""
    began = time.perf_counter()
    result = task(*args)
    result.seconds = time.perf_counter() - began
    return result


def read_visits(
    spec: ReadSpec, wanted: WantedDraws, slots: Ints, slot_rows: int, destination: Destination | None
) -> ReadResult:
    """Find the windows of some visits, and read the rows that they need into the visits' slots."""
    rule = spec.rule
    groups = wanted.groups
    size = rule.schema.chunk_rows
    result = _find(spec, wanted)

    # A slot begins with the first chunk that any window of its group could need.
    first_rows = np.maximum(groups.starts - groups.origins - rule.geometry.anchor, 0) // size * size
    result.shifts = groups.origins + first_rows - slots * slot_rows
    result.starts -= np.repeat(result.shifts, wanted.sizes)

    # Laid out with a spare chunk after each slot, the rows of all visits are marked in one go.
    width = slot_rows + size
    bases = np.arange(len(slots)) * width
    starts = result.starts + np.repeat(bases - slots * slot_rows, wanted.sizes)
    ranges = []
    for fetch in spec.fetches:
        unit = size if spec.whole_chunks else min(groups.parts[0].unit_rows(fetch.field), size)
        firsts = starts + fetch.first
        if rule.geometry.padding:  # It may lie before the part.
            firsts = np.maximum(firsts, np.repeat(bases, wanted.sizes))
        for begin, end in _union(firsts // unit, (starts + fetch.last) // unit + 1):
            visit, inside = divmod(begin * unit, width)
            start = int(first_rows[visit]) + inside
            row = int(slots[visit]) * slot_rows + inside
            ranges.append(RowRange(groups.parts[visit], fetch, start, start + (end - begin) * unit, row))
    result.rows = read_ranges(rule.schema, ranges, destination, result.cost, result.starts)
    return result


def read_windows(
    spec: ReadSpec, wanted: WantedDraws, places: Ints, destination: Destination | None
) -> ReadResult:
    """Find some windows, and read just their rows into their `places` of a bundle. It returns corpus rows."""
    groups = wanted.groups
    result = _find(spec, wanted)
    own = owners(wanted.sizes)
    starts = result.starts - groups.origins[own]
    rows = places * spec.rule.geometry.reach
    parts = [for_single_windows(part) for part in groups.parts]
    ranges = [
        window_rows(parts[group], fetch, start, row)
        for group, start, row in zip(own.tolist(), starts.tolist(), rows.tolist(), strict=True)
        for fetch in spec.fetches
    ]
    result.rows = read_ranges(spec.rule.schema, ranges, destination, result.cost)
    return result


def window_rows(part: Part, fetch: Fetch, start: int, row: int) -> RowRange:
    """Of the window at the part row `start`, for the buffer from `row` on. Its padding may lie before the part."""
    first = max(start + fetch.first, 0)
    return RowRange(part, fetch, first, start + fetch.last + 1, row + first - start)


def read_rows(spec: ReadSpec, ranges: Sequence[RowRange], destination: Destination | None) -> ReadResult:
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


def _find(spec: ReadSpec, wanted: WantedDraws) -> ReadResult:
    """The windows' starts, as corpus rows, with their classes and times."""
    result = ReadResult()
    anchors, classes = wanted.find(spec.rule, result.cost, spec.known)
    result.starts = anchors - spec.rule.geometry.anchor
    result.classes = classes.astype(np.int32)
    if spec.times:
        result.times = window_times(spec.rule, wanted.groups, anchors, wanted.sizes, result.cost)
    return result


def _union(begins: Ints, ends: Ints) -> list[list[int]]:
    """The union of ranges of small numbers, given in any order, as [begin, end] pairs."""
    size = int(ends.max()) + 1
    covered = (np.bincount(begins, minlength=size) - np.bincount(ends, minlength=size)).cumsum() > 0
    runs: list[list[int]] = np.flatnonzero(np.diff(covered, prepend=False)).reshape(-1, 2).tolist()
    return runs
