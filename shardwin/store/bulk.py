"""Many reads of a local store in one call of the compiled reader, which needs the GIL back only once.

It is only a short cut. Whatever it does not cover, or finds fault with, `ShardedArray.read_into` reads and explains.
"""

import os
from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import Any, NamedTuple

from numpy.typing import NDArray

from shardwin import kernels
from shardwin.storage.local import LocalStorage
from shardwin.store import shard_index
from shardwin.store.checksum_table import BadTable
from shardwin.store.codecs import decode
from shardwin.store.scratch import PAGE, scratch
from shardwin.store.shards import MAX_READ_BYTES, ReadCost, ShardedArray, shard_key

_RESIDUE = 0x48674BC7
"""The CRC-32C of any bytes that end in their own."""

_SMALL_CHUNK_BYTES = 2**14
"""Compressed chunks up to this size, such as those of labels, cost more in calls than in decoding."""


class ArrayRead(NamedTuple):
    """The arguments of `ShardedArray.read_into`."""

    array: ShardedArray
    start: int
    stop: int
    out: NDArray[Any]


FileRange = tuple[bytes, bool, int, int, int, int, int, int, int, int, memoryview]
"""As `Range` in native/_read.c."""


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
            read.array.read_into(read.start, read.stop, read.out, cost)


def _ranges(read: ArrayRead) -> list[FileRange]:
    """None at all if the read is not covered."""
    array, start, stop, out = read
    storage = array.storage
    if not (kernels.read and array.table and isinstance(storage, LocalStorage)):
        return []
    fits = 0 <= start < stop <= array.chunks * array.spec.chunk_rows
    if not fits or out.nbytes != (stop - start) * array.spec.row_bytes or (array.once and not storage.direct):
        return []
    try:
        return list(_uncompressed(read) if array.spec.codec == "none" else _compressed(read))
    except (_NotCovered, shard_index.BadIndex, BadTable, OSError):
        return []


def _shards(read: ArrayRead) -> Iterator[tuple[bytes, int, int, int, shard_index.Index]]:
    """For each shard of a read: its path, its first row, the rows that are wanted of it, and its index."""
    array = read.array
    per_shard = min(array.chunks_per_shard, array.chunks)
    rows = per_shard * array.spec.chunk_rows
    for shard in range(read.start // rows, -(-read.stop // rows)):
        key = shard_key(array.path, shard, array.spec)
        used = min(per_shard, array.chunks - shard * per_shard)
        index = shard_index.index(array.storage, key, per_shard, used)
        path = os.fsencode(f"{array.storage.url}/{key}")
        yield path, shard * rows, max(read.start, shard * rows), min(read.stop, (shard + 1) * rows), index


def _uncompressed(read: ArrayRead) -> Iterator[FileRange]:
    array = read.array
    assert array.table is not None
    row = array.spec.row_bytes
    size = array.spec.chunk_bytes
    unit = array.spec.unit_rows
    step = max(MAX_READ_BYTES // size, 1) * array.spec.chunk_rows
    out = read.out.data.cast("B")
    for path, origin, first, last, index in _shards(read):
        if not isinstance(index, tuple) or index[1] != size + 4 or not 4 <= index[0].step - size <= 2 * PAGE:
            raise _NotCovered
        offsets = index[0]
        for start in range(first, last, step):
            stop = min(start + step, last)
            place = (start - origin) * row, start % unit * row, -stop % unit * row
            checksums = array.table.bounds(start // unit, -(-stop // unit))
            own = out[(start - read.start) * row : (stop - read.start) * row]
            yield path, array.once, offsets.start, offsets.step, size, *place, *checksums, own


def _compressed(read: ArrayRead) -> Iterator[FileRange]:
    """Each chunk as it is stored, into new memory."""
    size = read.array.spec.chunk_rows
    if read.start % size or read.stop % size or read.array.once:
        raise _NotCovered
    for path, origin, first, last, index in _shards(read):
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
    chunks = [each[-1] for each in fetched]
    if kernels.read.crc32c(b"".join(chunk[-4:] for chunk in chunks), before) != expected:
        return False
    out = read.out.data.cast("B")
    size = spec.chunk_bytes
    decoded = all(decode(spec, chunk[:-4], out[i * size : (i + 1) * size]) for i, chunk in enumerate(chunks))
    cost.decode_seconds += perf_counter() - began
    return decoded
