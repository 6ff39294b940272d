"""The corpus: an immutable view of one version of a store, or of arrays."""

import numbers
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from shardwin.corpus.metadata import series_metadata
from shardwin.corpus.saving import save_rows
from shardwin.corpus.spans import Spans
from shardwin.corpus.splits import split_spans
from shardwin.corpus.stats import Stats, stats_from
from shardwin.corpus.times import instant, rows_at, time_axis
from shardwin.corpus.totals import rows_by_class, view_moments
from shardwin.display import html_card
from shardwin.errors import ShardwinError, ShardwinWarning, listing, printable, whole_number
from shardwin.parts.snapshot import Snapshot, open_snapshot
from shardwin.storage.opening import add_cache, open_storage
from shardwin.store.schema import FEATURES, ClassName

Step = tuple[str, tuple[Any, ...], dict[str, Any], int | None]
"""How a view was narrowed: the method, its arguments, and which of its results was taken."""


@dataclass(frozen=True)
class Series:
    """One series, as a view of the corpus sees it. `Corpus.series` lists them.

    Attributes:
        name: Its name in the store; "0", "1" and so on for arrays.
        rows: How many of its rows the view holds.
        index: Its place among all series of the store, which selecting and splitting do not change.
        start: The first of its rows that the view holds.
        metadata: Its id columns, and what a table of metadata says of it.

    Example:
        >>> sw.from_arrays(np.zeros((100, 3))).split(0.8, 0.2)[1].series
        (Series(name='0', rows=20, index=0, start=80),)
    """

    name: str
    rows: int
    index: int
    start: int
    metadata: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)


@dataclass(frozen=True)
class View:
    """What a corpus stands for, as the loader needs it. `columns` are places among the stored features."""

    snapshot: Snapshot
    spans: Spans
    columns: tuple[int, ...]
    steps: tuple[Step, ...] = ()

    @classmethod
    def whole(cls, snapshot: Snapshot) -> "View":
        return cls(snapshot, Spans.whole(snapshot), tuple(range(len(snapshot.schema.columns))))

    @property
    def column_names(self) -> tuple[str, ...]:
        return tuple(self.snapshot.schema.columns[column] for column in self.columns)

    def at_version(self, version: int) -> "View":
        """The same selections and splits, made on another version of the store."""
        assert self.snapshot.storage is not None
        corpus = Corpus(View.whole(open_snapshot(self.snapshot.storage, version)))
        with warnings.catch_warnings(action="ignore", category=ShardwinWarning):
            for method, args, keywords, taken in self.steps:
                result = getattr(corpus, method)(*args, **keywords)
                corpus = result if taken is None else result[taken]
        return corpus._view


