"""Which order serves a segment of an epoch."""

from collections.abc import Sequence
from typing import Any

from shardwin.order.base import Order
from shardwin.order.epoch import Epoch, EpochSegment, OrderName
from shardwin.order.lanes import Lanes
from shardwin.order.layout import Layout
from shardwin.order.permutation import Permutation
from shardwin.order.remainder import Remainder
from shardwin.order.sequential import Sequential
from shardwin.settings import Settings

ORDERS: dict[OrderName, Any] = {"sequential": Sequential, "permutation": Permutation, "lanes": Lanes}


def segment_for(settings: Settings, layout: Layout, ranks: int, workers: int) -> EpochSegment:
    """Only in lanes has each worker a sequence of its own. Elsewhere each takes every n-th batch of one."""
    batches = settings.batch_size, settings.drop_last
    if not settings.shuffle:
        return EpochSegment("sequential", ranks, 1, *batches, lanes=1)
    if layout.resident:
        return EpochSegment("permutation", ranks, 1, *batches, lanes=0)
    return EpochSegment("lanes", ranks, workers, *batches, layout.lanes)


def make_order(
    epoch: Epoch, segments: Sequence[EpochSegment], rank: int, worker: int, position: int
) -> Order:
    """One worker's order in the last of `segments`, from `position` on. The others are finished."""
    left = Remainder(epoch)
    for segment in segments[:-1]:
        left = ORDERS[segment.order].left_after(left, segment)
    order: Order = ORDERS[segments[-1].order](left, segments[-1], rank, worker, position)
    return order
