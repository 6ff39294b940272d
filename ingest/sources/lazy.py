"""Arrays whose rows are worked out when they are read."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from shardwin.ingest.sources.table import Column

UNSTATED = Column("", "")


class Array(Protocol):
    """NumPy, HDF5 and Zarr arrays all are one. Only slices, and tuples of them, are asked for."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, rows: Any, /) -> Any: ...


@dataclass(frozen=True)
class LazyArray:
    """An array whose rows are computed when they are read.

    `column` has what its file states about its columns, such as their unit. `chunks` is as in HDF5.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[Any], Any]
    column: Column = UNSTATED
    chunks: tuple[int, ...] | None = None

    def __getitem__(self, rows: Any) -> Any:
        return self.read(rows)


def stated(array: Array) -> Column:
    return array.column if isinstance(array, LazyArray) else UNSTATED


def by_rows(
    shape: tuple[int, ...], dtype: Any, read: Callable[[int, int], Any], column: Column = UNSTATED
) -> LazyArray:
    """Return a lazy array whose whole rows come from `read(start, stop)`."""

    def sliced(index: Any) -> Any:
        first, *others = index if isinstance(index, tuple) else (index,)
        start, stop, _ = first.indices(shape[0])
        return np.asarray(read(start, stop))[(slice(None), *others)]

    return LazyArray(shape, np.dtype(dtype), sliced, column)


def channels(rows: int, dtype: Any, read: Callable[[int, int], Any], units: Sequence[str]) -> list[LazyArray]:
    """An array for each column of the (rows, columns) that `read` gives. A batch is read once for them all."""
    block = lru_cache(maxsize=1)(read)

    def one(position: int, start: int, stop: int) -> Any:
        return block(start, stop)[:, position]

    columns = [Column("", "", unit=unit or None) for unit in units]
    return [
        by_rows((rows,), dtype, partial(one, position), column) for position, column in enumerate(columns)
    ]


def keyed(names: Sequence[str | None], arrays: Sequence[Array]) -> dict[str, Array]:
    """A name that is missing, or comes twice, gets the array's position."""
    keys = [
        name if name and names.count(name) == 1 else f"{name}.{position}" if name else str(position)
        for position, name in enumerate(names)
    ]
    return dict(zip(keys, arrays, strict=True))


def repeated(array: Array, times: int, rows: int) -> LazyArray:
    """An implied column with each value `times` times over. Rows that are left after them have no value."""
    values = np.asarray(array[tuple(slice(None) for _ in array.shape)]).reshape(-1)
    if math.prod(array.shape) * times < rows:
        values = np.array([*values.tolist(), None], object)

    def read(start: int, stop: int) -> NDArray[Any]:
        return values[np.arange(start, stop) // times]

    return by_rows((rows,), values.dtype, read, Column("", "", implied=True))
