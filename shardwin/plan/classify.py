"""The class of each of some windows, from their labels and their flags of non-finite values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.io.storage import ReadCost
from shardwin.plan.anchors import Anchors
from shardwin.plan.geometry import Rows
from shardwin.plan.groups import MIXED, NO_LABEL, NONFINITE, Cells
from shardwin.plan.row_classes import BinClasses, LabelClasses
from shardwin.plan.rule import FiniteCheck, WindowRule
from shardwin.store import schema as fields
from shardwin.store.read.copying import Ranges
from shardwin.store.read.parts import Part
from shardwin.store.read.reading import RowReader
from shardwin.util.arithmetic import Ints, offsets

_FEW_CLASSES = 12


# A figure of every window over some rows, in a time that does not grow with the window or the classes.
#
# Each function takes a value for each row, and returns one for each row at which all of `rows` fit.


def counts(flags: NDArray[np.bool_], rows: Rows) -> NDArray[np.int32]:
    """Return how many of a window's rows are flagged."""
    running = np.zeros((len(flags) // rows.step + 2, rows.step), np.int32)
    running.ravel()[rows.step : rows.step + len(flags)] = flags
    totals = np.cumsum(running, axis=0, out=running).ravel()
    windows = _windows(flags, rows)
    return totals[rows.count * rows.step :][:windows] - totals[:windows]


def highest(labels: NDArray[Any], rows: Rows) -> NDArray[Any]:
    """Return the highest label in each window, by doubling.

    Each pass doubles the number of rows that a value is the maximum of, and the last lets two such runs overlap.
    """
    covered = 1
    while covered < rows.count:
        more = min(covered, rows.count - covered)
        labels = np.maximum(labels[: -more * rows.step], labels[more * rows.step :])
        covered += more
    return labels


def latest(labels: NDArray[Any], rows: Rows) -> NDArray[Any]:
    """Return the label of each window's last row that has one."""
    positions = np.full((len(labels) // rows.step + 1, rows.step), -1)
    positions.ravel()[: len(labels)] = np.where(labels >= 0, np.arange(len(labels)), -1)
    found = np.maximum.accumulate(positions).ravel()[rows.last - rows.first : len(labels)]
    return np.where(found >= np.arange(len(found)), labels[found], NO_LABEL)


def commonest(labels: NDArray[Any], rows: Rows) -> NDArray[Any]:
    """Return the commonest label among each window's labelled rows. A tie goes to the higher class."""
    classes = np.flatnonzero(np.bincount(labels[labels >= 0]))
    if len(classes) > _FEW_CLASSES:
        return _commonest_of_many(labels, rows)
    best = np.full(_windows(labels, rows), NO_LABEL, np.int32)
    most = np.ones_like(best)
    for label in classes.tolist():
        found = counts(labels == label, rows)
        best[found >= most] = label
        np.maximum(most, found, out=most)
    return best


def _commonest_of_many(labels: NDArray[Any], rows: Rows) -> Ints:
    """Return what `commonest` does, by a sweep over events, which is quicker for many classes.

    A class's count changes only where one of its rows enters or leaves the window.
    """
    # With the rows of each phase of the dilation laid end to end, every window is a plain range.
    padded = np.append(labels, np.full(-len(labels) % rows.step, NO_LABEL))
    line = padded.reshape(-1, rows.step).T.ravel()
    indexes = np.flatnonzero(line >= 0)
    enters = np.maximum(indexes - rows.count + 1, 0)
    # An event is a class, the first window that it holds for, and in the last bit whether a row enters.
    events = np.concatenate([enters << 1 | 1, indexes + 1 << 1]) | np.tile(line[indexes] << 40, 2)
    events.sort()
    held = np.cumsum((events & 1) * 2 - 1)
    windows = events >> 1 & 2**39 - 1
    lasting = np.flatnonzero((held[:-1] > 0) & (windows[1:] > windows[:-1]))
    scores = held[lasting] << 20 | events[lasting] >> 40
    best = _highest_over(windows[lasting], windows[lasting + 1], scores, len(line))
    classes = np.where(best > 0, best & 2**20 - 1, NO_LABEL)
    return classes.reshape(rows.step, -1).T.ravel()[: _windows(labels, rows)]


def _highest_over(starts: Ints, stops: Ints, scores: Ints, size: int) -> Ints:
    """Return the highest score among the ranges that cover each of `size` indexes.

    This is a sparse table in reverse.

    Two runs of a power of two cover a range. Scores are noted for the longest runs, and handed down to their halves.
    """
    levels = np.frexp(stops - starts)[1] - 1
    best = np.zeros(size, np.int64)
    for level in range(int(levels.max()), -1, -1):
        length = 1 << level
        best[length:] = np.maximum(best[length:], best[:-length])
        own = np.flatnonzero(levels == level)
        np.maximum.at(best, starts[own], scores[own])
        np.maximum.at(best, stops[own] - length, scores[own])
    return best


def _windows(values: NDArray[Any], rows: Rows) -> int:
    return len(values) - (rows.last - rows.first)


_OF_ALL_ROWS: dict[str, Callable[[NDArray[Any], Rows], NDArray[Any]]] = {
    "max": highest,
    "majority": commonest,
    "latest": latest,
}


@dataclass(frozen=True)
class Scan:
    """The windows of some groups, with all that a task needs to classify them. Group i has `sizes[i]` of `anchors`.

    For each run of anchors, `only` has the one class that the rows of all its windows give, or MIXED; `suspect` says
    whether a value near it may not be finite; and `of_series` has what its series adds to a class. With `at_anchor`,
    a window's class is that of its anchor's own row, whatever the label rule.
    """

    rule: WindowRule
    reader: RowReader
    anchors: Anchors
    sizes: Ints
    only: Ints
    suspect: NDArray[np.bool_]
    of_series: Ints | None = None
    at_anchor: bool = False

    def detached(self) -> "Scan":
        """Return the same scan without the parts that it does not read, to travel to another process."""
        return replace(self, reader=self.reader.among(self.anchors.firsts, self.anchors.firsts + 1))


def classify(scan: Scan, cost: ReadCost) -> NDArray[np.int32]:
    """Return the class of each anchor. Those of unusable windows are negative."""
    rule = scan.rule
    counts = scan.anchors.counts
    line = _Line(scan, cost)
    if (scan.only == MIXED).any():
        found = [line.classes(each) for each in rule.row_classes]
        weights = [each.weight for each in rule.row_classes]
        classes = found[0] if weights == [1] else combined(found, weights)
    else:
        classes = np.repeat(scan.only.astype(np.int32), counts)
    if scan.of_series is not None:
        classes = classes + np.repeat(scan.of_series, counts) * (classes >= 0)
    if scan.suspect.any():
        spoilt = np.any([line.spoilt(check) for check in rule.checks], axis=0)
        classes = classes + NONFINITE * (spoilt & (classes >= 0))
    return np.ascontiguousarray(classes, np.int32)


def count_windows(scan: Scan, groups: Ints) -> Cells:
    """Count the windows of the scan's `groups` by class. This is the census's task."""
    classes = classify(scan, ReadCost())
    bounds = offsets(scan.sizes)
    changes = np.empty(len(classes), bool)
    np.not_equal(classes[1:], classes[:-1], out=changes[1:])
    changes[bounds[:-1]] = True
    (heads,) = changes.nonzero()
    own = np.searchsorted(bounds, heads, "right") - 1
    cells = Cells.tally(own, classes[heads].astype(np.int64), np.diff(heads, append=len(classes)))
    return replace(cells, groups=groups[cells.groups])


def combined(classes: Sequence[NDArray[Any]], weights: Sequence[int]) -> Ints:
    """Make one class of several. Where any is negative, it is the least of them."""
    table = np.array(classes, np.int64)
    least = table.min(axis=0)
    found: Ints = np.where(least < 0, least, np.dot(weights, table))
    return found


class _Line:
    """The rows of a scan's windows, laid end to end so that one NumPy call covers all its groups.

    The windows of a run start at neighbouring positions of the line. For an output that begins `first` rows into a
    window, position p holds the value of that row of the window at p. Runs whose rows overlap share a *stretch*.
    """

    def __init__(self, scan: Scan, cost: ReadCost) -> None:
        self._scan = scan
        self._cost = cost
        rule = scan.rule
        anchors = scan.anchors
        taken = [self._rows_of(each) for each in rule.row_classes]
        taken += [check.rows for check in rule.checks if scan.suspect.any()]
        self._overhang = max((rows.last - rows.first for rows in taken), default=0)
        starts = anchors.firsts - rule.geometry.anchor
        stops = starts + (anchors.counts - 1) * anchors.stride + 1
        apart = starts[1:] >= stops[:-1] + self._overhang
        if anchors.floors is not None:
            apart |= np.diff(anchors.floors) != 0
        self._heads = np.flatnonzero(np.append(True, apart))
        self._starts = starts[self._heads]
        self._spans = stops[np.append(apart, True)] - self._starts
        self._bounds = offsets(self._spans + self._overhang)
        stretch = offsets(apart)
        self._positions = self._bounds[stretch] + starts - self._starts[stretch]

    def classes(self, kind: LabelClasses | BinClasses) -> NDArray[Any]:
        """Return the label or the bin of each window."""
        rows = self._rows_of(kind)
        reader = self._scan.reader
        line = np.empty((self._bounds[-1], 1), reader.table.schema.spec(kind.field).dtype)
        if isinstance(kind, BinClasses):
            reader.read_into(line, kind.field, self._ranges(rows), self._cost, (kind.column,))
            return kind.of(self._at_windows(line[:, 0]))
        if rows.count > 1:
            line.fill(NO_LABEL)  # For the padding.
        reader.read_into(line, kind.field, self._ranges(rows), self._cost)
        labels = _OF_ALL_ROWS[kind.rule](line[:, 0], rows) if rows.count > 1 and kind.rule else line[:, 0]
        return kind.of(self._at_windows(labels))

    def spoilt(self, check: FiniteCheck) -> NDArray[np.bool_]:
        """Return which windows hold a value that is not finite."""
        scan = self._scan
        flags = np.zeros(self._bounds[-1], bool)
        wanted = self._ranges(check.rows).take(np.logical_or.reduceat(scan.suspect, self._heads))
        bits = np.frombuffer(check.bits, np.uint8)
        positions = wanted.slots + wanted.firsts
        for begin, end, position in np.stack([*wanted.bounds(), positions]).T.tolist():
            part, origin = scan.reader.table.part_at(begin)
            found = part.read(fields.NONFINITE, begin - origin, end - origin, self._cost)
            flags[position : position + end - begin] = np.any(found & bits, axis=1)
        return self._at_windows(counts(flags, check.rows)) > 0

    def _rows_of(self, kind: LabelClasses | BinClasses) -> Rows:
        return Rows(self._scan.rule.geometry.anchor) if self._scan.at_anchor else kind.rows

    def _ranges(self, rows: Rows) -> Ranges:
        """Return the real rows that each stretch needs for an output, and where on the line they go."""
        starts = self._starts + rows.first
        floors = self._scan.anchors.floors
        padding = np.zeros_like(starts) if floors is None else np.maximum(floors[self._heads] - starts, 0)
        return Ranges.of(starts, self._bounds[:-1], padding, self._spans + rows.last - rows.first)

    def _at_windows(self, values: NDArray[Any]) -> NDArray[Any]:
        anchors = self._scan.anchors
        stride = anchors.stride
        if stride == 1 and not self._overhang:
            return values
        runs = zip(self._positions.tolist(), anchors.counts.tolist(), strict=True)
        return np.concatenate(
            [values[first : first + (count - 1) * stride + 1 : stride] for first, count in runs]
        )


def first_nonfinite(rule: WindowRule, part: Part, start: int, floor: int) -> tuple[int, int]:
    """Return the part row and the value column of a non-finite value in a window whose rows begin at `floor`."""
    for check in rule.checks:
        rows = np.arange(start + check.rows.first, start + check.rows.last + 1, check.rows.step)
        rows = rows[rows >= floor]
        bits = part.read(fields.NONFINITE, int(rows[0]), int(rows[-1]) + 1)[:: check.rows.step]
        flags = np.unpackbits(bits & np.frombuffer(check.bits, np.uint8), axis=1, bitorder="little")
        if flags.any():
            row, column = np.argwhere(flags)[0].tolist()
            return int(rows[row]), column
    raise AssertionError("the window is finite")
