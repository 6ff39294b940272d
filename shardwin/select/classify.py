"""The class of every window of some groups, from their labels and their flags of non-finite values."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.arithmetic import Ints, offsets, owners
from shardwin.parts.bulk import PartRows, read_each
from shardwin.parts.snapshot import Part
from shardwin.select.anchors import ClassRuns, GroupAnchors
from shardwin.select.groups import MIXED, NO_LABEL, NONFINITE, Cells
from shardwin.select.known_runs import KnownRuns
from shardwin.select.rule import WindowRule
from shardwin.select.scanning import Scan, label_rows
from shardwin.store import schema as fields
from shardwin.store.shards import ReadCost

_ROWS_PER_RUN = 12
"""So many labels take half the memory of a run."""
_MOST_LABEL_ROWS = 2**17


@dataclass(frozen=True)
class TaskGroups:
    """Some groups that have anchors, with all that a task needs to know of them.

    For each: its part and that part's first corpus row, its own first row, the one class that the rows of all its
    windows give or MIXED, and whether a value near it may not be finite. `of_series` has, for each run of anchors,
    what its series adds to that class.
    """

    parts: Sequence[Part]
    origins: Ints
    starts: Ints
    only: Ints
    suspect: NDArray[np.bool_]
    anchors: GroupAnchors
    of_series: Ints | None = None

    @property
    def unknown(self) -> NDArray[np.bool_]:
        """The groups whose windows can only be told apart by reading their labels or flags."""
        return np.asarray((self.only == MIXED) | self.suspect)


def classify(rule: WindowRule, task_groups: TaskGroups, cost: ReadCost, at_anchor: bool = False) -> ClassRuns:
    """The class of each anchor, with a new run at each group. Those of unusable windows are negative.

    With `at_anchor` the class is that of the anchor's own row, whatever the label rule.
    """
    return next(classify_in_turns(rule, task_groups, cost, math.inf, KnownRuns(), at_anchor))[1]


def classify_in_turns(
    rule: WindowRule,
    task_groups: TaskGroups,
    cost: ReadCost,
    most_runs: float,
    known: KnownRuns,
    at_anchor: bool = False,
) -> Iterator[tuple[range, ClassRuns]]:
    """As `classify`, for some groups at a time. In each turn the other groups' anchors have no label.

    Labels may change on every row, which is not known before they are read. A turn ends once it has `most_runs`.
    """
    count = len(task_groups.starts)
    found: dict[range, ClassRuns] = {}
    done = 0
    held = 0
    for groups, class_runs in _read_runs(rule, task_groups, cost, most_runs, known, at_anchor):
        if held >= most_runs:
            yield _turn(task_groups, range(done, groups.start), found)
            found = {}
            done = groups.start
            held = 0
        found[groups] = class_runs
        held += len(class_runs.begins)
    yield _turn(task_groups, range(done, count), found)


def _turn(task_groups: TaskGroups, groups: range, found: dict[range, ClassRuns]) -> tuple[range, ClassRuns]:
    """Each group that has not been read is one run."""
    begins = offsets(task_groups.anchors.sizes)[:-1]
    classes = np.full(len(begins), NO_LABEL)
    classes[groups.start : groups.stop] = task_groups.only[groups.start : groups.stop]
    unread = np.ones(len(begins), bool)
    unread[list(chain.from_iterable(found))] = False
    runs = ClassRuns.merge([ClassRuns(begins[unread], classes[unread]), *found.values()])
    if task_groups.of_series is None:
        return groups, runs
    of_series = ClassRuns(offsets(task_groups.anchors.moved.counts)[:-1], task_groups.of_series)
    begins = np.union1d(runs.begins, of_series.begins)
    classes = runs.at(begins)
    return groups, ClassRuns(begins, np.where(classes == NO_LABEL, NO_LABEL, classes + of_series.at(begins)))


def _read_runs(
    rule: WindowRule,
    task_groups: TaskGroups,
    cost: ReadCost,
    most_runs: float,
    known: KnownRuns,
    at_anchor: bool,
) -> Iterator[tuple[range, ClassRuns]]:
    """Those of the groups that the census cannot tell."""
    bounds = offsets(task_groups.anchors.sizes)
    ends = np.stack([bounds[:-1], bounds[1:] - 1])
    firsts, lasts = (task_groups.anchors.rows(ends) - (task_groups.origins + rule.geometry.anchor)).tolist()
    # Only within one run are anchors evenly spaced: after an edge or a gap the stride begins anew.
    first_runs, last_runs = task_groups.anchors.moved.run_of(ends).tolist()
    only = task_groups.only.tolist()
    starts = task_groups.starts.tolist()
    together = {
        groups: known.get(starts[groups.start], len(groups))
        for groups in _read_together(task_groups, rule.geometry.reach)
    }
    wanted = [
        rows
        for groups, class_runs in together.items()
        if class_runs is None and only[groups.start] == MIXED
        for rows in label_rows(
            rule, task_groups.parts[groups.start], firsts[groups.start], lasts[groups[-1]], at_anchor
        )
    ]
    labels = _in_batches(wanted, most_runs * _ROWS_PER_RUN, cost)

    def read(groups: range) -> ClassRuns:
        """Numbered from the first of these groups' anchors."""
        first = firsts[groups.start]
        last = lasts[groups[-1]]
        begins = bounds[groups.start : groups.stop + 1]
        runs = slice(first_runs[groups.start], last_runs[groups[-1]] + 1)
        padded = _padded(rule, task_groups.anchors, runs)
        places: Ints | slice = slice(0, last - first + 1, rule.geometry.stride)
        if padded or runs.stop - runs.start > 1:
            rows = task_groups.anchors.rows(np.arange(begins[0], begins[-1]))
            places = rows - rows[0]
        scan = Scan(rule, task_groups.parts[groups.start], first, last, places, padded, cost)
        if only[groups.start] == MIXED:
            classes = scan.classes(labels, at_anchor)
        else:
            classes = np.full(begins[-1] - begins[0], only[groups.start])
        if task_groups.suspect[groups.start]:
            spoilt = [scan.spoilt(check) for check in rule.checks]
            classes = classes + NONFINITE * (np.any(spoilt, axis=0) & (classes >= 0))
        return ClassRuns.of(classes, begins[:-1] - begins[0])

    for groups, class_runs in together.items():
        if class_runs is None:
            class_runs = read(groups)
            known.offer(starts[groups.start], len(groups), class_runs)
        yield groups, ClassRuns(class_runs.begins + bounds[groups.start], class_runs.classes)


