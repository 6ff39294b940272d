"""`shuffle=True`: one permutation of all draws of the epoch, with no list of them.

A pseudo-random permutation of any size, in which any index can be looked up without a list.

It is a Feistel network with cycle walking. To permute 10 numbers, take the smallest square that holds them, 4 x 4, so
that index 6 is row 1, column 2. Each round adds a hash of the row to the column, modulo 4, and swaps the two. Every
round can be undone, so the result is a permutation of 0 to 15. If it is 10 or more, it goes through the network again,
until it is below 10.
"""

import math
from dataclasses import dataclass

import numpy as np

from shardwin.native import kernels
from shardwin.plan.orders.base import SingleDraws
from shardwin.plan.orders.epoch import Epoch, EpochSegment
from shardwin.util.arithmetic import Ints, hashed, key_of

LISTED_SIZE = 2**12
"""Up to this size the permutation is a sorted list of hashes. A Feistel network shows patterns on few indexes."""

_ROUNDS = 8


class Bijection:
    """The permutation of range(size) that `key` picks."""

    def __init__(self, key: int, size: int) -> None:
        self._size = size
        self._listed = hashed(key, np.arange(size)).argsort() if size <= LISTED_SIZE else None
        self._keys = np.array([key_of(key, number) for number in range(_ROUNDS)], np.uint64)
        self._side = math.isqrt(max(size - 1, 0)) + 1

    def __call__(self, indexes: Ints) -> Ints:
        if self._listed is not None:
            return self._listed[indexes]
        if kernels.engine:
            moved = indexes.astype(np.int64)
            kernels.engine.permute(moved, self._keys, self._side, self._size)
            return moved
        moved = self._mix(indexes)
        # The square is a little too large. What lands beyond the end is mixed again, until it is back inside.
        while len(beyond := np.flatnonzero(moved >= self._size)):
            moved[beyond] = self._mix(moved[beyond])
        return moved

    def _mix(self, indexes: Ints) -> Ints:
        """Apply one pass of a Feistel network, which treats each index as a row and a column of a square.

        Each round shifts every row by a pseudo-random amount, and then swaps rows and columns.
        """
        side = self._side
        rows, columns = np.divmod(indexes, side)
        for key in self._keys.tolist():
            shifted = (hashed(key, rows) % np.uint64(side)).view(np.int64) + columns
            columns = rows
            rows = np.where(shifted < side, shifted, shifted - side)
        return np.asarray(rows * side + columns)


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
