"""Reading a sharded Zarr array by byte range in Python, with errors that say what is damaged."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwin.errors import DamagedStoreError
from shardwin.io.remote import RemoteStorage
from shardwin.io.storage import MISSING, ReadCost, Storage, unreadable
from shardwin.store import shard_index
from shardwin.store.checksum import crc32c, joined_crc
from shardwin.store.checksum_table import BadTable, ChecksumTable, table_key
from shardwin.store.codecs import decode
from shardwin.store.damage import Damage, DamagedFileError, advice_if_collected, command
from shardwin.store.index import ArrayRecord
from shardwin.store.schema import FEATURES, TARGETS, ArraySpec, Schema, has_row_per_block
from shardwin.store.shard_index import PAGE, scratch

ABSENT = 2**64 - 1
MAX_READ_BYTES = 2**23
FOREIGN = "has sound chunks, but not those that were written there"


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
    """One array of a part. `origin` names the source files, for errors. `once` is passed on to `Storage.read_into`.

    Without a `table`, a read shows only that each chunk is sound, and not that it belongs here.
    """

    storage: Storage
    path: str
    spec: ArraySpec
    rows: int
    chunks_per_shard: int
    origin: str = ""
    once: bool = False
    table: ChecksumTable | None = None

    @cached_property
    def chunks(self) -> int:
        return -(-self.rows // self.spec.chunk_rows)

    @property
    def shards(self) -> int:
        return -(-self.chunks // self.chunks_per_shard)

    @property
    def unit_rows(self) -> int:
        """The least that can be read and checked."""
        return self.spec.unit_rows if self.table else self.spec.chunk_rows

    def unchecked(self) -> "ShardedArray":
        """Return the same array, to be read without its checksum table."""
        return replace(self, table=None)

    def read(self, start: int, stop: int, cost: ReadCost | None = None) -> NDArray[Any]:
        """Return the rows from `start` to `stop`, exclusive, in new memory."""
        if start >= stop:
            return self.spec.empty(0)
        cost = cost or ReadCost()
        size = self.spec.chunk_rows
        first, last = start // size, -(-stop // size)
        unit = self.unit_rows
        low, high = start // unit * unit, -(-stop // unit) * unit
        if (low, high) != (first * size, last * size):
            out = self.spec.empty(high - low)
            if self._read_units(low, high, out.data.cast("B"), cost):
                return out[start - low : stop - low]
        memory = np.empty((last - first) * self.spec.chunk_bytes + PAGE, np.uint8)
        aligned = memory[-memory.ctypes.data % PAGE :][: len(memory) - PAGE]  # For direct I/O.
        out = aligned.view(self.spec.dtype).reshape(-1, *self.spec.row_shape)
        self.read_chunks(first, last, out, cost)
        return out[start - first * size : stop - first * size]

    def reading_up_to(self, stop: int) -> AbstractContextManager[object]:
        """Announce reads that go forward through one shard to the row `stop`, which a bucket then serves as one."""
        if not isinstance(self.storage, RemoteStorage):
            return nullcontext()
        chunk = (stop - 1) // self.spec.chunk_rows
        (run,) = self._runs(chunk, chunk + 1)
        return self.storage.streaming(run.key, sum(run.extents[0]))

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
                position = target[(run.chunk - first) * size :][: len(run.extents) * size]
                checksums += self._read_run(run, position, cost or ReadCost())
        except OSError as error:
            raise self._failure(key, error) from error
        return checksums

    @cached_property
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
        """Cut a run of chunks into what is cached at either end, and the rest.

        The rest is one request even if some of it is cached, because a second request costs more than some bytes.
        """
        if self.storage.cache is None:
            return [run]
        held = self.storage.cache.held(run.key, run.chunk % self._per_shard, len(run.extents))
        begin = len(held) - len(held.lstrip(b"\1"))
        end = max(len(held.rstrip(b"\1")), begin)
        cuts = (0, begin, True), (begin, end, False), (end, len(held), True)
        return [_ChunkRun(run.key, run.chunk + a, run.extents[a:b], cached) for a, b, cached in cuts if a < b]

    def _read_units(self, start: int, stop: int, out: memoryview, cost: ReadCost) -> bool:
        """Fill `out` with whole units of raw chunks. On False, reading the whole chunks finds out what is wrong."""
        storage = self.storage
        cache = storage.cache
        size = self.spec.chunk_bytes
        low, high = start * self.spec.row_bytes, stop * self.spec.row_bytes
        began = time.perf_counter()
        key = self.path
        try:
            for run in self._runs(low // size, -(-high // size)):
                key = run.key
                if cache and cache.has_room and not run.cached:
                    return False  # The cache keeps whole chunks.
                # Each chunk's wanted bytes: where they lie in the shard, where they go, and how many they are.
                pieces = []
                for chunk, (offset, _) in enumerate(run.extents, run.chunk):
                    begin, end = max(low, chunk * size), min(high, (chunk + 1) * size)
                    pieces.append((offset + begin - chunk * size, begin - low, end - begin))
                first = pieces[0][0]
                fetched = scratch(pieces[-1][0] + pieces[-1][2] - first)
                if cache and run.cached:
                    got = cache.read_into(key, self._per_shard, first, [fetched])
                else:
                    got = storage.read_into(key, first, [fetched], once=self.once)
                cost.bytes += got
                if got < len(fetched):
                    return False
                for offset, position, count in pieces:
                    out[position : position + count] = fetched[offset - first :][:count]
        except OSError as error:
            raise self._failure(key, error) from error
        before, expected = self._bounds(run, start // self.unit_rows, stop // self.unit_rows)
        checking = time.perf_counter()
        is_sound = crc32c(out, before) == expected
        cost.read_seconds += checking - began
        cost.decode_seconds += time.perf_counter() - checking
        return is_sound

    def _bounds(self, run: _ChunkRun, first: int, stop: int) -> tuple[int, int]:
        assert self.table is not None
        try:
            return self.table.bounds(first, stop)
        except BadTable as problem:
            raise self._damaged(self.table.key, f"{problem}, so {run.key} cannot be checked") from None
        except OSError as error:
            raise unreadable(self.storage, self.table.key, error) from error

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
        buffers = self._raw_buffers(run, out) if raw else [scratch(length)]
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
        if self.table:
            self._check_place(run, checksums, cost)
        if cache and not run.cached:
            if raw:
                buffers[-1] = buffers[-1][:4]  # What follows the last checksum is not checked.
            first = run.chunk % self._per_shard
            cache.offer(run.key, self._per_shard, range(first, first + len(checksums)), offset, buffers)
        return checksums

    def _raw_buffers(self, run: _ChunkRun, out: memoryview) -> list[memoryview]:
        """Return the buffers of one scattered read that puts the rows in `out`, and each checksum and padding aside."""
        size = self.spec.chunk_bytes
        end = sum(run.extents[-1])
        if self.once:  # Direct I/O reads whole pages.
            end += -end % PAGE
        ends = [offset for offset, _ in run.extents[1:]] + [end]
        aside = scratch(len(ends) * 2 * PAGE)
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

    def _check_place(self, run: _ChunkRun, checksums: list[int], cost: ReadCost) -> None:
        """The checksums of sound chunks stand for their rows, so those need no second pass."""
        spec = self.spec
        units = spec.chunk_rows // spec.unit_rows
        stop = run.chunk + len(checksums)
        began = time.perf_counter()
        before, expected = self._bounds(run, run.chunk * units, stop * units)
        cost.read_seconds += time.perf_counter() - began
        if spec.codec == "none":
            found = joined_crc([before, *checksums], spec.chunk_bytes)
        else:
            found = crc32c(np.array(checksums, "<u4").tobytes(), before)
        if found != expected:
            rows = f"rows {run.chunk * spec.chunk_rows} to {min(stop * spec.chunk_rows, self.rows) - 1}"
            raise self._damaged(run.key, f"{FOREIGN} (among {rows})")

    def _decode(self, run: _ChunkRun, fetched: memoryview, out: memoryview) -> list[int]:
        size = self.spec.chunk_bytes
        checksums = []
        for i, (offset, stored) in enumerate(run.extents):
            encoded = fetched[offset - run.extents[0][0] :][:stored]
            checksums.append(int.from_bytes(encoded[-4:], "little"))
            if crc32c(encoded[:-4]) != checksums[-1]:
                raise self._bad_chunk(run, i, "fails its checksum")
            if not decode(self.spec, encoded[:-4], out[i * size : (i + 1) * size]):
                raise self._bad_chunk(run, i, "cannot be decoded")
        return checksums

    def _bad_chunk(self, run: _ChunkRun, position: int, problem: str) -> DamagedStoreError:
        chunk = run.chunk + position
        start = chunk * self.spec.chunk_rows
        stop = min(start + self.spec.chunk_rows, self.rows)
        where = f"chunk {chunk}, rows {start} to {stop - 1}"
        return self._damaged(run.key, f"has a chunk that {problem} ({where})")

    def _failure(self, key: str, error: OSError) -> Exception:
        if isinstance(error, MISSING):
            return self._damaged(key, "is missing")
        return unreadable(self.storage, key, error)

    def _damaged(self, key: str, problem: str) -> DamagedStoreError:
        return damaged_file(self.storage, key, problem, self.origin)


def damaged_file(storage: Storage, key: str, problem: str, origin: str = "") -> DamagedFileError:
    holds = f"It holds rows of {origin}. " if origin else ""
    advice = f"{holds}Run `{command('verify', storage)}` to see which source files to ingest again."
    if problem.startswith("is missing"):
        advice = advice_if_collected(storage) + advice
    return DamagedFileError.of(storage, Damage(key, problem), advice)


def part_array(
    storage: Storage,
    schema: Schema,
    field: str,
    record: ArrayRecord,
    rows: int,
    origin: str = "",
    once: bool = False,
) -> ShardedArray:
    """The array of `field` in a part of `rows` rows. `once` spares the narrow ones, which are read often."""
    rows = -(-rows // schema.block_rows) if has_row_per_block(field) else rows
    spec = schema.spec(field)
    table = None
    if schema.has_tables:
        units = -(-rows // spec.chunk_rows) * (spec.chunk_rows // spec.unit_rows)
        table = ChecksumTable(storage, table_key(record.path), record.digest, units)
    once = once and field in (FEATURES, TARGETS)
    return ShardedArray(storage, record.path, spec, rows, schema.chunks_per_shard, origin, once, table)
