"""The newest window of some rows in memory, made by the same copy that fills a dataset's batches."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from shardwin.corpus.stats import in_terms, scale_of
from shardwin.corpus.times import duration
from shardwin.engine.outputs import _scaled_in, torch_dtype
from shardwin.errors import ShardwinError
from shardwin.inference.preparation import Preparation
from shardwin.inference.tables import ColumnSource, GivenRows
from shardwin.ingest.sources.table import DATETIME, Column, SourceError, name_key
from shardwin.ingest.sources.times import TimeParser
from shardwin.ingest.upkeep.functions import SeriesFunction
from shardwin.plan.geometry import rows_of_x
from shardwin.store.read.copying import Blocks, Copier, Cut, Format, Ranges

_BFLOAT16_EXPONENT = 0x7F80


class NewestWindow:
    """Prepares one window at a time. What depends only on a header or a series is worked out once for each."""

    def __init__(self, preparation: Preparation) -> None:
        self._preparation = preparation
        self._window = preparation.window
        self._rows = rows_of_x(preparation.window)
        self._dtype = torch_dtype(preparation.dtype)
        self._header = lru_cache(16)(self._read_header)
        self._copier = lru_cache(4096)(self._make_copier)

    def __call__(
        self,
        data: Any,
        columns: Sequence[Any] | None,
        series: Any,
        functions: Mapping[str, SeriesFunction] | None,
        with_mask: bool,
    ) -> Any:
        rows = GivenRows(data, columns)
        source, time, ids = self._header(rows.names, rows.width)
        start = max(rows.rows - self._rows.last - 1, 0)
        self._require_rows(rows.rows, "there are only")
        for position in ids:
            if ((own := rows.column(position, start)) != own[-1]).any():
                name = (rows.names or ())[position]
                raise ShardwinError(
                    f"The last rows have several ids in {name!r}. Pass the rows of one series."
                )
        earliest = 0 if source.functions else start
        times = self._times(rows, time, earliest)
        if times is not None:
            start += self._rows_before_a_gap(times[start - earliest :], start)
        values = source.values(rows, start, functions, times)
        x, valid = self._cut(values, series.item() if hasattr(series, "item") else series, start)
        if not with_mask:
            return self._in_layout(x).view(self._dtype)
        if self._preparation.schema.mask_shape is not None:
            raise ShardwinError(
                "The training data had a stored mask, which only recipe.dataset reads. Use that."
            )
        mask = self._in_layout(valid) if self._window.nan == "mask" else torch.from_numpy(valid)
        return self._in_layout(x).view(self._dtype), mask

    def _read_header(
        self, names: tuple[Any, ...] | None, width: int
    ) -> tuple[ColumnSource, int | None, list[int]]:
        """Return how the columns are read, and the positions of the time and of the ids."""
        axis = self._preparation.schema.time
        options = self._preparation.options
        positions = {
            name_key(options.renamed(str(name))): position for position, name in enumerate(names or ())
        }
        ids = map(name_key, options.names_in("series"))
        time = positions.get(name_key(axis.name)) if axis else None
        return (
            ColumnSource(self._preparation, names, width),
            time,
            [positions[key] for key in ids if key in positions],
        )

    def _require_rows(self, rows: int, why: str) -> None:
        least = ((self._window.min_length or self._rows.count) - 1) * self._rows.step + 1
        if rows < least:
            raise ShardwinError(f"A window takes {least:,} rows, but {why} {rows:,}. Wait for more.")

    def _times(self, rows: GivenRows, position: int | None, start: int) -> NDArray[Any] | None:
        """Return the times from the row `start` on as the store has them, or None if the rows have none.

        Times that cannot be read are no error unless gaps matter, since they only serve to check the order.
        """
        axis = self._preparation.schema.time
        cells = rows.index(start) if position is None else rows.column(position, start)
        if axis is None or cells is None:
            return None
        if cells.dtype.kind == "M" and axis.kind == "datetime":
            return cells.astype("M8[ns]", copy=False).view(np.int64)
        if cells.dtype.kind in "iuf" and axis.kind != "datetime":
            return cells
        if position is None:
            return None
        options = self._preparation.options
        with suppress(SourceError, pa.ArrowException):
            is_text = cells.dtype.kind in "OUT"
            given = pa.array(cells, from_pandas=True).cast(pa.string()) if is_text else cells
            column = Column(axis.name, DATETIME if is_text and axis.kind == "datetime" else cells.dtype.name)
            return TimeParser(
                column, options.time_format, options.decimal, lambda: [given], options.years_from
            ).parse(given)[0]
        if self._window.max_gap is not None:
            raise ShardwinError(
                f"max_gap needs the times in {axis.name!r}, which cannot be read from these rows alone. Convert them "
                "to dates first, as with pandas.to_datetime."
            )
        return None

    def _rows_before_a_gap(self, times: NDArray[Any], start: int) -> int:
        """Return how many of the window's rows lie before its last gap, and raise if time steps back among them."""
        if (back := times[1:] < times[:-1]).any():
            raise ShardwinError(
                f"Time steps back at row {start + back.argmax() + 1:,} (from 0). Sort the rows, with the newest last."
            )
        axis = self._preparation.schema.time
        if self._window.max_gap is None or axis is None:
            return 0
        gaps = np.flatnonzero(np.diff(times) > duration("max_gap", self._window.max_gap, axis))
        lost = int(gaps[-1]) + 1 if len(gaps) else 0
        self._require_rows(len(times) - lost, f"after the gap in time at row {start + lost:,} there are only")
        return lost

    def _make_copier(self, series: Any) -> Copier:
        preparation = self._preparation
        stats = preparation.normalize
        terms = None
        if stats is not None:
            if stats.series is not None and series is None:
                raise ShardwinError("The statistics are by series. Say whose rows these are, with series=.")
            scale = scale_of(stats, list(map(preparation.shown, preparation.columns)), [series])
            terms = in_terms(
                scale.reshape(2, -1), _scaled_in(self._dtype, [preparation.schema.as_read().dtype])
            )
        columns = tuple(range(len(preparation.columns)))
        is_transposed = self._window.layout == "channels"
        cut = Cut(
            columns,
            columns,
            len(columns),
            preparation.dtype,
            **vars(self._rows),
            transposed=is_transposed,
            scale=terms,
        )
        return Copier([cut])

    def _cut(self, values: NDArray[Any], series: Any, start: int) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """Return the window that ends with `values`, with a batch axis, and which of its rows or values are real."""
        copier = self._copier(series)
        (cut,) = copier.cuts
        first = len(values) - self._rows.last - 1
        shape = (1, cut.width, cut.count) if cut.transposed else (1, cut.count, cut.width)
        is_bfloat16 = cut.dtype == "bfloat16"
        x = (np.zeros if first < 0 else np.empty)(shape, "int16" if is_bfloat16 else cut.dtype)
        if not np.can_cast(values.dtype, x.dtype) and not self._dtype.is_floating_point:
            raise ShardwinError(
                f"The rows have values that the training's {self._dtype} cannot hold. Mend them."
            )
        ranges = Ranges.of(np.array([first]), np.array([0]), np.array([0]), np.array([self._rows.last + 1]))
        copier.copy(values, Format(values.dtype.name, cut.columns), ranges, [Blocks([x])])
        real = np.arange(first, len(values), cut.step)[None] >= 0
        if self._window.nan == "keep":
            return x, real
        finite = (x & _BFLOAT16_EXPONENT) != _BFLOAT16_EXPONENT if is_bfloat16 else np.isfinite(x)
        if not finite.all():
            self._check_nonfinite(values, ~(finite[0].T if cut.transposed else finite[0]), start)
            x[~finite] = 0
        if self._window.nan != "mask":
            return x, real
        return x, finite & (real[:, None] if cut.transposed else real[..., None])

    def _check_nonfinite(self, values: NDArray[Any], flags: NDArray[np.bool_], start: int) -> None:
        """Raise for the values of a window that `flags` marks, unless they are missing ones that are to be masked."""
        steps, columns = np.nonzero(flags)
        rows = len(values) - 1 - self._rows.last + steps * self._rows.step
        overflows = np.isfinite(values[rows, columns])
        if overflows.any() or self._window.nan != "mask":
            row, column = rows[overflows.argmax()], columns[overflows.argmax()]
            problem = (
                f"which is too large for {self._dtype}"
                if overflows.any()
                else "and no training window had that"
            )
            raise ShardwinError(
                f"Row {start + row:,} (from 0) has {values[row, column]} in the column "
                f"{self._preparation.columns[column]!r}, {problem}. Mend it, or wait until it has left the window."
            )

    def _in_layout(self, window: NDArray[Any]) -> torch.Tensor:
        shapes = {"flat": (1, -1), "image": (*window.shape, 1)}
        return torch.from_numpy(window.reshape(shapes.get(self._window.layout, window.shape)))
