"""A store in a local folder."""

import ctypes
import errno
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from shardwin.storage.files import fill, opened
from shardwin.storage.protocol import Sink

_SECTOR = 512
_PAGE = 4096


class LocalStorage:
    """No file is kept open: reads hop between thousands of shards, and opening costs microseconds."""

    concurrency = 4
    cache = None

    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.url = os.path.abspath(os.path.expanduser(root))
        self._direct = hasattr(os, "O_DIRECT")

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


def _in_whole_pages(offset: int, buffers: Sequence[memoryview]) -> bool:
    addresses = (ctypes.addressof(ctypes.c_char.from_buffer(buffer)) for buffer in buffers if buffer)
    return not any(n % _PAGE for n in (offset, *map(len, buffers), *addresses))


def _fill_and_drop(descriptor: int, offset: int, buffers: Sequence[memoryview]) -> int:
    """Through the page cache, but without reading ahead, and leaving nothing there."""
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
    with opened(path) as descriptor:
        os.fsync(descriptor)
