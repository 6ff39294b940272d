"""Arrays and data frames in memory, as the rows that the training store would hold of them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardwin.errors import ShardwinError
from shardwin.inference.matching import missing_columns, positions_by_name, positions_by_width
from shardwin.inference.preparation import Preparation
from shardwin.ingest.sources.table import changed_by_cast
from shardwin.ingest.upkeep.functions import SeriesFunction, StoredSeries, checked_values
from shardwin.store.read.arrays import ArrayPart
from shardwin.store.schema import FEATURES, TARGETS, TIME, column_field


def is_frame(data: Any) -> bool:
    """Whether it is a data frame of pandas, an Arrow table or the like, or a dict of columns."""
    return (
        isinstance(data, Mapping) or hasattr(type(data), "iloc") or hasattr(type(data), "__arrow_c_stream__")
    )


class GivenRows:
    """An array of (rows, columns) or a data frame. `names` is None if its columns have none."""

    def __init__(self, data: Any, columns: Sequence[Any] | None) -> None:
        self._array = self._index = None
        self._columns: list[Any] = []
        names = None
        if hasattr(type(data), "iloc"):
            frame = data.to_frame() if data.ndim == 1 else data
            # The public ways of pandas take 2 ms for 200 columns that lie apart, as those of read_csv do.
            names, self._columns = frame.columns.tolist(), list(frame._iter_column_arrays())
            self._index = frame.index
        elif isinstance(data, Mapping):
            names, self._columns = list(data), [getattr(each, "array", each) for each in data.values()]
        elif is_frame(data):
            table = pa.table(data)
            names, self._columns = table.column_names, table.columns
        else:
            self._array = _as_matrix(data)
        lengths = {len(each) if hasattr(each, "__len__") else -1 for each in self._columns}
        if self._array is None and (len(lengths) != 1 or -1 in lengths):
            raise ShardwinError("The data needs at least one column, and the same number of rows in each.")
        self.rows, self.width = (
            (lengths.pop(), len(self._columns)) if self._array is None else self._array.shape
        )
        if columns is not None:
            names = [columns] if isinstance(columns, str) else list(columns)
            if len(names) != self.width:
                raise ShardwinError(
                    f"columns has {len(names):,} names, but the data has {self.width:,} columns."
                )
        self.names = None if names is None else tuple(names)

    def numbers(self, positions: list[int], start: int, dtype: str) -> NDArray[Any]:
        """Return some columns from the row `start` on: of an array in its own dtype, and else in the float `dtype`."""
        if self._array is not None:
            tail = self._array[start:]
            return tail if positions == list(range(self.width)) else tail.take(positions, axis=1)
        values = np.empty((len(positions), self.rows - start), dtype)
        with np.errstate(over="ignore"):
            for out, position in zip(values, positions, strict=True):
                column = self._columns[position][start:]
                try:
                    out[:] = column.to_numpy(dtype, na_value=np.nan) if hasattr(column, "isna") else column
                except (ValueError, TypeError) as error:
                    name = self.names[position] if self.names else position
                    raise ShardwinError(
                        f"The column {name!r} must hold numbers: {error}. Convert it."
                    ) from None
        return values.T

    def column(self, position: int, start: int) -> NDArray[Any]:
        if self._array is not None:
            return self._array[start:, position]
        return _plain(self._columns[position][start:])

    def index(self, start: int) -> NDArray[Any] | None:
        """Return the index of a data frame, if it is one of dates or has a name."""
        if self._index is None or not (self._index.dtype.kind == "M" or self._index.name):
            return None
        return _plain(self._index.array[start:])


def _plain(values: Any) -> NDArray[Any]:
    """Return a column as an array. Dates with a zone are in UTC."""
    return np.asarray(values.tz_convert(None) if getattr(values, "tz", None) else values)


def _as_matrix(data: Any) -> NDArray[Any]:
    if hasattr(data, "detach"):
        data = (data.float() if "bfloat16" in str(data.dtype) else data).numpy(force=True)
    if np.ma.is_masked(data):
        data = data.astype(np.result_type(data.dtype, np.float32)).filled(np.nan)
    array = np.asarray(data)
    if array.ndim not in (1, 2) or array.dtype.kind not in "biuf":
        raise ShardwinError(
            f"The rows must be a data frame, or numbers of the shape (rows, columns), not {array.dtype} of the shape "
            f"{array.shape}. For files, use recipe.dataset."
        )
    return array[:, None] if array.ndim == 1 else array


class ColumnSource:
    """How the columns of `x`, and any of the `optional` ones that are there, come from data with these `names`."""

    def __init__(
        self, preparation: Preparation, names: Sequence[Any] | None, width: int, optional: Sequence[str] = ()
    ) -> None:
        self._preparation = preparation
        schema = preparation.schema
        if names is None:
            found = positions_by_width(preparation, width)
        else:
            names = [preparation.options.renamed(str(name)) for name in names]
            found = positions_by_name(preparation, names)
        self.columns = (*preparation.columns, *(name for name in optional if name in found))
        lacking = [name for name in self.columns if name not in found]
        self.functions = preparation.functions_for(lacking)
        self._read = schema.columns if self.functions else self.columns
        if absent := [name for name in self._read if name not in found]:
            options = preparation.options
            roles = options.names_in("label", "time", "series", "drop", "mask")
            others = [
                name for i, name in enumerate(names or ()) if i not in found.values() and name not in roles
            ]
            raise missing_columns("The data", absent, others)
        self._positions = [found[name] for name in self._read]

    def values(
        self, rows: GivenRows, start: int, functions: Mapping[str, SeriesFunction] | None, times: Any = None
    ) -> NDArray[Any]:
        """Return the `columns` from the row `start` on, in the store's dtype. Functions are given all rows."""
        preparation = self._preparation
        if not self.functions:
            has_added = any(column.name in self._read for column in preparation.schema.added)
            return self._stored(
                rows, start, (preparation.schema.as_read() if has_added else preparation.schema).dtype
            )
        preparation.require_functions(self.functions, functions)
        sources = self._stored(rows, 0, preparation.schema.dtype)
        columns = dict(zip(self._read, sources.T, strict=True))
        for sees, stage in groupby(preparation.schema.added, lambda column: column.sees):
            series = self._series(columns, sees, times)
            for column in stage:
                dtype = preparation.schema.spec(column_field(column.name)).dtype
                columns[column.name] = np.full(rows.rows, np.nan, dtype)
                if functions and column.name in self.functions:
                    values = checked_values(
                        functions[column.name], column.name, dtype, series, may_flatten=True
                    )
                    columns[column.name] = np.concatenate(list(values))
        return np.column_stack([columns[name][start:] for name in self.columns])

    def _stored(self, rows: GivenRows, start: int, dtype: str) -> NDArray[Any]:
        """Return the columns that are read as ingest stores them. Values that whole numbers cannot hold stay floats."""
        marks = self._preparation.options.missing_numbers
        is_float = np.dtype(dtype).kind == "f"
        given = rows.numbers(self._positions, start, dtype if is_float and not marks else "float64")
        with np.errstate(over="ignore", invalid="ignore"):
            values = given.astype(dtype, copy=False)
            if not is_float and given.dtype != dtype and changed_by_cast(given, values).any():
                values = given
            for mark in marks:
                # A frame's columns of float32 have become float64 here.
                if (absent := (given == mark) | (given == float(np.float32(mark)))).any():
                    values = np.where(absent, np.float32(np.nan), values)
        return values

    def _series(self, columns: Mapping[str, NDArray[Any]], sees: int, times: Any) -> StoredSeries:
        """Return what a function is given that saw the first `sees` added columns."""
        stored = self._preparation.schema
        added = stored.added[:sees]
        schema = replace(stored, added=added, targets=(), label_sets=(), mask_shape=None).as_read()
        fields = {FEATURES: np.column_stack([columns[name] for name in schema.columns])}
        if schema.targets:
            fields[TARGETS] = np.column_stack([columns[name] for name in schema.targets])
        if times is None:
            schema = replace(schema, time=None)
        else:
            fields[TIME] = times
        part = ArrayPart(schema, "0", fields, {})
        unfilled = {column.name for column in added} - set(self.functions)
        return StoredSeries("0", part.rows, schema.columns, part, 0, schema, unfilled)
