"""An epoch's draws, the segments in which it is served, and their division among ranks, batches and workers."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from shardwin.errors import ShardwinError
from shardwin.plan.groups import Groups
from shardwin.plan.thinning import Thinning
from shardwin.util.arithmetic import Ints, offsets, sums_by

OrderName = Literal["sequential", "permutation", "lanes", "global", "revisits"]


# How an epoch's windows are divided among ranks, batches and workers.
#
# Every rank gets the same number of batches, and none is empty. With 9 windows, 2 ranks and batches of 4, ranks have
# 5 and 4 windows. Batches of 4 + 1 and of 4 would leave the second rank waiting, so they are 2 + 3 and 2 + 2.


@dataclass(frozen=True)
class Shares:
    """Batch j starts at the same index in every rank's windows. Worker w of n makes batches w, w + n, ..."""

    windows: int
    ranks: int
    batch_size: int
    drop_last: bool

    @property
    def even(self) -> bool:
        """Whether every rank can have the same number of batches, none of them empty."""
        return self.windows // self.ranks >= self._most

    def require_even(self, which: str = "") -> None:
        if not self.even:
            raise ShardwinError(
                f"{self.windows:,} windows{which} cannot give {self.ranks} ranks the same number of batches "
                f"of at most {self.batch_size}, and ranks that differ would hang. Pass drop_last=True."
            )

    def rank_windows(self, rank: int) -> int:
        if self.drop_last:
            return self._most * self.batch_size
        return self.windows // self.ranks + (rank < self.windows % self.ranks)

    def rank_start(self, rank: int) -> int:
        """Return the windows of the ranks before."""
        if self.drop_last:
            return rank * self.rank_windows(0)
        return rank * (self.windows // self.ranks) + min(rank, self.windows % self.ranks)

    def batches(self, rank: int) -> int:
        return self._most if self.even else -(-self.rank_windows(rank) // self.batch_size)

    def batch_start(self, rank: int, batch: int) -> int:
        """Return the rank's windows before a batch; all of them from its last batch on."""
        if batch >= self.batches(rank):
            return self.rank_windows(rank)
        start = batch * self.batch_size
        # Some ranks would have nothing left for their last batch, so the one before it gives up half.
        return start - self.batch_size // 2 if self.even and start == self.windows // self.ranks else start

    def worker_start(self, rank: int, workers: int, worker: int, batch: int) -> int:
        """Return the windows in one worker's batches before `batch`."""
        count = self.batches(rank)
        own = range(worker, min(batch, count), workers)
        closing = [j for j in (count - 2, count - 1) if j in own]
        sizes = [self.batch_start(rank, j + 1) - self.batch_start(rank, j) for j in closing]
        return (len(own) - len(closing)) * self.batch_size + sum(sizes)

    def worker_windows(self, workers: int) -> Ints:
        """Return the windows of each worker, rank after rank."""
        ids = np.ndindex(self.ranks, workers)
        return np.array([self.worker_start(rank, workers, worker, self._most) for rank, worker in ids])

    def taken(self, batch: int) -> int:
        """Return the windows of all ranks before a batch."""
        return sum(self.batch_start(rank, batch) for rank in range(self.ranks))

    @property
    def _most(self) -> int:
        step = self.ranks * self.batch_size
        return self.windows // step if self.drop_last else -(-self.windows // step)


class Epoch:
    """Group g has the draws from `first_draws[g]` to `first_draws[g + 1]`. It is the same on every rank.

    `key` comes from the seed and the epoch's number, and is None where nothing is shuffled. `per_visit` is
    that of a `Shuffle`.
    """

    def __init__(
        self, thinning: Thinning, groups: Groups, key: int | None, per_visit: int | None = None
    ) -> None:
        self.thinning = thinning
        self.group_rows = groups.rows
        self.key = key
        self.per_visit = per_visit
        self.first_draws = offsets(sums_by(thinning.cells.groups, thinning.draws, len(groups)))


@dataclass(frozen=True)
class EpochSegment:
    """A stretch of an epoch under one set of settings, of which each rank has `done` batches behind it.

    Each rank has `workers` sequences of windows. Where the DataLoader's workers all follow one, that is 1.
    `lanes` visits are mixed at a time, or with 0 all draws.
    """

    order: OrderName
    ranks: int
    workers: int
    batch_size: int
    drop_last: bool
    lanes: int
    done: int = 0

    def shares(self, draws: int) -> Shares:
        """Return how ranks share the `draws` that were left when this segment began."""
        return Shares(draws, self.ranks, self.batch_size, self.drop_last)
