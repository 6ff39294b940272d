"""System calls on local files, and what the page cache can keep of them."""

import errno
import fcntl
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import BinaryIO

_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EBADF)

STEP_BYTES = 2**23

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_LIMIT_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes")


@contextmanager
def opened(path: str | os.PathLike[str], flags: int = os.O_RDONLY) -> Iterator[int]:
    """The descriptor of a file or a folder."""
    descriptor = os.open(path, flags, 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def sync(descriptor: int) -> None:
    """Flush a file or folder to the disk. Unlike EIO or ENOSPC, a mount that cannot sync is no failure to write."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise


def try_lock(descriptor: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def unlock(descriptor: int) -> None:
    """Closing is not enough: a forked child would hold the lock on."""
    fcntl.flock(descriptor, fcntl.LOCK_UN)


def fill(descriptor: int, offset: int, buffers: Sequence[memoryview]) -> int:
    """Fill the buffers with one scattered read, which is repeated if it stops short of the end of the file."""
    pending = list(buffers)
    done = 0
    wanted = sum(map(len, pending))
    while done < wanted and (got := os.preadv(descriptor, pending[:1024], offset + done)):
        done += got
        if done == wanted:
            break
        full = 0
        while full < len(pending) and got >= len(pending[full]):
            got -= len(pending[full])
            full += 1
        del pending[:full]
        if got:
            pending[0] = pending[0][got:]
    return done


class EarlyWriteback:
    """Left alone, the system would keep the disk idle until the file is synced. This makes nothing durable."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._written = 0
        self._sent = 0

    def write(self, data: bytes | memoryview, /) -> None:
        self._written += self._file.write(data)
        # Only whole steps are sent, so that no page is written twice.
        ready = self._written - self._written % STEP_BYTES
        if ready > self._sent and hasattr(os, "posix_fadvise"):
            self._file.flush()
            # On changed pages, Linux takes this advice by starting to write them. The sync reports any failure.
            with suppress(OSError):
                os.posix_fadvise(self._file.fileno(), self._sent, ready - self._sent, os.POSIX_FADV_DONTNEED)
            self._sent = ready


def outgrows_page_cache(stored_bytes: int) -> bool:
    """Whether it is more than half of the RAM that this process may use, or than other programs have left."""
    room = [min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_memory_limits()]) // 2]
    with suppress(OSError):
        room += [
            int(kb) * 1024 for kb in re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())
        ]
    return stored_bytes > min(room)


def _memory_limits() -> Iterator[int]:
    """Yield the limits of this process's cgroup and of those above it, which the page cache counts against.

    Slurm sets its limit on the job, a few levels above a task's cgroup. A container sees its own as the root.
    """
    own = []
    with suppress(OSError):  # A line names the controller "memory" in version 1, and none in version 2.
        own = re.findall(r"^\d+:(memory|):/(.*)$", _OWN_CGROUPS.read_text(), re.MULTILINE)
    for controller, path in own:
        for group, name in product([Path(path), *Path(path).parents], _LIMIT_FILES):
            with suppress(OSError, ValueError):  # There is none, or it is "max".
                yield int((_CGROUP_ROOT / controller / group / name).read_text())