class Corpus:
    """Series of feature rows, with their labels, targets and times. Made by `open` and `from_arrays`.

    A corpus never changes. `select` and `split` give *views*: narrower corpora that copy no rows. It can be
    pickled: a store or a memmap by its path, and other arrays whole.

    Example:
        >>> train, val = sw.open("corpus.zarr").split(0.8, 0.2, by="within")
        >>> data = sw.WindowDataset(train, window=16, batch_size=8, normalize=train.stats())
    """

    def __init__(self, view: View) -> None:
        self._view = view

    @property
    def rows(self) -> int:
        """The number of rows in this view, over all its series."""
        return int(self._view.spans.lengths.sum())

    @property
    def columns(self) -> list[str]:
        """The names of the features."""
        return list(self._view.column_names)

    @cached_property
    def series(self) -> tuple[Series, ...]:
        """The series that this view holds, in the store's order."""
        snapshot = self._view.snapshot
        spans = self._view.spans
        starts = spans.starts - snapshot.series_starts[spans.series]
        figures = zip(spans.lengths.tolist(), spans.series.tolist(), starts.tolist(), strict=True)
        metadata = series_metadata(snapshot)
        return tuple(
            Series(snapshot.series_names[index], rows, index, start, dict(metadata[index]))
            for rows, index, start in figures
        )

    @property
    def classes(self) -> list[ClassName]:
        """Each class id's label, in the default label set; empty without labels."""
        sets = self._view.snapshot.schema.label_sets
        return list(sets[0].classes) if sets else []

    @property
    def class_counts(self) -> list[int]:
        """Rows in this view by class id. Unlabelled rows are in none."""
        return list(self._class_counts)

    @property
    def version(self) -> int | None:
        """The store's version, which `open` takes; None for arrays."""
        return self._view.snapshot.version

    @property
    def complete(self) -> bool:
        """False if the ingest that wrote this version had sources left to add."""
        return self._view.snapshot.complete

    def read(self, series: int | str | Series, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        """Read the features of some rows of one series.

        Args:
            series: Its name, its place in `self.series`, or an item of that.
            start: The first row, counted from the first that this view holds of the series.
            stop: The row after the last; by default the series' end in this view.

        Returns:
            A new array of (stop - start, columns), in the stored dtype.

        Example:
            >>> sw.from_arrays(np.zeros((100, 3))).read(0, 10, 15).shape
            (5, 3)
        """
        (place,) = self._find_series([series])
        snapshot = self._view.snapshot
        spans = self._view.spans
        first = int(spans.starts[place])
        rows = int(spans.lengths[place])
        stop = rows if stop is None else whole_number("stop", stop, 0)
        if not whole_number("start", start, 0) <= stop <= rows:
            name = snapshot.series_names[spans.series[place]]
            raise ShardwinError(
                f"Cannot read rows {start} to {stop}: series {name!r} has {rows} in this view."
            )
        return snapshot.read(FEATURES, first + int(start), first + stop).take(self._view.columns, axis=1)

    def select(
        self, series: Any = None, columns: Any = None, start: Any = None, stop: Any = None
    ) -> "Corpus":
        """Narrow the corpus to some series, columns or times. What is not given stays whole.

        Args:
            series: A name, a place or a `Series`; a list of them; a slice; or a mask. They keep the corpus's order.
            columns: A feature's name or place, a list of them, a slice or a mask. They come in the order given.
            start: The earliest time to keep: a number, or a date such as "2024-05-17 08:00" if the times
                are dates. A date without a zone is in the corpus's zone, but a `datetime64` is UTC.
            stop: The time from which rows are left out.

        Returns:
            The narrower view.

        Example:
            >>> corpus = sw.from_arrays(np.zeros((100, 2)), time=np.arange(100), columns=["load", "heat"])
            >>> corpus.select(columns="heat", start=10, stop=30)
            <Corpus of arrays: 20 rows x 1 columns in 1 series>
        """
        view = self._view
        spans = view.spans
        kept = view.columns
        if series is not None:
            series = _as_list(series, len(spans))
            spans = spans.take(sorted(self._find_series(series)))
        if columns is not None:
            columns = _as_list(columns, len(kept))
            kept = tuple(kept[place] for place in find_names("column", columns, view.column_names))
        if start is not None or stop is not None:
            axis = time_axis(view.snapshot, "select(start=, stop=)")
            first, last = (
                default if value is None else rows_at(view.snapshot, spans, instant(name, value, axis))
                for name, value, default in (("start", start, spans.starts), ("stop", stop, spans.stops))
            )
            spans = spans.between(first, last)
            if not len(spans):
                raise ShardwinError(f"No row has a time from {start!r} to {stop!r}. Widen start and stop.")
        step = ("select", (series, columns, start, stop), dict[str, Any](), None)
        return Corpus(View(view.snapshot, spans, kept, (*view.steps, step)))

    def split(
        self,
        *fractions: float,
        by: str | None = None,
        gap: Any = 0,
        seed: int = 0,
        group: str | Sequence[str] | None = None,
    ) -> tuple["Corpus", ...]:
        """Cut the corpus into views that share no row.

        Args:
            *fractions: Two or more shares that add up to 1: of the rows, or with `by="series"` of the series.
            by: "time" cuts the whole corpus at one moment, earlier before later; without times the series are
                taken to follow one another. "within" cuts each series. "series" deals out whole series.
                The default is "time", or "series" with a `group`.
            gap: What to leave out after each cut. An int counts rows. Anything else is a duration: a
                `timedelta` or text such as "30s" if the times are dates, and else a float.
            seed: Decides which series go where with `by="series"`.
            group: An id column of `ingest --series`, or a list of them. The series with one value of it stay
                together, and the fractions count its values.

        Returns:
            One view for each fraction.

        Example:
            >>> train, val = sw.from_arrays(np.zeros((100, 3))).split(0.8, 0.2, gap=5)
            >>> train.rows, val.rows
            (80, 15)
        """
        view = self._view
        if by is None:
            by = "time" if group is None else "series"
        keywords = {"by": by, "gap": gap, "seed": seed} | ({} if group is None else {"group": group})
        return tuple(
            Corpus(View(view.snapshot, spans, view.columns, (*view.steps, ("split", fractions, keywords, i))))
            for i, spans in enumerate(split_spans(view.snapshot, view.spans, fractions, by, gap, seed, group))
        )

    def stats(self) -> Stats:
        """The `Stats` of this view's features alone. A store knows most of them, so few rows are read.

        Example:
            >>> sw.from_arrays(np.arange(10.0)).split(0.5, 0.5)[0].stats().mean
            array([2.])
        """
        view = self._view
        return stats_from(view.column_names, view_moments(view.snapshot, view.spans)[:, list(view.columns)])

    def save(
        self, path: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None
    ) -> "Corpus":
        """Write the rows of this view, with their labels, targets, masks and times, to a new store.

        Args:
            path: A new or empty folder, or a URL.
            storage_options: For a URL, as in `open`.

        Returns:
            The corpus of the new store.

        Example:
            >>> sw.from_arrays(np.zeros((100, 3)), labels=np.arange(100) % 2).save("saved.zarr").class_counts
            [50, 50]
        """
        view = self._view
        storage = open_storage(path, storage_options)
        save_rows(view.snapshot, view.spans, view.columns, storage)
        return Corpus(View.whole(open_snapshot(storage)))

    def __repr__(self) -> str:
        storage = self._view.snapshot.storage
        origin = f"{printable(storage.url)}, version {self.version}" if storage else "arrays"
        size = f"{self.rows:,} rows x {len(self._view.columns):,} columns in {len(self._view.spans):,} series"
        classes = f"; classes {listing(self.classes, 8)}" if self.classes else ""
        return f"<Corpus of {origin}: {size}{classes}>"

    def _repr_html_(self) -> str:
        storage = self._view.snapshot.storage
        series = (item.name for item in self.series)
        facts = {
            "from": f"{storage.url}, version {self.version}" if storage else "arrays",
            "rows": self.rows,
            "columns": f"{len(self.columns):,} of {self._view.snapshot.schema.dtype}: {listing(self.columns, 8)}",
            "series": f"{len(self.series):,}: {listing(series, 5)}",
        }
        counts = zip(self.classes, self.class_counts, strict=True)
        total = max(self.rows, 1)
        rows = ((repr(label), count, f"{count / total:.2%}") for label, count in counts if count)
        return html_card("Corpus", facts, ("class", "rows", "share"), rows)

    @cached_property
    def _class_counts(self) -> list[int]:
        snapshot = self._view.snapshot
        if not snapshot.schema.label_sets:
            return []
        return list(rows_by_class(snapshot, self._view.spans, snapshot.label_set(None))[:-1].tolist())

    def _find_series(self, wanted: Sequence[Any]) -> list[int]:
        names = [self._view.snapshot.series_names[index] for index in self._view.spans.series.tolist()]
        wanted = [item.name if isinstance(item, Series) else item for item in wanted]
        return find_names("series", wanted, names)


def open(
    path: str | os.PathLike[str],
    version: int | None = None,
    *,
    storage_options: Mapping[str, Any] | None = None,
    cache: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
) -> Corpus:
    """Open a store that `ingest` has written. Only its manifest and its index are read.

    Args:
        path: A folder, or a URL such as "s3://bucket/corpus.zarr".
        version: An earlier version, counted from 1; by default the newest.
        storage_options: For a URL: `timeout` and `retry_seconds` in seconds, `concurrency`, and obstore's
            options, such as `endpoint`, `region` and the keys. What is not given comes from the environment.
        cache: For a URL: a local folder that keeps what is read. All processes of a machine can share it.
        cache_size: The most that `cache` may hold, in bytes or as text such as "500GB". Give both or neither.

    Returns:
        The whole corpus at that version. Later appends do not change it.

    Example:
        >>> corpus = sw.open("corpus.zarr")
        >>> remote = sw.open("s3://bucket/corpus.zarr", cache="cache", cache_size="500GB")  # doctest: +SKIP
    """
    version = None if version is None else whole_number("version", version, 1)
    storage = open_storage(path, storage_options)
    if cache is not None or cache_size is not None:
        add_cache(storage, cache, cache_size)
    snapshot = open_snapshot(storage, version)
    if not snapshot.complete:
        warnings.warn(
            f"{printable(storage.url)} is incomplete: it holds {len(snapshot.series_names):,} series so far. "
            "Run the same ingest again to finish it.",
            ShardwinWarning,
            stacklevel=2,
        )
    return Corpus(View.whole(snapshot))


def find_names(kind: str, wanted: Sequence[Any], names: Sequence[str]) -> list[int]:
    """The place of each wanted item, given by name or by place, among `names`."""
    by_name = {name: place for place, name in enumerate(names)}
    places = []
    for item in map(_plain, wanted):
        if isinstance(item, str) and item in by_name:
            places.append(by_name[item])
        elif (
            isinstance(item, numbers.Integral)
            and not isinstance(item, bool)
            and -len(names) <= int(item) < len(names)
        ):
            places.append(int(item) % len(names))
        else:
            raise ShardwinError(f"There is no {kind} {item!r}. The {len(names):,} here are {listing(names)}.")
    if not places or len(set(places)) < len(places):
        raise ShardwinError(f"Name at least one {kind}, and each only once, not [{listing(wanted)}].")
    return places


def _plain(value: Any) -> Any:
    """An array, a tensor or a column of a data frame as Python's own lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def _as_list(wanted: Any, count: int) -> list[Any]:
    if isinstance(wanted, slice):
        return list(range(count)[wanted])
    wanted = _plain(wanted)
    single = isinstance(wanted, str | numbers.Integral) or not isinstance(wanted, Iterable)
    items = [wanted] if single else list(wanted)
    if single or not items or not all(isinstance(_plain(item), bool) for item in items):
        return items
    if len(items) != count:
        raise ShardwinError(
            f"A mask needs one True or False for each of the {count:,} here, not {len(items):,}."
        )
    return [place for place, chosen in enumerate(items) if chosen]
