"""Chunks of a remote store on a local disk, shared by the processes of a machine.

An epoch reads every chunk once, in a new order, so replacing the least recently used chunk would evict nearly
each one before its next use. This cache fills up and then keeps what it has: with room for a third of the
corpus, a third of every epoch comes from disk. Only stores that no process has open make way.

A shard is one sparse file: a byte for each chunk that says whether it is there, and the chunks at their
offsets in the shard. Nothing is synced, because readers check every chunk and drop a file that fails.
"""

import fcntl
import hashlib
import logging
import os
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from shardwin.errors import ShardwinError, printable
from shardwin.io.files import fill, opened, try_lock, unlock

log = logging.getLogger("shardwin")

_BLOCK = 4096
_LOCK_SECONDS = 2.0
_FULL_SECONDS = 10.0


class _ProcessState:
    """What this process knows of the caches that it uses. A forked child starts anew."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.claims: dict[str, int] = {}
        self.full_until: dict[DiskCache, float] = {}
        self.warned: set[str] = set()


_process = _ProcessState()
os.register_at_fork(after_in_child=lambda: _ProcessState.__init__(_process))


@dataclass(frozen=True)
class DiskCache:
    """One store's `folder` among those that share `limit`. A failing disk costs speed and nothing else."""

    folder: str
    limit: int

    @classmethod
    def open(cls, directory: str | os.PathLike[str], limit: int, store: str) -> "DiskCache":
        name = hashlib.sha256(store.encode()).hexdigest()[:24]
        cache = cls(os.path.join(os.path.abspath(os.path.expanduser(directory)), "shardwin-1", name), limit)
        try:
            with suppress(TimeoutError), cache._usage_file() as usage:
                # Counted anew, since a process that is killed in a write leaves the figure too high.
                _write_usage(usage, cache._shrink(limit, spare_open=False))
        except OSError as error:
            raise ShardwinError(
                f"Cannot keep a cache in {printable(directory)}: {error.strerror}. Give cache= a writable folder "
                "on a local disk."
            ) from error
        _process.full_until.pop(cache, None)
        return cache

    @property
    def has_room(self) -> bool:
        """As far as this process has seen lately."""
        return time.monotonic() >= _process.full_until.get(self, 0)

    def retain(self, arrays: Collection[str]) -> None:
        """Drop what belongs to other arrays than these, such as those of a store that was once at this URL."""
        with suppress(OSError), self._usage_file() as usage:
            for file in _files(Path(self.folder)):
                if "/".join(file.name.split("~")[:3]) not in arrays:
                    _write_usage(usage, _read_usage(usage) - _remove(file))

    def held(self, key: str, first: int, count: int) -> bytes:
        """Return a byte for each of `count` chunks of a shard from `first` on, which is 1 if the chunk is cached."""
        with suppress(OSError), self._file(key, os.O_RDONLY) as file:
            return os.pread(file, count, first).ljust(count, b"\0")
        return bytes(count)

    def read_into(self, key: str, entries: int, offset: int, buffers: Sequence[memoryview]) -> int:
        """Read as `Storage.read_into` does, from a cached shard with room for `entries` chunks."""
        with suppress(OSError), self._file(key, os.O_RDONLY) as file:
            return fill(file, _rounded(entries) + offset, buffers)
        return 0

    def offer(
        self, key: str, entries: int, chunks: range, offset: int, buffers: Sequence[memoryview]
    ) -> None:
        """Keep the checked `chunks` of a shard, which are `buffers` from `offset` on, if there is room.

        Chunks that it has already cost no lock, which all the processes of the machine would wait for.
        """
        if not self.has_room or self._has_all(key, chunks):
            return
        # The chunks and their flags may straddle blocks.
        most = _rounded(sum(map(len, buffers))) + 4 * _BLOCK
        try:
            with self._usage_file() as usage:
                if not self._has_all(key, chunks):
                    with self._growing(usage, key, most) as file:
                        _write(file, _rounded(entries) + offset, buffers)
                        os.pwrite(file, b"\1" * len(chunks), chunks.start)
        except (OSError, _Full) as error:
            _process.full_until[self] = time.monotonic() + _FULL_SECONDS
            if isinstance(error, OSError) and self.folder not in _process.warned:
                _process.warned.add(self.folder)
                log.warning(f"The cache {printable(self.folder)} cannot be written to for now: {error}.")

    def index(self, key: str, size: int) -> tuple[bytes, int] | None:
        """Return what `Storage.read_tail` would, if the shard's index is cached."""
        data = memoryview(bytearray(size + 8))
        if self.held(f"{key}/index", 0, 1) == b"\1" and self.read_into(f"{key}/index", 1, 0, [data]):
            return bytes(data[:size]), int.from_bytes(data[size:], "little", signed=True)
        return None

    def offer_index(self, key: str, tail: bytes, total: int) -> None:
        self.offer(f"{key}/index", 1, range(1), 0, [memoryview(tail + total.to_bytes(8, "little"))])

    def drop(self, key: str) -> None:
        with suppress(OSError), self._usage_file() as usage:
            for name in (key, f"{key}/index"):
                _write_usage(usage, _read_usage(usage) - _remove(Path(self._path(name))))
        _process.full_until.pop(self, None)

    def _has_all(self, key: str, chunks: range) -> bool:
        return self.held(key, chunks.start, len(chunks)) == b"\1" * len(chunks)

    def _path(self, key: str) -> str:
        return f"{self.folder}/{key.replace('/', '~')}"

    def _file(self, key: str, flags: int) -> AbstractContextManager[int]:
        self._claim()
        return opened(self._path(key), flags)

    @contextmanager
    def _growing(self, usage: int, key: str, most: int) -> Iterator[int]:
        """The room is booked before it is used, so that no kill can take the cache over its limit."""
        used = _read_usage(usage)
        if used + most > self.limit:
            # More than is needed now, since finding out what can go means listing the whole cache.
            used = self._shrink(self.limit - max(most, self.limit // 50), spare_open=True)
            _write_usage(usage, used)
            if used + most > self.limit:
                raise _Full
        _write_usage(usage, used + most)
        with self._file(key, os.O_RDWR | os.O_CREAT) as file:
            before = os.fstat(file).st_blocks
            try:
                yield file
            finally:
                _write_usage(usage, used + (os.fstat(file).st_blocks - before) * 512)

    def _shrink(self, target: int, spare_open: bool) -> int:
        """Remove files until `target` bytes are left, first of the stores unused for longest. The bytes left."""
        folders = [path for path in Path(self.folder).parent.iterdir() if path.is_dir()]
        folders.sort(key=lambda folder: (_is_open(folder), folder.stat().st_mtime))
        used = sum(_size(file) for folder in folders for file in _files(folder))
        for folder in folders:
            if used <= target or (spare_open and _is_open(folder)):
                break
            for file in _files(folder):
                used -= _remove(file) if used > target else 0
        return used

    def _claim(self) -> None:
        """Mark the store as open until this process ends, however it ends."""
        if self.folder not in _process.claims:
            os.makedirs(self.folder, 0o700, exist_ok=True)
            descriptor = os.open(self.folder, os.O_RDONLY)
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            os.utime(self.folder)
            if _process.claims.setdefault(self.folder, descriptor) != descriptor:
                os.close(descriptor)

    @contextmanager
    def _usage_file(self) -> Iterator[int]:
        """The file that counts the bytes in use, locked. A process that is stuck with it holds up nobody."""
        deadline = time.monotonic() + _LOCK_SECONDS
        lock = _process.lock  # A fork replaces it.
        if not lock.acquire(timeout=_LOCK_SECONDS):
            raise TimeoutError("the disk is too slow")
        try:
            if not os.path.isdir(self.folder):  # It may be deleted at any time.
                _process.claims.pop(self.folder, None)
            self._claim()
            with opened(Path(self.folder).with_name("usage"), os.O_RDWR | os.O_CREAT) as file:
                while not try_lock(file):
                    if time.monotonic() > deadline:
                        raise TimeoutError("another process holds its lock")
                    time.sleep(0.001)
                try:
                    yield file
                finally:
                    unlock(file)
        finally:
            lock.release()


class _Full(Exception):
    """The stores that are open take up all the room."""


def _read_usage(usage: int) -> int:
    """A figure that is missing or damaged counts as very large, which has the files counted anew."""
    data = os.pread(usage, 16, 0)
    return int.from_bytes(data[:8], "little") if len(data) == 16 and data[:8] == data[8:] else 2**62


def _write_usage(usage: int, used: int) -> None:
    os.pwrite(usage, 2 * max(used, 0).to_bytes(8, "little"), 0)


def _is_open(folder: Path) -> bool:
    with opened(folder) as descriptor:
        if free := try_lock(descriptor):
            unlock(descriptor)
        return not free


def _files(folder: Path) -> list[Path]:
    return [] if folder.is_symlink() else sorted(folder.glob("parts~*"))


def _size(file: Path) -> int:
    with suppress(FileNotFoundError):
        return file.lstat().st_blocks * 512
    return 0


def _remove(file: Path) -> int:
    size = _size(file)
    file.unlink(missing_ok=True)
    return size


def _write(file: int, offset: int, buffers: Sequence[memoryview]) -> None:
    for first in range(0, len(buffers), 1024):
        some = buffers[first : first + 1024]
        if (written := os.pwritev(file, some, offset)) < sum(map(len, some)):
            raise OSError("the disk is full")
        offset += written


def _rounded(size: int) -> int:
    return size + -size % _BLOCK
