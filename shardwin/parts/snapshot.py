"""One version of a store, or some arrays: parts laid end to end, and what is known of them.

A *corpus row* is a row's place in that whole; a *part row* and a *series row* count from their own start.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from shardwin.errors import ShardwinError, listing
from shardwin.parts.array_part import ArrayPart
from shardwin.storage.local import LocalStorage
from shardwin.storage.page_cache import outgrows_page_cache
from shardwin.storage.protocol import Storage
from shardwin.store.history import warn_if_overtaken
from shardwin.store.index import ArrayRecord, PartIndex
from shardwin.store.manifest import read_version
from shardwin.store.schema import LabelSet, Schema
from shardwin.store.shards import ReadCost, ShardedArray, part_array

Metadata = dict[str, str | int | float]
"""Of one series: its value in each column."""

_HOT_SHARE = 0.1
"""About the rows that the windows of rare classes span."""


class Part(Protocol):
    """The rows of one part, by field and part row."""

    @property
    def rows(self) -> int: ...

    def read(self, field: str, start: int, stop: int, cost: ReadCost | None = None) -> NDArray[Any]:
        """Rows that the caller must not change. Those of MOMENTS are blocks."""

    def read_into(self, field: str, start: int, stop: int, out: NDArray[Any], cost: ReadCost) -> None:
        """Fill the C-contiguous `out`. `stop` may lie in the last chunk's padding, whose content is unspecified."""

    def unit_rows(self, field: str) -> int:
        """A read costs as much as the whole *units* that it touches. They divide a chunk, or are whole chunks."""


Summary = PartIndex | ArrayPart
"""What is known of a part without reading it. Arrays work out each figure when it is first asked for."""


@dataclass(frozen=True)
class StoredPart:
    """Small enough to travel with a task."""

    storage: Storage
    schema: Schema
    arrays: Mapping[str, ArrayRecord]
    rows: int
    origin: str = ""
    once: bool = False
    hot_rows_fit: bool = False

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if name not in ("_opened", "for_single_windows")
        }

    @cached_property
    def _opened(self) -> dict[str, ShardedArray]:
        return {}

    @cached_property
    def for_single_windows(self) -> "StoredPart":
        """Balanced windows come from the same few rows again and again, which the page cache may be able to keep."""
        return replace(self, once=False) if self.once and self.hot_rows_fit else self

    def array(self, field: str) -> ShardedArray:
        if (array := self._opened.get(field)) is None:
            record = self.arrays[field]
            array = part_array(self.storage, self.schema, field, record, self.rows, self.origin, self.once)
            self._opened[field] = array
        return array

    def read(self, field: str, start: int, stop: int, cost: ReadCost | None = None) -> NDArray[Any]:
        return self.array(field).read(start, stop, cost)

    def read_into(self, field: str, start: int, stop: int, out: NDArray[Any], cost: ReadCost) -> None:
        self.array(field).read_into(start, stop, out, cost)

    def unit_rows(self, field: str) -> int:
        return self.array(field).unit_rows


class Snapshot:
    """`storage` and `version` are None for arrays. The `_starts` are corpus rows, closed by the total."""

    metadata: Sequence[Metadata] | None = None
    """Of each series, unless the store has to be asked."""

    def __init__(
        self,
        schema: Schema,
        parts: Sequence[Part],
        summaries: Sequence[Summary],
        storage: Storage | None = None,
        version: int | None = None,
        complete: bool = True,
        metadata: Sequence[Metadata] | None = None,
    ) -> None:
        self.metadata = metadata
        self.schema = schema
        self.parts = parts
        self.summaries = summaries
        self.storage = storage
        self.version = version
        self.complete = complete
        self.series_names = [name for summary in summaries for name in summary.series_names]
        self.series_starts = np.cumsum(np.concatenate([[0], *(s.series_rows for s in summaries)]))
        self.part_starts = np.cumsum([0, *(part.rows for part in parts)])

    @property
    def concurrency(self) -> int:
        return self.storage.concurrency if self.storage else 2

    def part_at(self, rows: Any) -> Any:
        """The part that holds each corpus row."""
        return np.searchsorted(self.part_starts, rows, "right") - 1

    def series_at(self, rows: Any) -> Any:
        return np.searchsorted(self.series_starts, rows, "right") - 1

    def read(self, field: str, start: int, stop: int) -> NDArray[Any]:
        """Corpus rows that lie in one part."""
        if start >= stop:
            return self.schema.spec(field).empty(0)
        part = self.part_at(start)
        origin = int(self.part_starts[part])
        return self.parts[int(part)].read(field, start - origin, stop - origin)

    @property
    def may_be_cached(self) -> bool:
        """Whether its store is read through the page cache, and so may outrun the disk."""
        direct = any(isinstance(part, StoredPart) and part.once for part in self.parts[:1])
        return isinstance(self.storage, LocalStorage) and not direct

    def label_set(self, name: str | None) -> LabelSet:
        sets = self.schema.label_sets
        if not sets:
            raise ShardwinError(
                "The corpus has no labels. Give --label to ingest, or labels= to from_arrays."
            )
        for labels in sets:
            if name in (None, labels.name):
                return labels
        raise ShardwinError(f"There is no label set {name!r}; there are {listing(s.name for s in sets)}.")


def open_snapshot(storage: Storage, version: int | None = None) -> Snapshot:
    manifest, indexes = read_version(storage, version)
    if version is None:
        warn_if_overtaken(storage, manifest.version)
    stored = sum(index.bytes for index in indexes)
    once = outgrows_page_cache(stored)
    hot_rows_fit = not outgrows_page_cache(int(stored * _HOT_SHARE))
    parts = [
        StoredPart(
            storage,
            manifest.schema,
            index.arrays,
            index.rows,
            listing(index.series_names, 3),
            once,
            hot_rows_fit,
        )
        for index in indexes
    ]
    return Snapshot(manifest.schema, parts, indexes, storage, manifest.version, manifest.complete)
