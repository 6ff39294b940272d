"""Cancellable requests: blocking calls that their caller can walk away from.

A request in obstore cannot be interrupted, so it runs in a daemon thread while its caller waits in Python,
where Ctrl-C and the end of a pass reach it. A call that is left behind must write to no memory of the caller's.
"""

import os
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from shardwin.util.threads import ThreadPool, abandoned_by, adopt_thread, raise_if_abandoned, starting_threads

T = TypeVar("T")

Outcome = tuple[Any, BaseException | None]
Inbox = queue.SimpleQueue[Outcome]

_POLL_SECONDS = 0.1
_IDLE_SECONDS = 2.0
_CLEANUP_SECONDS = 3.0


class _Threads:
    """A pool with a thread for each call. ThreadPoolExecutor would hold up the interpreter's exit for them.

    They are reused, since a new thread for each request costs a quarter more CPU time.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Inbox]] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)

    def start(self, call: Callable[[], Any], inbox: Inbox) -> None:
        """The result of `call`, or its error, will be put in `inbox`."""
        if not self._idle.acquire(blocking=False):
            with starting_threads():
                threading.Thread(target=self._serve, name="shardwin-request", daemon=True).start()
        # Only now, or a request that was refused its thread would still be made later.
        self._jobs.put((call, inbox))

    def _serve(self) -> None:
        while True:
            try:
                self._run(*self._jobs.get(timeout=_IDLE_SECONDS))
            except queue.Empty:
                if self._idle.acquire(blocking=False):
                    return

    def _run(self, call: Callable[[], Any], inbox: Inbox) -> None:
        outcome: Outcome
        try:
            outcome = call(), None
        except BaseException as error:  # A panic in Rust is not an Exception.
            outcome = None, error
        self._idle.release()
        inbox.put(outcome)


_threads = _Threads()
os.register_at_fork(after_in_child=lambda: _Threads.__init__(_threads))
start = _threads.start


def wait(inbox: Inbox, seconds: float) -> Outcome | None:
    """The next outcome, or None after `seconds`."""
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        raise_if_abandoned()
        try:
            return inbox.get(timeout=min(left, _POLL_SECONDS))
        except queue.Empty:
            pass
    return None


def pause(seconds: float) -> None:
    wait(Inbox(), seconds)


def side_by_side(function: Callable[[Any], T], items: Iterable[Any], threads: int) -> list[T]:
    """Return `function` of each item, computed in threads. After an error or an interruption the rest is abandoned."""
    ended = threading.Event()
    results = []
    with ThreadPool(threads, "shardwin-side", adopt_thread, (ended,)) as pool:
        try:
            for future in [pool.submit(function, item) for item in items]:
                while not futures.wait([future], _POLL_SECONDS).done:
                    raise_if_abandoned()
                results.append(future.result())
        finally:
            ended.set()
            pool.shutdown(cancel_futures=True)
    return results


@contextmanager
def best_effort() -> Iterator[None]:
    """Leave the block if a server keeps it waiting. This is for tidying up that may be left undone."""
    over = threading.Event()
    timer = threading.Timer(_CLEANUP_SECONDS, over.set)
    with starting_threads():
        timer.start()
    try:
        with suppress(futures.CancelledError), abandoned_by(over):
            yield
    finally:
        timer.cancel()
        timer.join()
