"""One writer at a time in a folder, which several machines may share.

`flock` may reach all of them, only this one, or be refused. So it only adds to a lease in a regular file, and
safety rests on this order. A writer makes the draft of a manifest, checks that the lock is its own, and renames
the draft. Its successor takes the lock, deletes all drafts, and reads the manifest. Whenever the first one stalls,
either its commit is there for the second to read, or it fails.
"""

import errno
import fcntl
import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from shardwin.errors import ShardwinError, printable
from shardwin.storage import lease
from shardwin.storage.files import opened, sync, try_lock, unlock
from shardwin.storage.local import DRAFT, LocalStorage
from shardwin.storage.protocol import LOCK

_SIGNING_SECONDS = 1.0
"""How long a writer is given to put its name in the file that it has just made."""


@contextmanager
def folder_lock(storage: LocalStorage, holder: lease.Holder) -> Iterator[None]:
    root = Path(storage.url)
    existed = root.exists()
    root.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        # The lock that earlier releases know.
        stack.enter_context(_flocked(root, stack.enter_context(opened(root))))
        _refuse_links(root)
        if not existed:
            stack.callback(_remove_if_empty, root)
        try:
            storage.guard = stack.enter_context(_lock_file(root, holder))
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                raise
            storage.guard = partial(_fail, error)  # A command that has nothing to change needs no lock.
        stack.callback(setattr, storage, "guard", bool)
        for name in filter(DRAFT.fullmatch, storage.list("")):
            storage.delete(name)
        yield


@contextmanager
def _lock_file(root: Path, holder: lease.Holder) -> Iterator[Callable[[], None]]:
    """Gives the function that renews the lease, or raises if it is lost."""
    path = root / LOCK
    _clear_dead_lock(path)

    def is_ours() -> bool:
        return bool(_holder_of(path).get("writer") == holder["writer"])

    def renew() -> None:
        if not is_ours():
            raise lease.taken_over(str(root))
        with suppress(OSError):
            os.utime(path)

    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
    except FileExistsError:
        raise lease.busy(str(root), _holder_of(path)) from None
    try:
        with open(descriptor, "r+b", buffering=0) as file, _flocked(root, descriptor) as flocked:
            file.write(json.dumps({**holder, "flock": flocked}).encode())
            sync(descriptor)
            with lease.kept_alive(renew):
                try:
                    yield renew
                except FileNotFoundError:
                    renew()  # The likely cause is a successor, who has swept.
                    raise
    finally:
        with suppress(OSError):  # It then runs out by itself.
            if is_ours():
                path.unlink()


def _clear_dead_lock(path: Path) -> None:
    """Of two writers that do this at once, one may clear the other's new lock, and so succeed it."""
    url = str(path.parent)
    deadline = time.monotonic() + _SIGNING_SECONDS
    with suppress(FileNotFoundError):
        while not path.read_bytes() and time.monotonic() < deadline:
            time.sleep(0.05)
        with path.open("rb") as file:
            holder = lease.parse_holder(file.read())
            age = _now(path.parent) - os.fstat(file.fileno()).st_mtime
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                freed = holder.get("flock") and lease.is_out_of_sight_here(holder)
            except BlockingIOError:
                raise lease.busy(url, holder) from None
            except OSError:
                freed = False
        if holder and not freed:
            lease.require_dead(url, holder, age)
        if _holder_of(path) != holder:
            raise lease.busy(url, _holder_of(path))
        # An NFS client may go on finding a deleted file by its name, but sees that it has been emptied.
        with suppress(PermissionError):
            os.truncate(path, 0)
        path.unlink()


@contextmanager
def _flocked(root: Path, descriptor: int) -> Iterator[bool]:
    """Gives whether the file system has such locks. The kernel lets go of one when its holder dies."""
    try:
        if not try_lock(descriptor):
            raise lease.busy(str(root), _holder_of(root / LOCK))
        flocked = True
    except OSError:
        flocked = False
    try:
        yield flocked
    finally:
        with suppress(OSError):
            unlock(descriptor)


def _holder_of(path: Path) -> lease.Holder:
    try:
        return lease.parse_holder(path.read_bytes())
    except FileNotFoundError:
        return {}


def _now(folder: Path) -> float:
    """By the clock that stamps the files, which on a shared file system is not this machine's."""
    try:
        os.utime(folder)
        return folder.stat().st_mtime
    except OSError:
        return time.time()


def _fail(error: OSError) -> None:
    raise error


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _refuse_links(root: Path) -> None:
    """Through a link, a writer would create and delete files outside the store."""
    for name in ("parts", "index", "versions", LOCK):
        place = root / name
        for path in filter(Path.is_symlink, [place, *(place.iterdir() if place.is_dir() else ())]):
            raise ShardwinError(
                f"{printable(path)} is a link, and is not written through. Put what it leads to in its place."
            )
