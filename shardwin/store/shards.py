"""Reading chunks of a sharded Zarr array by byte range: checked, and decoded straight to where they go."""

import mmap
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from shardwin.errors import DamagedStoreError, ShardwinError, printable
from shardwin.storage.local import Storage
from shardwin.store import shard_index
from shardwin.store.checksum import crc32c, joined_crc
from shardwin.store.codecs import decode
from shardwin.store.schema import ArraySpec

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


class _Run(NamedTuple):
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
        target, size = out.data.cast("B"), self.spec.chunk_bytes
        checksums: list[int] = []
        key = self.path
        try:
            for run in self._runs(first, stop):
                key, place = run.key, target[(run.chunk - first) * size :][: len(run.extents) * size]
                checksums += self._read_run(run, place, cost or ReadCost())
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            raise self._damaged(key, "is missing") from None
        except OSError as error:
            raise ShardwinError(f"Cannot read {key} of {printable(self.storage.url)}: {error}.") from error
        return checksums

    @property
    def _per_shard(self) -> int:
        return min(self.chunks_per_shard, self.chunks)

    def _runs(self, first: int, stop: int) -> Iterator[_Run]:
        per_shard = self._per_shard
        for shard in range(first // per_shard, -(-stop // per_shard)):
            key, base = shard_key(self.path, shard, self.spec), shard * per_shard
            chunk, used = max(first, base), min(per_shard, self.chunks - base)
            try:
                table = shard_index.extents(
                    self.storage, key, per_shard, used, slice(chunk - base, stop - base)
                )
            except shard_index.BadIndex as problem:
                raise self._damaged(key, str(problem)) from None
            run: list[list[int]] = []
            for offset, size in table:
                if run and not (0 <= offset - sum(run[-1]) < PAGE and offset - run[0][0] < MAX_READ_BYTES):
                    yield from self._by_source(_Run(key, chunk, run))
                    chunk, run = chunk + len(run), []
                run.append([offset, size])
            yield from self._by_source(_Run(key, chunk, run))

    def _by_source(self, run: _Run) -> list[_Run]:
        """What is cached at either end, and the rest in one request: a second costs more than some bytes."""
        if self.storage.cache is None:
            return [run]
        held = self.storage.cache.held(run.key, run.chunk % self._per_shard, len(run.extents))
        begin = len(held) - len(held.lstrip(b"\1"))
        end = max(len(held.rstrip(b"\1")), begin)
        cuts = (0, begin, True), (begin, end, False), (end, len(held), True)
        return [_Run(run.key, run.chunk + a, run.extents[a:b], cached) for a, b, cached in cuts if a < b]

    def _read_run(self, run: _Run, out: memoryview, cost: ReadCost) -> list[int]:
        """Damage may be the cache's or the network's, so a second read from the source has the last word."""
        read = self._read_raw if self.spec.codec == "none" else self._read_compressed
        try:
            return read(run, out, cost)
        except DamagedStoreError:
            if not self.storage.forget(run.key):
                raise
        return read(run._replace(cached=False), out, cost)

    def _read_raw(self, run: _Run, out: memoryview, cost: ReadCost) -> list[int]:
        """One scattered read puts the rows in `out`, and each checksum with its padding aside."""
        (key, chunk, extents, _), size = run, self.spec.chunk_bytes
        for i, (_, stored) in enumerate(extents):
            if stored != size + 4:
                raise self._bad_chunk(key, chunk + i, "has the wrong size")
        end = sum(extents[-1])
        ends = [offset for offset, _ in extents[1:]] + [end + -end % PAGE]
        aside = _scratch(len(extents) * 2 * PAGE)
        buffers = []
        for i, (offset, _) in enumerate(extents):
            buffers += [out[i * size : (i + 1) * size], aside[i * 2 * PAGE :][: ends[i] - offset - size]]
        began = self._fetch(run, buffers, cost)
        checksums = [int.from_bytes(trailer[:4], "little") for trailer in buffers[1::2]]
        if crc32c(out) != joined_crc(checksums, size):
            bad = next(i for i, checksum in enumerate(checksums) if crc32c(buffers[2 * i]) != checksum)
            raise self._bad_chunk(key, chunk + bad, "fails its checksum")
        cost.decode_seconds += time.perf_counter() - began
        self._keep(run, [*buffers[:-1], buffers[-1][:4]])
        return checksums

    def _read_compressed(self, run: _Run, out: memoryview, cost: ReadCost) -> list[int]:
        key, chunk, extents, _ = run
        size, origin = self.spec.chunk_bytes, extents[0][0]
        for i, (_, stored) in enumerate(extents):
            if stored > size + PAGE:
                raise self._bad_chunk(key, chunk + i, "has the wrong size")
        fetched = _scratch(sum(extents[-1]) - origin)
        began = self._fetch(run, [fetched], cost)
        checksums = []
        for i, (offset, stored) in enumerate(extents):
            encoded = fetched[offset - origin :][:stored]
            checksums.append(int.from_bytes(encoded[-4:], "little"))
            if crc32c(encoded[:-4]) != checksums[-1]:
                raise self._bad_chunk(key, chunk + i, "fails its checksum")
            if not decode(encoded[:-4], out[i * size : (i + 1) * size]):
                raise self._bad_chunk(key, chunk + i, "cannot be decoded")
        cost.decode_seconds += time.perf_counter() - began
        self._keep(run, [fetched])
        return checksums

    def _keep(self, run: _Run, checked: list[memoryview]) -> None:
        if self.storage.cache and not run.cached:
            first = run.chunk % self._per_shard
            chunks = range(first, first + len(run.extents))
            self.storage.cache.offer(run.key, self._per_shard, chunks, run.extents[0][0], checked)

    def _fetch(self, run: _Run, buffers: list[memoryview], cost: ReadCost) -> float:
        """Read the bytes of `run`, and return the time at which they were in."""
        (key, _, extents, cached), began = run, time.perf_counter()
        if cached and self.storage.cache:
            got = self.storage.cache.read_into(key, self._per_shard, extents[0][0], buffers)
        else:
            got = self.storage.read_into(key, extents[0][0], buffers, once=self.once)
        if got < sum(extents[-1]) - extents[0][0]:
            raise self._damaged(key, "is cut short")
        ended = time.perf_counter()
        cost.bytes += got
        cost.read_seconds += ended - began
        return ended

    def _bad_chunk(self, key: str, chunk: int, problem: str) -> DamagedStoreError:
        start = chunk * self.spec.chunk_rows
        stop = min(start + self.spec.chunk_rows, self.rows)
        return self._damaged(key, f"has a chunk that {problem} (chunk {chunk}, rows {start} to {stop - 1})")

    def _damaged(self, key: str, problem: str) -> DamagedStoreError:
        url = printable(self.storage.url)
        origin = f" It holds rows of {printable(self.origin)}." if self.origin else ""
        return DamagedStoreError(
            f"The store {url} is damaged: {key} {problem}.{origin} "
            f"Run `shardwin verify {url}` to see which source files to ingest again."
        )


def _scratch(size: int) -> memoryview:
    """Page-aligned memory of this thread's, valid until its next call."""
    if len(getattr(_local, "scratch", b"")) < size:
        _local.scratch = memoryview(mmap.mmap(-1, size + size // 4, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))
    scratch: memoryview = _local.scratch
    return scratch[:size]
