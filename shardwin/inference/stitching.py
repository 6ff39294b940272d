"""Combining the outputs of overlapping windows into one value for each row, as the windows come in corpus order.

With windows of 4 rows and a stride of 2, the window at row 6 is the last to touch the rows 6 and 7. Once it has been
added those are final and are let go, so only about one window's rows are held, whatever the size of the corpus. Each
row's values are combined in the order of their windows, so the result does not depend on how these were batched.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from shardwin.errors import ShardwinError, printable
from shardwin.inference.placement import Placement
from shardwin.plan.planner import Planner
from shardwin.util.arithmetic import Ints

BEYOND = 2**62
"""Stands for a row after all others."""

_TILE_VALUES = 2**18
_VALUES_PER_CALL = 1000
"""With fewer, NumPy's cost for each call outweighs that of an index for each value."""
_UFUNCS: dict[str, np.ufunc] = {"mean": np.add, "max": np.maximum}
_UNTOUCHED = np.iinfo(np.int32).max


class Scored(NamedTuple):
    """Some windows by the corpus rows at which they start, with their outputs as (windows, rows, outputs)."""

    starts: Ints
    values: NDArray[Any]

    def take(self, which: Any) -> "Scored":
        return Scored(self.starts[which], self.values[which])


class FinalRows(NamedTuple):
    """The result for the corpus rows from `first` on."""

    first: int
    values: NDArray[Any]

    @property
    def stop(self) -> int:
        return self.first + len(self.values)


class Pending(NamedTuple):
    """The corpus rows from `first` on, which later windows may still touch.

    `marks` has each row's number of values. With "center", it has the preference of the row's best value instead.
    """

    first: int
    totals: NDArray[Any]
    marks: NDArray[np.int32]


def window_starts(planner: Planner, series: Ints, starts: Ints) -> Ints:
    """Return the corpus row at which each window of an `info` starts, or raise if the dataset has no such window.

    Of windows that follow one another by one stride, only the first and the last are looked up.
    """
    breaks = (series[1:] != series[:-1]) | (starts[1:] - starts[:-1] != planner.grid.stride)
    bounds = np.concatenate([[0], np.flatnonzero(breaks) + 1, [len(starts)]])
    ends = np.concatenate([bounds[:-1], bounds[1:] - 1])
    origins = _series_starts(planner, series[ends], starts[ends])[: len(bounds) - 1]
    return starts + origins.repeat(np.diff(bounds))


def _series_starts(planner: Planner, series: Ints, starts: Ints) -> Ints:
    """Return the first corpus row of each window's series, once it is checked that the window exists."""
    snapshot = planner.view.snapshot
    grid = planner.grid
    positions = snapshot.series_positions(series)
    origins: Ints = snapshot.series_starts[positions]
    anchors = origins + starts + planner.rule.geometry.anchor
    runs = grid.run_at(anchors)
    steps = anchors - grid.firsts[runs]
    exists = (anchors >= origins) & (anchors < snapshot.series_starts[positions + 1]) & (steps >= 0)
    exists &= steps <= (grid.counts[runs] - 1) * grid.stride + (0 if grid.slack is None else grid.slack[runs])
    if grid.stride > 1 and grid.slack is None:
        exists &= steps % grid.stride == 0
    if not exists.all():
        absent = int(exists.argmin())
        raise ShardwinError(
            f"The dataset has no window at row {starts[absent]:,} of series {series[absent]}. Give Predictions the "
            "dataset that the batches come from, and pass their info unchanged."
        )
    return origins


def given_twice(planner: Planner, start: int) -> ShardwinError:
    snapshot = planner.view.snapshot
    series = snapshot.series_at(start + planner.rule.geometry.anchor)
    return ShardwinError(
        printable(
            f"The window at row {start - snapshot.series_starts[series]:,} of {snapshot.series_names[series]!r} was "
            "given twice, or after a later one. Add each batch of one pass once, in the order in which they come."
        )
    )


