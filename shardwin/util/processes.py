"""What a rank's process shares with its DataLoader workers."""

import fcntl
import json
import os
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import context, parent_process, reduction
from typing import Any

from torch.utils.data import get_worker_info

_thread_lock = threading.RLock()


def _renew_lock() -> None:
    global _thread_lock
    _thread_lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def rank_pid() -> int:
    """The process of the rank: this one, or in a DataLoader worker its parent."""
    parent = parent_process()
    return parent.pid if parent and parent.pid and get_worker_info() else os.getpid()


class SharedDocument:
    """Some JSON in a file without a name, under a lock that dies with its holder, so nothing outlives a kill.

    Forked and spawned processes share it. Pickled for any other purpose, or copied, it is a separate one.
    """

    def __init__(self, content: Any, descriptor: int | None = None) -> None:
        self._descriptor = _nameless_file() if descriptor is None else descriptor
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        if descriptor is None:
            self._write(json.dumps(content).encode())

    def __reduce__(self) -> tuple[Any, ...]:
        if context.get_spawning_popen() is not None:
            return _inherit, (reduction.DupFd(self._descriptor),)
        with self.edit() as content:
            return SharedDocument, (content,)

    @contextmanager
    def edit(self) -> Iterator[Any]:
        with _thread_lock:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
            try:
                size = int.from_bytes(os.pread(self._descriptor, 4, 0))
                before = os.pread(self._descriptor, size, 4)
                content = json.loads(before)
                yield content
                if (after := json.dumps(content).encode()) != before:
                    self._write(after)
            finally:
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN)

    def _write(self, data: bytes) -> None:
        os.pwrite(self._descriptor, len(data).to_bytes(4) + data, 0)


def _nameless_file() -> int:
    """Return a file in memory, since TMPDIR may lie on a file system without locks, as Lustre can be."""
    if hasattr(os, "memfd_create"):  # Only on Linux, and not in every build there, such as conda's.
        return os.memfd_create("shardwin")
    with tempfile.TemporaryFile(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as file:
        return os.dup(file.fileno())


def _inherit(handle: Any) -> SharedDocument:
    return SharedDocument(None, handle.detach())
