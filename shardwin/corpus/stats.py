"""Column statistics, scaling by them, and their file."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.errors import ShardwinError, listing
from shardwin.store.moments import Moments

FORMAT_VERSION = 2
"""Only statistics by series need it. The others are still written in format 1."""
_FIGURES = ("mean", "std", "min", "max")


@dataclass(frozen=True, eq=False)
class Stats:
    """Statistics of each column's finite values: from `Corpus.stats`, for `normalize=`.

    Attributes:
        columns: The columns' names. The figures are arrays of (columns,), or by series of (series, columns).
        count: How many values are finite. Where none is, the other figures are NaN.
        mean: Their mean.
        std: Their standard deviation, dividing by `count`.
        min: The least of them.
        max: The greatest.
        series: With `by="series"`, the name of each row's series, and its number as in `info.series`.

    Examples:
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
    series: Mapping[str, int] | None = None

    def apply(self, values: Any, columns: str | Sequence[str] | None = None, series: Any = None) -> Any:
        """Scale as `normalize` does: (values - mean) / std, with a std of 0 counted as 1.

        Args:
            values: An array or a tensor whose last axis is the columns. The result is a new one of the same kind.
            columns: Their names, if they are not all of `self.columns`.
            series: For statistics by series: one name or number, or one for each item of the first axis, as
                `info.series` has them.

        Examples:
            >>> sw.from_arrays(np.array([1.0, 5.0])).stats().apply(np.array([[7.0]]))
            array([[2.]])
        """
        values, high, low, std = self._beside(values, columns, series)
        return (values - high - low) / std

    def invert(self, values: Any, columns: str | Sequence[str] | None = None, series: Any = None) -> Any:
        """Take scaled values, such as a model's predictions, back to their own units.

        Args:
            values: An array or a tensor whose last axis is the columns.
            columns: Their names, if they are not all of `self.columns`.
            series: For statistics by series, as in `apply`.

        Examples:
            >>> sw.from_arrays(np.array([1.0, 5.0])).stats().invert(torch.tensor([[2.0]]))
            tensor([[7.]])
        """
        values, high, low, std = self._beside(values, columns, series)
        return values * std + low + high

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the file `path`, or overwrite it: JSON that keeps every digit, with null for NaN."""
        document: dict[str, Any] = {
            "shardwin_stats": 1,
            "columns": self.columns,
            "count": self.count.tolist(),
        }
        for name in _FIGURES:
            figures = getattr(self, name)
            document[name] = np.where(np.isnan(figures), np.array(None), figures).tolist()
        if self.series is not None:
            document |= {"shardwin_stats": FORMAT_VERSION, "series": list(self.series.items())}
        try:
            Path(path).write_text(json.dumps(document))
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
            series = dict(document["series"]) if "series" in document else None
            shape = (len(columns),) if series is None else (len(series), len(columns))
            mean, std, low, high = (np.array(document[name], np.float64).reshape(shape) for name in _FIGURES)
            return cls(
                columns, np.array(document["count"], np.int64).reshape(shape), mean, std, low, high, series
            )
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ShardwinError(
                f"Cannot load statistics from {path}: {error!r}. Give a file that Stats.save wrote."
            ) from error

    def _beside(self, values: Any, columns: Any, series: Any) -> list[Any]:
        """Return `values` as floats, with the terms of `in_terms` as the same kind of array, shaped to broadcast."""
        if isinstance(values, tuple) and hasattr(values, "mask"):
            raise ShardwinError("These are values with their mask. Pass only their `.values`.")
        is_tensor = hasattr(values, "new_tensor")
        values = values if is_tensor else np.asarray(values)
        names = (
            self.columns if columns is None else (columns,) if isinstance(columns, str) else tuple(columns)
        )
        if tuple(values.shape[-1:]) != (len(names),):
            raise ShardwinError(
                f"The last axis of the values must be the {len(names):,} columns {listing(names)}, but their shape "
                f"is {tuple(values.shape)}. Name those that they have with columns=."
            )
        if (series is None) != (self.series is None):
            remedy = (
                "by series. Pass series=info.series" if series is None else "of all series. Leave series out"
            )
            raise ShardwinError(f"These statistics are {remedy}.")
        series = series.tolist() if hasattr(series, "tolist") else series
        several = isinstance(series, list | tuple)
        scale = scale_of(self, names, series if several else [series])
        if several:
            if values.ndim < 2 or len(values) != len(series):
                raise ShardwinError(
                    f"series has {len(series):,} items, but the values have the shape {tuple(values.shape)}. "
                    "Give one series for each item of their first axis."
                )
            scale = scale.reshape(2, len(series), *[1] * (values.ndim - 2), len(names))
        else:
            scale = scale.reshape(2, len(names))
        narrow = str(values.dtype).endswith(("float16", "float32"))
        terms = in_terms(scale, "float32" if narrow else "float64")
        if is_tensor:
            values = values.float() if narrow else values.double()
            return [values, *values.new_tensor(terms)]
        return [values.astype(terms.dtype, copy=False), *terms]


def stats_from(columns: tuple[str, ...], moments: Moments, series: Mapping[str, int] | None = None) -> Stats:
    count, mean, squares, low, high = moments
    mean, std, low, high = np.where(
        count > 0, [mean, np.sqrt(squares / np.maximum(count, 1)), low, high], np.nan
    )
    return Stats(columns, count.astype(np.int64), mean, std, low, high, series)


def scale_of(stats: Stats, names: Sequence[str], series: Sequence[Any]) -> NDArray[np.float64]:
    """The mean and the std: (2, names); or by series (2, series, names), for `series` by name or by number."""
    indexes = {name: index for index, name in enumerate(stats.columns)}
    if missing := [name for name in names if name not in indexes]:
        raise _no_figures(listing(missing))
    scale = np.stack([stats.mean, stats.std])
    if stats.series is not None:
        rows = {key: row for row, keys in enumerate(stats.series.items()) for key in keys}
        if unknown := [each for each in series if each not in rows]:
            raise ShardwinError(
                f"The statistics are by series, and have none of the series {listing(unknown, 3)}. Take "
                'stats(by="series") of a view that holds rows of each series, or scale all alike with stats().'
            )
        scale = scale[:, [rows[each] for each in series]]
    scale = scale[..., [indexes[name] for name in names]]
    if len(unusable := np.argwhere(~(np.isfinite(scale).all(axis=0) & (scale[1] >= 0)))):
        where = "" if stats.series is None else f" in the series {series[unusable[0, 0]]!r}"
        raise _no_figures(listing(names[index] for index in np.unique(unusable[:, -1]).tolist()) + where)
    scale[1][scale[1] == 0] = 1.0
    return scale


def in_terms(scale: NDArray[np.float64], dtype: str) -> NDArray[Any]:
    """The mean in two terms, so that float32 keeps the digits of a large one, and the std."""
    mean, std = scale
    high = mean.astype(dtype)
    return np.stack([high, mean - high, std]).astype(dtype)


def _no_figures(what: str) -> ShardwinError:
    return ShardwinError(
        f"normalize has no figures for {what}. Take stats() of a view that has values in these columns, name "
        "stored targets in stats(columns=), or leave features out with select(columns=)."
    )
