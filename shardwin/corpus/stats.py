"""Column statistics, scaling by them, and their file."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from shardwin.corpus.keys import find_names
from shardwin.corpus.totals import series_moments, view_moments
from shardwin.corpus.view import Spans, View
from shardwin.errors import ShardwinError, listing, one_of
from shardwin.store.moments import Moments
from shardwin.store.read.snapshot import Snapshot
from shardwin.store.schema import FEATURES
from shardwin.store.series import ids_in, names_as_read

FORMAT_VERSION = 3
"""Format 2 added the series, and format 3 their origins. Statistics of all series are still written in format 1."""
_FIGURES = ("mean", "std", "min", "max")

_UNRELATED_STDS = 10

_disputed_numbers: "WeakKeyDictionary[Stats, set[int]]" = WeakKeyDictionary()
"""The numbers that a dataset's `info.series` gives to other series than the statistics do."""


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
        origins: By the same names, a digest of the file or the array that each series came from.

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
    origins: Mapping[str, str] | None = field(default=None, repr=False)

    def apply(self, values: Any, columns: str | Sequence[str] | None = None, series: Any = None) -> Any:
        """Scale as `normalize` does: (values - mean) / std, with a std of 0 counted as 1.

        Args:
            values: An array or a tensor whose last axis is the columns. The result is a new one of the same kind.
                A data frame's columns go by their names, and the result is an array with them in the same order.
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
            values: An array, a tensor or a data frame, as in `apply`.
            columns: Their names, if they are not all of `self.columns`.
            series: For statistics by series, as in `apply`.

        Examples:
            >>> sw.from_arrays(np.array([1.0, 5.0])).stats().invert(torch.tensor([[2.0]]))
            tensor([[7.]])
        """
        values, high, low, std = self._beside(values, columns, series)
        return values * std + low + high

    def matched_to(self, corpus: Any) -> "Stats":
        """Return these statistics by series for another corpus, whose series of the same names are the same ones.

        Args:
            corpus: The other corpus. The result takes the numbers of its series, and leaves out those that it lacks.

        Examples:
            >>> monday, tuesday = sw.from_arrays(np.arange(5.0)), sw.from_arrays(np.arange(3.0))
            >>> stats = monday.stats(by="series").matched_to(tuesday)
            >>> next(iter(sw.WindowDataset(tuesday, 1, 1, shuffle=False, normalize=stats)))
            tensor([[[-1.4142]]])
        """
        if self.series is None:
            return self
        numbers = series_numbers(corpus._view)
        rows = [row for row, name in enumerate(self.series) if name in numbers]
        figures = {name: getattr(self, name)[rows] for name in ("count", *_FIGURES)}
        series = {name: numbers[name] for name in self.series if name in numbers}
        return replace(self, **figures, series=series, origins=_origins(corpus._view))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the file `path`, or overwrite it: JSON that keeps every digit, with null for NaN."""
        try:
            Path(path).write_text(json.dumps(to_document(self)))
        except OSError as error:
            raise ShardwinError(
                f"Cannot save statistics to {path}: {error.strerror}. Give a file in a folder that you can write."
            ) from error

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Stats":
        """Read the file `path`, which `save` wrote."""
        try:
            return from_document(json.loads(Path(path).read_bytes()))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ShardwinError(
                f"Cannot load statistics from {path}: {error!r}. Give a file that Stats.save wrote."
            ) from error

    def _beside(self, values: Any, columns: Any, series: Any) -> list[Any]:
        """Return `values` as floats, with the terms of `in_terms` as the same kind of array, shaped to broadcast."""
        if isinstance(values, tuple) and hasattr(values, "mask"):
            raise ShardwinError("These are values with their mask. Pass only their `.values`.")
        is_tensor = hasattr(values, "new_tensor")
        names = self._names_of(values, columns)
        values = values if is_tensor else np.asarray(values)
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
        if _disputed_numbers.get(self, set()).intersection(series if several else [series]):
            raise ShardwinError(
                "A dataset that these statistics scale numbers its series otherwise than they do, so a number may "
                "stand for either of two series. Give that dataset statistics of its own, as in "
                "own = stats.matched_to(corpus), and call own.invert; or pass the names of the series."
            )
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

    def _names_of(self, values: Any, columns: Any) -> tuple[str, ...]:
        """Return the names of the values' columns: those given, or those of a table, or else all of these."""
        given = None if columns is None else (columns,) if isinstance(columns, str) else tuple(columns)
        # Arrow, then pandas and polars, then one row of a pandas frame.
        headers = (getattr(values, name, None) for name in ("column_names", "columns", "index"))
        header = next((list(each) for each in headers if each is not None and not callable(each)), [])
        if not hasattr(values, "columns") and not all(isinstance(name, str) for name in header):
            header = []
        own = tuple(map(str, header))
        if (
            not own
            or (_are_positions(own) and (given or set(own) != set(self.columns)))
            or (_are_positions(self.columns) and not set(own) <= set(self.columns))
        ):
            return given or self.columns
        if given and given != own and set(own) & set(self.columns):
            raise ShardwinError(
                f"columns= names {listing(given)}, but the values have the columns {listing(own)}. Leave it out."
            )
        return given or own


