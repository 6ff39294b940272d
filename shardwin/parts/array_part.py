"""A part whose rows are the caller's own arrays."""

from collections.abc import Mapping
from functools import cached_property
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.parts.mapped import MappedFile, is_mapped, map_again, portable
from shardwin.store.checksum import crc32c
from shardwin.store.index import ArrayRecord, LabelCounter, LabelIndex, TimeRanges, nonfinite_bits
from shardwin.store.moments import Moments, merged, moments_of, no_moments
from shardwin.store.schema import FEATURES, MOMENTS, NONFINITE, TARGETS, TIME, Schema, label_field
from shardwin.store.shards import ReadCost

_map_again = map_again  # Released pickles name it.

Echoes = dict[tuple[str, int], int]

_SLAB_ROWS = 2**20


class ArrayPart:
    """One series. It is both the `Part` and its `Summary`. `fields` are neither copied nor changed.

    `echoes` has the feature column that a field's column is a view of, by field and column.
    `files` has, by field, the file of an array that is mapped without being a memmap.
    """

    files: Mapping[str, MappedFile] = MappingProxyType({})

    def __init__(
        self,
        schema: Schema,
        name: str,
        fields: Mapping[str, NDArray[Any]],
        echoes: Echoes,
        files: Mapping[str, MappedFile] | None = None,
    ) -> None:
        self.files = dict(files or {})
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

    @property
    def mapped(self) -> bool:
        """Whether the features lie in a file, where reading them at random would be slow."""
        return FEATURES in self.files or is_mapped(self.fields[FEATURES])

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

    @property
    def finite_columns(self) -> NDArray[np.bool_]:
        return np.asarray(self.moments[0] == self.rows)

    def __getstate__(self) -> dict[str, Any]:
        """A mapped array travels to a spawned worker as its place in its file, not as a copy of its rows."""
        fields = {field: portable(rows, self.files.get(field)) for field, rows in self.fields.items()}
        # The worker must plan as this process does, but has other addresses.
        return vars(self) | {"fields": fields, "files": dict.fromkeys(self.files, MappedFile())}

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
