"""Summing up the values of an added column."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.store.index import ColumnIndex
from shardwin.store.moments import merged, moments_of, no_moments
from shardwin.store.schema import Schema, column_field


class ColumnSums:
    """Takes a part's values in order. However they are cut, the figures are the same."""

    def __init__(self, schema: Schema, name: str) -> None:
        self.name = name
        self.rows = 0
        self._schema = schema
        self._held = schema.spec(column_field(name)).empty(0)
        self._blocks = [no_moments(1)]
        self._nonfinite = [np.empty(0, np.int64)]

    def add(self, values: NDArray[Any]) -> None:
        size = self._schema.block_rows
        self._nonfinite.append(
            np.unique((self.rows + np.flatnonzero(~np.isfinite(values))) // self._schema.chunk_rows)
        )
        self.rows += len(values)
        values = np.concatenate([self._held, values])
        whole = len(values) // size * size
        self._blocks += [moments_of(values[start : start + size, None]) for start in range(0, whole, size)]
        self._held = values[whole:]

    def by_block(self) -> NDArray[np.float64]:
        """(blocks, 5), once all values are in."""
        last = [moments_of(self._held[:, None])] if len(self._held) else []
        return np.stack(self._blocks + last)[1:, :, 0]

    def finish(self) -> ColumnIndex:
        total = merged(np.concatenate([no_moments(1)[None], self.by_block()[:, :, None]]))
        return ColumnIndex(self.name, total, np.unique(np.concatenate(self._nonfinite)))
