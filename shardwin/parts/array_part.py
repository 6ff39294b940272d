"""A part whose rows are the caller's own arrays."""

import mmap
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.store.checksum import crc32c
from shardwin.store.index import ArrayRecord, LabelCounter, LabelIndex, TimeRanges, nonfinite_bits
from shardwin.store.moments import Moments, merged, moments_of, no_moments
from shardwin.store.schema import FEATURES, MOMENTS, NONFINITE, TARGETS, TIME, Schema, label_field
from shardwin.store.shards import ReadCost

Echoes = dict[tuple[str, int], int]

_SLAB_ROWS = 2**20


class ArrayPart:
    """One series. It is both the `Part` and its `Summary`. `fields` are neither copied nor changed.

    `echoes` has the feature column that a field's column is a view of, by field and column.
    """

    def __init__(self, schema: Schema, name: str, fields: Mapping[str, NDArray[Any]], echoes: Echoes) -> None:
        self.schema = schema
        self.fields = dict(fields)
        self.echoes = echoes
        self.rows = len(fields[FEATURES])
        self.series_names = [name]
        self.series_rows = np.array([self.rows], np.int64)

    def read(self, field: str, start: int, stop: int, cost: ReadCost | None = None) -> NDArray[Any]:
        if field == NONFINITE:
            return nonfinite_bits(*self._values(start, stop))
        if field == MOMENTS:
            size = self.schema.block_rows
            blocks = [self._values(block * size, (block + 1) * size) for block in range(start, stop)]
            return np.stack([np.hstack([moments_of(some) for some in block]) for block in blocks])
        return self.fields[field][start:stop].astype(self.schema.spec(field).dtype, copy=False)

    def read_into(self, field: str, start: int, stop: int, out: NDArray[Any], cost: ReadCost) -> None:
        rows = self.fields[field][start:stop]
        out[: len(rows)] = rows.reshape(len(rows), *out.shape[1:])
        cost.bytes += rows.nbytes

    def unit_rows(self, field: str) -> int:
        return self.schema.chunk_rows

    @property
    def mapped(self) -> bool:
        """Whether the features lie in a file, where reading them at random would be slow."""
        return _mapping_of(self.fields[FEATURES]) is not None

    @cached_property
    def arrays(self) -> dict[str, ArrayRecord]:
        """The digests are of a sample of rows: enough to notice that a checkpoint is of other data."""
        step = max(self.rows // 256, 1)
        return {
            field: ArrayRecord("", rows.nbytes, crc32c(rows[::step].tobytes()))
            for field, rows in self.fields.items()
        }

    @cached_property
    def labels(self) -> dict[str, LabelIndex]:
        indexes = {}
        for labels in self.schema.label_sets:
            counter = LabelCounter(self.schema.chunk_rows)
            for start in range(0, self.rows, _SLAB_ROWS):
                counter.add(self.read(label_field(labels.name), start, start + _SLAB_ROWS))
            indexes[labels.name] = counter.finish()
        return indexes

    @cached_property
    def nonfinite_chunks(self) -> NDArray[np.int64]:
        size = self.schema.chunk_rows
        finite = [
            all(np.isfinite(some).all() for some in self._values(start, start + size))
            for start in range(0, self.rows, size)
        ]
        return np.flatnonzero(np.logical_not(finite))

    @cached_property
    def times(self) -> NDArray[Any]:
        ranges = TimeRanges(self.schema.block_rows, self.schema.spec(TIME).dtype)
        for start in range(0, self.rows, _SLAB_ROWS):
            ranges.add(self.read(TIME, start, start + _SLAB_ROWS))
        return ranges.finish()

    @cached_property
    def moments(self) -> Moments:
        total = no_moments(self.schema.value_count)
        for block in range(-(-self.rows // self.schema.block_rows)):
            total = merged(np.stack([total, self.read(MOMENTS, block, block + 1)[0]]))
        return total

    def __getstate__(self) -> dict[str, Any]:
        """A memmap travels to a spawned worker as its place in its file, not as a copy of its rows."""
        return vars(self) | {"fields": {field: _portable(rows) for field, rows in self.fields.items()}}

    def _values(self, start: int, stop: int) -> list[NDArray[Any]]:
        return [self.fields[field][start:stop] for field in (FEATURES, TARGETS) if field in self.fields]


def find_echoes(features: NDArray[Any], fields: Mapping[str, NDArray[Any]]) -> Echoes:
    """As in `from_arrays(table, table[:, -1])`, which leaves the answer among the features."""

    def addresses(rows: NDArray[Any]) -> list[int]:
        rows = rows[:, None] if rows.ndim == 1 else rows
        return [rows.ctypes.data + column * rows.strides[1] for column in range(rows.shape[1])]

    near = {field: rows for field, rows in fields.items() if np.may_share_memory(features, rows)}
    columns = {address: column for column, address in enumerate(addresses(features))} if near else {}
    return {
        (field, column): columns[address]
        for field, rows in near.items()
        for column, address in enumerate(addresses(rows))
        if address in columns and rows.strides[0] == features.strides[0]
    }


class _InFile:
    def __init__(self, rows: NDArray[Any], mapping: np.memmap[Any, Any]) -> None:
        offset = mapping.offset + rows.ctypes.data - mapping.ctypes.data
        self._place = (mapping.filename, rows.shape, rows.dtype, offset, rows.strides)

    def __reduce__(self) -> tuple[Any, ...]:
        return _map_again, self._place


def _map_again(path: str, shape: tuple[int, ...], dtype: Any, offset: int, strides: Any) -> NDArray[Any]:
    return np.ndarray(shape, dtype, np.memmap(path, np.uint8, "r"), offset, strides)


def _portable(rows: NDArray[Any]) -> object:
    mapping = _mapping_of(rows)
    if mapping is None or not mapping.filename or mapping.mode == "c":  # A copy on write is not in the file.
        return rows
    return _InFile(rows, mapping)


def _mapping_of(rows: Any) -> np.memmap[Any, Any] | None:
    while isinstance(rows, np.ndarray):
        if isinstance(rows, np.memmap) and isinstance(rows.base, mmap.mmap):
            return rows
        rows = rows.base
    return None
