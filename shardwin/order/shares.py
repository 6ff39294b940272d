"""How an epoch's windows are divided among ranks, batches and workers.

Every rank gets the same number of batches, and none is empty. With 9 windows, 2 ranks and batches of 4, the ranks have
5 and 4 windows. Batches of 4 + 1 and of 4 would leave the second rank waiting, so they are 2 + 3 and 2 + 2.
"""

from dataclasses import dataclass

import numpy as np

from shardwin.arithmetic import Ints
from shardwin.errors import ShardwinError


@dataclass(frozen=True)
class Shares:
    """Batch j starts at the same place in every rank's windows. Worker w of n makes batches w, w + n, ..."""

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
