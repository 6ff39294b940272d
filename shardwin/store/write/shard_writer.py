"""Streaming rows into one sharded Zarr array, in constant memory and without knowing their number."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardwin.io.storage import Sink, Storage
from shardwin.store.checksum import crc32c
from shardwin.store.checksum_table import TableBuilder, table_key
from shardwin.store.codecs import encode
from shardwin.store.index import ArrayRecord
from shardwin.store.schema import Schema
from shardwin.store.shards import ABSENT, shard_key
from shardwin.store.zarr_json import array_attributes, array_metadata
from shardwin.util.threads import ThreadPool, adopt_thread, closed_event

T = TypeVar("T")
R = TypeVar("R")

Job = Callable[[], object]


class TaskThreads:
    """Threads for one task: `count` of them, or by default enough to keep `cores` busy.

    One core gets none by default, and all work is then done in the caller's thread. `map` runs `cores` items ahead.
    """

    def __init__(self, cores: int = 1, count: int = 0) -> None:
        self._cores = cores
        if not count and cores > 1:
            count = cores + 1  # A job of `Turns` may wait for others.
        self._pool = ThreadPool(count, "shardwin-share", adopt_thread, (closed_event(),)) if count else None

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def start(self, job: Callable[[], R]) -> Callable[[], R]:
        """Start a job, and return a function that waits for its result."""
        if self._pool:
            return self._pool.submit(job).result
        result = job()
        return lambda: result

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> Generator[R, None, None]:
        """The results in order, made a few ahead. An error of `items` comes after the results before it."""
        if self._pool is None:
            yield from map(function, items)
            return
        started: deque[Callable[[], R]] = deque()
        waiting = iter(items)
        while True:
            try:
                item = next(waiting)
            except StopIteration:
                break
            except Exception:
                yield from (result() for result in started)
                raise
            started.append(self.start(partial(function, item)))
            if len(started) > self._cores:
                yield started.popleft()()
        yield from (result() for result in started)


class Turns:
    """Jobs that run one after another, while the caller may go on. A job's error is raised by the next call."""

    def __init__(self, threads: TaskThreads) -> None:
        self._threads = threads
        self._unfinished: list[Job] = []

    def start(self, job: Job) -> None:
        self.close()
        self._unfinished.append(self._threads.start(job))

    def run(self, job: Job) -> None:
        """Run a job in the caller's thread, after those before it."""
        self.close()
        job()

    def close(self) -> None:
        """Wait for the last job."""
        if self._unfinished:
            self._unfinished.pop()()


ONE_THREAD = TaskThreads()


class ShardWriter(ExitStack):
    """Use it as a context manager, so that an open shard is let go of after an error."""

    def __init__(
        self, storage: Storage, path: str, schema: Schema, field: str, threads: TaskThreads = ONE_THREAD
    ) -> None:
        super().__init__()
        spec = schema.spec(field)
        self._storage = storage
        self._path = path
        self._spec = spec
        self._attributes = array_attributes(schema, field)
        self._chunks_per_shard = schema.chunks_per_shard
        self._table = TableBuilder(spec)
        # A raw chunk is checked and written fastest by the thread that has just copied it.
        self._threads = ONE_THREAD if spec.codec == "none" else threads
        self._sink: Sink | None = None
        self._entries: list[tuple[int, int]] = []
        self._partial = spec.empty(spec.chunk_rows)
        self._rows = self._shards = self._offset = self._bytes = self._digest = 0

    def append(self, rows: NDArray[Any]) -> None:
        for encoded in self._threads.map(self._encode, self._full_chunks(rows)):
            self._write_chunk(encoded)

    def finish(self) -> ArrayRecord:
        if held := self._rows % self._spec.chunk_rows:
            self._partial[held:] = 0
            self._write_chunk(self._encode(self._partial))
        per_shard = self._chunks_per_shard if self._shards else max(len(self._entries), 1)
        if self._entries:
            self._close_shard(per_shard)
        with self._storage.create(f"{self._path}/zarr.json") as file:
            file.write(array_metadata(self._spec, self._rows, per_shard, self._attributes))
        with self._storage.create(table_key(self._path)) as file:
            file.write(self._table.finish(self._digest))
        return ArrayRecord(self._path, self._bytes, self._digest)

    def _full_chunks(self, rows: NDArray[Any]) -> Iterator[NDArray[Any]]:
        """Yield the chunks that `rows` complete. The rest is held for the next call."""
        size = self._spec.chunk_rows
        done = 0
        while done < len(rows):
            held = self._rows % size
            some = rows[done : done + size - held]
            self._rows += len(some)
            done += len(some)
            if len(some) == size:
                yield some
                continue
            self._partial[held : held + len(some)] = some
            if held + len(some) == size:
                yield self._partial
                self._partial = self._spec.empty(size)  # Another thread may still be encoding that one.

    def _encode(self, chunk: NDArray[Any]) -> bytes | memoryview:
        return encode(self._spec.codec, np.asarray(chunk, self._spec.dtype))

    def _write_chunk(self, encoded: bytes | memoryview) -> None:
        if self._sink is None:
            key = shard_key(self._path, self._shards, self._spec)
            self._sink = self.enter_context(self._storage.create(key))
        checksum = self._checksum(encoded).to_bytes(4, "little")
        size = len(encoded) + 4
        padding = -size % self._spec.alignment
        self._sink.write(encoded)
        self._sink.write(checksum + bytes(padding))
        self._entries.append((self._offset, size))
        self._offset += size + padding
        self._digest = crc32c(checksum, self._digest)
        if len(self._entries) == self._chunks_per_shard:
            self._close_shard(self._chunks_per_shard)

    def _checksum(self, encoded: bytes | memoryview) -> int:
        """A chunk's own checksum. The table is told of the chunk on the way."""
        if self._spec.codec == "none":
            return self._table.add_raw(encoded)
        checksum = crc32c(encoded)
        self._table.add_compressed(checksum)
        return checksum

    def _close_shard(self, per_shard: int) -> None:
        assert self._sink is not None
        table = np.full((per_shard, 2), ABSENT, "<u8")
        table[: len(self._entries)] = self._entries
        index = table.tobytes()
        self._sink.write(index + crc32c(index).to_bytes(4, "little"))
        self.close()
        self._bytes += self._offset + len(index) + 4
        self._shards += 1
        self._sink = None
        self._entries = []
        self._offset = 0
