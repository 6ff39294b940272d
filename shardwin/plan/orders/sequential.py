"""`shuffle=False`: corpus order. Each rank has one stretch of it."""

import numpy as np

from shardwin.plan.orders.base import Order, Visits
from shardwin.plan.orders.epoch import EpochSegment
from shardwin.plan.orders.remainder import Remainder, Taken
from shardwin.util.arithmetic import Ints, offsets


class Sequential(Order):
    """The order of `shuffle=False`, which visits each group once and in turn."""

    def __init__(self, left: Remainder, segment: EpochSegment, rank: int, worker: int, position: int) -> None:
        shares = segment.shares(left.total)
        start = shares.rank_start(rank)
        self._left = left
        (self._pieces,) = left.line().split(np.array([start + position, start + shares.rank_windows(rank)]))
        self._starts = position + offsets(self._pieces.sizes)
        self.groups = self._pieces.groups
        self.largest_visit = int(self._pieces.sizes.max(initial=0))

    def visits(self, first: int, count: int) -> Visits:
        pieces = self._pieces.take(slice(first, first + count))
        ends = self._starts[first + 1 : first + 1 + count]
        return Visits(
            pieces.groups, pieces.sizes, lambda: ends, lambda which: self._left.draws_of(pieces.take(which))
        )

    def windows(self, start: int, count: int) -> tuple[Ints, Ints]:
        positions = np.arange(start, min(start + count, self._starts[-1]))
        visits = np.searchsorted(self._starts, positions, "right") - 1
        return visits, positions - self._starts[visits]

    @staticmethod
    def left_after(left: Remainder, segment: EpochSegment) -> Remainder:
        shares = segment.shares(left.total)
        starts = np.array([shares.rank_start(rank) for rank in range(segment.ranks)])
        stops = starts + [shares.batch_start(rank, segment.done) for rank in range(segment.ranks)]
        pieces = left.line().cut(starts)
        piece_starts = offsets(pieces.sizes)[:-1]
        ranks = np.searchsorted(starts, piece_starts, "right") - 1
        return left.without(Taken(pieces, np.clip(stops[ranks] - piece_starts, 0, pieces.sizes)))
