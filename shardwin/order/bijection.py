"""A pseudo-random permutation of any size, in which any index can be looked up without a list.

It is a Feistel network with cycle walking. To permute 10 numbers, take the smallest square that holds them, 4 x 4, so
that index 6 is row 1, column 2. Each round adds a hash of the row to the column, modulo 4, and swaps the two. Every
round can be undone, so the result is a permutation of 0 to 15. If it is 10 or more, it goes through the network again,
until it is below 10.
"""

import math

import numpy as np

from shardwin import kernels
from shardwin.arithmetic import Ints, hashed, key_of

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
