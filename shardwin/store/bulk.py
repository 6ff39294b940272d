"""Many reads of a local store in one call of the compiled reader, which needs the GIL back only once.

It is only a short cut. Whatever it does not cover, or finds fault with, `ShardedArray.read_into` reads and explains.
"""

import math
import os
import struct
from collections.abc import Iterator, Sequence
from functools import lru_cache
from time import perf_counter
from typing import Any, NamedTuple

from numpy.typing import NDArray

from shardwin import kernels
from shardwin.storage.local import LocalStorage
from shardwin.store import shard_index
from shardwin.store.checksum_table import BadTable
from shardwin.store.codecs import decode
from shardwin.store.linked_array import LinkedArray
from shardwin.store.links import Stretches
from shardwin.store.scratch import PAGE, scratch
from shardwin.store.shards import MAX_READ_BYTES, ReadCost, ShardedArray, shard_key

_RESIDUE = 0x48674BC7
"""The CRC-32C of any bytes that end in their own."""

_SMALL_CHUNK_BYTES = 2**14
"""Compressed chunks up to this size, such as those of labels, cost more in calls than in decoding."""


class ArrayRead(NamedTuple):
    """The arguments of `ShardedArray.read_into`. With `column`, `out` is wider, and is filled from that column on."""

    array: ShardedArray | LinkedArray
    start: int
    stop: int
    out: NDArray[Any]
    column: int | None = None


FileRange = tuple[Any, ...]
"""As `Range` in native/_read.c. Item 10 is the memory to fill."""


class _NotCovered(Exception):
    pass


def read_many(reads: Sequence[ArrayRead], cost: ReadCost) -> None:
    planned = [_ranges(read) for read in reads]
    sound = b""
    if ranges := tuple(each for own in planned for each in own):
        began = perf_counter()
        sound, fetched, checking = kernels.read.read(ranges, scratch)
        cost.bytes += fetched
        cost.read_seconds += perf_counter() - began - checking
        cost.decode_seconds += checking
    done = 0
    for read, own in zip(reads, planned, strict=True):
        fetched = own and all(sound[done : done + len(own)])
        done += len(own)
        if not (fetched and (read.array.spec.codec == "none" or _decode(read, own, cost))):
            _read_plainly(read, cost)


def _read_plainly(read: ArrayRead, cost: ReadCost) -> None:
    array, start, stop, out, column = read
    if column is None:
        array.read_into(start, stop, out, cost)
        return
    rows = array.spec.empty(stop - start)
    array.read_into(start, stop, rows, cost)
    width = math.prod(array.spec.row_shape)
    out[:, column : column + width] = rows.reshape(-1, width)


def _ranges(read: ArrayRead) -> list[FileRange]:
    """None at all if the read is not covered."""
    array, start, stop, out, column = read
    spec = array.spec
    if not (kernels.read and array.table and 0 <= start < stop <= array.rows + -array.rows % spec.chunk_rows):
        return []
    if column is None:
        fits = out.nbytes == (stop - start) * spec.row_bytes
    else:
        fits = len(out) == stop - start and out.dtype == spec.dtype and spec.codec == "none"
    try:
        if isinstance(array, LinkedArray):
            return list(_in_place(array, read)) if fits else []
        if (
            not fits
            or not isinstance(array.storage, LocalStorage)
            or (array.once and not array.storage.direct)
        ):
            return []
        return list(_uncompressed(array, read) if spec.codec == "none" else _compressed(array, read))
    except (_NotCovered, shard_index.BadIndex, BadTable, OSError):
        return []


