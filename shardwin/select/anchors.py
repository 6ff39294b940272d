"""Where windows can be, as runs of anchor rows. No list of all windows is ever made.

A window's *anchor* is the row that gives it its class, or else its last row. In a series of 10 rows, windows of 4 rows
with a stride of 2 have the anchors 3, 5, 7 and 9: one run, with first 3 and count 4.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from shardwin.arithmetic import Ints, hashed, offsets, owners, ranges

RUNS_AT_ONCE = 2**13


@dataclass(frozen=True)
class Anchors:
    """Run i is `counts[i]` corpus rows, `stride` apart, from `firsts[i]` on. Runs rise, and none is empty.

    Anchors are *numbered* from 0 in corpus order. Where windows may be padded, `floors` has the corpus row at which
    the real rows of each run begin. Where the grid moves, each run may lie up to `slack` rows later.
    """

    firsts: Ints
    counts: Ints
    stride: int
    floors: Ints | None = None
    slack: Ints | None = None

    @cached_property
    def numbers(self) -> Ints:
        """The number of each run's first anchor, and then the total."""
        return offsets(self.counts)

    @property
    def total(self) -> int:
        return int(self.numbers[-1])

    def slabs(self) -> Iterator[tuple[slice, Ints, Ints]]:
        """Yield the runs in slabs, with the first and the last row that each run may take, to keep temporary arrays
        small.
        """
        for start in range(0, len(self.firsts), RUNS_AT_ONCE):
            runs = slice(start, start + RUNS_AT_ONCE)
            lasts = self.firsts[runs] + (self.counts[runs] - 1) * self.stride
            yield runs, self.firsts[runs], lasts if self.slack is None else lasts + self.slack[runs]

    def shifted(self, key: int) -> "Anchors":
        """Return the anchors with each run moved by a random number of rows within its slack."""
        if self.slack is None:
            return self
        shifts = (hashed(key, self.firsts) >> np.uint64(1)).view(np.int64) % (self.slack + 1)
        return replace(self, firsts=self.firsts + shifts, slack=None)

    def alone(self, row: int) -> "Anchors | None":
        """Return only the anchor at `row`, or None if there is none there after any shift."""
        rows = np.array([row])
        run = self.run_at(rows)
        steps, rest = divmod(row - int(self.firsts[run[0]]), self.stride)
        beyond = max(steps - int(self.counts[run[0]]) + 1, 0) * self.stride
        if steps < 0 or rest + beyond > (0 if self.slack is None else self.slack[run[0]]):
            return None
        return Anchors(
            rows, np.ones_like(rows), self.stride, None if self.floors is None else self.floors[run]
        )

    def run_at(self, rows: Ints) -> Ints:
        """Return the last run that begins at or before each row."""
        return np.maximum(np.searchsorted(self.firsts, rows, "right") - 1, 0)

    def before(self, rows: Ints) -> Ints:
        """Return how many anchors lie before each row."""
        if not self.total:
            return np.zeros_like(rows)
        run = self.run_at(rows)
        inside: Ints = np.clip(-((self.firsts[run] - rows) // self.stride), 0, self.counts[run])
        return self.numbers[run] + inside

    def run_of(self, numbers: Ints) -> Ints:
        return np.searchsorted(self.numbers, numbers, "right") - 1

    def within(self, starts: Ints, stops: Ints) -> tuple["Anchors", Ints, Ints]:
        """Return the anchors in some rising ranges of rows, how many each range has, and the range of each run."""
        low = self.before(starts)
        high = self.before(stops)
        first = self.run_of(low)
        run_counts = np.where(high > low, self.run_of(high - 1) - first + 1, 0)
        runs = ranges(first, run_counts)
        own = owners(run_counts)
        begin = np.maximum(self.numbers[runs], low[own])
        end = np.minimum(self.numbers[runs + 1], high[own])
        floors = None if self.floors is None else self.floors[runs]
        return Anchors(self.rows(begin, runs), end - begin, self.stride, floors), high - low, own

    def rows(self, numbers: Ints, runs: Ints | None = None) -> Ints:
        runs = self.run_of(numbers) if runs is None else runs
        return self.firsts[runs] + (numbers - self.numbers[runs]) * self.stride
