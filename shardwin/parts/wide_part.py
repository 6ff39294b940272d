"""A stored part with its added columns beside the others. One that it lacks is NaN throughout."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.parts.part import Part
from shardwin.parts.stored_part import StoredPart
from shardwin.store.index import ArrayRecord, PartIndex
from shardwin.store.linked_array import LinkedArray
from shardwin.store.moments import no_moments
from shardwin.store.schema import FEATURES, MOMENTS, NONFINITE, TARGETS, Schema, column_field, moments_field
from shardwin.store.shards import ReadCost, ShardedArray


class WidePart:
    """It reads in `Schema.as_read`. An added column can also be read alone, by its own field."""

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
