"""What tasks add to Dask's fine performance metrics, which it keeps by task name."""

import sys
from collections.abc import Callable
from typing import TypeVar

from shardwin.store.shards import ReadCost

T = TypeVar("T")


def metered(call: Callable[[], T]) -> T:
    """Inside a task of a cluster: the result of `call`, whose `cost` goes into the metrics if it has one."""
    result = call()
    if isinstance(cost := getattr(result, "cost", None), ReadCost):
        meter_bytes(cost.bytes)
        _meter("shardwin-fetch", cost.read_seconds, "seconds")
        _meter("shardwin-decode", cost.decode_seconds, "seconds")
    return result


def meter_bytes(size: float) -> None:
    """The running task has fetched this much more. Outside a task of a cluster it does nothing."""
    _meter("shardwin-fetch", size, "bytes")


def _meter(activity: str, value: float, unit: str) -> None:
    # Where `distributed` has not been imported there is no cluster, and it need not be installed.
    if meter := getattr(sys.modules.get("distributed.metrics"), "context_meter", None):
        meter.digest_metric(activity, value, unit)
