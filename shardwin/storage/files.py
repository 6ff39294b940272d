"""System calls on local files."""

import errno
import fcntl
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EBADF)


@contextmanager
def opened(path: str | os.PathLike[str], flags: int = os.O_RDONLY) -> Iterator[int]:
    """The descriptor of a file or a folder."""
    descriptor = os.open(path, flags, 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def sync(descriptor: int) -> None:
    """Some mounts cannot sync a folder, or anything. That is no failure to write, as EIO or ENOSPC is."""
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
    """One scattered read, repeated where the system call stops short of the end of the file."""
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
