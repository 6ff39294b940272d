"""A lock that runs out, for storage where nothing lets go of it when its holder dies.

The holder renews it every few seconds. One that has not been renewed for LEASE_SECONDS, by the storage's own
clock, may be taken over. Its holder may then only be stalled, so each kind of lock sees to it that a writer
which has lost it can neither commit nor delete.
"""

import json
import os
import socket
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from shardwin.errors import ShardwinError, printable
from shardwin.util.threads import abandoned_by, starting_threads

LEASE_SECONDS = 60.0

Holder = Mapping[str, Any]
"""Who holds a lock, as the lock's file says."""

_our_writers: set[str] = set()


class BusyError(ShardwinError):
    """Another writer holds the lock."""


@contextmanager
def new_holder() -> Iterator[Holder]:
    writer = uuid.uuid4().hex
    _our_writers.add(writer)
    try:
        yield {
            "writer": writer,
            "host": socket.gethostname(),
            "machine": _machine(),
            "pid": os.getpid(),
            "pids": _pid_space(),
        }
    finally:
        _our_writers.discard(writer)


def parse_holder(content: bytes) -> Holder:
    with suppress(ValueError, TypeError):
        return dict(json.loads(content))
    return {}


@contextmanager
def kept_alive(renew: Callable[[], object]) -> Iterator[None]:
    """A lost lease is reported by the writer's next change, which checks it."""
    ended = threading.Event()

    def keep_alive() -> None:
        with abandoned_by(ended):
            while not ended.wait(LEASE_SECONDS / 6):
                with suppress(Exception):
                    renew()

    renewer = threading.Thread(target=keep_alive, name="shardwin-lease", daemon=True)
    with starting_threads():
        renewer.start()
    try:
        yield
    finally:
        ended.set()
        renewer.join()


def require_dead(url: str, holder: Holder, age: float) -> None:
    if age <= LEASE_SECONDS and not _has_ended(holder):
        raise busy(url, holder, f" If it was killed, its lock runs out in {LEASE_SECONDS - age + 1:.0f} s.")


def busy(url: str, holder: Holder | None = None, more: str = "") -> BusyError:
    who = f" (process {holder.get('pid')} on {holder.get('host')})" if holder else ""
    return BusyError(
        printable(
            f"Another process is writing to {url}{who}. Wait until it has ended, as `shardwin ingest --wait` "
            f"does.{more}"
        )
    )


def taken_over(url: str) -> ShardwinError:
    return ShardwinError(
        f"Another process has taken over {printable(url)}, as it may when this one is silent for "
        f"{LEASE_SECONDS:.0f} s. What was committed is safe. Run again when the other has ended."
    )


def is_out_of_sight_here(holder: Holder) -> bool:
    """Whether the holder ran on this machine, but where we cannot look for its process, as in a container."""
    return holder.get("machine") == _machine() and not _shares_pids(holder)


def _machine() -> str:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return socket.gethostname()


def _pid_space() -> str | None:
    """Return a name that processes share if they see each other's ids. In containers a host name does not tell that."""
    with suppress(OSError):
        return _machine() + os.readlink("/proc/self/ns/pid")
    return None


def _shares_pids(holder: Holder) -> bool:
    return holder.get("pids") is not None and holder["pids"] == _pid_space()


def _has_ended(holder: Holder) -> bool:
    pid = holder.get("pid")
    if not _shares_pids(holder) or type(pid) is not int or not 0 < pid < 2**31:
        return False
    if pid == os.getpid():
        return str(holder.get("writer")) not in _our_writers
    try:
        os.kill(pid, 0)
        # A killed process is listed until its parent has asked after it.
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].startswith(b"Z")
    except OSError as error:
        return isinstance(error, ProcessLookupError)
