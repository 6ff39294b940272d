"""How fast this machine can fetch a store's bytes, and copy memory. No loader can be faster."""

import mmap
import os
from collections.abc import Callable
from time import perf_counter

import numpy as np

from shardwin.errors import ShardwinError, printable
from shardwin.parts.snapshot import Snapshot
from shardwin.storage.local import LocalStorage
from shardwin.storage.protocol import Storage
from shardwin.threads import ThreadPool, core_count

_READ_BYTES = 2**22
_COPY_BYTES = 2**28
_MOST_FILES = 4096


def disk_rate(snapshot: Snapshot, seconds: float) -> float:
    """Bytes per second of large reads from random files of features, neither checked nor decoded."""
    assert snapshot.storage is not None
    files = _files(snapshot)

    def reader(number: int) -> Callable[[], int]:
        block = memoryview(mmap.mmap(-1, _READ_BYTES))
        rng = np.random.default_rng(number)

        def read() -> int:
            storage, key, size = files[rng.integers(len(files))]
            offset = int(rng.integers(max(size // _READ_BYTES, 1))) * _READ_BYTES
            return storage.read_into(key, offset, [block], once=True)

        return read

    try:
        return _rate([reader(number) for number in range(snapshot.concurrency)], seconds)
    except OSError as error:
        url = printable(snapshot.storage.url)
        raise ShardwinError(f"Cannot read {url}: {error}. Run `shardwin verify {url}`.") from error


def avoids_page_cache(snapshot: Snapshot) -> bool:
    """Whether `disk_rate` measures the storage itself. Not every file system lets a read go past the cache."""
    storage, key, _ = next(snapshot.feature_files())
    if not isinstance(storage, LocalStorage):
        return True
    try:
        os.close(os.open(f"{storage.url}/{key}", os.O_RDONLY | os.O_DIRECT))
    except (OSError, AttributeError):
        return False
    return True


def copy_rate(seconds: float) -> float:
    """Bytes per second that all cores, up to 8, copy between blocks too large for the processor's cache."""
    cores = min(core_count(), 8)

    def copier() -> Callable[[], int]:
        source, out = np.ones((2, _COPY_BYTES // cores), np.uint8)

        def copy() -> int:
            np.copyto(out, source)
            return len(out)

        return copy

    return _rate([copier() for _ in range(cores)], seconds)


def _files(snapshot: Snapshot) -> list[tuple[Storage, str, int]]:
    """Return a sample of `Snapshot.feature_files` from all over the store."""
    files = list(snapshot.feature_files())
    return files[:: -(-len(files) // _MOST_FILES)]


def _rate(jobs: list[Callable[[], int]], seconds: float) -> float:
    """Return the bytes that the jobs move in a second.

    Each job is repeated in a thread of its own, and returns the bytes that it moved.
    """

    def repeat(job: Callable[[], int]) -> int:
        moved = job()
        while perf_counter() < end:
            moved += job()
        return moved

    with ThreadPool(len(jobs), "shardwin-bench") as pool:
        end = perf_counter() + seconds
        return sum(pool.map(repeat, jobs)) / (perf_counter() - end + seconds)