def _padded(rule: WindowRule, anchors: GroupAnchors, runs: slice) -> list[tuple[slice, int]]:
    """Of some runs, as a `Scan` takes it."""
    moved = anchors.moved
    if moved.floors is None:
        return []
    starts = anchors.corpus_rows(moved.firsts[runs]) - rule.geometry.anchor
    floors = moved.floors[runs]
    counts = np.minimum(-((starts - floors) // moved.stride), moved.counts[runs])
    table = np.stack([offsets(moved.counts[runs])[:-1], counts, floors - starts[0]])[:, counts > 0]
    return [(slice(first, first + count), floor) for first, count, floor in table.T.tolist()]


def _in_batches(wanted: Sequence[PartRows], most_rows: float, cost: ReadCost) -> Iterator[NDArray[Any]]:
    """The rows of each in turn, read about `most_rows` at a time."""
    step = max(int(min(most_rows, _MOST_LABEL_ROWS) // max(rows.stop - rows.start for rows in wanted)), 1)
    for first in range(0, len(wanted), step):
        yield from read_each(wanted[first : first + step], cost)


def _read_together(task_groups: TaskGroups, reach: int) -> Iterator[range]:
    """The groups that must be read. Where windows are longer than groups, like neighbours share one read."""
    pitch = task_groups.anchors.pitch
    starts = task_groups.starts.tolist()
    kinds = np.column_stack([task_groups.origins, task_groups.only, task_groups.suspect]).tolist()
    together = range(0)
    for group in np.flatnonzero(task_groups.unknown).tolist():
        has_room = 0 < len(together) * pitch < reach and group == together.stop
        if has_room and kinds[group] == kinds[group - 1] and starts[group] == starts[group - 1] + pitch:
            together = range(together.start, group + 1)
            continue
        if together:
            yield together
        together = range(group, group + 1)
    if together:
        yield together


def count_windows(rule: WindowRule, task_groups: TaskGroups, groups: Ints, at_anchor: bool) -> Cells:
    """The scan task."""
    class_runs = classify(rule, task_groups, ReadCost(), at_anchor)
    bounds = offsets(task_groups.anchors.sizes)
    own = owners(np.diff(np.searchsorted(class_runs.begins, bounds)))
    cells = Cells.tally(own, class_runs.classes, class_runs.lengths(int(bounds[-1])))
    return replace(cells, groups=groups[cells.groups])


def window_times(
    rule: WindowRule, task_groups: TaskGroups, rows: Ints, sizes: Ints, cost: ReadCost
) -> NDArray[Any]:
    """The time of the last row of the windows anchored at `rows`, of which each group has `sizes`."""
    times = rule.schema.spec(fields.TIME).empty(len(rows))
    bounds = offsets(sizes)
    for group in np.flatnonzero(sizes).tolist():
        own = slice(bounds[group], bounds[group + 1])
        lasts = rows[own] + (rule.geometry.x.last - rule.geometry.anchor - task_groups.origins[group])
        first = int(lasts.min())
        times[own] = task_groups.parts[group].read(fields.TIME, first, int(lasts.max()) + 1, cost)[
            lasts - first
        ]
    return times


def first_nonfinite(rule: WindowRule, part: Part, start: int, floor: int) -> tuple[int, int]:
    """The part row and the value column of a non-finite value in a window whose real rows lie from `floor` on."""
    for check in rule.checks:
        rows = np.arange(start + check.rows.first, start + check.rows.last + 1, check.rows.step)
        rows = rows[rows >= floor]
        bits = part.read(fields.NONFINITE, int(rows[0]), int(rows[-1]) + 1)[:: check.rows.step]
        flags = np.unpackbits(bits & np.frombuffer(check.bits, np.uint8), axis=1, bitorder="little")
        if flags.any():
            row, column = np.argwhere(flags)[0].tolist()
            return int(rows[row]), column
    raise AssertionError("the window is finite")
