"""Shuffled, class-balanced sliding windows from time series far larger than RAM."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardwin import pickles

if TYPE_CHECKING:
    from shardwin.corpus.arrays import from_arrays as from_arrays
    from shardwin.corpus.concat import concat as concat
    from shardwin.corpus.corpus import Corpus as Corpus
    from shardwin.corpus.corpus import open as open
    from shardwin.corpus.stats import Stats as Stats
    from shardwin.dataset import WindowDataset as WindowDataset
    from shardwin.errors import ShardwinError as ShardwinError
    from shardwin.errors import ShardwinWarning as ShardwinWarning
    from shardwin.inference.predictions import Predictions as Predictions
    from shardwin.inference.recipe import Recipe as Recipe
    from shardwin.monitor.dashboard.start import dashboard as dashboard
    from shardwin.plan.balance import Balance as Balance
    from shardwin.plan.balance import Bins as Bins
    from shardwin.plan.samplers.cross_sections import CrossSections as CrossSections
    from shardwin.plan.samplers.streams import Streams as Streams
    from shardwin.plan.settings import Shuffle as Shuffle
    from shardwin.plan.window import Label as Label
    from shardwin.plan.window import Static as Static
    from shardwin.plan.window import Times as Times
    from shardwin.plan.window import Values as Values
    from shardwin.plan.window import Window as Window
    from shardwin.prefetcher import Prefetcher as Prefetcher

# Each name is imported on first use, so the command line and the tasks of a cluster do without torch.
_MODULES = {
    "from_arrays": "corpus.arrays",
    "concat": "corpus.concat",
    "Corpus": "corpus.corpus",
    "open": "corpus.corpus",
    "Stats": "corpus.stats",
    "WindowDataset": "dataset",
    "ShardwinError": "errors",
    "ShardwinWarning": "errors",
    "dashboard": "monitor.dashboard.start",
    "Predictions": "inference.predictions",
    "Recipe": "inference.recipe",
    "CrossSections": "plan.samplers.cross_sections",
    "Streams": "plan.samplers.streams",
    "Balance": "plan.balance",
    "Bins": "plan.balance",
    "Shuffle": "plan.settings",
    "Label": "plan.window",
    "Static": "plan.window",
    "Times": "plan.window",
    "Values": "plan.window",
    "Window": "plan.window",
    "Prefetcher": "prefetcher",
}
__all__ = sorted(_MODULES)

pickles.find_former_modules()


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'shardwin' has no attribute {name!r}")
    found = getattr(import_module(f"shardwin.{_MODULES[name]}"), name)
    pickles.allow_former_settings()
    return found


def __dir__() -> list[str]:
    return __all__
