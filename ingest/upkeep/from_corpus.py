"""A column of another corpus, such as a store of predictions, as the values of an added column."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwin.corpus.view import View
from shardwin.errors import ShardwinError, listing, printable
from shardwin.ingest.upkeep.functions import StoredSeries
from shardwin.store.read.snapshot import Snapshot
from shardwin.store.schema import FEATURES, TIME
from shardwin.store.write.amend import BLOCK_ROWS

PREDICTIONS = "predictions"
"""The key of `Manifest.ingest` that marks a store of predictions.

Its "origins" give, by the name of a series, the name and the row at which it began in the corpus that was scored,
unless those are its own name and 0. Its "ahead" says how many rows after its window's last row a prediction lies.
"""

_READ_BYTES = 2**23


class _Stretch(NamedTuple):
    """The corpus rows from `start` to `stop` belong to the rows of a stored series from `first` on."""

    first: int
    start: int
    stop: int


class CorpusColumn:
    """A `SeriesFunction` that gives the one column of a view, and NaN for the rows that the view lacks."""

    takes_whole_series = True

    def __init__(self, name: str, view: View, store: Snapshot) -> None:
        """Match the view's series with those of the `store`, which is to get the column `name`."""
        if not view.snapshot.complete:
            raise ShardwinError(f"The corpus for {name!r} is incomplete. Finish the run that writes it.")
        if len(view.columns) > 1:
            raise ShardwinError(
                f"The corpus for {name!r} has the columns {listing(view.column_names)}. Choose one, as in "
                f"corpus.select(columns={view.column_names[0]!r})."
            )
        self._name = name
        self._snapshot = snapshot = view.snapshot
        self._column = view.columns[0]
        record = snapshot.manifest.ingest.get(PREDICTIONS) if snapshot.manifest else None
        self.ahead: int = record["ahead"] if record else 0
        self._stretches: dict[str, list[_Stretch]] = defaultdict(list)
        rows = dict(zip(store.series_names, np.diff(store.series_starts).tolist(), strict=True))
        for index, start, stop in np.stack(
            [view.spans.series, view.spans.starts, view.spans.stops], 1
        ).tolist():
            series, origin = self._origin(index, record, rows)
            first = origin + start - int(snapshot.series_starts[index])
            self._stretches[series].append(_Stretch(first, start, stop))

    def __call__(self, series: StoredSeries) -> Iterator[NDArray[Any]]:
        step = max(_READ_BYTES // self._snapshot.schema.spec(FEATURES).row_bytes, 1)
        done = 0
        for first, start, stop in sorted(self._stretches.get(series.name, ())):
            yield from _nans(first - done)
            for row in range(start, stop, step):
                end = min(row + step, stop)
                self._require_same_times(series, first + row - start, row, end)
                yield self._snapshot.read(FEATURES, row, end)[:, self._column]
            done = first + stop - start
        yield from _nans(series.rows - done)

    def _origin(
        self, index: int, record: Mapping[str, Any] | None, rows: Mapping[str, int]
    ) -> tuple[str, int]:
        """Return the stored series that a series of the corpus belongs to, and the row at which it begins there."""
        name = self._snapshot.series_names[index]
        length = int(np.diff(self._snapshot.series_starts[index : index + 2])[0])
        series, origin = record["origins"].get(name, (name, 0)) if record else (name, 0)
        if series not in rows:
            raise self._mismatch(f"the store has no series {series!r}, but {listing(rows, 4)}")
        # Only predictions record which rows of a series they are of.
        if origin + length > rows[series] or (not record and length != rows[series]):
            raise self._mismatch(
                f"it ends at row {origin + length:,} of {series!r}, which has {rows[series]:,} in the store"
            )
        return series, origin

    def _require_same_times(self, series: StoredSeries, first: int, start: int, stop: int) -> None:
        if self._snapshot.schema.time and series.has_time:
            ours = self._snapshot.read(TIME, start, stop)
            theirs = series.time(first, first + stop - start)
            if len(
                rows := np.flatnonzero(
                    ours != (theirs.view(np.int64) if theirs.dtype.kind == "M" else theirs)
                )
            ):
                raise self._mismatch(
                    f"row {first + rows[0]:,} of {series.name!r} has another time in the store"
                )

    def _mismatch(self, problem: str) -> ShardwinError:
        return ShardwinError(
            printable(
                f"The corpus for {self._name!r} is of other rows: {problem}. Make the predictions from a view of this "
                "store as it is now, or leave other series out with select(series=)."
            )
        )


def _nans(rows: int) -> Iterator[NDArray[Any]]:
    return (np.full(min(BLOCK_ROWS, rows - done), np.nan) for done in range(0, rows, BLOCK_ROWS))
