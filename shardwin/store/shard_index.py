"""Where a shard's chunks lie. Shards never change and their keys are never reused, so this is remembered."""

import mmap
import threading

import numpy as np
from numpy.typing import NDArray

from shardwin.io.storage import MISSING, Storage
from shardwin.store.checksum import crc32c
from shardwin.util.lru import LruCache

PAGE = 4096

_local = threading.local()

CACHED_BYTES = 2**24
_ENTRY_BYTES = 500

Table = NDArray[np.int64]

# Uncompressed chunks are evenly spaced, so a range and their size will do. That way all 10,000 shards of a
# 4 TB corpus are remembered, and a read from a bucket is one round trip and not two.
Index = Table | tuple[range, int]
_indexes = LruCache[Index](CACHED_BYTES)


def scratch(size: int) -> memoryview:
    """Page-aligned memory of this thread's, valid until its next call."""
    if len(getattr(_local, "memory", b"")) <= size:
        room = size + size // 4 + PAGE
        _local.memory = memoryview(mmap.mmap(-1, room, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))
    memory: memoryview = _local.memory
    return memory[:size]


class BadIndex(Exception):
    """A shard's index cannot be used. The message says why."""


def extents(storage: Storage, key: str, entries: int, used: int, chunks: slice) -> list[list[int]]:
    """Offset and size of some chunks of a shard, which has room for `entries` and holds `used`."""
    return some_of(index(storage, key, entries, used), chunks)


def index(storage: Storage, key: str, entries: int, used: int) -> Index:
    name = storage, key, entries, used
    if (found := _indexes.get(name)) is None:
        found = _compact(_load(storage, key, entries * 16 + 4, used))
        _indexes.put(name, found, _ENTRY_BYTES + (0 if isinstance(found, tuple) else found.nbytes))
    return found


def some_of(whole: Index, chunks: slice) -> list[list[int]]:
    if isinstance(whole, tuple):
        return [[offset, whole[1]] for offset in whole[0][chunks]]
    some: list[list[int]] = whole[chunks].tolist()
    return some


def _load(storage: Storage, key: str, size: int, used: int) -> Table:
    kept = storage.cache.index(key, size) if storage.cache else None
    try:
        try:
            table = _parse(*(found := kept or storage.read_tail(key, size)), size, used)
        except BadIndex:
            if not storage.forget(key):
                raise
            table = _parse(*(found := storage.read_tail(key, size)), size, used)
    except MISSING:
        raise BadIndex("is missing") from None
    if storage.cache and found is not kept:
        storage.cache.offer_index(key, *found)
    return table


def _parse(tail: bytes, total: int, size: int, used: int) -> Table:
    if len(tail) != size or crc32c(tail[:-4]) != int.from_bytes(tail[-4:], "little"):
        raise BadIndex("is cut short, or its index fails its checksum")
    table = np.frombuffer(tail[: used * 16], "<i8").reshape(used, 2)
    offsets, sizes = table.T
    if ((offsets < 0) | (sizes <= 4) | (sizes > total - size - offsets)).any():
        raise BadIndex("lacks a chunk, or its index points outside it")
    order = offsets.argsort()
    if (np.diff(offsets[order]) < sizes[order][:-1]).any():
        raise BadIndex("has an index whose chunks overlap")
    return table


def _compact(table: Table) -> Index:
    steps = np.diff(table, axis=0) if len(table) > 1 else np.array([[table[0, 1], 0]])
    if (steps == (steps[0, 0], 0)).all():
        (first, size) = table[0].tolist()
        step = int(steps[0, 0])
        return range(first, first + len(table) * step, step), size
    return table
