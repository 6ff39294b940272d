"""Shuffled, class-balanced sliding windows from time series far larger than RAM."""

from shardwin.errors import ShardwinError, ShardwinWarning
from shardwin.store.arrays import from_arrays
from shardwin.store.corpus import Corpus, open
from shardwin.store.stats import Stats

__all__ = ["Corpus", "ShardwinError", "ShardwinWarning", "Stats", "from_arrays", "open"]