class Stitcher:
    """Takes windows in corpus order, and yields the rows that have become final."""

    def __init__(self, planner: Planner, placement: Placement) -> None:
        self._planner = planner
        self._placement = placement
        rows = placement.rows
        self._offsets = np.arange(rows.first, rows.last + 1, rows.step)
        # A row gets at most one value in each column, unless windows of several rows overlap.
        self._combine = placement.combine if rows.count > 1 and placement.combine != "lead" else None
        # Of two windows that are equally near, the earlier wins. The row lies later in that one.
        by_distance = np.lexsort((-self._offsets, np.abs(self._offsets - placement.middle)))
        self._preferences = by_distance.argsort().astype(np.int32)
        self._tile_rows = max(_TILE_VALUES // len(placement.columns), rows.last - rows.first + 1)
        self.latest = -BEYOND
        self.pending = self._blank(0, 0)

    def add(self, windows: Scored) -> Iterator[FinalRows]:
        starts = windows.starts
        if (repeated := np.diff(starts, prepend=self.latest) <= 0).any():
            raise given_twice(self._planner, int(starts[repeated.argmax()]))
        rows = self._placement.rows
        done = 0
        while done < len(starts):
            stop = int(np.searchsorted(starts, starts[done] + self._tile_rows))
            first = int(starts[done]) + rows.first
            self.latest = int(starts[stop - 1])
            yield from self.release(first)
            self._widen(first, self.latest + rows.last + 1)
            self._accumulate(windows.take(slice(done, stop)))
            yield from self.release(self.latest + rows.first + 1)
            done = stop

    def release(self, stop: int) -> Iterator[FinalRows]:
        """Yield the pending rows before the corpus row `stop`, and let go of them."""
        first, totals, marks = self.pending
        count = min(stop - first, len(totals))
        if count <= 0:
            return
        self.pending = Pending(first + count, totals[count:], marks[count:])
        values = totals[:count]
        if self._combine == "mean":
            with np.errstate(invalid="ignore"):  # 0 / 0 is the NaN of a row without a value.
                means = np.empty(values.shape, self._placement.dtype)
                values = np.divide(values, marks[:count, None], out=means, casting="same_kind")
        elif self._combine == "max":
            values[marks[:count] == 0] = np.nan
        yield FinalRows(first, values)

    def _blank(self, first: int, rows: int) -> Pending:
        placement = self._placement
        value = {"mean": 0.0, "max": -np.inf}.get(self._combine or "", np.nan)
        dtype = "float64" if self._combine == "mean" else placement.dtype
        marks = np.full(
            rows if self._combine else 0, _UNTOUCHED if self._combine == "center" else 0, np.int32
        )
        return Pending(first, np.full((rows, len(placement.columns)), value, dtype), marks)

    def _widen(self, first: int, stop: int) -> None:
        """Make the pending rows, which begin at `first` if there are any, reach to `stop`."""
        old = self.pending
        self.pending = self._blank(first, stop - first)
        self.pending.totals[: len(old.totals)] = old.totals
        self.pending.marks[: len(old.marks)] = old.marks

    def _accumulate(self, windows: Scored) -> None:
        real = self._real_rows(windows.starts)
        if self._combine in _UFUNCS and real is None:
            stride = self._planner.grid.stride
            bounds = [
                0,
                *(np.flatnonzero(np.diff(windows.starts) != stride) + 1).tolist(),
                len(windows.starts),
            ]
            apart = max(stride // self._placement.rows.step, 1)
            calls = (len(bounds) - 1) * -(-len(self._offsets) // apart)
            if calls * _VALUES_PER_CALL <= windows.values.size:
                for start, stop in pairwise(bounds):
                    self._accumulate_evenly_spaced(windows.take(slice(start, stop)), stride, apart)
                return
        self._accumulate_by_index(windows, real)

    def _accumulate_evenly_spaced(self, windows: Scored, stride: int, apart: int) -> None:
        """Add windows that lie `stride` apart, `apart` steps of each at a time, since so many never share a row.

        The last steps come first, because those are the ones that a row has from its earliest window.
        """
        first, totals, marks = self.pending
        row = int(windows.starts[0]) + self._placement.rows.first - first

        def by_window(array: NDArray[Any]) -> NDArray[Any]:
            pitch, *others = array.strides
            strides = min(stride, len(array)) * pitch, self._placement.rows.step * pitch, *others
            return as_strided(array[row:], windows.values.shape[: array.ndim + 1], strides)

        totals, marks = by_window(totals), by_window(marks)
        with np.errstate(invalid="ignore"):
            for step in reversed(range(0, len(self._offsets), apart)):
                some = np.s_[:, step : step + apart]
                _UFUNCS[self._placement.combine](totals[some], windows.values[some], out=totals[some])
                marks[some] += 1

    def _accumulate_by_index(self, windows: Scored, real: NDArray[np.bool_] | None) -> None:
        first, totals, marks = self.pending
        rows = (windows.starts - first)[:, None] + self._offsets

        def each(array: NDArray[Any]) -> NDArray[Any]:
            """Return the items of the real rows, window after window."""
            return array.reshape(-1, *array.shape[2:]) if real is None else array[real]

        steps = np.broadcast_to(np.arange(len(self._offsets)), rows.shape)
        rows = each(rows)
        values = each(windows.values)
        if self._placement.combine == "lead":
            totals.reshape(len(totals), len(self._offsets), -1)[rows, each(steps)] = values
        elif self._combine is None:
            totals[rows] = values
        elif self._combine == "center":
            preferences = self._preferences[each(steps)]
            np.minimum.at(marks, rows, preferences)
            best = np.flatnonzero(marks[rows] == preferences)
            totals[rows[best]] = values[best]
        else:
            # `ufunc.at` is quick only with one axis and one dtype.
            width = totals.shape[1]
            cells = rows if width == 1 else (rows[:, None] * width + np.arange(width)).ravel()
            combine = _UFUNCS[self._combine]
            with np.errstate(invalid="ignore"):
                combine.at(totals.reshape(-1), cells, values.astype(totals.dtype, copy=False).ravel())
            np.add.at(marks, rows, np.int32(1))

    def _real_rows(self, starts: Ints) -> NDArray[np.bool_] | None:
        """Return which rows of each window's output exist, or None if all do.

        Padding does not. Nor does a row beyond the end of the data, which only a window without its target can reach.
        """
        planner = self._planner
        geometry = planner.rule.geometry
        if planner.grid.floors is None and self._offsets[-1] < geometry.reach:
            return None
        spans = planner.view.spans
        anchors = starts + geometry.anchor
        rows = starts[:, None] + self._offsets
        real: NDArray[np.bool_] = (
            rows < spans.stops[np.searchsorted(spans.stops, starts + geometry.reach), None]
        )
        if planner.grid.floors is not None:
            real &= rows >= planner.grid.floors[planner.grid.run_at(anchors), None]
        return real


class RowCursor:
    """Reads ranges of corpus rows from a stream of final rows. Both rise, and a row that the stream lacks is NaN."""

    def __init__(self, stream: Iterable[FinalRows], placement: Placement) -> None:
        self._stream = iter(stream)
        self._placement = placement
        self._current: FinalRows | None = FinalRows(-BEYOND, np.empty(0))

    def read(self, start: int, stop: int) -> NDArray[Any]:
        values = np.full((stop - start, len(self._placement.columns)), np.nan, self._placement.dtype)
        while (rows := self._current) and rows.first < stop:
            low = max(rows.first, start)
            high = min(rows.stop, stop)
            if low < high:
                values[low - start : high - start] = rows.values[low - rows.first : high - rows.first]
            if rows.stop >= stop:
                break
            self._current = next(self._stream, None)
        return values

    def exhaust(self) -> None:
        """Take the rest of the stream, whose windows may still raise an error."""
        for _ in self._stream:
            pass
