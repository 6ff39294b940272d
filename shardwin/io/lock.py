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
import random
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from shardwin.errors import ShardwinError, printable
from shardwin.io import lease
from shardwin.io.bucket import Conflict
from shardwin.io.cancellable import best_effort
from shardwin.io.files import sync, try_lock, unlock
from shardwin.io.lease import BusyError, new_holder
from shardwin.io.local import DRAFT, LocalStorage
from shardwin.io.remote import RemoteStorage
from shardwin.io.storage import LOCK, Storage

_LONGEST_PAUSE_SECONDS = 5.0

_SIGNING_SECONDS = 1.0
"""How long a writer is given to put its name in the file that it has just made."""


@contextmanager
def writer_lock(storage: Storage, wait: bool = False) -> Iterator[None]:
    """Hold the store's lock. In the block, the storage replaces and deletes files only while the lock is still ours."""
    pause = 0.1
    jitter = random.SystemRandom()  # The ranks of a job may all have seeded the usual one alike.
    with ExitStack() as stack:
        holder = stack.enter_context(new_holder())
        while True:
            try:
                if isinstance(storage, RemoteStorage):
                    stack.enter_context(bucket_lock(storage, holder))
                else:
                    assert isinstance(storage, LocalStorage)
                    stack.enter_context(folder_lock(storage, holder))
                break
            except BusyError:
                if not wait:
                    raise
            time.sleep(pause * jitter.uniform(0.5, 1))
            pause = min(1.5 * pause, _LONGEST_PAUSE_SECONDS)
        yield


@contextmanager
def folder_lock(storage: LocalStorage, holder: lease.Holder) -> Iterator[None]:
    root = Path(storage.url)
    existed = root.exists()
    root.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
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
    """Hold the lock file, and yield the function that renews the lease or raises if it is lost."""
    path = root / LOCK
    _clear_dead_lock(path)

    def is_ours() -> bool:
        return bool((_holder_of(path) or {}).get("writer") == holder["writer"])

    def renew() -> None:
        found = _holder_of(path)
        if found is None:
            found = _holder_through(descriptor, path)
        if found.get("writer") != holder["writer"]:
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
    """Remove the lock file of a dead writer.

    If two writers do this at once, one may clear the other's new lock, and so succeed it.
    """
    url = str(path.parent)
    deadline = time.monotonic() + _SIGNING_SECONDS
    with suppress(FileNotFoundError):
        while (holder := _holder_of(path)) == {} and time.monotonic() < deadline and not path.stat().st_size:
            time.sleep(0.05)
        if holder is None:
            raise lease.busy(url)
        with path.open("rb") as file:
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
    """Hold a `flock`, and yield whether the file system has such locks. The kernel frees one when its holder dies."""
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


def _holder_of(path: Path) -> lease.Holder | None:
    """Return who has signed a lock file, or None if its `flock` bars us from reading it.

    On SMB a `flock` is mandatory: only the descriptor that holds it can read the file, even within one process.
    """
    with suppress(FileNotFoundError), path.open("rb") as file:
        try:
            return lease.parse_holder(file.read())
        except PermissionError:
            return None
    return {}


def _holder_through(descriptor: int, path: Path) -> lease.Holder:
    """Return who has signed the lock file at `path`, if that is still the file that we have open."""
    with suppress(FileNotFoundError):
        if os.path.samestat(os.fstat(descriptor), path.stat()):
            return lease.parse_holder(os.pread(descriptor, 2**12, 0))
    return {}


def _now(folder: Path) -> float:
    """Return the time by the clock that stamps the files, which on a shared file system is not this machine's."""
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
    """Raise if the store has a link, through which a writer would create and delete files outside it."""
    for name in ("parts", "index", "versions", LOCK):
        place = root / name
        for path in filter(Path.is_symlink, [place, *(place.iterdir() if place.is_dir() else ())]):
            raise ShardwinError(
                f"{printable(path)} is a link, and is not written through. Put what it leads to in its place."
            )


