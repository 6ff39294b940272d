"""Starting and ending the package's threads, and running an iterator ahead of its consumer."""

import atexit
import os
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, Generic, TypeVar

from shardwin.errors import ShardwinError

_local = threading.local()

T = TypeVar("T")


@contextmanager
def starting_threads() -> Iterator[None]:
    """Say what to do if the system has no thread to give."""
    try:
        yield
    except RuntimeError as error:
        if "can't start new thread" not in str(error):
            raise
        raise ShardwinError(
            "The system refuses another thread. Raise its limit on processes (ulimit -u, or a container's pids "
            "limit) or on address space (ulimit -v), or run fewer ranks and DataLoader workers on this machine."
        ) from error


class ThreadPool(ThreadPoolExecutor):
    def submit(self, function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Future[Any]:
        with starting_threads():
            return super().submit(function, *args, **keywords)


def adopt_thread(closed: threading.Event | None = None) -> None:
    """Mark this thread as one that a `close` may have to join. Once `closed` is set, its work is abandoned."""
    _local.ours = True
    _local.closed = closed


def closed_event() -> threading.Event | None:
    """Return the event that abandons this thread's work, for the threads that it starts."""
    return getattr(_local, "closed", None)


@contextmanager
def abandoned_by(closed: threading.Event) -> Iterator[None]:
    """Abandon this thread's work in the block once `closed` is set, unless the thread has such an event already."""
    before = getattr(_local, "closed", None)
    _local.closed = before or closed
    try:
        yield
    finally:
        _local.closed = before


def raise_if_abandoned() -> None:
    """Raise if this thread's work has been abandoned.

    Work that may wait long calls this, so that `close` need not wait.
    """
    if (closed := getattr(_local, "closed", None)) is not None and closed.is_set():
        raise CancelledError


class Closer:
    """Calls `close`, which joins threads, once: when called, or else before the interpreter exits.

    A daemon thread that is still inside torch at the exit aborts the process.
    """

    def __init__(self, close: Callable[[], object]) -> None:
        self._close: Callable[[], object] | None = close
        self._pid = os.getpid()
        self._lock = threading.RLock()
        atexit.register(self.now)

    def __call__(self) -> None:
        # The garbage collector can end a pass from one of the pass's own threads.
        if getattr(_local, "ours", False) and self._close is not None:
            threading.Thread(target=self.now, name="shardwin-close", daemon=True).start()
        else:
            self.now()

    def now(self) -> None:
        """Close in this thread, which must not be one of those that are joined. In a forked child this does nothing."""
        if os.getpid() == self._pid:
            with self._lock:
                if self._close is not None:
                    self._close()
                    self._close = None
                    atexit.unregister(self.now)


@contextmanager
def closing_at_exit(close: Callable[[], object]) -> Iterator[None]:
    closer = Closer(close)
    try:
        yield
    finally:
        closer()


def core_count() -> int:
    """Return the cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Background(Generic[T]):
    """The items of `items`, at most `depth` ahead. An error comes to the consumer in its turn."""

    def __init__(self, items: Iterator[T], depth: int, name: str, setup: Callable[[], object] = bool) -> None:
        self._ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self._credits: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._closed = False
        self._asking = False
        for _ in range(depth):
            self._credits.put(True)
        self._thread = threading.Thread(target=self._run, args=(items, setup), name=name, daemon=True)

    def start(self) -> "Background[T]":
        with starting_threads():
            self._thread.start()
        return self

    def empty(self) -> bool:
        """Whether no item is ahead of the consumer. One that it has asked for, but not yet woken up to, is not."""
        return self._ready.qsize() <= self._asking

    def __iter__(self) -> "Background[T]":
        return self

    def __next__(self) -> T:
        self._asking = True
        try:
            item, error = self._ready.get()
        finally:
            self._asking = False
        if error is not None:
            self._ready.put((None, StopIteration()))
            try:
                raise error
            finally:
                del (
                    error
                )  # Its traceback holds this frame, and the cycle would keep the pass's objects alive.
        self._credits.put(True)
        result: T = item
        return result

    def close(self, timeout: float | None = None) -> None:
        """Stop after the item in hand, and let go of those that wait."""
        self._closed = True
        self._credits.put(False)
        self._thread.join(timeout)
        with suppress(queue.Empty):
            while True:
                self._ready.get_nowait()
        self._ready.put((None, StopIteration()))

    def _run(self, items: Iterator[T], setup: Callable[[], object]) -> None:
        adopt_thread()
        try:
            setup()
            while self._credits.get() and not self._closed:
                self._ready.put((next(items), None))
        except BaseException as error:
            self._ready.put((None, error))
        finally:
            if hasattr(items, "close"):
                items.close()
