"""Where a store's files live: what every kind of storage offers, and the local folder."""

import errno
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from shardwin.errors import ShardwinError
from shardwin.storage.access import SCHEMES, is_url

if TYPE_CHECKING:
    from shardwin.storage.cache import DiskCache

_SECTOR = 512


class Sink(Protocol):
    def write(self, data: bytes | memoryview, /) -> object: ...


class Storage(Protocol):
    """Files by key, such as "parts/a/zarr.json". Picklable, and usable from any thread and after a fork.

    Reading a file that is not there raises FileNotFoundError.
    """

    @property
    def url(self) -> str:
        """The place, for messages. It holds no credentials."""

    @property
    def concurrency(self) -> int:
        """How many reads should be in flight to keep this storage busy."""

    @property
    def cache(self) -> "DiskCache | None":
        """Where readers look for chunks first, and offer those that they have checked."""

    def __hash__(self) -> int:
        """Shard indexes are cached by storage and key."""

    def read(self, key: str) -> bytes: ...

    def read_tail(self, key: str, size: int) -> tuple[bytes, int]:
        """The last `size` bytes (fewer from a shorter file), and the size of the file."""

    def read_into(self, key: str, offset: int, buffers: Sequence[memoryview], *, once: bool = False) -> int:
        """Fill `buffers` in turn from `offset` on; the bytes read, which are fewer only at the file's end.

        `once` says that the bytes will not be wanted again before the page cache has lost them.
        """

    def forget(self, key: str) -> bool:
        """Drop any copies of a file that has failed a check. Whether reading it again could help."""

    def create(self, key: str) -> AbstractContextManager[Sink]:
        """Stream a new file. It is durable once the block has ended without an error."""

    def replace(self, key: str, data: bytes) -> None:
        """Write a file durably, so that a reader sees the old content or the new and never a mix."""

    def list(self, folder: str) -> Sequence[str]:
        """The names directly in `folder` ("" is the root); none if it is not there."""

    def delete(self, key: str) -> None:
        """Remove a file, or a folder with all in it, if it is there."""


class LocalStorage:
    concurrency = 4
    cache = None

    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.url = os.path.abspath(os.path.expanduser(root))
        self._direct = hasattr(os, "O_DIRECT")

    def read(self, key: str) -> bytes:
        return Path(self.url, key).read_bytes()

    def read_tail(self, key: str, size: int) -> tuple[bytes, int]:
        with self._open(key) as descriptor:
            total = os.fstat(descriptor).st_size
            return os.pread(descriptor, min(size, total), max(total - size, 0)), total

    def read_into(self, key: str, offset: int, buffers: Sequence[memoryview], *, once: bool = False) -> int:
        if once and self._direct and not any(n % _SECTOR for n in (offset, *map(len, buffers))):
            try:
                with self._open(key, os.O_DIRECT) as descriptor:
                    return fill(descriptor, offset, buffers)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.EFAULT):
                    raise
                self._direct = False  # Not with this file system, this alignment or this memory.
        with self._open(key) as descriptor:
            return fill(descriptor, offset, buffers)

    def forget(self, key: str) -> bool:
        return False

    @contextmanager
    def create(self, key: str) -> Iterator[Sink]:
        path = Path(self.url, key)
        _make_folder(path.parent)
        with path.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        _sync_folder(path.parent)

    def replace(self, key: str, data: bytes) -> None:
        draft = f"{key}.{uuid.uuid4().hex}.partial"
        try:
            with self.create(draft) as file:
                file.write(data)
            os.replace(Path(self.url, draft), Path(self.url, key))
        finally:
            self.delete(draft)
        _sync_folder(Path(self.url, key).parent)

    def list(self, folder: str) -> Sequence[str]:
        try:
            return sorted(os.listdir(Path(self.url, folder)))
        except FileNotFoundError:
            return []

    def delete(self, key: str) -> None:
        path = Path(self.url, key)
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)

    @contextmanager
    def _open(self, key: str, flags: int = 0) -> Iterator[int]:
        # No handle is kept: reads hop between thousands of shards, and opening costs microseconds.
        descriptor = os.open(f"{self.url}/{key}", os.O_RDONLY | flags)
        try:
            yield descriptor
        finally:
            os.close(descriptor)


def open_storage(path: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> Storage:
    if not isinstance(path, str | os.PathLike):
        raise ShardwinError(f"A store is named by a path or a URL, not by {path!r}.")
    if is_url(path):
        from shardwin.storage.remote import RemoteStorage  # It builds on this module.

        return RemoteStorage(str(path), options)
    if re.match(rf"({'|'.join(SCHEMES)}):/", os.fspath(path)):
        raise ShardwinError(
            "A URL has two slashes after its scheme, and pathlib drops one. Pass it as a str."
        )
    if options:
        raise ShardwinError(f"storage_options are for URLs, but {os.fspath(path)!r} is a local path.")
    return LocalStorage(path)


def fill(descriptor: int, offset: int, buffers: Sequence[memoryview]) -> int:
    """One scattered read, repeated where the system call stops short of the end of the file."""
    pending, done = list(buffers), 0
    while pending and (got := os.preadv(descriptor, pending[:1024], offset + done)):
        done += got
        full = 0
        while full < len(pending) and got >= len(pending[full]):
            got -= len(pending[full])
            full += 1
        del pending[:full]
        if got:
            pending[0] = pending[0][got:]
    return done


def _make_folder(path: Path) -> None:
    if not path.is_dir():
        _make_folder(path.parent)
        with suppress(FileExistsError):
            path.mkdir()
        _sync_folder(path.parent)


def _sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
