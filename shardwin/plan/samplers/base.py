"""The interface of every sampler, and how whole batches are dealt to ranks.

A dataset with a sampler has no balance, so its draws are its usable windows, numbered in corpus order. Those numbers
are also the row numbers of `WindowDataset.windows()`. A sampler only says which draws each batch has. The engine then
locates and reads them as it does those of a permutation.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwin.errors import ShardwinError
from shardwin.io.tasks import Runner
from shardwin.plan.census import Census
from shardwin.plan.orders.epoch import EpochSegment
from shardwin.util.arithmetic import Ints


class SampledBatch(NamedTuple):
    """The draws of one batch. `resets` marks where a stream starts anew, and `digest` is that of the state after it."""

    draws: Ints
    resets: NDArray[np.bool_] | None = None
    digest: int = 0


@dataclass(frozen=True)
class Request:
    """Asks for the batches that `rank` has left of an epoch, in the last of its `segments`.

    `key` comes from the seed and the epoch's number. `digest` is of what the segments have taken. `in_worker` says
    that other processes of the same rank ask too.
    """

    epoch: int
    key: int
    shuffled: bool
    segments: Sequence[EpochSegment]
    rank: int
    digest: int = 0
    in_worker: bool = False


class Sampling(ABC):
    """A sampler that has been applied to the windows of one census."""

    largest_batch: int | None = None
    """The windows that a batch should have room for, if the sampler and not `batch_size` decides that."""

    table_bytes: int = 0
    """What it keeps in memory."""

    @abstractmethod
    def count(self, request: Request) -> int:
        """Return the batches that the rank has in the last segment, those that are done included."""

    @abstractmethod
    def batches(self, request: Request) -> Iterator[SampledBatch]:
        """Yield the rank's batches that are not done."""

    def verify(self, request: Request) -> None:  # noqa: B027
        """Raise unless the batches that are done would come again as they did."""


class WindowSampler(ABC):
    """The `sampler` of a dataset. Its repr is part of a state's identity."""

    _follows_offset = True
    """Whether its windows move with offset="random", as the dataset's own do."""

    @abstractmethod
    def _apply(self, census: Census, runner: Runner, memory: int) -> Sampling:
        """Return the sampler on these windows. It may take `memory` bytes."""


@dataclass(frozen=True)
class BatchTurns:
    """The turns that `ranks` take at the batches from `first` to `stop`: each gets every n-th.

    A batch that a sampler has made is never split. So where ranks must get equally many, `skipped` batches are left
    out, from number `gap` on. The gap moves with the epoch, so that a sampler with a fixed order loses none for good.
    """

    first: int
    stop: int
    ranks: int
    gap: int
    skipped: int

    @classmethod
    def of(cls, batches: int, request: Request) -> "BatchTurns":
        """Return the turns in the last segment of an epoch that has so many batches in all."""
        first = 0
        for segment in request.segments:
            left = max(batches - first, 0)
            skipped = left % segment.ranks if request.shuffled or segment.drop_last else 0
            if skipped == batches and not segment.drop_last:
                raise ShardwinError(
                    f"The sampler has {batches:,} batches, too few for {segment.ranks} ranks. Give it more, or use "
                    "fewer ranks."
                )
            moved = request.epoch * skipped % (left - skipped + 1) if request.shuffled else 0
            turns = cls(first, first + left, segment.ranks, first + left - skipped - moved, skipped)
            first = turns.taken(segment.done)
        return turns

    def count(self, rank: int) -> int:
        return len(range(self.first + rank, self.stop - self.skipped, self.ranks))

    def batch(self, rank: int, turn: int) -> int:
        """Return the number of the batch that a rank gets at a turn."""
        number = self.first + turn * self.ranks + rank
        return number + self.skipped * (number >= self.gap)

    def taken(self, turns: int) -> int:
        """Return the number of the batch that follows the last one of so many turns of all ranks."""
        return min(self.batch(self.ranks - 1, turns - 1) + 1, self.stop) if turns else self.first
