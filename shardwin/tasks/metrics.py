"""What tasks add to Dask's fine performance metrics, which it keeps by task name."""

import sys
from collections.abc import Callable
from typing import TypeVar

from shardwin.store.shards import ReadCost

T = TypeVar("T")


def metered(call: Callable[[], T]) -> T:
    """Run `call` in a task of a cluster, and add its result's `cost`, if it has one, to Dask's metrics."""
    result = call()
    if isinstance(cost := getattr(result, "cost", None), ReadCost):
        meter_bytes(cost.bytes)
        _meter("shardwin-fetch", cost.read_seconds, "seconds")
        _meter("shardwin-decode", cost.decode_seconds, "seconds")
    return result


def meter_bytes(size: float) -> None:
    """Add to the bytes that the running task has fetched. Outside a task of a cluster this does nothing."""
    _meter("shardwin-fetch", size, "bytes")


def _meter(activity: str, value: float, unit: str) -> None:
    # Where `distributed` has not been imported there is no cluster, and it need not be installed.
    if meter := getattr(sys.modules.get("distributed.metrics"), "context_meter", None):
        meter.digest_metric(activity, value, unit)
