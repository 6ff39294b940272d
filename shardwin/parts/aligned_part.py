"""A part as it looks in another schema: with other columns, class ids, dtypes and chunks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.parts.part import Part
from shardwin.store.moments import Moments, merged, moments_of
from shardwin.store.schema import FEATURES, MOMENTS, NONFINITE, TARGETS, Schema
from shardwin.store.shards import ReadCost


@dataclass(frozen=True)
class AlignedPart:
    """`part` has the schema `own`. By field, `columns` picks among its own, and `ids` renumbers its classes.

    The `columns` of MOMENTS are those of the features and then the targets.
    """

    part: Part
    own: Schema
    schema: Schema
    columns: Mapping[str, list[int]]
    ids: Mapping[str, NDArray[np.int32]]

    @property
    def rows(self) -> int:
        return self.part.rows

    @property
    def echoes(self) -> dict[tuple[str, int], int]:
        """As of an `ArrayPart`."""
        found = {}
        features = self.columns[FEATURES]
        for (field, column), feature in getattr(self.part, "echoes", {}).items():
            columns = self.columns.get(field, [0])
            if column in columns and feature in features:
                found[field, columns.index(column)] = features.index(feature)
        return found

    def read(self, field: str, start: int, stop: int, cost: ReadCost | None = None) -> NDArray[Any]:
        if field == MOMENTS:
            size = self.schema.block_rows
            blocks = [
                self._moments(block * size, min((block + 1) * size, self.rows))
                for block in range(start, stop)
            ]
            return np.stack(blocks)[..., self.columns[field]]
        rows = self.part.read(field, start, stop, cost)
        if field == NONFINITE:
            flags = np.unpackbits(rows, axis=1, bitorder="little")[:, self.columns[MOMENTS]]
            return np.packbits(flags, axis=1, bitorder="little")
        if field in self.ids:
            return self.ids[field].take(rows)
        rows = rows.take(self.columns[field], axis=1) if field in self.columns else rows
        return rows.astype(self.schema.spec(field).dtype, copy=False)

    def keeps(self, field: str) -> bool:
        """Whether the field's rows are the same in both schemas."""
        own = self.own.spec(field)
        if field in self.ids:
            return bool((self.ids[field][:-1] == np.arange(len(self.ids[field]) - 1)).all())
        same_columns = field not in self.columns or self.columns[field] == list(range(own.row_shape[0]))
        return same_columns and own.dtype == self.schema.spec(field).dtype

    def _moments(self, start: int, stop: int) -> Moments:
        """Merge the part's own blocks that these rows cover with the moments of the rows beside those."""
        size = self.own.block_rows
        first = -(-start // size)
        last = -(-stop // size) if stop == self.rows else stop // size
        found = [self.part.read(MOMENTS, first, last)] if first < last else []
        fields = [FEATURES, TARGETS] if self.own.targets else [FEATURES]
        for begin, end in [(start, first * size), (last * size, stop)] if found else [(start, stop)]:
            if begin < end:
                found.append(
                    np.hstack([moments_of(self.part.read(field, begin, end)) for field in fields])[None]
                )
        return merged(np.concatenate(found))
