"""Reading the features of a large array file ahead of its reader, on every core.

Two threads only read the coming batches, so that the disk never waits for a core. Others take a batch each and,
while it is in their cache, compute all that needs every byte: the file's own checksum, the checksums of a source
that stays in place, and the moments. The reader and the writer are left with the labels and the bookkeeping.

This is only a short cut. A batch that was not foreseen is read as usual, and rows that were converted or moved on
their way to the writer are summed up there.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from shardwin.ingest.read.reader import SourceReader
from shardwin.ingest.sources.arrays import ArrayTable
from shardwin.ingest.sources.regions import Region, RegionArray
from shardwin.ingest.sources.table import batch_rows
from shardwin.io.one_pass import OnePassFile
from shardwin.store.checksum import joined_crc, unit_checksums, zip_crc
from shardwin.store.index import grid_slices
from shardwin.store.moments import summarize
from shardwin.store.schema import Schema
from shardwin.store.write.part_writer import KnownMoments
from shardwin.store.write.shard_writer import TaskThreads

SCAN_FROM_BYTES = 2**24
_READERS = 2


@dataclass
class _ScannedBatch:
    """The bytes of a batch, and what a thread has found out about them.

    `units` has the checksums of the whole units of an in-place source. `moments` are those of `features`, which
    is a view of `data`.
    """

    data: NDArray[np.uint8]
    zip_checksum: int = 0
    units: Sequence[int] = ()
    features: NDArray[Any] | None = None
    moments: KnownMoments = field(default_factory=dict)


class ScannedRegion(Region):
    """The region of a row-major array, with the batches after the first one read ahead."""

    def __init__(
        self, array: RegionArray, axis: int, reader: SourceReader, schema: Schema, cores: int
    ) -> None:
        vars(self).update(vars(array.region))  # The region may have checked a header already.
        self._array = array
        self._reader = reader
        self._schema = schema
        self._cores = cores
        self._rows = array.shape[axis]
        self._pitch = array.strides[axis]
        self._row_bytes = _row_bytes(array, axis)
        self._stack = ExitStack()
        self._batches: Iterator[_ScannedBatch] | None = None
        self._starts = range(0)  # Those of the batches to come, each of `_batch_bytes`.
        self._batch_bytes = 0
        self._latest: _ScannedBatch | None = None

    def close(self) -> None:
        self._stack.close()

    def read(self, start: int, size: int) -> NDArray[np.uint8]:
        if self._batches is None:
            self._batches = self._begin(start, size)
        if start not in self._starts[:1] or size != self._batch_bytes:
            return super().read(start, size)
        self._starts = self._starts[1:]
        self._latest = batch = next(self._batches)
        if len(batch.data) < size:
            return super().read(start, size)  # This says what is wrong with the file.
        if self._expected and start == self._checked:
            self._checksum = joined_crc((self._checksum, batch.zip_checksum), size, zip_crc)
            self._checked += size
        if self._reader.linker:
            self._reader.linker.checksums.offer(self.offset + start, batch.data.data, batch.units)
        return batch.data

    def moments_of(self, features: NDArray[Any]) -> KnownMoments:
        """Return the moments that were computed ahead, if `features` are the very rows that they are of."""
        batch = self._latest
        if batch and batch.features is not None and _memory_of(batch.features) == _memory_of(features):
            return batch.moments
        return {}

    def _begin(self, start: int, size: int) -> Iterator[_ScannedBatch]:
        """Start to read batches like the first. The last is left to `Region.read`, which ends the file's check."""
        rows, rest = divmod(size - self._row_bytes + self._pitch, self._pitch)
        if start != self._array.offset or rest or rows < 1:
            return iter(())
        self._batch_bytes = size
        self._starts = range(start, start + (self._rows - rows) * self._pitch, rows * self._pitch)
        file = self._stack.enter_context(OnePassFile(self._file.fileno()))
        workers = self._stack.enter_context(closing(TaskThreads(count=max(self._cores - 1, 1))))
        readers = self._stack.enter_context(closing(TaskThreads(self._cores + _READERS + 1, _READERS)))
        scan = partial(self._scan, rows, self._first_feature())

        def read(start: int) -> Callable[[], _ScannedBatch]:
            return workers.start(partial(scan, start, file.read(self.offset + start, size)))

        return (result() for result in readers.map(read, self._starts))

    def _first_feature(self) -> int | None:
        """Return the features' offset in a row, if they lie there just as they are stored."""
        array = self._array
        assert isinstance(self._reader.table, ArrayTable)
        holder = self._reader.table.holder_of(self._reader.roles.features)
        if holder is None or array.stored != np.dtype(self._schema.dtype) or array.bfloat16:
            return None
        _, axis, columns = holder
        is_dense = len(array.shape) == 1 or array.strides[1 - axis] == array.stored.itemsize
        is_in_order = columns == list(range(columns[0], columns[0] + len(self._schema.columns)))
        return columns[0] * array.stored.itemsize if is_dense and is_in_order else None

    def _scan(
        self, rows: int, first_feature: int | None, start: int, data: NDArray[np.uint8]
    ) -> _ScannedBatch:
        batch = _ScannedBatch(data)
        if len(batch.data) < self._batch_bytes:
            return batch
        if self._expected:
            batch.zip_checksum = zip_crc(batch.data)
        in_units, unit = memoryview(b""), 1
        if linker := self._reader.linker:
            in_units = linker.checksums.whole_units(self.offset + start, batch.data.data)
            unit = linker.checksums.unit_bytes
        if first_feature is None:
            batch.units = unit_checksums(in_units, unit)
            return batch
        stored = self._array.stored
        shape = rows, len(self._schema.columns)
        batch.features = np.ndarray(shape, stored, batch.data, first_feature, (self._pitch, stored.itemsize))
        # A large file has a part to itself, so the part's blocks are counted from the file's first row.
        first_row = (start - self._array.offset) // self._pitch
        edges = [0, *(some.stop for _, some in grid_slices(first_row, rows, self._schema.block_rows))]
        moments, batch.units = summarize(batch.features, edges, in_units, unit)
        batch.moments = dict(zip(pairwise(edges), moments, strict=True))
        return batch


@contextmanager
def scanning(reader: SourceReader, schema: Schema, cores: int) -> Iterator[ScannedRegion | None]:
    """Read ahead in the block, if the source's features lie as plain rows in one large array."""
    table = reader.table
    holder = table.holder_of(reader.roles.features) if isinstance(table, ArrayTable) else None
    array, axis, _ = holder or (None, 0, [])
    if (
        not isinstance(array, RegionArray)
        or type(array.region) is not Region
        or array.strides[axis] < _row_bytes(array, axis)
        or array.strides[axis] * array.shape[axis] < SCAN_FROM_BYTES
    ):
        yield None
        return
    with closing(ScannedRegion(array, axis, reader, schema, cores)) as scan:
        array.region = scan
        # Batches take whole chunks. With the usual ones, the Python that runs for each would be the limit.
        cast("Any", array).chunks = (batch_rows(array.strides[axis] // 2),) * 2
        yield scan


def _row_bytes(array: RegionArray, axis: int) -> int:
    """Return the bytes from a row's first value to the end of its last."""
    before_last = (array.shape[1 - axis] - 1) * array.strides[1 - axis] if len(array.shape) == 2 else 0
    return before_last + array.stored.itemsize


def _memory_of(rows: NDArray[Any]) -> tuple[Any, ...]:
    return rows.__array_interface__["data"][0], rows.shape, rows.strides, rows.dtype
