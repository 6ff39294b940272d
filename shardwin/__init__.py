"""Shuffled, class-balanced sliding windows from time series far larger than RAM."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardwin.corpus.arrays import from_arrays
from shardwin.corpus.concat import concat
from shardwin.corpus.corpus import Corpus, open
from shardwin.corpus.stats import Stats
from shardwin.errors import ShardwinError, ShardwinWarning
from shardwin.monitor.dashboard.start import dashboard
from shardwin.moved import keep_released_names
from shardwin.select.balance import Balance, Bins
from shardwin.select.window import Default, Label, Static, Times, Values, Window
from shardwin.settings import Shuffle

if TYPE_CHECKING:
    from shardwin.dataset import WindowDataset
    from shardwin.prefetcher import Prefetcher

__all__ = [
    "Balance",
    "Bins",
    "Corpus",
    "Label",
    "Prefetcher",
    "ShardwinError",
    "ShardwinWarning",
    "Shuffle",
    "Static",
    "Stats",
    "Times",
    "Values",
    "Window",
    "WindowDataset",
    "concat",
    "dashboard",
    "from_arrays",
    "open",
]

keep_released_names(Balance, Default, Label, Stats, Values, Window)

# Imported on first use: the command line and the read tasks of a cluster do without torch.
_LAZY = {"WindowDataset": "shardwin.dataset", "Prefetcher": "shardwin.prefetcher"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'shardwin' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return __all__
