"""A part as it lies in a store."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.storage.protocol import Storage
from shardwin.store.index import ArrayRecord
from shardwin.store.linked_array import LinkedArray
from shardwin.store.schema import FEATURES, NONFINITE, Schema
from shardwin.store.shards import ReadCost, ShardedArray, part_array, shard_key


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
        """As `Snapshot.feature_files`."""
        array = self.array(FEATURES)
        if isinstance(array, LinkedArray):
            yield from ((file.storage, file.key, file.link.size) for file in array.files)
            return
        per_shard = array.spec.chunk_rows * array.chunks_per_shard
        for number, first in enumerate(range(0, self.rows, per_shard)):
            size = self.arrays[FEATURES].bytes * min(per_shard, self.rows - first) // self.rows
            yield self.storage, shard_key(array.path, number, array.spec), size
