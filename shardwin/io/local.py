"""A store in a local folder."""

import ctypes
import errno
import os
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from shardwin.io.access import Access
from shardwin.io.cache import DiskCache
from shardwin.io.files import EarlyWriteback, fill, opened, sync
from shardwin.io.storage import LOCK, Sink

DRAFT = re.compile(r"zarr\.json\.[0-9a-f]{32}\.partial")
"""What `replace` calls a zarr.json until it is renamed."""

_SECTOR = 512
_PAGE = 4096
_BUFFER_BYTES = 2**17  # Each system call hands the GIL over, so small chunks share one.


class LocalStorage:
    """A store's files in a local folder.

    No file is kept open: reads hop between thousands of shards, and opening costs microseconds.

    `guard` is called before anything is replaced or deleted, and raises if that is no longer allowed.
    """

    concurrency = 4
    cache = None
    access: Access | None = None
    source_cache: DiskCache | None = None
    guard: Callable[[], object] = bool

    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.url = os.path.abspath(os.path.expanduser(root))
        self._direct = hasattr(os, "O_DIRECT")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "guard"}

    @property
    def direct(self) -> bool:
        return self._direct

    def read(self, key: str) -> bytes:
        return Path(self.url, key).read_bytes()

    def read_tail(self, key: str, size: int) -> tuple[bytes, int]:
        with opened(f"{self.url}/{key}") as descriptor:
            total = os.fstat(descriptor).st_size
            return os.pread(descriptor, min(size, total), max(total - size, 0)), total

    def read_into(self, key: str, offset: int, buffers: Sequence[memoryview], *, once: bool = False) -> int:
        path = f"{self.url}/{key}"
        if once and self._direct and not any(n % _SECTOR for n in (offset, *map(len, buffers))):
            try:
                with opened(path, os.O_RDONLY | os.O_DIRECT) as descriptor:
                    return fill(descriptor, offset, buffers)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.EFAULT):
                    raise
                # Only a refusal of whole, aligned pages is the file system's fault, and so holds for other reads.
                if error.errno == errno.EINVAL and _in_whole_pages(offset, buffers):
                    self._direct = False
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return (_fill_and_drop if once else fill)(descriptor, offset, buffers)
        finally:
            os.close(descriptor)

    def forget(self, key: str) -> bool:
        return False

    @contextmanager
    def create(self, key: str) -> Iterator[Sink]:
        path = Path(self.url, key)
        _make_folder(path.parent)
        with path.open("xb", buffering=_BUFFER_BYTES) as file:
            yield EarlyWriteback(file)
            file.flush()
            sync(file.fileno())
        _sync_folder(path.parent)

    def replace(self, key: str, data: bytes) -> None:
        draft = f"{key}.{uuid.uuid4().hex}.partial"
        try:
            with self.create(draft) as file:
                file.write(data)
            self.guard()
            os.replace(Path(self.url, draft), Path(self.url, key))
        finally:
            Path(self.url, draft).unlink(missing_ok=True)
        _sync_folder(Path(self.url, key).parent)

    def list(self, folder: str) -> Sequence[str]:
        try:
            names = os.listdir(Path(self.url, folder))
        except FileNotFoundError:
            return []
        # NFS keeps a deleted file under such a name for as long as it is open.
        return sorted(name for name in names if name != LOCK and not name.startswith(".nfs"))

    def size(self, key: str) -> int:
        found = _contents_first(Path(self.url, key))
        return sum(path.lstat().st_size for path, is_folder in found if not is_folder)

    def delete(self, key: str) -> None:
        """The files are listed before the guard is asked, so none of a later writer's is among them."""
        found = list(_contents_first(Path(self.url, key)))
        self.guard()
        for path, is_folder in found:
            if is_folder:
                with suppress(OSError):  # A task of a dead writer may still be writing there.
                    path.rmdir()
            else:
                path.unlink(missing_ok=True)


def _contents_first(path: Path) -> Iterator[tuple[Path, bool]]:
    """Yield each path from `path` down, a folder after its contents, and whether it is a folder.

    No link is followed.
    """
    is_folder = path.is_dir() and not path.is_symlink()
    for inner in path.iterdir() if is_folder else ():
        yield from _contents_first(inner)
    yield path, is_folder


def _in_whole_pages(offset: int, buffers: Sequence[memoryview]) -> bool:
    addresses = (ctypes.addressof(ctypes.c_char.from_buffer(buffer)) for buffer in buffers if buffer)
    return not any(n % _PAGE for n in (offset, *map(len, buffers), *addresses))


def _fill_and_drop(descriptor: int, offset: int, buffers: Sequence[memoryview]) -> int:
    """Read through the page cache without reading ahead, and leave nothing there."""
    if not hasattr(os, "posix_fadvise"):
        return fill(descriptor, offset, buffers)
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
    got = fill(descriptor, offset, buffers)
    # The kernel keeps a page that the range only touches.
    length = offset % _PAGE + got
    os.posix_fadvise(
        descriptor, offset - offset % _PAGE, length + _PAGE - length % _PAGE, os.POSIX_FADV_DONTNEED
    )
    return got


def _make_folder(path: Path) -> None:
    if not path.is_dir():
        _make_folder(path.parent)
        with suppress(FileExistsError):
            path.mkdir()
        _sync_folder(path.parent)


def _sync_folder(path: Path) -> None:
    # The folder above a store need not be readable.
    with suppress(PermissionError), opened(path) as descriptor:
        sync(descriptor)
