"""Column statistics, and their file."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shardwin.errors import ShardwinError
from shardwin.store.moments import Moments

FORMAT_VERSION = 1
_FIGURES = ("mean", "std", "min", "max")


@dataclass(frozen=True, eq=False)
class Stats:
    """Statistics of each feature's finite values: from `Corpus.stats`, for `WindowDataset(normalize=)`.

    Attributes:
        columns: The features' names. Each other attribute is an array of (columns,).
        count: How many values are finite. Where none is, the other figures are NaN.
        mean: Their mean.
        std: Their standard deviation, dividing by `count`.
        min: The least of them.
        max: The greatest.

    Example:
        >>> sw.from_arrays(np.array([1.0, np.nan, 3.0])).stats().save("stats.json")
        >>> stats = sw.Stats.load("stats.json")
        >>> stats.count, stats.mean, stats.std
        (array([2]), array([2.]), array([1.]))
    """

    columns: tuple[str, ...]
    count: NDArray[np.int64]
    mean: NDArray[np.float64]
    std: NDArray[np.float64]
    min: NDArray[np.float64]
    max: NDArray[np.float64]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the file `path`, or overwrite it: JSON that keeps every digit, with null for NaN."""
        figures = {
            name: [None if np.isnan(v) else v for v in getattr(self, name).tolist()] for name in _FIGURES
        }
        document = {"shardwin_stats": FORMAT_VERSION, "columns": self.columns, "count": self.count.tolist()}
        try:
            Path(path).write_text(json.dumps(document | figures))
        except OSError as error:
            raise ShardwinError(
                f"Cannot save statistics to {path}: {error.strerror}. Give a file in a folder that you can write."
            ) from error

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Stats":
        """Read the file `path`, which `save` wrote."""
        try:
            document = json.loads(Path(path).read_bytes())
            if document["shardwin_stats"] > FORMAT_VERSION:
                raise ShardwinError(f"The statistics in {path} have a newer format. Upgrade shardwin.")
            columns = tuple(document["columns"])
            figures = [np.array(document[name], np.float64).reshape(len(columns)) for name in _FIGURES]
            return cls(columns, np.array(document["count"], np.int64).reshape(len(columns)), *figures)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ShardwinError(
                f"Cannot load statistics from {path}: {error!r}. Give a file that Stats.save wrote."
            ) from error


def stats_from(columns: tuple[str, ...], moments: Moments) -> Stats:
    count, mean, squares, low, high = moments
    figures = np.where(count > 0, [mean, np.sqrt(squares / np.maximum(count, 1)), low, high], np.nan)
    return Stats(columns, count.astype(np.int64), *figures)
