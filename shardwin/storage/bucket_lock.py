"""One writer at a time in a bucket. The lease is an object, rewritten on the condition that it is unchanged."""

import json
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from shardwin.errors import ShardwinError, printable
from shardwin.storage import lease
from shardwin.storage.bucket import Conflict
from shardwin.storage.cancellable import best_effort
from shardwin.storage.protocol import LOCK
from shardwin.storage.remote import RemoteStorage


@contextmanager
def bucket_lock(storage: RemoteStorage, holder: lease.Holder) -> Iterator[None]:
    lock = _LockObject(storage, holder)
    storage.guard = lock.renew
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
        now = self._probe()
        found = storage.fetch(LOCK)
        if found:
            age = now - found[1]["last_modified"].timestamp()
            lease.require_dead(storage.url, lease.parse_holder(found[0]), age)
        self.taken_over = found is not None
        try:
            self._seen = storage.swap(LOCK, self._content(), found[1] if found else None)
        except Conflict:
            raise lease.busy(storage.url) from None

    def renew(self) -> None:
        with self._lock:
            with suppress(Conflict):
                self._seen = self._storage.swap(LOCK, self._content(), self._seen)
                return
            # A renewal that was given up may have arrived all the same.
            found = self._storage.fetch(LOCK)
            with suppress(Conflict):
                if found and lease.parse_holder(found[0]).get("writer") == self._holder["writer"]:
                    self._seen = self._storage.swap(LOCK, self._content(), found[1])
                    return
        raise lease.taken_over(self._storage.url)

    def release(self) -> None:
        self.renew()
        self._storage.remove_unchanged(LOCK, self._seen)

    def _content(self) -> bytes:
        """Never the same twice, since the tag of an object follows from its content."""
        return json.dumps({**self._holder, "renewal": uuid.uuid4().hex}).encode()

    def _probe(self) -> float:
        """The server's time, and proof that it honours conditions: some ignore them without a word."""
        storage = self._storage
        key = f"{LOCK}.{self._holder['writer']}"
        storage.swap(key, b"first", None)
        try:
            head = storage.head(key)
            for seen in (None, {"e_tag": '"0"', "version": "1"}):
                with suppress(Conflict):
                    storage.swap(key, b"second", seen)
                    head = None
        finally:
            storage.remove([storage.path(key)])
        if head is None:
            raise ShardwinError(
                f"The server of {printable(storage.url)} ignores conditional writes, so two writers could not be "
                "kept apart. Upgrade it, or ingest into a local folder and copy that to the bucket."
            )
        return float(head["last_modified"].timestamp())


def _fence(storage: RemoteStorage) -> None:
    """Give the manifest a new tag, in case the last writer is only stalled, in the middle of a commit."""
    if found := storage.fetch("zarr.json"):
        with suppress(Conflict):  # That commit has just arrived, and is the one that will be read.
            storage.swap("zarr.json", found[0] + b" ", found[1])