def to_document(stats: Stats) -> dict[str, Any]:
    """Return statistics as the plain JSON of their file."""
    document: dict[str, Any] = {
        "shardwin_stats": 1,
        "columns": list(stats.columns),
        "count": stats.count.tolist(),
    }
    for name in _FIGURES:
        figures = getattr(stats, name)
        document[name] = np.where(np.isnan(figures), np.array(None), figures).tolist()
    if stats.series is not None:
        series = [list(pair) for pair in stats.series.items()]
        document |= {"shardwin_stats": FORMAT_VERSION, "series": series, "origins": dict(stats.origins or {})}
    return document


def from_document(document: Mapping[str, Any]) -> Stats:
    """Undo `to_document`, for a document of any format so far."""
    if document["shardwin_stats"] > FORMAT_VERSION:
        raise ShardwinError("The statistics have a newer format. Upgrade shardwin.")
    columns = tuple(document["columns"])
    series = dict(document["series"]) if "series" in document else None
    shape = (len(columns),) if series is None else (len(series), len(columns))
    mean, std, low, high = (np.array(document[name], np.float64).reshape(shape) for name in _FIGURES)
    count = np.array(document["count"], np.int64).reshape(shape)
    return Stats(columns, count, mean, std, low, high, series, document.get("origins"))


def stats_of(view: View, by: str | None, columns: Any) -> Stats:
    """Return what `Corpus.stats` gives."""
    schema = view.snapshot.schema
    known = (*schema.columns, *schema.targets)
    positions = list(view.columns)
    if columns is not None:
        positions = find_names("column", [columns] if isinstance(columns, str) else list(columns), known)
    names = tuple(known[position] for position in positions)
    if by is None:
        return stats_from(names, view_moments(view.snapshot, view.spans)[:, positions])
    one_of("by, unless it is None,", by, ("series",))
    stats = stats_from(names, series_moments(view.snapshot, view.spans)[..., positions])
    return replace(stats, series=series_numbers(view), origins=_origins(view))


def stats_from(columns: tuple[str, ...], moments: Moments) -> Stats:
    count, mean, squares, low, high = moments
    mean, std, low, high = np.where(
        count > 0, [mean, np.sqrt(squares / np.maximum(count, 1)), low, high], np.nan
    )
    return Stats(columns, count.astype(np.int64), mean, std, low, high)


def series_numbers(view: View) -> dict[str, int]:
    """Return the number that `info.series` has for each series in view, by its name."""
    positions = view.spans.distinct_series
    names = (view.snapshot.series_names[position] for position in positions.tolist())
    return dict(zip(names, view.snapshot.series_numbers[positions].tolist(), strict=True))


