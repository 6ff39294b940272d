"""Shuffled, class-balanced sliding windows from time series far larger than RAM."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardwin.errors import ShardwinError, ShardwinWarning
from shardwin.monitor.dashboard import dashboard
from shardwin.plan.balance import Balance
from shardwin.plan.window import Label, Values, Window
from shardwin.store.arrays import from_arrays
from shardwin.store.corpus import Corpus, open
from shardwin.store.stats import Stats

if TYPE_CHECKING:
    from shardwin.stream.dataset import WindowDataset
    from shardwin.stream.prefetcher import Prefetcher

__all__ = [
    "Balance",
    "Corpus",
    "Label",
    "Prefetcher",
    "ShardwinError",
    "ShardwinWarning",
    "Stats",
    "Values",
    "Window",
    "WindowDataset",
    "dashboard",
    "from_arrays",
    "open",
]

# Imported on first use: the command line and the read tasks of a cluster do without torch.
_LAZY = {"WindowDataset": "shardwin.stream.dataset", "Prefetcher": "shardwin.stream.prefetcher"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'shardwin' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return __all__
