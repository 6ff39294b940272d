"""One writer at a time in a bucket, where nothing lets go of a lock when its holder dies.

The lock is an object that its holder rewrites every few seconds, each time on the condition that it is
unchanged. One that has not been rewritten for LEASE_SECONDS, by the server's clock, may be taken over.
"""

import json
import os
import socket
import threading
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from shardwin.errors import ShardwinError, printable
from shardwin.storage.bucket import Conflict
from shardwin.storage.cancellable import best_effort
from shardwin.storage.remote import LOCK, RemoteStorage
from shardwin.threads import abandoned_by

LEASE_SECONDS = 60.0


@contextmanager
def leased(storage: RemoteStorage) -> Iterator[None]:
    lease = _WriterLease(storage)
    ended = threading.Event()
    renewer = threading.Thread(target=lease.keep_alive, args=(ended,), name="shardwin-lease", daemon=True)
    renewer.start()
    storage.guard = lease.renew
    try:
        if lease.taken_over:
            _fence(storage)
        yield
    finally:
        ended.set()
        renewer.join()
        storage.guard = bool
        with suppress(OSError, ShardwinError), best_effort():  # It then runs out by itself.
            lease.renew()
            storage.remove([storage.path(LOCK)])


class _WriterLease:
    def __init__(self, storage: RemoteStorage) -> None:
        self._storage = storage
        self._url = printable(storage.url)
        self._writer = uuid.uuid4().hex
        self._lock = threading.Lock()
        now = self._probe()
        found = storage.fetch(LOCK)
        if found:
            self._require_dead(_holder(found[0]), now - found[1]["last_modified"].timestamp())
        self.taken_over = found is not None
        try:
            self._seen = storage.swap(LOCK, self._content(), found[1] if found else None)
        except Conflict:
            raise ShardwinError(
                f"Another process is writing to {self._url}. Wait until it has ended."
            ) from None

    def renew(self) -> None:
        with self._lock:
            with suppress(Conflict):
                self._seen = self._storage.swap(LOCK, self._content(), self._seen)
                return
            # A renewal that was given up may have arrived all the same.
            found = self._storage.fetch(LOCK)
            with suppress(Conflict):
                if found and _holder(found[0]).get("writer") == self._writer:
                    self._seen = self._storage.swap(LOCK, self._content(), found[1])
                    return
        raise ShardwinError(
            f"Another process has taken over {self._url}, since this one was silent for {LEASE_SECONDS:.0f} s. "
            "What was committed is safe. Run again when the other has ended."
        )

    def keep_alive(self, ended: threading.Event) -> None:
        """A lost lease is reported by the writer's next change, which renews it too."""
        with abandoned_by(ended):
            while not ended.wait(LEASE_SECONDS / 6):
                with suppress(Exception):
                    self.renew()

    def _content(self) -> bytes:
        """Never the same twice, since the tag of an object follows from its content."""
        holder = {
            "writer": self._writer,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "pids": _pid_space(),
        }
        return json.dumps({**holder, "renewal": uuid.uuid4().hex}).encode()

    def _probe(self) -> float:
        """The server's time, and proof that it honours conditions: some ignore them without a word."""
        storage = self._storage
        key = f"{LOCK}.{self._writer}"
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
                f"The server of {self._url} ignores conditional writes, so two writers could not be kept apart. "
                "Upgrade it, or ingest into a local folder and copy that to the bucket."
            )
        return float(head["last_modified"].timestamp())

    def _require_dead(self, holder: Mapping[str, Any], age: float) -> None:
        if age <= LEASE_SECONDS and not _has_ended(holder):
            who = printable(f"process {holder.get('pid')} on {holder.get('host')}")
            raise ShardwinError(
                f"Another process is writing to {self._url} ({who}). Wait until it has ended; if it was killed, "
                f"its lock runs out in {LEASE_SECONDS - age + 1:.0f} s."
            )


def _fence(storage: RemoteStorage) -> None:
    """Give the manifest a new tag, in case the last writer is only stalled, in the middle of a commit."""
    if found := storage.fetch("zarr.json"):
        with suppress(Conflict):  # That commit has just arrived, and is the one that will be read.
            storage.swap("zarr.json", found[0] + b" ", found[1])


def _holder(content: bytes) -> Mapping[str, Any]:
    with suppress(ValueError, TypeError):
        return dict(json.loads(content))
    return {}


def _pid_space() -> str | None:
    """The same for processes that see each other's ids, which a host name does not tell in containers."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    return None


def _has_ended(holder: Mapping[str, Any]) -> bool:
    pid = holder.get("pid")
    space = _pid_space()
    if space and holder.get("pids") == space and type(pid) is int and 0 < pid < 2**31:
        try:
            os.kill(pid, 0)
        except OSError as error:
            return isinstance(error, ProcessLookupError)
    return False