def note_numbers(stats: Stats, view: View) -> None:
    """Note that a dataset numbers its series as the view does, so that `invert` can refuse an ambiguous number."""
    if stats.series is not None:
        others = (number for name, number in series_numbers(view).items() if stats.series.get(name) != number)
        _disputed_numbers.setdefault(stats, set()).update(others)


def require_fitting(stats: Stats, view: View, columns: list[int]) -> None:
    """Raise if the statistics share only names with these value columns of the view, and are of other rows.

    Arrays name their columns and their series by position, so equal names say nothing there. Two files of one name
    may well be one machine in two periods, or a file and its correction, and are refused only if their values are
    nowhere near each other.
    """
    schema = view.snapshot.schema
    if (
        _are_positions(stats.columns)
        and _are_positions(schema.columns)
        and len(stats.columns) > len(schema.columns)
    ):
        raise ShardwinError(
            f"The statistics are of {len(stats.columns):,} unnamed columns and the corpus has {len(schema.columns):,}, "
            "so nothing says which is which. Name the columns of both, or narrow the corpus with select(columns=)."
        )
    if stats.series is None:
        return
    before = stats.origins or {}
    now = _origins(view)
    others = [name for name in now if before.get(name) != now[name]]
    unrelated = [
        name for name in others if before.get(name, "").startswith("array") and now[name].startswith("array")
    ]
    if others and not unrelated:
        far = _far_series(stats, view, columns)
        unrelated = [name for name in others if name in far]
    if unrelated:
        raise ShardwinError(
            f"The statistics are by series, and their series {listing(unrelated, 3)} are other rows than those that "
            'have these names here. Take stats(by="series") of this corpus, or scale all series alike with stats(). '
            "If the series are the same ones at another time, pass stats.matched_to(corpus)."
        )


def _far_series(stats: Stats, view: View, columns: list[int]) -> set[str]:
    """Return the series in view that lie far outside the statistics' range in most of the columns that vary.

    Rows out of view count too, since the later rows of a series with a trend lie far from its earlier ones.
    """
    schema = view.snapshot.schema
    rows = {name: row for row, name in enumerate(stats.series or ())}
    names = list(series_numbers(view))
    known = (*schema.columns, *schema.targets)
    cells = np.ix_([rows[name] for name in names], [stats.columns.index(known[each]) for each in columns])
    whole = Spans.whole(view.snapshot).take(view.spans.distinct_series)
    count, _, _, low, high = series_moments(view.snapshot, whole)[..., columns]
    std = stats.std[cells]
    compared = (count > 0) & (std > 0)
    is_far = compared & (np.maximum(low - stats.max[cells], stats.min[cells] - high) > _UNRELATED_STDS * std)
    return {names[row] for row in np.flatnonzero(2 * is_far.sum(axis=1) > compared.sum(axis=1))}


def _origins(view: View) -> dict[str, str]:
    """Return a digest of where each series in view comes from: its first file, or a sample of its array."""
    origins = [origin for source in view.sources for origin in _origins_in(source)]
    return {
        view.snapshot.series_names[index]: origins[index] for index in view.spans.distinct_series.tolist()
    }


def _origins_in(source: Snapshot) -> list[str]:
    """Return the origin of each series of one store, or of some arrays. A saved series is known by its part."""
    if not source.manifest:
        parts = source.summaries
        return [f"array {part.arrays[FEATURES].digest:08x}" for part in parts for _ in part.series_names]
    origins: dict[str, str] = {}
    for part in source.indexes:
        names = names_as_read(part, source.manifest.schema.joined)
        for name, (file, _) in zip(names, ids_in(part), strict=True):
            origins.setdefault(name, f"store {file.get('digest') or part.arrays[FEATURES].digest:08x}")
    return [origins[name] for name in source.series_names]


def _are_positions(names: Sequence[str]) -> bool:
    """Whether columns have only the names that an array's get: "0", "1" and so on."""
    return all(name == str(position) for position, name in enumerate(names))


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
