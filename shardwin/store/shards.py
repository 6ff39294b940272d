"""Reading chunks of a sharded Zarr array by byte range: checked, and decoded straight to where they go."""

import mmap
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from shardwin.errors import DamagedStoreError, printable
from shardwin.storage.protocol import MISSING, Storage, unreadable
from shardwin.store import shard_index
from shardwin.store.checksum import crc32c, joined_crc
from shardwin.store.codecs import decode
from shardwin.store.schema import MOMENTS, ArraySpec, Schema

ABSENT = 2**64 - 1
PAGE = 4096
MAX_READ_BYTES = 2**23

_local = threading.local()


@dataclass
class ReadCost:
    """Stored bytes fetched, and the seconds spent fetching them and checking and decoding them."""

    bytes: int = 0
    read_seconds: float = 0.0
    decode_seconds: float = 0.0


class _ChunkRun(NamedTuple):
    """Chunks that lie one after another in a shard, from `chunk` on, with the [offset, size] of each."""

    key: str
    chunk: int
    extents: list[list[int]]
    cached: bool = False


def shard_key(path: str, shard: int, spec: ArraySpec) -> str:
    return f"{path}/c/{shard}" + "/0" * len(spec.row_shape)


@dataclass(frozen=True)
class ShardedArray:
    """`origin` names the source files, for errors. `once` is passed on to `Storage.read_into`."""

    storage: Storage
    path: str
    spec: ArraySpec
    rows: int
    chunks_per_shard: int
    origin: str = ""
    once: bool = False

    @property
    def chunks(self) -> int:
        return -(-self.rows // self.spec.chunk_rows)

    def read(self, start: int, stop: int, cost: ReadCost | None = None) -> NDArray[Any]:
        """Rows `start` to `stop`, exclusive, in new memory."""
        size = self.spec.chunk_rows
        if start >= stop:
            return self.spec.empty(0)
        first, last = start // size, -(-stop // size)
        out = self.spec.empty((last - first) * size)
        self.read_chunks(first, last, out, cost)
        return out[start - first * size : stop - first * size]

    def read_chunks(
        self, first: int, stop: int, out: NDArray[Any], cost: ReadCost | None = None
    ) -> list[int]:
        """Fill the C-contiguous `out` with whole chunks, padding included, and return their checksums."""
        target = out.data.cast("B")
        size = self.spec.chunk_bytes
        checksums: list[int] = []
        key = self.path
        try:
            for run in self._runs(first, stop):
                key = run.key
                place = target[(run.chunk - first) * size :][: len(run.extents) * size]
                checksums += self._read_run(run, place, cost or ReadCost())
        except MISSING:
            raise self._damaged(key, "is missing") from None
        except OSError as error:
            raise unreadable(self.storage, key, error) from error
        return checksums

    @property
    def _per_shard(self) -> int:
        return min(self.chunks_per_shard, self.chunks)

    def _runs(self, first: int, stop: int) -> Iterator[_ChunkRun]:
        per_shard = self._per_shard
        for shard in range(first // per_shard, -(-stop // per_shard)):
            key = shard_key(self.path, shard, self.spec)
            base = shard * per_shard
            chunk = max(first, base)
            used = min(per_shard, self.chunks - base)
            try:
                table = shard_index.extents(
                    self.storage, key, per_shard, used, slice(chunk - base, stop - base)
                )
            except shard_index.BadIndex as problem:
                raise self._damaged(key, str(problem)) from None
            run: list[list[int]] = []
            for offset, size in table:
                if run and not (0 <= offset - sum(run[-1]) < PAGE and offset - run[0][0] < MAX_READ_BYTES):
                    yield from self._by_source(_ChunkRun(key, chunk, run))
                    chunk = chunk + len(run)
                    run = []
                run.append([offset, size])
            yield from self._by_source(_ChunkRun(key, chunk, run))

    def _by_source(self, run: _ChunkRun) -> list[_ChunkRun]:
        """What is cached at either end, and the rest in one request: a second costs more than some bytes."""
        if self.storage.cache is None:
            return [run]
        held = self.storage.cache.held(run.key, run.chunk % self._per_shard, len(run.extents))
        begin = len(held) - len(held.lstrip(b"\1"))
        end = max(len(held.rstrip(b"\1")), begin)
        cuts = (0, begin, True), (begin, end, False), (end, len(held), True)
        return [_ChunkRun(run.key, run.chunk + a, run.extents[a:b], cached) for a, b, cached in cuts if a < b]

    def _read_run(self, run: _ChunkRun, out: memoryview, cost: ReadCost) -> list[int]:
        """Damage may be the cache's or the network's, so a second read from the source has the last word."""
        try:
            return self._read_once(run, out, cost)
        except DamagedStoreError:
            if not self.storage.forget(run.key):
                raise
        return self._read_once(run._replace(cached=False), out, cost)

    def _read_once(self, run: _ChunkRun, out: memoryview, cost: ReadCost) -> list[int]:
        raw = self.spec.codec == "none"
        size = self.spec.chunk_bytes
        for i, (_, stored) in enumerate(run.extents):
            if stored != size + 4 if raw else stored > size + PAGE:
                raise self._bad_chunk(run, i, "has the wrong size")
        offset = run.extents[0][0]
        length = sum(run.extents[-1]) - offset
        buffers = self._raw_buffers(run, out) if raw else [_scratch(length)]
        cache = self.storage.cache
        began = time.perf_counter()
        if cache and run.cached:
            got = cache.read_into(run.key, self._per_shard, offset, buffers)
        else:
            got = self.storage.read_into(run.key, offset, buffers, once=self.once)
        if got < length:
            raise self._damaged(run.key, "is cut short")
        fetched = time.perf_counter()
        cost.bytes += got
        cost.read_seconds += fetched - began
        checksums = self._check_raw(run, buffers, out) if raw else self._decode(run, buffers[0], out)
        cost.decode_seconds += time.perf_counter() - fetched
        if cache and not run.cached:
            if raw:
                buffers[-1] = buffers[-1][:4]  # What follows the last checksum is not checked.
            first = run.chunk % self._per_shard
            cache.offer(run.key, self._per_shard, range(first, first + len(checksums)), offset, buffers)
        return checksums

    def _raw_buffers(self, run: _ChunkRun, out: memoryview) -> list[memoryview]:
        """For one scattered read that puts the rows in `out`, and each checksum with its padding aside."""
        size = self.spec.chunk_bytes
        end = sum(run.extents[-1])
        ends = [offset for offset, _ in run.extents[1:]] + [end + -end % PAGE]
        aside = _scratch(len(ends) * 2 * PAGE)
        buffers = []
        for i, (offset, _) in enumerate(run.extents):
            buffers += [out[i * size : (i + 1) * size], aside[i * 2 * PAGE :][: ends[i] - offset - size]]
        return buffers

    def _check_raw(self, run: _ChunkRun, buffers: list[memoryview], out: memoryview) -> list[int]:
        checksums = [int.from_bytes(trailer[:4], "little") for trailer in buffers[1::2]]
        if crc32c(out) != joined_crc(checksums, self.spec.chunk_bytes):
            bad = next(i for i, checksum in enumerate(checksums) if crc32c(buffers[2 * i]) != checksum)
            raise self._bad_chunk(run, bad, "fails its checksum")
        return checksums

    def _decode(self, run: _ChunkRun, fetched: memoryview, out: memoryview) -> list[int]:
        size = self.spec.chunk_bytes
        checksums = []
        for i, (offset, stored) in enumerate(run.extents):
            encoded = fetched[offset - run.extents[0][0] :][:stored]
            checksums.append(int.from_bytes(encoded[-4:], "little"))
            if crc32c(encoded[:-4]) != checksums[-1]:
                raise self._bad_chunk(run, i, "fails its checksum")
            if not decode(encoded[:-4], out[i * size : (i + 1) * size]):
                raise self._bad_chunk(run, i, "cannot be decoded")
        return checksums

    def _bad_chunk(self, run: _ChunkRun, place: int, problem: str) -> DamagedStoreError:
        chunk = run.chunk + place
        start = chunk * self.spec.chunk_rows
        stop = min(start + self.spec.chunk_rows, self.rows)
        where = f"chunk {chunk}, rows {start} to {stop - 1}"
        return self._damaged(run.key, f"has a chunk that {problem} ({where})")

    def _damaged(self, key: str, problem: str) -> DamagedStoreError:
        url = printable(self.storage.url)
        origin = f" It holds rows of {printable(self.origin)}." if self.origin else ""
        return DamagedStoreError(
            f"The store {url} is damaged: {key} {problem}.{origin} "
            f"Run `shardwin verify {url}` to see which source files to ingest again."
        )


def part_array(
    storage: Storage, schema: Schema, field: str, path: str, rows: int, origin: str = "", once: bool = False
) -> ShardedArray:
    """The array of `field` at `path`, in a part of `rows` rows."""
    rows = -(-rows // schema.block_rows) if field == MOMENTS else rows
    return ShardedArray(storage, path, schema.spec(field), rows, schema.chunks_per_shard, origin, once)


def _scratch(size: int) -> memoryview:
    """Page-aligned memory of this thread's, valid until its next call."""
    if len(getattr(_local, "scratch", b"")) < size:
        _local.scratch = memoryview(mmap.mmap(-1, size + size // 4, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))
    scratch: memoryview = _local.scratch
    return scratch[:size]
