"""`Shuffle(per_visit=k)`: each group is read again and again through the epoch, for a few windows each time.

Each worker takes one share of the timetable's line, and mixes its visits in the buffer as in a sliding window. Time
goes in *steps*. At each step one *block* of visits opens and the oldest block ends, and a visit's windows are spread
over the steps for which it is open. With 8 lanes there are 2 steps and blocks of 4 visits: visits 0 to 3 give half of
their windows in step 0, and the rest in step 1, mixed with the first half of visits 4 to 7. So what comes at any
position follows from the visits around it alone.
"""

import bisect
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from shardwin.plan.orders.base import Order, Visits
from shardwin.plan.orders.epoch import EpochSegment
from shardwin.plan.orders.timetable import MOMENTS, LineVisits, Stretches, items_before, moments
from shardwin.util.arithmetic import Ints, key_of, offsets, owners, ranges

_OPEN_STEPS = 16


@dataclass(frozen=True)
class _OpenVisits:
    """Some whole blocks: `visits` from number `first` on, the step at which each opens, and the draws before them."""

    first: int
    visits: LineVisits
    on_line: Ints
    opens: Ints
    before: int


class Revisits(Order):
    """The order of `Shuffle(per_visit=k)`, which mixes up to `segment.lanes` visits at a time."""

    def __init__(self, left: Stretches, segment: EpochSegment, rank: int, worker: int, position: int) -> None:
        sequence = rank * segment.workers + worker
        bounds = offsets(segment.shares(left.total).worker_windows(segment.workers))
        self._own = left.between(int(bounds[sequence]), int(bounds[sequence + 1]))
        self._timetable = left.timetable
        self._key = key_of("steps", left.timetable.key, left.segments)
        # A power of two, so that steps divide a visit's time evenly; and so few that whole blocks use most lanes.
        self._steps = min(_OPEN_STEPS, 1 << max(segment.lanes // 4, 1).bit_length() - 1)
        self._block = segment.lanes // self._steps
        self._position = position
        self.groups = np.flatnonzero(np.bincount(left.timetable.groups))
        self.open_visits = self._steps * self._block
        self.largest_visit = left.timetable.largest_visit

    def visits(self, first: int, count: int) -> Visits:
        first += self._first_visit
        visits = self._own.visits(first, first + count)[0]

        def draws_of(which: Ints | slice) -> Ints:
            sizes = visits.sizes[which]
            return self._timetable.draws(
                np.repeat(visits.sites[which], sizes), ranges(visits.lows[which], sizes)
            )

        return Visits(
            self._timetable.groups[visits.sites],
            visits.sizes,
            partial(self._ends, first, len(visits.sizes)),
            draws_of,
        )

    def windows(self, start: int, count: int) -> tuple[Ints, Ints]:
        blocks, visits, turns = self._windows(start, count)
        return blocks.first - self._first_visit + visits, turns

    def draws(self, start: int, count: int) -> Ints:
        blocks, visits, turns = self._windows(start, count)
        return self._timetable.draws(blocks.visits.sites[visits], blocks.visits.lows[visits] + turns)

    @staticmethod
    def left_after(left: Stretches, segment: EpochSegment) -> Stretches:
        shares = segment.shares(left.total)
        tables = []
        for rank, worker in np.ndindex(segment.ranks, segment.workers):
            position = shares.worker_start(rank, segment.workers, worker, segment.done)
            tables += Revisits(left, segment, rank, worker, position)._rest()
        dropped = left.between(int(shares.worker_windows(segment.workers).sum()), left.total)
        return Stretches(left.timetable, np.hstack([*tables, dropped.table]), left.segments + 1)

    @cached_property
    def _first_visit(self) -> int:
        """The first that is still open where this order starts, which it numbers 0."""
        return max(self._step_at(self._position)[1] - self._steps + 1, 0) * self._block

    def _rest(self) -> list[Ints]:
        """Return the stretches that come at its position or later: the ends of the open visits, and all after them."""
        if self._position >= self._own.total:
            return []
        blocks, step = self._step_at(self._position)
        visits = blocks.visits
        given = self._given(blocks, step)
        in_step = self._in_steps(blocks, step, step + 1)[0][
            : self._position - self._drawn_before(blocks, step)
        ]
        given += np.bincount(in_step, minlength=len(given))
        ends = np.stack([visits.starts + given, visits.starts + visits.sizes, blocks.on_line, blocks.on_line])
        return [ends, self._own.between(blocks.before + int(visits.sizes.sum()), self._own.total).table]

    def _windows(self, start: int, count: int) -> tuple[_OpenVisits, Ints, Ints]:
        more = count // (self._block * self.largest_visit)
        blocks, step = self._step_at(start, more)
        visits, turns = self._in_steps(blocks, step, step + 1 + more)
        skipped = start - self._drawn_before(blocks, step)
        return blocks, visits[skipped:], turns[skipped:]

    def _step_at(self, position: int, more: int = 0) -> tuple[_OpenVisits, int]:
        """Return the step that holds a position, with the blocks that are open in it and in `more` steps after it."""
        # The draw at this position of the line is in an open visit or a later one, and has come when that one ends.
        earliest = self._own.visit_at(position) // self._block
        blocks = self._blocks(earliest - self._steps, earliest + self._steps + more)
        steps = range(earliest + 1, earliest + self._steps)
        return blocks, earliest + bisect.bisect_right(
            steps, position, key=lambda s: self._drawn_before(blocks, s)
        )

    def _blocks(self, first: int, stop: int) -> _OpenVisits:
        first = max(first, 0) * self._block
        visits, on_line, before = self._own.visits(first, stop * self._block)
        return _OpenVisits(
            first, visits, on_line, (first + np.arange(len(on_line))) // self._block, int(before[0])
        )

    def _ends(self, first: int, count: int) -> Ints:
        """Return the position by which each of some visits has ended, together with its block."""
        numbers, repeats = np.unique((first + np.arange(count)) // self._block, return_counts=True)
        blocks = self._blocks(int(numbers[0]), int(numbers[-1]) + self._steps)
        return np.repeat(
            [self._drawn_before(blocks, number + self._steps) for number in numbers.tolist()], repeats
        )

    def _given(self, blocks: _OpenVisits, step: int) -> Ints:
        """Return how many windows each visit has given before a step."""
        moment = np.clip(step - blocks.opens, 0, self._steps) * (MOMENTS // self._steps)
        return items_before(self._key, blocks.visits.starts, moment, blocks.visits.sizes)

    def _drawn_before(self, blocks: _OpenVisits, step: int) -> int:
        return blocks.before + int(self._given(blocks, step).sum())

    def _in_steps(self, blocks: _OpenVisits, first: int, stop: int) -> tuple[Ints, Ints]:
        """Return the windows of these steps in their order: each one's index among the blocks' visits, and its turn."""
        given = self._given(blocks, first)
        counts = self._given(blocks, stop) - given
        visits = owners(counts)
        turns = ranges(given, counts)
        when = moments(self._key, blocks.visits.starts[visits], turns, blocks.visits.sizes[visits])
        order = (when + (blocks.opens[visits] - first) * (MOMENTS // self._steps)).argsort(kind="stable")
        return visits[order], turns[order]
