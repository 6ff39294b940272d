"""The classes of the windows in one stretch of a part, from its rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.arithmetic import Ints
from shardwin.parts.bulk import PartRows
from shardwin.parts.snapshot import Part
from shardwin.select import sliding
from shardwin.select.geometry import Rows
from shardwin.select.groups import NO_LABEL
from shardwin.select.row_classes import BinClasses, LabelClasses
from shardwin.select.rule import FiniteCheck, WindowRule
from shardwin.store.schema import NONFINITE
from shardwin.store.shards import ReadCost

Figure = Callable[[NDArray[Any], Rows], NDArray[Any]]

_OF_ALL_ROWS: dict[str | None, Figure] = {"max": sliding.highest, "majority": sliding.commonest}


def label_rows(rule: WindowRule, part: Part, first: int, last: int, at_anchor: bool) -> Iterator[PartRows]:
    """The labels that decide the classes of the windows that start at the part rows from `first` to `last`."""
    for each in rule.row_classes:
        if isinstance(each, LabelClasses):
            rows = Rows(rule.geometry.anchor) if at_anchor else each.rows
            yield PartRows(part, each.field, max(first + rows.first, 0), last + rows.last + 1)


@dataclass(frozen=True)
class Scan:
    """Windows that start at some `places` of the part rows from `first` to `last`.

    `padded` lists the runs of windows that begin with padding: which they are, and the place of their first real row.
    """

    rule: WindowRule
    part: Part
    first: int
    last: int
    places: Ints | slice
    padded: Sequence[tuple[slice, int]]
    cost: ReadCost

    def classes(self, labels: Iterator[NDArray[Any]], at_anchor: bool) -> NDArray[Any]:
        """It takes the `label_rows` from `labels`. With `at_anchor` each class is that of the anchor's own row."""
        found = []
        for each in self.rule.row_classes:
            rows = Rows(self.rule.geometry.anchor) if at_anchor else each.rows
            if isinstance(each, BinClasses):
                start = self.first + rows.first
                bins = each.read(self.rule.schema, self.part, start, self.last + rows.last + 1, self.cost)
                found.append(bins[self.places])
            elif each.rule and not at_anchor:
                found.append(self._sliding(_OF_ALL_ROWS[each.rule], next(labels), rows, NO_LABEL))
            else:
                found.append(next(labels)[self.places])
        weights = [each.weight for each in self.rule.row_classes]
        return found[0] if weights == [1] else combined(found, weights)

    def spoilt(self, check: FiniteCheck) -> NDArray[np.bool_]:
        """Which windows hold a value that is not finite."""
        rows = check.rows
        bits = self.part.read(
            NONFINITE, max(self.first + rows.first, 0), self.last + rows.last + 1, self.cost
        )
        flags = np.any(bits & np.frombuffer(check.bits, np.uint8), axis=1)
        return self._sliding(sliding.counts, flags, rows, False) > 0

    def _sliding(self, figure: Figure, values: Any, rows: Rows, blank: int) -> NDArray[Any]:
        """A figure of each window's `rows`, in which padding counts as `blank`."""
        if (before_part := -self.first - rows.first) > 0:
            values = np.concatenate([np.full(before_part, blank, values.dtype), values])
        found = figure(values, rows)[self.places]
        for which, floor in self.padded:
            assert not isinstance(self.places, slice)
            places = self.places[which]
            own = values[places[0] : places[-1] + rows.last + 1 - rows.first].copy()
            own[: max(floor - places[0] - rows.first, 0)] = blank
            found[which] = figure(own, rows)[places - places[0]]
        return found


def combined(classes: Sequence[NDArray[Any]], weights: Sequence[int]) -> Ints:
    """One class from several. Where any is negative, it is the least of them."""
    table = np.array(classes, np.int64)
    least = table.min(axis=0)
    found: Ints = np.where(least < 0, least, np.dot(weights, table))
    return found
