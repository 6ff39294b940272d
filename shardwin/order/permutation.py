"""`shuffle="once"` for a corpus that fits in memory: all draws, sorted by their hashes."""

from collections.abc import Iterator

import numpy as np

from shardwin.arithmetic import Hashes, Ints, hashed, unhashed
from shardwin.order.base import SingleDraws
from shardwin.order.epoch import EpochSegment
from shardwin.order.remainder import Remainder, Taken

_SLAB_DRAWS = 2**16


class Permutation(SingleDraws):
    """Rank r of n takes every n-th draw from number r on."""

    def __init__(self, left: Remainder, segment: EpochSegment, rank: int, worker: int, position: int) -> None:
        assert left.key is not None
        self._key = left.key
        count = segment.shares(left.total).rank_windows(rank)
        super().__init__(left.epoch, position, count)
        self._hashes = _sorted_hashes(left, left.key)[rank :: segment.ranks][:count]
        self.groups = np.flatnonzero(left.sizes)

    def draws(self, start: int, count: int) -> Ints:
        return unhashed(self._key, self._hashes[start : start + count])

    @staticmethod
    def left_after(left: Remainder, segment: EpochSegment) -> Remainder:
        """Ranks take turns window by window, so together they have taken the lowest hashes."""
        assert left.key is not None
        highest = _sorted_hashes(left, left.key)[segment.shares(left.total).taken(segment.done) - 1]
        counts = np.zeros_like(left.sizes)
        for groups, draws in _slabs(left):
            np.add.at(counts, groups[hashed(left.key, draws) <= highest], 1)
        return left.without(Taken(left.line(), counts[left.sizes > 0]))


def _sorted_hashes(left: Remainder, key: int) -> Hashes:
    """Return the sorted hashes of all remaining draws.

    The hash is invertible, so no list of draws is needed beside it.
    """
    hashes = np.empty(left.total, np.uint64)
    done = 0
    for _, draws in _slabs(left):
        hashes[done : done + len(draws)] = hashed(key, draws)
        done += len(draws)
    hashes.sort()
    return hashes


def _slabs(left: Remainder) -> Iterator[tuple[Ints, Ints]]:
    """Yield the draws that are left, with their groups, a few at a time so that temporary arrays stay small."""
    for pieces in left.line().split(np.append(np.arange(0, left.total, _SLAB_DRAWS), left.total)):
        yield np.repeat(pieces.groups, pieces.sizes), left.draws_of(pieces, shuffled=False)
