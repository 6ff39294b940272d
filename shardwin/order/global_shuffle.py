"""`shuffle=True`: one permutation of all draws of the epoch, with no list of them."""

from dataclasses import dataclass

import numpy as np

from shardwin.arithmetic import Ints, key_of
from shardwin.order.base import SingleDraws
from shardwin.order.bijection import Bijection
from shardwin.order.epoch import Epoch, EpochSegment


@dataclass(frozen=True)
class Tail:
    """The epoch's sequence without the first `taken` draws."""

    epoch: Epoch
    taken: int = 0

    @property
    def total(self) -> int:
        return int(self.epoch.first_draws[-1]) - self.taken


class GlobalShuffle(SingleDraws):
    """Ranks take turns draw by draw, and a rank's workers batch by batch. So every segment goes on with the last."""

    def __init__(self, left: Tail, segment: EpochSegment, rank: int, worker: int, position: int) -> None:
        epoch = left.epoch
        assert epoch.key is not None
        shares = segment.shares(left.total)
        batches = shares.batches(rank)
        super().__init__(epoch, position, shares.worker_start(rank, segment.workers, worker, batches))
        self.groups = np.flatnonzero(np.diff(epoch.first_draws))
        self._bijection = Bijection(key_of("global", epoch.key), left.total + left.taken)
        self._segment = segment
        self._worker = worker
        self._first = left.taken + rank
        self._last_batch = batches - 1
        self._last_start = shares.batch_start(rank, batches - 1)

    def draws(self, start: int, count: int) -> Ints:
        segment = self._segment
        indexes = np.arange(start, min(start + count, self.length))
        if segment.workers > 1:
            own, inside = np.divmod(indexes, segment.batch_size)
            batches = own * segment.workers + self._worker
            indexes = inside + np.where(
                batches == self._last_batch, self._last_start, batches * segment.batch_size
            )
        return self._bijection(self._first + indexes * segment.ranks)

    @staticmethod
    def left_after(left: Tail, segment: EpochSegment) -> Tail:
        return Tail(left.epoch, left.taken + segment.shares(left.total).taken(segment.done))
