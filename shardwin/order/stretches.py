"""Stretches of a timetable's line: what is left of an epoch, or one worker's share of that."""

from functools import cached_property

import numpy as np

from shardwin.arithmetic import Ints, offsets
from shardwin.order.timetable import LineVisits, Timetable


class Stretches:
    """Some ranges of a timetable's line.

    `table` has a column for each: its start and stop on the line, and the numbers of its first and last visit.

    Laid end to end they have `total` draws, in `visit_count` visits. A visit at an edge counts with what is inside.
    """

    def __init__(self, timetable: Timetable, table: Ints | None = None, segments: int = 0) -> None:
        self.timetable = timetable
        self.segments = segments
        """How many segments of the epoch came before."""
        whole = [[0], [timetable.length], [0], [timetable.count - 1]]
        self.table = np.array(whole) if table is None else table[:, table[1] > table[0]]
        self._positions = offsets(self.table[1] - self.table[0])
        self.total = int(self._positions[-1])

    @cached_property
    def _visits(self) -> Ints:
        return offsets(self.table[3] + 1 - self.table[2])

    @property
    def visit_count(self) -> int:
        return int(self._visits[-1])

    def between(self, start: int, stop: int) -> "Stretches":
        """Return the ranges that hold this set's draws from number `start` to `stop`."""
        if start >= stop:
            return Stretches(self.timetable, self.table[:, :0], self.segments)
        first, begin = self._locate(start)
        last, end = self._locate(stop - 1)
        table = self.table[:, first : last + 1].copy()
        # Asked in this order, the timetable is left with the slab that will be needed first.
        if stop < self._positions[last + 1]:
            table[[1, 3], -1] = end + 1, self.timetable.visit_at(end)
        if start > self._positions[first]:
            table[[0, 2], 0] = begin, self.timetable.visit_at(begin)
        return Stretches(self.timetable, table, self.segments)

    def visit_at(self, position: int) -> int:
        """Return the number of the visit that holds the draw at `position`. Both count within these ranges."""
        stretch, on_line = self._locate(position)
        return int(self._visits[stretch] - self.table[2, stretch]) + self.timetable.visit_at(on_line)

    def visits(self, first: int, stop: int) -> tuple[LineVisits, Ints, Ints]:
        """Return the visits from number `first` to `stop`, their numbers on the whole line, and the draws before each."""
        numbers = np.arange(max(first, 0), min(stop, self.visit_count))
        stretch = np.searchsorted(self._visits, numbers, "right") - 1
        begin, end, first_visit, _ = self.table[:, stretch]
        on_line = first_visit + numbers - self._visits[stretch]
        whole = self.timetable.take(on_line)
        starts = np.maximum(whole.starts, begin)
        sizes = np.minimum(whole.starts + whole.sizes, end) - starts
        inside = LineVisits(whole.sites, whole.lows + starts - whole.starts, sizes, starts)
        return inside, on_line, self._positions[stretch] + starts - begin

    def _locate(self, position: int) -> tuple[int, int]:
        """Return the range that holds the draw at `position`, and that draw's position on the whole line."""
        stretch = int(np.searchsorted(self._positions, position, "right")) - 1
        return stretch, int(self.table[0, stretch] + position - self._positions[stretch])