def _in_place(array: LinkedArray, read: ArrayRead) -> Iterator[FileRange]:
    """The units that are read of a file are one chunk, whose rows may hold more than the features."""
    out = read.out.data.cast("B")
    row = len(out) // (read.stop - read.start)
    shift = (read.column or 0) * read.out.itemsize
    for file, start, stop, done in array.stretches(read.start, read.stop):
        link = file.link
        if file.local_path is None or (array.once and not file.storage.direct):
            raise _NotCovered
        first = start // file.unit_rows
        last = -(-stop // file.unit_rows)
        before = start - first * file.unit_rows
        after = min(last * file.unit_rows, link.rows) - stop
        size = (before + stop - start + after) * link.pitch
        chunk = link.offset + (start - before) * link.pitch, size, size
        place = before * link.pitch, before * link.pitch, after * link.pitch
        checksums = array.table.bounds(file.first_entry + first, file.first_entry + last)
        own = out[done * row : (done + stop - start) * row]
        # Rows that are all features go straight to their place, unless direct I/O needs whole pages.
        is_straight = link.columns == ((0, link.pitch),) and row == link.pitch and not array.once
        spread = (0, 0, b"") if is_straight else (link.pitch, row, _copies(link.columns, shift))
        yield file.local_path, array.once, *chunk, *place, *checksums, own, *spread, link.size


@lru_cache(maxsize=256)
def _copies(columns: Stretches, to: int) -> bytes:
    """As `Range.copies`: these bytes of a stored row go side by side, from byte `to` of a row in memory."""
    copies = []
    for start, stop in columns:
        copies += [start, to, stop - start]
        to += stop - start
    return struct.pack(f"{len(copies)}q", *copies)


def _shards(array: ShardedArray, read: ArrayRead) -> Iterator[tuple[bytes, int, int, int, shard_index.Index]]:
    """For each shard of a read: its path, its first row, the rows that are wanted of it, and its index."""
    per_shard = min(array.chunks_per_shard, array.chunks)
    rows = per_shard * array.spec.chunk_rows
    for shard in range(read.start // rows, -(-read.stop // rows)):
        key = shard_key(array.path, shard, array.spec)
        used = min(per_shard, array.chunks - shard * per_shard)
        index = shard_index.index(array.storage, key, per_shard, used)
        path = os.fsencode(f"{array.storage.url}/{key}")
        yield path, shard * rows, max(read.start, shard * rows), min(read.stop, (shard + 1) * rows), index


def _uncompressed(array: ShardedArray, read: ArrayRead) -> Iterator[FileRange]:
    assert array.table is not None
    row = array.spec.row_bytes
    size = array.spec.chunk_bytes
    unit = array.spec.unit_rows
    step = max(MAX_READ_BYTES // size, 1) * array.spec.chunk_rows
    out = read.out.data.cast("B")
    out_row = len(out) // (read.stop - read.start)
    spread = (
        () if read.column is None else (row, out_row, _copies(((0, row),), read.column * read.out.itemsize))
    )
    for path, origin, first, last, index in _shards(array, read):
        if not isinstance(index, tuple) or index[1] != size + 4 or not 4 <= index[0].step - size <= 2 * PAGE:
            raise _NotCovered
        offsets = index[0]
        for start in range(first, last, step):
            stop = min(start + step, last)
            place = (start - origin) * row, start % unit * row, -stop % unit * row
            checksums = array.table.bounds(start // unit, -(-stop // unit))
            own = out[(start - read.start) * out_row : (stop - read.start) * out_row]
            yield path, array.once, offsets.start, offsets.step, size, *place, *checksums, own, *spread


def _compressed(array: ShardedArray, read: ArrayRead) -> Iterator[FileRange]:
    """Each chunk as it is stored, into new memory."""
    size = array.spec.chunk_rows
    if read.start % size or read.stop % size or array.once:
        raise _NotCovered
    for path, origin, first, last, index in _shards(array, read):
        for offset, stored in shard_index.some_of(
            index, slice((first - origin) // size, (last - origin) // size)
        ):
            if stored > _SMALL_CHUNK_BYTES:
                raise _NotCovered
            yield path, False, offset, stored, stored, 0, 0, 0, 0, _RESIDUE, memoryview(bytearray(stored))


def _decode(read: ArrayRead, fetched: list[FileRange], cost: ReadCost) -> bool:
    """Whether the sound chunks are those that were written there, and have been decoded."""
    began = perf_counter()
    spec = read.array.spec
    assert read.array.table is not None
    try:
        before, expected = read.array.table.bounds(
            read.start // spec.chunk_rows, read.stop // spec.chunk_rows
        )
    except (BadTable, OSError):
        return False
    chunks = [each[10] for each in fetched]
    if kernels.read.crc32c(b"".join(chunk[-4:] for chunk in chunks), before) != expected:
        return False
    out = read.out.data.cast("B")
    size = spec.chunk_bytes
    decoded = all(decode(spec, chunk[:-4], out[i * size : (i + 1) * size]) for i, chunk in enumerate(chunks))
    cost.decode_seconds += perf_counter() - began
    return decoded