@contextmanager
def bucket_lock(storage: RemoteStorage, holder: lease.Holder) -> Iterator[None]:
    lock = _LockObject(storage, holder)
    storage.guard = lock.check
    try:
        with lease.kept_alive(lock.renew):
            if lock.taken_over:
                _fence(storage)
            yield
    finally:
        storage.guard = bool
        with suppress(OSError, ShardwinError), best_effort():  # It then runs out by itself.
            lock.release()


class _LockObject:
    def __init__(self, storage: RemoteStorage, holder: lease.Holder) -> None:
        self._storage = storage
        self._holder = holder
        self._lock = threading.Lock()
        self._written_at = 0.0
        now = self._probe()
        found = storage.fetch(LOCK)
        if found:
            age = now - found[1]["last_modified"].timestamp()
            lease.require_dead(storage.url, lease.parse_holder(found[0]), age)
        self.taken_over = found is not None
        try:
            self._write(found[1] if found else None)
        except Conflict:
            raise lease.busy(storage.url) from None

    def check(self) -> None:
        """Raise unless the lock is ours. It is only read unless a renewal is overdue: GCS allows one write a second."""
        if time.monotonic() - self._written_at > lease.LEASE_SECONDS / 3:
            self.renew()
            return
        with self._lock:
            self._seen = self._fetch_ours()

    def renew(self) -> None:
        with self._lock:
            with suppress(Conflict):
                return self._write(self._seen)
            with suppress(Conflict):  # A renewal that was given up may have arrived all the same.
                return self._write(self._fetch_ours())
        raise lease.taken_over(self._storage.url)

    def release(self) -> None:
        self.check()
        self._storage.remove_unchanged(LOCK, self._seen)

    def _fetch_ours(self) -> Mapping[str, Any]:
        """Return the metadata of the lock's object, or raise if another writer has it."""
        found = self._storage.fetch(LOCK)
        if not found or lease.parse_holder(found[0]).get("writer") != self._holder["writer"]:
            raise lease.taken_over(self._storage.url)
        return found[1]

    def _write(self, seen: Mapping[str, Any] | None) -> None:
        """Write content that is never the same twice, since the tag of an object follows from its content."""
        began = time.monotonic()
        content = json.dumps({**self._holder, "renewal": uuid.uuid4().hex}).encode()
        self._seen = self._storage.swap(LOCK, content, seen)
        self._written_at = began

    def _probe(self) -> float:
        """Return the server's time, after proof that it takes a right condition and refuses wrong ones."""
        storage = self._storage
        key = f"{LOCK}.{self._holder['writer']}"

        def takes(data: bytes, seen: Mapping[str, Any] | None) -> bool:
            with suppress(Conflict):
                storage.swap(key, data, seen)
                return True
            return False

        storage.swap(key, b"first", None)
        try:
            head = storage.head(key)
            storage.bare_tags = False
            if not (takes_right := takes(b"right", head)):
                storage.bare_tags = True
                takes_right = takes(b"right", head)
            takes_wrong = takes(b"wrong", None) or takes(b"wrong", {"e_tag": '"0"', "version": "1"})
        finally:
            storage.remove([storage.path(key)])
        if head is None or takes_wrong or not takes_right:
            fault = (
                "ignores conditional writes" if takes_right else "refuses conditional writes that are right"
            )
            raise ShardwinError(
                f"The server of {printable(storage.url)} {fault}, so two writers could not be kept apart. "
                "Upgrade it, or ingest into a local folder and copy that to the bucket."
            )
        return float(head["last_modified"].timestamp())


def _fence(storage: RemoteStorage) -> None:
    """Give the manifest a new tag, in case the last writer is only stalled, in the middle of a commit."""
    if found := storage.fetch("zarr.json"):
        with suppress(Conflict):  # That commit has just arrived, and is the one that will be read.
            storage.swap("zarr.json", found[0] + b" ", found[1])
