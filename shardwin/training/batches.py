"""The rest of an epoch as one worker of one rank sees it: which batches are its own."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.errors import ShardwinError
from shardwin.plan.memory import Layout
from shardwin.plan.orders.base import Order
from shardwin.plan.orders.choice import make_order, segment_for
from shardwin.plan.orders.epoch import Epoch, EpochSegment
from shardwin.plan.planner import Planner
from shardwin.plan.settings import ShuffleChoice, describe_shuffle, shuffle_named
from shardwin.training.state import Position
from shardwin.util.arithmetic import Ints


@dataclass(frozen=True)
class WorkerId:
    """One DataLoader worker of one rank.

    `number` counts from the worker whose batch the DataLoader takes first. A rank without workers is one.
    """

    rank: int
    ranks: int
    number: int = 0
    workers: int = 1


@dataclass(frozen=True)
class Bundle:
    """Batches that are gathered in one go: ranges of the order's positions, and where the batches are cut apart.

    A sampler gives the `draws` themselves in place of the ranges, and may mark `resets`.
    """

    spans: list[tuple[int, int]]
    cuts: list[int]
    draws: Ints | None = None
    resets: NDArray[np.bool_] | None = None


class WorkerBatches:
    """The batches of one worker.

    `numbers` are its own, among the `total` that the rank has in the last of `segments`.

    It is cheap to make, since it needs the epoch's counts and not its order.
    """

    def __init__(self, planner: Planner, position: Position, worker: WorkerId) -> None:
        self.planner = planner
        self.position = position
        self.worker = worker
        self.shuffle = shuffle_at(planner, position, worker.workers)
        self.layout = layout_at(planner, position, worker.workers)
        self.segments = position.continued_in(
            segment_for(planner.settings, self.shuffle, self.layout, worker.ranks, worker.workers)
        )
        *earlier, self.segment = self.segments
        self.total = self._count(earlier)
        self.numbers = range(self.segment.done + worker.number, self.total, worker.workers)
        self.sequence = self.numbers.start % self.segment.workers
        """Which of the rank's sequences of windows these batches are cut from."""

    @property
    def busy_workers(self) -> int:
        return min(self.worker.workers, self.total - self.segment.done)

    def facts(self) -> dict[str, Any]:
        """Return what all ranks must have alike in this pass, besides the identity of their datasets."""
        segment = self.segment
        facts: dict[str, Any] = {"batch_size": segment.batch_size, "drop_last": segment.drop_last}
        if self.planner.settings.shuffle:
            facts |= {"epoch": self.position.epoch, "the count of batches done": self.position.progress[1:]}
        if segment.order not in ("global", "sequential"):
            facts["the order that memory and num_workers give"] = (
                f"{segment.workers} x {segment.lanes} lanes of {self.layout.group_chunks} chunks"
            )
        return facts

    def after(self, number: int) -> Position:
        """Return where training is once it has this batch."""
        if number + 1 >= self.total:
            return self.position.next_epoch()
        segments = (*self.segments[:-1], replace(self.segment, done=number + 1))
        order = describe_shuffle(self.shuffle)
        return replace(self.position, group_chunks=self.layout.group_chunks, segments=segments, order=order)

    def span(self, number: int) -> tuple[int, int]:
        """Return a batch's positions in the order."""
        start = self._shares.worker_start(self.worker.rank, self.segment.workers, self.sequence, number)
        return start, start + self.size(number)

    def size(self, number: int) -> int:
        if number < self.total - 2:  # Only the last two can be short.
            return self.segment.batch_size
        rank = self.worker.rank
        return self._shares.batch_start(rank, number + 1) - self._shares.batch_start(rank, number)

    def order(self, epoch: Epoch, first: int) -> Order:
        """Return the order of its draws from batch number `first` on."""
        return make_order(epoch, self.segments, self.worker.rank, self.sequence, self.span(first)[0])

    def bundles(self, first: int, sizes: Iterable[int]) -> Iterator[Bundle]:
        """Yield its batches from number `first` on, with as many in each bundle as `sizes` say."""
        left = self.numbers[self.numbers.index(first) :]
        for size in sizes:
            if not left:
                return
            numbers, left = left[:size], left[size:]
            cuts = [0, *accumulate(map(self.size, numbers))]
            if self.segment.workers == self.worker.workers:  # No other worker's batches lie between them.
                start = self.span(numbers[0])[0]
                yield Bundle([(start, start + cuts[-1])], cuts)
            else:
                yield Bundle([self.span(number) for number in numbers], cuts)

    def _count(self, earlier: Sequence[EpochSegment]) -> int:
        """Return the rank's batches in the segment that follows the `earlier` ones."""
        self._shares = self.segment.shares(windows_left(self.planner, earlier))
        if self.planner.settings.shuffle:
            self._shares.require_even(f" that are left of epoch {self.position.epoch}" if earlier else "")
        return self._shares.batches(self.worker.rank)


def shuffle_at(planner: Planner, position: Position, workers: int) -> ShuffleChoice:
    """Return the order of the position's epoch."""
    return planner.fitted_shuffle(workers) if position.order is None else shuffle_named(position.order)


def layout_at(planner: Planner, position: Position, workers: int) -> Layout:
    try:
        return planner.layout(workers, position.group_chunks, shuffle_at(planner, position, workers))
    except ShardwinError as error:
        if position.group_chunks in (None, planner.census.groups.chunks):
            raise
        raise ShardwinError(
            f"Epoch {position.epoch} must be finished in the groups of {position.group_chunks} chunks that it "
            f"began with, and for those {error}"
        ) from error


def windows_left(planner: Planner, segments: Sequence[EpochSegment]) -> int:
    """Return how many windows of an epoch these segments have left, over all ranks."""
    left = planner.windows
    for segment in segments:
        shares = segment.shares(left)
        if segment.done >= shares.batches(0):
            raise ShardwinError("The state counts more batches than its epoch has. Pass it unchanged.")
        left -= shares.taken(segment.done)
    return left
