"""Writing one immutable part, and summing up its index on the way."""

import uuid
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.io.storage import Storage
from shardwin.store.checksum_table import table_file, table_key
from shardwin.store.index import ArrayRecord, LabelCounter, PartIndex, TimeRanges, grid_slices, nonfinite_bits
from shardwin.store.links import SourceLink, links_digest
from shardwin.store.moments import Moments, merged, moments_of, no_moments
from shardwin.store.schema import FEATURES, MOMENTS, NONFINITE, TARGETS, TIME, Schema, label_field
from shardwin.store.write.shard_writer import ONE_THREAD, ShardWriter, TaskThreads
from shardwin.store.zarr_json import group_metadata, part_metadata

# Summing up costs as much for a few rows as for thousands, so those of small series are joined first.
_SMALL_BYTES = 2**15
_HELD_APPENDS = 128

KnownMoments = Mapping[tuple[int, int], Moments]
"""The moments of some features that were computed ahead, by the start and stop of their rows."""


class PartWriter(ExitStack):
    """Takes checked rows: in the schema's dtypes, labels as class ids, times that never fall in a series.

    The folder's name is new every time, so a task that runs twice never touches another's files.
    `in_place`: the features are only summed up, and `link` is told where they lie.
    """

    def __init__(
        self, storage: Storage, schema: Schema, threads: TaskThreads = ONE_THREAD, in_place: bool = False
    ) -> None:
        super().__init__()
        self.path = f"parts/{uuid.uuid4().hex[:16]}"
        self._storage = storage
        self._schema = schema
        self._threads = threads
        self._writers: dict[str, ShardWriter] = {}
        self.in_place = in_place
        self._links: list[tuple[SourceLink, bytes]] = []
        self._written = [field for field in schema.fields if field != FEATURES or not in_place]
        for field in [*self._written, MOMENTS]:
            self._add_writer(field)
        self._counters = {
            each.name: LabelCounter(schema.chunk_rows, schema.joined) for each in schema.label_sets
        }
        self._times = TimeRanges(schema.block_rows, schema.time.dtype if schema.time else "int64")
        self._held: list[dict[str, NDArray[Any]]] = []
        self._names: list[str] = []
        self._series_rows: list[int] = []
        self._rows = 0
        self._nonfinite: set[int] = set()
        self._block = self._moments = no_moments(schema.value_count)

    def begin_series(self, name: str) -> None:
        self._names.append(name)
        self._series_rows.append(0)
        self._times.begin_series()

    def append(self, rows: Mapping[str, NDArray[Any]], known: KnownMoments | None = None) -> None:
        """Take more rows of the current series: an array for each of `Schema.fields`."""
        if self._schema.time:
            self._times.add(rows[TIME])
        self._series_rows[-1] += len(rows[FEATURES])
        if rows[FEATURES].nbytes < _SMALL_BYTES:
            self._held.append({field: np.array(rows[field]) for field in self._schema.fields})
            if len(self._held) == _HELD_APPENDS:
                self._write_held()
        else:
            self._write_held()
            self._write(rows, known or {})

    def link(self, link: SourceLink, entries: bytes) -> None:
        """The source of the rows since the last call, and its entries for the checksum table."""
        self._links.append((link, entries))

    def finish(self, order: tuple[int, ...], sources: Sequence[Mapping[str, Any]] = ()) -> PartIndex:
        """Make the part durable. It belongs to the store once its index is committed."""
        self._write_held()
        if self._rows % self._schema.block_rows:
            self._close_block()
        arrays = {FEATURES: self._finish_links()} if self.in_place else {}
        arrays |= {field: writer.finish() for field, writer in self._writers.items()}
        part = PartIndex(
            order=order,
            series_names=self._names,
            series_rows=np.array(self._series_rows, np.int64),
            arrays=arrays,
            labels={name: counter.finish() for name, counter in self._counters.items()},
            nonfinite_chunks=np.array(sorted(self._nonfinite), np.int64),
            times=self._times.finish(),
            moments=self._moments,
            sources=sources,
            series_times=self._times.by_series() if self._schema.joined and self._schema.time else None,
        )
        with self._storage.create(f"{self.path}/zarr.json") as file:
            file.write(part_metadata(part))
        return part

    def _finish_links(self) -> ArrayRecord:
        """Write the record of features that stay in their sources.

        Other Zarr readers see a group there, because an array without chunks would read as zeros.
        """
        links = tuple(link for link, _ in self._links)
        size = sum((stop - start) * link.pitch for link in links for start, stop in link.spans)
        record = ArrayRecord(f"{self.path}/{FEATURES}", size, links_digest(links), links)
        with self._storage.create(f"{record.path}/zarr.json") as file:
            file.write(group_metadata({"in_place": True}))
        with self._storage.create(table_key(record.path)) as file:
            file.write(table_file(b"".join(entries for _, entries in self._links), record.digest))
        return record

    def _write_held(self) -> None:
        if self._held:
            joined = {field: np.concatenate([rows[field] for rows in self._held]) for field in self._held[0]}
            self._write(joined, {})
            self._held = []

    def _write(self, rows: Mapping[str, NDArray[Any]], known: KnownMoments) -> None:
        values = [rows[field] for field in (FEATURES, TARGETS) if field in self._schema.fields]
        slices = [some for _, some in grid_slices(self._rows, len(rows[FEATURES]), self._schema.block_rows)]
        blocks = [[each[some] for each in values] for some in slices]
        threads = ONE_THREAD if known else self._threads
        moments = threads.start(partial(_moments_of_each, values, slices, known))
        for field in self._written:
            self._writers[field].append(rows[field])
        for name, counter in self._counters.items():
            counter.add(rows[label_field(name)])
        for block, its_moments in zip(blocks, moments(), strict=True):
            self._sum_up(block, its_moments)

    def _add_writer(self, field: str) -> None:
        labels = [label_field(labels.name) for labels in self._schema.label_sets]
        # The names of label sets are the user's, and never become paths.
        name = f"labels{labels.index(field) or ''}" if field in labels else field
        threads = self._threads if field in (FEATURES, TARGETS) else ONE_THREAD
        writer = ShardWriter(self._storage, f"{self.path}/{name}", self._schema, field, threads)
        self._writers[field] = self.enter_context(writer)

    def _sum_up(self, values: list[NDArray[Any]], moments: Moments) -> None:
        """Account for features and targets that lie in one block."""
        count = len(values[0])
        if (moments[0] < count).any():
            self._flag(nonfinite_bits(*values))
        elif NONFINITE in self._writers:
            self._flag_none(count)
        self._block = merged(np.array([self._block, moments]))
        self._rows += count
        if self._rows % self._schema.block_rows == 0:
            self._close_block()

    def _flag(self, bits: NDArray[np.uint8]) -> None:
        if NONFINITE not in self._writers:
            self._add_writer(NONFINITE)
            self._flag_none(self._rows)
        self._writers[NONFINITE].append(bits)
        chunks = (self._rows + np.flatnonzero(bits.any(1))) // self._schema.chunk_rows
        self._nonfinite.update(np.unique(chunks).tolist())

    def _flag_none(self, rows: int) -> None:
        shape = (rows, *self._schema.spec(NONFINITE).row_shape)
        self._writers[NONFINITE].append(np.broadcast_to(np.uint8(0), shape))

    def _close_block(self) -> None:
        self._writers[MOMENTS].append(self._block[None])
        self._moments = merged(np.array([self._moments, self._block]))
        self._block = no_moments(self._schema.value_count)


def _moments_of_each(
    values: Sequence[NDArray[Any]], slices: Sequence[slice], known: KnownMoments
) -> list[Moments]:
    """Return the moments of the features and the targets, side by side, for each slice of their rows."""
    features, *targets = values
    moments = []
    for some in slices:
        span = some.start, some.stop
        own = known[span] if span in known else moments_of(features[some])
        moments.append(np.hstack([own, moments_of(targets[0][some])]) if targets else own)
    return moments
