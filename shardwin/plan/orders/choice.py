"""Which order serves a segment of an epoch."""

from collections.abc import Sequence
from typing import Any

from shardwin.plan.memory import Layout
from shardwin.plan.orders.base import Order
from shardwin.plan.orders.epoch import Epoch, EpochSegment, OrderName
from shardwin.plan.orders.once import Lanes, Permutation
from shardwin.plan.orders.permutation import GlobalShuffle, Tail
from shardwin.plan.orders.remainder import Remainder
from shardwin.plan.orders.revisits import Revisits
from shardwin.plan.orders.sequential import Sequential
from shardwin.plan.orders.timetable import Stretches, Timetable
from shardwin.plan.settings import Settings, Shuffle, ShuffleChoice

ORDERS: dict[OrderName, Any] = {
    "sequential": Sequential,
    "permutation": Permutation,
    "lanes": Lanes,
    "global": GlobalShuffle,
    "revisits": Revisits,
}


def order_name(shuffle: ShuffleChoice, lanes: int) -> OrderName:
    if isinstance(shuffle, Shuffle):
        return "revisits"
    if shuffle == "once":
        return "lanes" if lanes else "permutation"
    return "global" if shuffle else "sequential"


def segment_for(
    settings: Settings, shuffle: ShuffleChoice, layout: Layout, ranks: int, workers: int
) -> EpochSegment:
    name = order_name(shuffle, layout.lanes)
    if name in ("sequential", "permutation") or settings.sampler:
        # Each worker takes every n-th batch of one sequence.
        workers = 1
    lanes = 1 if name == "sequential" else layout.lanes
    return EpochSegment(name, ranks, workers, settings.batch_size, settings.drop_last, lanes)


def make_order(
    epoch: Epoch, segments: Sequence[EpochSegment], rank: int, worker: int, position: int
) -> Order:
    """Return one worker's order in the last of `segments`, from `position` on. The others are finished."""
    *earlier, last = segments
    left = _whole(epoch, last.order)
    for segment in earlier:
        left = ORDERS[segment.order].left_after(left, segment)
    order: Order = ORDERS[last.order](left, last, rank, worker, position)
    return order


def _whole(epoch: Epoch, name: OrderName) -> Tail | Stretches | Remainder:
    """Return all draws of the epoch, in the form in which the named order records what is left."""
    if name == "revisits":
        assert epoch.per_visit is not None
        return Stretches(Timetable(epoch, epoch.per_visit))
    return Tail(epoch) if name == "global" else Remainder(epoch)
