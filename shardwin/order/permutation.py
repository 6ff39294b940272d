"""`shuffle=True` for a corpus that fits in memory: all draws, sorted by their hashes."""

from collections.abc import Iterator

import numpy as np

from shardwin.arithmetic import Hashes, Ints, hashed, owners, sums_by, unhashed
from shardwin.order.base import Order, Visits
from shardwin.order.epoch import EpochSegment
from shardwin.order.remainder import Remainder, Taken

_SLAB_DRAWS = 2**16
_SLAB_GROUPS = 2**12


class Permutation(Order):
    """Rank r of n takes every n-th draw from number r on. Each draw is a visit of its own."""

    def __init__(self, left: Remainder, segment: EpochSegment, rank: int, worker: int, position: int) -> None:
        assert left.key is not None
        self._key = left.key
        self._first_draws = left.epoch.first_draws
        self._position = position
        count = segment.shares(left.total).rank_windows(rank)
        self._hashes = _sorted_hashes(left, left.key)[rank :: segment.ranks][:count]
        self.groups = np.flatnonzero(left.sizes)

    def draws(self, start: int, count: int) -> Ints:
        return unhashed(self._key, self._hashes[start : start + count])

    def visits(self, first: int, count: int) -> Visits:
        start = self._position + first
        draws = self.draws(start, count)
        groups = np.searchsorted(self._first_draws, draws, "right") - 1
        return Visits(groups, np.ones_like(draws), start + 1 + np.arange(len(draws)), lambda: draws)

    def windows(self, start: int, count: int) -> tuple[Ints, Ints]:
        visits = np.arange(start, min(start + count, len(self._hashes))) - self._position
        return visits, np.zeros_like(visits)

    @staticmethod
    def left_after(left: Remainder, segment: EpochSegment) -> Remainder:
        """Ranks take turns window by window, so together they have taken the lowest hashes."""
        assert left.key is not None
        highest = _sorted_hashes(left, left.key)[segment.shares(left.total).taken(segment.done) - 1]
        counts = [
            sums_by(
                owners(left.sizes[groups]), hashed(left.key, left.draws_in(groups)) <= highest, len(groups)
            )
            for groups in _slabs(left)
        ]
        return left.without(Taken(left.line(), np.concatenate(counts)))


def _sorted_hashes(left: Remainder, key: int) -> Hashes:
    """A hash can be turned back into its draw, so no list of draws is needed beside them."""
    hashes = np.empty(left.total, np.uint64)
    done = 0
    for groups in _slabs(left):
        draws = left.draws_in(groups)
        hashes[done : done + len(draws)] = hashed(key, draws)
        done += len(draws)
    hashes.sort()
    return hashes


def _slabs(left: Remainder) -> Iterator[Ints]:
    """The groups that have draws left, a few at a time, so that temporary arrays stay small."""
    groups = np.flatnonzero(left.sizes)
    slabs = left.epoch.first_draws[groups] // _SLAB_DRAWS + np.arange(len(groups)) // _SLAB_GROUPS
    return iter(np.split(groups, np.flatnonzero(np.diff(slabs)) + 1))
