"""The interface of a part, a part as it lies in a store, and one with its added columns beside the others."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from shardwin.io.storage import ReadCost, Storage
from shardwin.store.index import ArrayRecord, PartIndex
from shardwin.store.linked_array import LinkedArray
from shardwin.store.moments import no_moments
from shardwin.store.schema import FEATURES, MOMENTS, NONFINITE, TARGETS, Schema, column_field, moments_field
from shardwin.store.shards import ShardedArray, part_array, shard_key


class Part(Protocol):
    """The rows of one part, by field and part row. Batches do not come this way, but through `shardwin.engine`."""

    @property
    def rows(self) -> int: ...

    def read(self, field: str, start: int, stop: int, cost: ReadCost | None = None) -> NDArray[Any]:
        """Return rows that the caller must not change. The rows of MOMENTS are blocks."""


@dataclass(frozen=True)
class StoredPart:
    """Small enough to travel with a task. `origin` names its sources, for errors.

    `once` says that the page cache cannot keep the store, and `hot_rows_fit` that it can keep the rare classes.
    """

    storage: Storage
    schema: Schema
    arrays: Mapping[str, ArrayRecord]
    rows: int
    origin: str = ""
    once: bool = False
    hot_rows_fit: bool = False

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_opened"}

    @cached_property
    def _opened(self) -> dict[str, ShardedArray | LinkedArray]:
        return {}

    def array(self, field: str) -> ShardedArray | LinkedArray:
        if (array := self._opened.get(field)) is None:
            record = self.arrays[field]
            if record.links:
                array = LinkedArray(self.storage, self.schema, record, self.once)
            else:
                array = part_array(
                    self.storage, self.schema, field, record, self.rows, self.origin, self.once
                )
            self._opened[field] = array
        return array

    def read(self, field: str, start: int, stop: int, cost: ReadCost | None = None) -> NDArray[Any]:
        if field == NONFINITE and field not in self.arrays:
            return np.zeros_like(self.schema.spec(field).empty(stop - start))
        return self.array(field).read(start, stop, cost)

    def feature_files(self) -> Iterator[tuple[Storage, str, int]]:
        """Yield the storage, the key and about the size of each file that holds this part's features."""
        array = self.array(FEATURES)
        if isinstance(array, LinkedArray):
            yield from ((file.storage, file.key, file.link.size) for file in array.files)
            return
        per_shard = array.spec.chunk_rows * array.chunks_per_shard
        for number, first in enumerate(range(0, self.rows, per_shard)):
            size = self.arrays[FEATURES].bytes * min(per_shard, self.rows - first) // self.rows
            yield self.storage, shard_key(array.path, number, array.spec), size


class WidePart:
    """A stored part that is read in `Schema.as_read`. An added column can also be read alone, by its own field."""

    def __init__(self, stored: StoredPart) -> None:
        self.rows = stored.rows
        self._stored = stored
        self.schema = stored.schema.as_read()
        self._widths = {FEATURES: len(stored.schema.columns), TARGETS: len(stored.schema.targets)}
        self._added = {
            field: list(map(column_field, names))
            for field in self._widths
            if (names := stored.schema.added_to(field))
        }

    @property
    def stored(self) -> StoredPart:
        return self._stored

    def arrays_of(self, field: str) -> list[ShardedArray | LinkedArray | NDArray[Any]]:
        """Return the arrays whose columns, side by side, are the field's."""
        stored = self._stored
        missing = np.broadcast_to(np.array(np.nan, "float32"), (self.rows, 1))
        added = [stored.array(own) if own in stored.arrays else missing for own in self._added.get(field, ())]
        return [stored.array(field), *added] if self._widths.get(field, 1) else added

    def read(self, field: str, start: int, stop: int, cost: ReadCost | None = None) -> NDArray[Any]:
        if field == NONFINITE:
            return self._nonfinite(start, stop, cost)
        if field == MOMENTS:
            return self._moments(start, stop, cost)
        if field not in self._added:
            return self._stored.read(field, start, stop, cost)
        columns = [
            array[start:stop] if isinstance(array, np.ndarray) else array.read(start, stop, cost)
            for array in self.arrays_of(field)
        ]
        return np.column_stack(columns).astype(self.schema.spec(field).dtype, copy=False)

    def _nonfinite(self, start: int, stop: int, cost: ReadCost | None) -> NDArray[np.uint8]:
        stored = self._stored
        bits = stored.read(NONFINITE, start, stop, cost)
        flags = np.unpackbits(bits, axis=1, count=stored.schema.value_count, bitorder="little")
        added = {}
        for column in stored.schema.added:
            field = column_field(column.name)
            is_filled = field in stored.arrays
            finite = (
                np.isfinite(stored.read(field, start, stop, cost)) if is_filled else np.zeros(len(bits), bool)
            )
            added[column.name] = ~finite[:, None]
        return np.packbits(_side_by_side(stored.schema, flags, added), axis=1, bitorder="little")

    def _moments(self, start: int, stop: int, cost: ReadCost | None) -> NDArray[np.float64]:
        stored = self._stored
        added = {}
        for column in stored.schema.added:
            field = moments_field(column.name)
            if field in stored.arrays:
                added[column.name] = stored.read(field, start, stop, cost)[:, :, None]
            else:
                added[column.name] = np.broadcast_to(no_moments(1), (stop - start, 5, 1))
        return _side_by_side(stored.schema, stored.read(MOMENTS, start, stop, cost), added)


def widened(part: StoredPart) -> Part:
    return WidePart(part) if part.schema.added else part


def widened_index(schema: Schema, index: PartIndex) -> PartIndex:
    """The summary of the `widened` part. The bytes of an added column count with its field's."""
    if not schema.added:
        return index
    filled = {column.name: column for column in index.columns}
    moments = {
        each.name: filled[each.name].moments if each.name in filled else no_moments(1)
        for each in schema.added
    }
    chunks = np.arange(-(-index.rows // schema.chunk_rows))
    if all(column.name in filled for column in schema.added):
        chunks = np.unique(
            np.concatenate([index.nonfinite_chunks, *(each.nonfinite_chunks for each in index.columns)])
        )
    arrays = dict(index.arrays)
    for column in schema.added:
        whole = arrays.setdefault(column.field, ArrayRecord("", 0, 0))
        if own := arrays.get(column_field(column.name)):
            arrays[column.field] = replace(whole, bytes=whole.bytes + own.bytes)
            arrays[column_field(column.name)] = replace(own, bytes=0)
    return replace(
        index, arrays=arrays, moments=_side_by_side(schema, index.moments, moments), nonfinite_chunks=chunks
    )


def _side_by_side(schema: Schema, own: NDArray[Any], added: dict[str, NDArray[Any]]) -> NDArray[Any]:
    """Along the last axis, in the order of the values: `own` has the stored features and targets."""
    width = len(schema.columns)
    features = [own[..., :width], *(added[name] for name in schema.added_to(FEATURES))]
    targets = [own[..., width:], *(added[name] for name in schema.added_to(TARGETS))]
    return np.concatenate(features + targets, axis=-1)
