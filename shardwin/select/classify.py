"""The class of every window of some groups, from their labels and their flags of non-finite values."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.arithmetic import Ints, offsets
from shardwin.parts.snapshot import Part
from shardwin.select import sliding
from shardwin.select.anchors import ClassRuns, GroupAnchors
from shardwin.select.groups import MIXED, NO_LABEL, NONFINITE, Cells
from shardwin.select.rule import FiniteCheck, WindowRule
from shardwin.select.window import Rows
from shardwin.store import schema as fields
from shardwin.store.shards import ReadCost


@dataclass(frozen=True)
class TaskGroups:
    """Some groups that have anchors, with all that a task needs to know of them.

    For each: its part and that part's first corpus row, its own first row, the one class of all its
    windows or MIXED, and whether a value near it may not be finite.
    """

    parts: Sequence[Part]
    origins: Ints
    starts: Ints
    only: Ints
    suspect: NDArray[np.bool_]
    anchors: GroupAnchors

    @property
    def unknown(self) -> NDArray[np.bool_]:
        """The groups whose windows can only be told apart by reading their labels or flags."""
        return np.asarray((self.only == MIXED) | self.suspect)


def classify(rule: WindowRule, task_groups: TaskGroups, cost: ReadCost, at_anchor: bool = False) -> ClassRuns:
    """The class of each anchor, with a new run at each group. Those of unusable windows are negative.

    With `at_anchor` the class is that of the anchor's own row, whatever the label rule.
    """
    return next(classify_in_turns(rule, task_groups, cost, math.inf, at_anchor))[1]


def classify_in_turns(
    rule: WindowRule, task_groups: TaskGroups, cost: ReadCost, most_runs: float, at_anchor: bool = False
) -> Iterator[tuple[range, ClassRuns]]:
    """As `classify`, for some groups at a time. In each turn the other groups' anchors have no label.

    Labels may change on every row, which is not known before they are read. A turn ends once it has `most_runs`.
    """
    bounds = offsets(task_groups.anchors.sizes)
    read = task_groups.unknown

    def turn(groups: range, found: dict[range, ClassRuns]) -> tuple[range, ClassRuns]:
        classes = np.full(len(read), NO_LABEL)
        classes[groups.start : groups.stop] = task_groups.only[groups.start : groups.stop]
        unread = np.ones_like(read)
        unread[list(chain.from_iterable(found))] = False
        return groups, ClassRuns.merge([ClassRuns(bounds[:-1][unread], classes[unread]), *found.values()])

    ends = np.stack([bounds[:-1], bounds[1:] - 1])
    firsts, lasts = (task_groups.anchors.rows(ends) - (task_groups.origins + rule.geometry.anchor)).tolist()
    # Only within one run are anchors evenly spaced: after an edge or a gap the stride begins anew.
    first_runs, last_runs = task_groups.anchors.moved.run_of(ends).tolist()
    found: dict[range, ClassRuns] = {}
    done = 0
    held = 0
    for groups in _read_together(task_groups, rule.geometry.reach):
        if held >= most_runs:
            yield turn(range(done, groups.start), found)
            found = {}
            done = groups.start
            held = 0
        first = firsts[groups.start]
        last = lasts[groups[-1]]
        begins = bounds[groups.start : groups.stop + 1]
        places: Ints | slice = slice(0, last - first + 1, rule.geometry.stride)
        if first_runs[groups.start] != last_runs[groups[-1]]:
            rows = task_groups.anchors.rows(np.arange(begins[0], begins[-1]))
            places = rows - rows[0]
        starts = _Starts(task_groups.parts[groups.start], first, last, places, cost)
        only = int(task_groups.only[groups.start])
        classes = _labels(rule, starts, at_anchor) if only == MIXED else np.full(begins[-1] - begins[0], only)
        if task_groups.suspect[groups.start]:
            spoilt = np.any([_spoilt(check, starts) for check in rule.checks], axis=0)
            classes = classes + NONFINITE * (spoilt & (classes >= 0))
        found[groups] = ClassRuns.of(classes, begins[:-1])
        held += len(found[groups].begins)
    yield turn(range(done, len(read)), found)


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
    own = np.searchsorted(bounds, class_runs.begins, "right") - 1
    return Cells.tally(groups[own], class_runs.classes, class_runs.lengths(int(bounds[-1])))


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


def first_nonfinite(rule: WindowRule, part: Part, start: int) -> tuple[int, int]:
    """The part row and the value column of a non-finite value in the window at the part row `start`."""
    for check in rule.checks:
        rows = check.rows
        bits = part.read(fields.NONFINITE, start + rows.first, start + rows.last + 1)[:: rows.step]
        flags = np.unpackbits(bits & np.frombuffer(check.bits, np.uint8), axis=1, bitorder="little")
        if flags.any():
            row, column = np.argwhere(flags)[0].tolist()
            return start + rows.first + row * rows.step, column
    raise AssertionError("the window is finite")


@dataclass(frozen=True)
class _Starts:
    """The windows of one group start at part rows from `first` to `last`: at `places` after the first."""

    part: Part
    first: int
    last: int
    places: Ints | slice
    cost: ReadCost

    def read(self, field: str, rows: Rows) -> NDArray[Any]:
        """From the first of the first window's `rows` to the last of the last window's."""
        return self.part.read(field, self.first + rows.first, self.last + rows.last + 1, self.cost)


def _labels(rule: WindowRule, starts: _Starts, at_anchor: bool) -> NDArray[Any]:
    assert rule.labels is not None and rule.geometry.y is not None
    field = fields.label_field(rule.labels.name)
    rows = rule.geometry.y
    if at_anchor or rule.at not in ("max", "majority"):
        return starts.read(field, Rows(rule.geometry.anchor))[starts.places]
    rule_of_window = sliding.highest if rule.at == "max" else sliding.commonest
    return rule_of_window(starts.read(field, rows), rows)[starts.places]


def _spoilt(check: FiniteCheck, starts: _Starts) -> NDArray[np.bool_]:
    bits = starts.read(fields.NONFINITE, check.rows)
    flags = np.any(bits & np.frombuffer(check.bits, np.uint8), axis=1)
    return sliding.counts(flags, check.rows)[starts.places] > 0
