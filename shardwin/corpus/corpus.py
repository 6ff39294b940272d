"""The corpus: an immutable view of one version of a store, or of arrays."""

import numbers
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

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
    """A series as a view sees it: `rows` rows from its row `start` on. `index` counts in the whole store."""

    name: str
    rows: int
    index: int
    start: int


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
    """Series of feature rows, with their labels, targets and times. Made by `open` and `from_arrays`."""

    def __init__(self, view: View) -> None:
        self._view = view

    @property
    def rows(self) -> int:
        return int(self._view.spans.lengths.sum())

    @property
    def columns(self) -> list[str]:
        """The names of the features."""
        return list(self._view.column_names)

    @cached_property
    def series(self) -> tuple[Series, ...]:
        snapshot, spans = self._view.snapshot, self._view.spans
        starts = spans.starts - snapshot.series_starts[spans.series]
        figures = zip(spans.lengths.tolist(), spans.series.tolist(), starts.tolist(), strict=True)
        return tuple(
            Series(snapshot.series_names[index], rows, index, start) for rows, index, start in figures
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
        """A copy of feature rows `start` to `stop`, exclusive. Series and rows count within this view."""
        (place,) = self._find_series([series])
        snapshot, spans = self._view.snapshot, self._view.spans
        first, rows = int(spans.starts[place]), int(spans.lengths[place])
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
        """A narrower view: some series and columns, by name or place, and the times from `start` to `stop`.

        `stop` is exclusive. Columns come in the order given; series keep the corpus's order.
        """
        view = self._view
        spans, kept = view.spans, view.columns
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

    def split(self, *fractions: float, by: str = "time", gap: Any = 0, seed: int = 0) -> tuple["Corpus", ...]:
        """Views that share no row, one for each fraction.

        `by="time"` cuts the whole corpus, earlier before later; `"within"` cuts each series; `"series"`
        deals out whole series. `gap` leaves out rows after each cut: an int counts rows, and anything
        else is a duration.
        """
        view, keywords = self._view, {"by": by, "gap": gap, "seed": seed}
        return tuple(
            Corpus(View(view.snapshot, spans, view.columns, (*view.steps, ("split", fractions, keywords, i))))
            for i, spans in enumerate(split_spans(view.snapshot, view.spans, fractions, by, gap, seed))
        )

    def stats(self) -> Stats:
        """Statistics of the features of this view alone."""
        view = self._view
        return stats_from(view.column_names, view_moments(view.snapshot, view.spans)[:, list(view.columns)])

    def __repr__(self) -> str:
        storage = self._view.snapshot.storage
        origin = f"{printable(storage.url)}, version {self.version}" if storage else "arrays"
        size = f"{self.rows:,} rows x {len(self._view.columns):,} columns in {len(self._view.spans):,} series"
        classes = f"; classes {listing(self.classes, 8)}" if self.classes else ""
        return f"<Corpus of {origin}: {size}{classes}>"

    def _repr_html_(self) -> str:
        storage, series = self._view.snapshot.storage, (item.name for item in self.series)
        facts = {
            "from": f"{storage.url}, version {self.version}" if storage else "arrays",
            "rows": self.rows,
            "columns": f"{len(self.columns):,} of {self._view.snapshot.schema.dtype}: {listing(self.columns, 8)}",
            "series": f"{len(self.series):,}: {listing(series, 5)}",
        }
        counts, total = zip(self.classes, self.class_counts, strict=True), max(self.rows, 1)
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
    """The store at `path`, as it is now or as it was at `version`. Later appends do not change the result.

    `path` may be a URL such as "s3://bucket/corpus.zarr". What is read from there is kept in the local folder
    `cache`, which all processes of a machine can share, up to `cache_size` ("500GB").
    """
    version = None if version is None else whole_number("version", version, 1)
    storage = open_storage(path, storage_options)
    if cache is not None or cache_size is not None:
        add_cache(storage, cache, cache_size)
    snapshot = open_snapshot(storage, version)
    if storage.cache and version is None:
        storage.cache.retain({array.path for part in snapshot.summaries for array in part.arrays.values()})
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
    for item in wanted:
        if isinstance(item, str) and item in by_name:
            places.append(by_name[item])
        elif hasattr(item, "__index__") and not isinstance(item, bool) and -len(names) <= item < len(names):
            places.append(int(item) % len(names))
        else:
            raise ShardwinError(f"There is no {kind} {item!r}. The {len(names):,} here are {listing(names)}.")
    if not places or len(set(places)) < len(places):
        raise ShardwinError(f"Name at least one {kind}, and each only once, not [{listing(wanted)}].")
    return places


def _as_list(wanted: Any, count: int) -> list[Any]:
    if isinstance(wanted, slice):
        return list(range(count)[wanted])
    single = isinstance(wanted, str | numbers.Integral) or not isinstance(wanted, Iterable)
    return [wanted] if single else list(wanted)
