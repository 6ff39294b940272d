"""A random permutation of any size, of which any place can be looked up without a list."""

import math

import numpy as np

from shardwin import kernels
from shardwin.arithmetic import Ints, hashed, key_of

LISTED_SIZE = 2**12
"""Up to this size the permutation is a sorted list of hashes. A Feistel network shows patterns on few places."""

_ROUNDS = 8


class Bijection:
    """The permutation of range(size) that `key` picks."""

    def __init__(self, key: int, size: int) -> None:
        self._size = size
        self._listed = hashed(key, np.arange(size)).argsort() if size <= LISTED_SIZE else None
        self._keys = np.array([key_of(key, number) for number in range(_ROUNDS)], np.uint64)
        self._side = math.isqrt(max(size - 1, 0)) + 1

    def __call__(self, places: Ints) -> Ints:
        if self._listed is not None:
            return self._listed[places]
        if kernels.engine:
            moved = places.astype(np.int64)
            kernels.engine.permute(moved, self._keys, self._side, self._size)
            return moved
        moved = self._mix(places)
        # The square is a little too large. What lands beyond the end is mixed again, until it is back inside.
        while len(beyond := np.flatnonzero(moved >= self._size)):
            moved[beyond] = self._mix(moved[beyond])
        return moved

    def _mix(self, places: Ints) -> Ints:
        """A Feistel network on a square: each round shifts every row by a random amount, and then turns it."""
        side = self._side
        rows, columns = np.divmod(places, side)
        for key in self._keys.tolist():
            shifted = (hashed(key, rows) % np.uint64(side)).view(np.int64) + columns
            columns = rows
            rows = np.where(shifted < side, shifted, shifted - side)
        return np.asarray(rows * side + columns)
