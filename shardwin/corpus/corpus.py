"""The corpus: an immutable view of one version of a store, or of arrays."""

import copy
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

from numpy.typing import NDArray

from shardwin.corpus.drawing import draw_series
from shardwin.corpus.export import write_parquet
from shardwin.corpus.frames import data_frame, events_table, label_runs_table, read_spans, time_ranges_table
from shardwin.corpus.keys import find_names, new_names
from shardwin.corpus.pickling import Packed, pack, unpack
from shardwin.corpus.saving import save_rows
from shardwin.corpus.series import Series as Series
from shardwin.corpus.series import rows_of_series, selected, series_in_view
from shardwin.corpus.splits import SplitRule, fold_views, split_view
from shardwin.corpus.stats import Stats, stats_of
from shardwin.corpus.totals import rows_by_class
from shardwin.corpus.view import Spans, Step, View
from shardwin.errors import ShardwinError, ShardwinWarning, listing, printable, whole_number
from shardwin.io.opening import add_cache, open_storage
from shardwin.store.read.snapshot import open_snapshot
from shardwin.store.schema import FEATURES, ClassName
from shardwin.util.display import html_card


class Corpus:
    """Series of feature rows, with their labels, targets and times. Made by `open` and `from_arrays`.

    A corpus never changes. `select`, `rename`, `split`, `kfold` and `a | b` give *views*: corpora that copy no rows.
    It can be pickled: a store or a memmap by its path, and other arrays whole.

    Examples:
        >>> train, val = sw.open("corpus.zarr").split(0.8, 0.2, by="series")
        >>> data = sw.WindowDataset(train, window=16, batch_size=8, normalize=train.stats())
    """

    def __init__(self, view: View) -> None:
        self._view = view

    def __getstate__(self) -> Packed:
        is_unopened_store = "_view" not in vars(self) and "storage" in self._packed["source"]
        return self._packed if is_unopened_store else pack(self._view)

    def __setstate__(self, state: Packed) -> None:
        self._packed = (
            pack(state["_view"]) if "_view" in state else state
        )  # Earlier releases pickled the view.

    @cached_property
    def _view(self) -> View:
        """An unpickled corpus opens its store on first use, so that a checkpoint loads without the store."""
        return unpack(self._packed)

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
        return tuple(series_in_view(self._view))

    @property
    def time_zone(self) -> str | None:
        """The zone of the times, such as "Europe/Berlin". None if they have none, or there are no times."""
        axis = self._view.snapshot.schema.time
        return axis.zone if axis else None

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
            series: Its name, its position in `self.series`, or an item of that.
            start: The first row, counted from the first that this view holds of the series.
            stop: The row after the last; by default the series' end in this view.

        Returns:
            A new array of (stop - start, columns), in the stored dtype.

        Examples:
            >>> sw.from_arrays(np.zeros((100, 3))).read(0, 10, 15).shape
            (5, 3)
        """
        spans = rows_of_series(self._view, series, start, stop)
        return read_spans(self._view.snapshot, FEATURES, spans).take(self._view.columns, axis=1)

    def to_pandas(self, series: int | str | Series, start: int = 0, stop: int | None = None) -> Any:
        """Return some rows of one series as a data frame: their time, features, targets, labels and mask.

        Args:
            series: Its name, its position in `self.series`, or an item of that.
            start: The first row, counted from the first that this view holds of the series.
            stop: The row after the last; by default the series' end in this view.

        Returns:
            A `pandas.DataFrame`. Its index counts rows in the whole series, as `info.start` does.

        Examples:
            >>> corpus = sw.from_arrays(np.zeros((100, 2)), np.arange(100) % 2, columns=["load", "heat"])
            >>> list(corpus.to_pandas(0, 10, 15).columns)
            ['load', 'heat', 'label']
        """
        return data_frame(
            self._view.snapshot, rows_of_series(self._view, series, start, stop), self._view.columns
        )

    def plot(
        self,
        series: int | str | Series = 0,
        start: int = 0,
        stop: int | None = None,
        *,
        name: str | None = None,
    ) -> Any:
        """Draw some rows of one series: a panel for each of the first columns, with the label runs shaded.

        Args:
            series: Its name, its position in `self.series`, or an item of that.
            start: The first row, counted from the first that this view holds of the series.
            stop: The row after the last. The picture ends with the series at the latest.
            name: The label set to shade; by default the first.

        Returns:
            A matplotlib figure.

        Examples:
            >>> sw.open("corpus.zarr").plot(0, 0, 1000).savefig("series.png")
        """
        rows = int(rows_of_series(self._view, series, 0, None).lengths.sum())
        stop = rows if stop is None else min(whole_number("stop", stop, 0), rows)
        if whole_number("start", start, 0) >= stop:
            raise ShardwinError(f"There is no row to draw from {start} to {stop}: the series has {rows:,}.")
        spans = rows_of_series(self._view, series, start, stop)
        return draw_series(self._view, spans, int(start), name)

    def runs(
        self,
        label: ClassName | None = None,
        *,
        name: str | None = None,
        column: str | int | None = None,
        above: float | None = None,
    ) -> Any:
        """List the stretches of rows that have one label, or whose values in a column are above a threshold.

        Args:
            label: The label whose runs to list; by default all, and the unlabelled stretches too.
            name: The label set; by default the first.
            column: In place of labels: a feature or a stored target by its name, or a feature by its position.
            above: With `column`, the threshold. It is compared as in `values > above`, so a NaN ends a run.

        Returns:
            A `pandas.DataFrame` of `series`, `label`, `start`, `stop` and `rows`, counted as `read` counts
            them. With times it also has `first_time` and `last_time`. The `label` of a column's runs is its name.

        Examples:
            >>> sw.from_arrays(np.zeros((6, 2)), np.array([0, 1, 1, 0, 1, 0])).runs(1).start.tolist()
            [1, 4]
            >>> sw.from_arrays(np.array([0.2, 0.95, 0.97, np.nan, 1.0])).runs(column=0, above=0.9).rows.tolist()
            [2, 1]
        """
        view = self._view
        if column is None and above is None:
            return label_runs_table(view.snapshot, view.spans, label, name)
        if column is None or label is not None or name is not None:
            raise ShardwinError(
                'runs takes a label, as in runs("leak"), or a column with its threshold, as in '
                'runs(column="score", above=0.9).'
            )
        schema = view.snapshot.schema
        if isinstance(column, str):
            (value,) = find_names("column", [column], (*schema.columns, *schema.targets))
        else:
            value = view.columns[find_names("column", [column], view.column_names)[0]]
        return events_table(view.snapshot, view.spans, value, above)

    def time_ranges(self) -> Any:
        """A `pandas.DataFrame` of each series' `rows`, `first_time` and `last_time` in this view.

        Examples:
            >>> sw.from_arrays(np.zeros((5, 2)), time=np.arange(10, 15)).time_ranges().last_time.tolist()
            [14]
        """
        return time_ranges_table(self._view.snapshot, self._view.spans)

    def select(
        self, series: Any = None, columns: Any = None, start: Any = None, stop: Any = None
    ) -> "Corpus":
        """Narrow the corpus to some series, columns or times. What is not given stays whole.

        Args:
            series: A name, a position or a `Series`; a list of them; a slice; or a mask. They keep their order.
                The name of a series that has been removed from the store adds no row.
            columns: A feature's name or position, a list of them, a slice or a mask. They come in that order.
            start: The earliest time to keep: a number, or a date such as "2024-05-17 08:00" if the times
                are dates. A date without a zone is in the corpus's zone, but a `datetime64` is UTC.
            stop: The time from which rows are left out.

        Returns:
            The narrower view.

        Examples:
            >>> corpus = sw.from_arrays(np.zeros((100, 2)), time=np.arange(100), columns=["load", "heat"])
            >>> corpus.select(columns="heat", start=10, stop=30)
            <Corpus of arrays: 20 rows x 1 columns in 1 series>
        """
        return Corpus(selected(self._view, series, columns, start, stop))

    def rename(self, columns: Mapping[Any, str] | Sequence[str]) -> "Corpus":
        """Give columns other names, for instance so that `concat` or statistics match them. No store is changed.

        Args:
            columns: A dict from the names or positions of features, or the names of stored targets, to their new
                names. Or a list with a name for each feature in view.

        Returns:
            A view of the same rows.

        Examples:
            >>> sw.from_arrays(np.zeros((100, 2)), columns=["MLII", "V5"]).rename({"V5": "chest"}).columns
            ['MLII', 'chest']
        """
        view = self._view
        schema = view.snapshot.schema
        width = len(schema.columns)
        names = new_names(columns, (*schema.columns, *schema.targets), view.columns, width)
        step: Step = ("rename", (copy.copy(columns),), {}, None)
        snapshot = view.snapshot.renamed(names[:width], names[width:])
        return Corpus(replace(view, snapshot=snapshot, steps=(*view.steps, step)))

    def split(
        self,
        *fractions: float,
        by: str | None = None,
        gap: Any = 0,
        seed: int = 0,
        group: str | Sequence[str] | Literal[False] | None = None,
        rows: Sequence[int | None] | None = None,
        at: Any = None,
        context: bool = False,
    ) -> tuple["Corpus", ...]:
        """Cut the corpus into views that share no row.

        Args:
            *fractions: Two or more shares that add up to 1: of the rows, or with `by="series"` of the series.
            by: "time" cuts the whole corpus at one moment, earlier before later; without times the series are
                taken to follow one another. "within" cuts each series. "series" deals out whole series, and
                each keeps its side however the store changes. The default is "time", or "series" with a `group`.
            gap: What to leave out after each cut. An int counts rows. Anything else is a duration: a
                `timedelta` or text such as "30s" if the times are dates, and else a float.
            seed: Decides which series go where with `by="series"`.
            group: A metadata or id column, or a list of them. The series with one value of it stay together,
                and the fractions count its values. By default those with one id do; False parts them too.
            rows: In place of fractions, how many rows of each series each view gets. One may be None, for all
                that the others leave. Without that, later rows are in no view.
            at: In place of fractions, a time or a list of rising times to cut all series at: numbers, or dates as in
                `select`. A row with the time of a cut comes after it. An append moves no row to another view.
            context: Let `x` reach back into earlier rows. Targets stay in their own view.

        Returns:
            One view for each fraction or each of `rows`, or one more than there are times in `at`.

        Examples:
            >>> train, val = sw.from_arrays(np.zeros((100, 3))).split(0.8, 0.2, gap=5)
            >>> train.rows, val.rows
            (80, 15)
            >>> [view.rows for view in sw.from_arrays(np.zeros((100, 3)), time=np.arange(100)).split(at=[60, 90])]
            [60, 30, 10]
        """
        rule = SplitRule(by, gap, seed, group, context)
        return tuple(map(Corpus, split_view(self._view, fractions, rule, rows, at)))

    def kfold(
        self,
        k: int,
        by: str | None = None,
        *,
        group: str | Sequence[str] | Literal[False] | None = None,
        gap: Any = 0,
        walk_forward: bool = False,
        context: bool = False,
        seed: int = 0,
    ) -> Iterator[tuple["Corpus", "Corpus"]]:
        """The `(train, val)` of each fold of a cross-validation. No row of `val` is in a window of `train`.

        Args:
            k: The number of folds.
            by: As in `split`: "time", "within" or "series". The default is "time", or "series" with a `group`.
            group: As in `split`: the columns whose series stay together. By default those with one id do.
            gap: What to leave out of `train` on each side of `val`: rows, or a duration.
            walk_forward: Train only on what comes before `val`. The first of k + 1 blocks is then never `val`.
            context: Let the `x` of `val` reach back into earlier rows. Its targets stay its own.
            seed: Decides which series go where with `by="series"`.

        Examples:
            >>> folds = sw.from_arrays(np.zeros((100, 3))).kfold(3, gap=5, walk_forward=True)
            >>> [(train.rows, val.rows) for train, val in folds]
            [(20, 25), (45, 25), (70, 25)]
        """
        folds = fold_views(self._view, k, SplitRule(by, gap, seed, group, context), bool(walk_forward))
        return ((Corpus(train), Corpus(val)) for train, val in folds)

    def __or__(self, other: "Corpus") -> "Corpus":
        """The rows that are in either of two views of one corpus. Where they meet, windows cross over."""
        if not isinstance(other, Corpus):
            return NotImplemented
        view = self._view
        view.require_joinable(other._view)
        spans = Spans.union(view.spans, other._view.spans)
        return Corpus(view.after(("|", other._view.steps, {}, None), spans, view.gone | other._view.gone))

    def stats(self, by: Literal["series"] | None = None, *, columns: Any = None) -> Stats:
        """The `Stats` of this view's rows alone. A store knows most of them, so few rows are read.

        Args:
            by: With "series", each series gets figures of its own, and `normalize` scales it by those.
            columns: A name or a list of names, of features or of stored targets. By default the view's features.

        Examples:
            >>> sw.from_arrays(np.arange(10.0)).split(0.5, 0.5)[0].stats().mean
            array([2.])
        """
        return stats_of(self._view, by, columns)

    def save(
        self, path: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None
    ) -> "Corpus":
        """Write the rows of this view, with their labels, targets, masks and times, to a new store.

        Args:
            path: A new or empty folder, or a URL.
            storage_options: For a URL, as in `open`.

        Returns:
            The corpus of the new store. Its series keep their numbers, and it splits as this view does.

        Examples:
            >>> sw.from_arrays(np.zeros((100, 3)), labels=np.arange(100) % 2).save("saved.zarr").class_counts
            [50, 50]
        """
        view = self._view
        storage = open_storage(path, storage_options)
        save_rows(view, storage)
        return Corpus(View.whole(open_snapshot(storage)))

    def to_parquet(self, path: str | os.PathLike[str]) -> None:
        """Write the rows of this view to one Parquet file, with their series, row, time, labels, targets and mask.

        Args:
            path: A local file, which is overwritten. The rows are streamed, so there may be more than memory holds.

        Examples:
            >>> sw.open("corpus.zarr").to_parquet("corpus.parquet")
        """
        write_parquet(self._view, path)

    def __repr__(self) -> str:
        view = self._view
        size = f"{self.rows:,} rows x {len(view.columns):,} columns in {len(view.spans.distinct_series):,} series"
        classes = f"; classes {listing(self.classes, 8)}" if self.classes else ""
        return f"<Corpus of {printable(view.origin)}: {size}{classes}>"

    def _repr_html_(self) -> str:
        series = (item.name for item in self.series)
        facts = {
            "from": self._view.origin,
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

    Examples:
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
