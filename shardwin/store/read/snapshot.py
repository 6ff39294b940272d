"""One version of a store, or some arrays: parts laid end to end, and what is known of them.

A *corpus row* is a row's index in that whole; a *part row* and a *series row* count from their own start.
"""

import copy
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.errors import ShardwinError, listing
from shardwin.io.files import outgrows_page_cache
from shardwin.io.local import LocalStorage
from shardwin.io.storage import Storage
from shardwin.store.index import PartIndex
from shardwin.store.links import SourceLink, file_at
from shardwin.store.manifest import Manifest, read_version, warn_if_overtaken
from shardwin.store.read.arrays import ArrayPart
from shardwin.store.read.joined_index import JoinedSummary, Joins
from shardwin.store.read.parts import Part, StoredPart, widened, widened_index
from shardwin.store.roster import Roster
from shardwin.store.schema import LabelSet, Schema, column_field
from shardwin.store.series import Metadata, id_names
from shardwin.util.arithmetic import Ints

HOT_SHARE = 0.1
"""About the rows that the windows of rare classes span."""


Summary = PartIndex | ArrayPart | JoinedSummary
"""What is known of a part without reading it. Arrays work out each figure when it is first asked for."""


class Snapshot:
    """Parts laid end to end.

    `storage` and `version` are None for arrays. `series_starts` and `part_starts` are corpus rows, and end with the
    total. The code tells a series by its *position* in these, and users by its *number*, which it keeps for good.
    """

    metadata: Sequence[Metadata] | None = None
    """The metadata of each series, or None if the store has to be asked."""
    manifest: Manifest | None = None
    stored: Sequence[StoredPart] = ()
    """A store's own parts, which `parts` may widen and join."""
    indexes: Sequence[PartIndex] = ()
    """The index of each part in `stored`."""
    original: "Snapshot | None" = None
    """If this snapshot is `renamed`, the one that has the column names of the store."""
    breaks: Ints = np.empty(0, np.int64)
    """The corpus rows, in order, at which a joined series goes on after rows that were removed."""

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
        return self.features_storage.concurrency if self.features_storage else 2

    @cached_property
    def features_storage(self) -> Storage | None:
        """The store, or the bucket of sources that it reads in place."""
        remote = (link.url for index in self.indexes for link in index.links if link.is_remote)
        url = next(remote, None)
        return file_at(url, self.storage)[0] if url and self.storage else self.storage

    @cached_property
    def roster(self) -> Roster:
        if self.manifest is None:
            return Roster.by_position(len(self.series_names))
        roster = self.manifest.roster or Roster.by_position(len(self.series_names), inherited=True)
        return replace(
            roster, ids=tuple(dict.fromkeys([*roster.ids, *id_names(self.manifest, self.indexes)]))
        )

    @cached_property
    def series_numbers(self) -> Ints:
        """The number of the series at each position, as `Series.index` and `info.series` have it."""
        return self.roster.numbers(len(self.series_names))

    def series_positions(self, numbers: Any) -> Ints:
        """Return the position of the series with each of these numbers, or -1 where there is none."""
        numbers = np.asarray(numbers, np.int64)
        positions = self._position_by_number
        return positions[np.where((numbers >= 0) & (numbers < len(positions)), numbers, -1)]

    @cached_property
    def _position_by_number(self) -> Ints:
        """The last item is always -1."""
        positions = np.full(self.series_numbers.max(initial=-1) + 2, -1, np.int64)
        positions[self.series_numbers] = np.arange(len(self.series_numbers))
        return positions

    def renamed(self, columns: Sequence[str], targets: Sequence[str]) -> "Snapshot":
        """Return the same rows with other names. Parts find their columns by position, and so stay as they are."""
        other = copy.copy(self)
        other.schema = replace(self.schema, columns=tuple(columns), targets=tuple(targets))
        other.original = self.original or self
        return other

    def stored_name(self, column: str) -> str:
        """Return the name that a feature or a target had before it was `renamed`."""
        old = (self.original or self).schema
        names = zip((*self.schema.columns, *self.schema.targets), (*old.columns, *old.targets), strict=True)
        return next((stored for name, stored in names if name == column), column)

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
        direct = any(isinstance(part, StoredPart) and part.once for part in (self.stored or self.parts)[:1])
        return isinstance(self.features_storage, LocalStorage) and not direct

    def feature_files(self) -> Iterator[tuple[Storage, str, int]]:
        """The shards and the sources that hold the features: each one's storage, its key and about its size."""
        for part in self.stored or self.parts:
            if isinstance(part, StoredPart):
                yield from part.feature_files()

    def advice_on(self, column: str) -> str:
        """Return advice for an error about a NaN in a column, or "" unless the column has yet to be filled in."""
        column = self.stored_name(column)
        is_added = self.manifest and any(each.name == column for each in self.manifest.schema.added)
        if not is_added or all(column_field(column) in index.arrays for index in self.indexes):
            return ""
        return f" Some rows have no {column!r} yet: run the `shardwin add-columns` that added it again."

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
        if storage.source_cache:
            storage.source_cache.retain({array.path for index in indexes for array in index.arrays.values()})
    elif any(index.links for index in indexes):
        indexes = _with_newest_places(storage, indexes)
    return snapshot_of(storage, manifest, indexes)


def snapshot_of(storage: Storage, manifest: Manifest, indexes: Sequence[PartIndex]) -> Snapshot:
    """Return the snapshot of one version, whose `indexes` are in corpus order."""
    schema = manifest.schema
    size = sum(index.bytes for index in indexes)
    once = outgrows_page_cache(size)
    hot_rows_fit = not outgrows_page_cache(int(size * HOT_SHARE))
    stored = [
        StoredPart(
            storage, schema, index.arrays, index.rows, listing(index.series_names, 3), once, hot_rows_fit
        )
        for index in indexes
    ]
    wide = [widened(part) for part in stored]
    wide_indexes = [widened_index(schema, index) for index in indexes]
    parts: Sequence[Part] = wide
    summaries: Sequence[Summary] = wide_indexes
    breaks = Snapshot.breaks
    if schema.joined and indexes:
        joins = Joins(schema.as_read(), wide, wide_indexes)
        parts = joins.parts
        summaries = joins.summaries()
        breaks = joins.breaks(manifest.roster.holes if manifest.roster else ())
    snapshot = Snapshot(schema.as_read(), parts, summaries, storage, manifest.version, manifest.complete)
    snapshot.manifest = manifest
    snapshot.breaks = breaks
    snapshot.stored = stored
    snapshot.indexes = indexes
    return snapshot


def _with_newest_places(storage: Storage, indexes: Sequence[PartIndex]) -> list[PartIndex]:
    """The sources may have moved since an earlier version was committed."""
    try:
        newest = [link for index in read_version(storage)[1] for link in index.links]
    except ShardwinError:
        return list(indexes)
    places = {(link.size, link.checksum, os.path.basename(link.url)): link for link in newest}

    def moved(link: SourceLink) -> SourceLink:
        now = places.get((link.size, link.checksum, os.path.basename(link.url)), link)
        return replace(link, url=now.url, relative=now.relative)

    return [index.with_links([moved(link) for link in index.links]) for index in indexes]
