"""The rest of an epoch as one worker of one rank sees it: which batches are its own."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from shardwin.errors import ShardwinError
from shardwin.order.epoch import EpochPlan, Leg
from shardwin.order.layout import Budget
from shardwin.order.shares import Shares
from shardwin.planner import Planner
from shardwin.resume.state import Cursor
from shardwin.select.census import Census
from shardwin.tasks.runner import Runner


@dataclass(frozen=True)
class Seat:
    """`worker` counts from the one whose batch the DataLoader takes first."""

    rank: int
    ranks: int
    worker: int = 0
    workers: int = 1


def budget_for(planner: Planner, cursor: Cursor, workers: int) -> Budget:
    try:
        return planner.budget(workers, cursor.group_chunks)
    except ShardwinError as error:
        if cursor.group_chunks in (None, planner.census.groups.chunks):
            raise
        raise ShardwinError(
            f"Epoch {cursor.epoch} must be finished in the groups of {cursor.group_chunks} chunks that it "
            f"began with, and for those {error}"
        ) from error


def windows_left(planner: Planner, legs: tuple[Leg, ...]) -> int:
    """Of an epoch, over all ranks."""
    left = planner.windows
    for leg in legs:
        shares = Shares(left, leg.ranks, leg.batch_size, leg.drop_last)
        if leg.done >= shares.batches(0):
            raise ShardwinError("The state counts more batches than its epoch has. Pass it unchanged.")
        left -= sum(shares.batch_start(rank, leg.done) for rank in range(leg.ranks))
    return left


class Course:
    """Cheap to make: it needs the epoch's counts, and not its plan."""

    def __init__(self, planner: Planner, cursor: Cursor, seat: Seat) -> None:
        self.planner, self.cursor, self.seat = planner, cursor, seat
        self.budget = budget_for(planner, cursor, seat.workers)
        self.earlier, self.leg = cursor.join(planner.leg(self.budget, seat.ranks, seat.workers))
        left = windows_left(planner, self.earlier)
        self.shares = Shares(left, seat.ranks, self.leg.batch_size, self.leg.drop_last)
        if planner.settings.shuffle:
            self.shares.require_even(f" that are left of epoch {cursor.epoch}" if self.earlier else "")
        self.total = self.shares.batches(seat.rank)
        self.batches = range(self.leg.done + seat.worker, self.total, seat.workers)

    @property
    def busy_workers(self) -> int:
        return min(self.seat.workers, self.total - self.leg.done)

    @cached_property
    def stream(self) -> int:
        """Which of the leg's streams in this rank these batches are cut from."""
        return self.batches.start % self.leg.workers

    def after(self, batch: int) -> Cursor:
        if batch + 1 >= self.total:
            return self.cursor.next_epoch()
        return self.cursor.after(self.budget.group_chunks, self.leg, batch + 1)

    def plan(self, runner: Runner) -> tuple[Census, EpochPlan]:
        census = self.planner.census_with(self.budget.group_chunks, runner)
        return census, self.planner.epoch(self.cursor.epoch, census, self.earlier)

    def span(self, batch: int) -> tuple[int, int]:
        """A batch's windows in the order of its stream."""
        rank, shares = self.seat.rank, self.shares
        start = shares.worker_start(rank, self.leg.workers, self.stream, batch)
        return start, start + shares.batch_start(rank, batch + 1) - shares.batch_start(rank, batch)

    def size(self, batch: int) -> int:
        if batch < self.total - 2:
            return self.leg.batch_size
        start, stop = self.span(batch)
        return stop - start

    def bundles(self, first: int, size: int) -> Iterator[tuple[list[tuple[int, int]], list[int]]]:
        """From own batch number `first` on, `size` at a time: their spans, joined, and their bounds when cut."""
        full = self.leg.batch_size
        for begin in range(first, len(self.batches), size):
            batches = self.batches[begin : begin + size]
            if batches[-1] < self.total - 2 and self.leg.workers == self.seat.workers:
                start, count = self.span(batches[0])[0], len(batches) * full
                yield [(start, start + count)], list(range(0, count + 1, full))
                continue
            spans, cuts = [self.span(batch) for batch in batches], [0]
            for start, stop in spans:
                cuts.append(cuts[-1] + stop - start)
            yield [(spans[0][0], spans[-1][1])] if self.leg.workers == self.seat.workers else spans, cuts
