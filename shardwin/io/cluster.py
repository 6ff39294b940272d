"""One task on a `distributed` cluster, and what to say when the cluster fails."""

import asyncio
import itertools
import logging
import threading
import time
import uuid
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, wait
from typing import Any

from shardwin.errors import DamagedStoreError, ShardwinError
from shardwin.io.access import credentials_travel

log = logging.getLogger("shardwin")

_POLL_SECONDS = 0.1
_POLLS_BEFORE_NOTICE = 300

_IDLE_SECONDS = 0.1

_waiting: weakref.WeakValueDictionary[str, "InProcessTasks"] = weakref.WeakValueDictionary()


class InProcessTasks:
    """Runs calls on a cluster inside this process.

    Dask would pickle a call even here, and a read would then fill a copy of the buffer. So a task is given only its
    key, and calls and their outcomes pass through memory. A task also costs 4 ms, which is as long as many reads take.
    So after its first call, it goes on with those that follow closely, for up to `seconds`.
    """

    def __init__(self, client: Any, closed: threading.Event, seconds: float) -> None:
        self._client = client
        self._closed = closed
        self._seconds = seconds
        self._calls: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._changed = threading.Condition()
        self._idle = 0

    def run(self, name: str, call: Callable[[], Any]) -> Any:
        """Run `call` in a task, and return its result.

        When this returns or raises, `call` is not running and never will.
        """
        outcome: Future[Any] = Future()
        with self._changed:
            self._calls.append((call, outcome))
            is_taken = self._idle >= len(self._calls)
            self._changed.notify()
        task = None if is_taken or self._client.status != "running" else self._submit(name)
        while self._client.status == "running" and not wait([outcome], _POLL_SECONDS).done:
            if self._closed.is_set() or (task and task.status in ("error", "cancelled")):
                break
        if not outcome.cancel():
            return outcome.result()
        if self._closed.is_set():
            raise CancelledError
        raise ShardwinError(
            "The Dask cluster of client= has been closed or has dropped a task. "
            "With sw.dashboard(), use the dataset only inside the `with` block."
        )

    def wake(self) -> None:
        """End the tasks that wait for a call, once `closed` is set."""
        with self._changed:
            self._changed.notify_all()

    def serve(self) -> None:
        """Run calls as they come, until none does or the time is up. This is the body of a task."""
        deadline = time.monotonic() + self._seconds
        while True:
            with self._changed:
                self._idle += 1
                self._changed.wait_for(
                    lambda: self._calls or self._closed.is_set(), min(self._seconds, _IDLE_SECONDS)
                )
                self._idle -= 1
                if not self._calls:
                    return
                call, outcome = self._calls.popleft()
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(call())
                except BaseException as error:
                    outcome.set_exception(error)
            del call, outcome
            if time.monotonic() > deadline:
                return

    def _submit(self, name: str) -> Any:
        from distributed import fire_and_forget

        key = f"{name}-{uuid.uuid4().hex}"
        _waiting[key] = self
        task = self._client.submit(_serve_waiting, key, key=key, pure=False)
        # Or the task would count as cancelled, since its outcome is here before the scheduler hears of it.
        fire_and_forget(task)  # type: ignore[no-untyped-call]
        return task


def _serve_waiting(key: str) -> None:
    if tasks := _waiting.pop(key, None):
        tasks.serve()


def run_remotely(client: Any, key: str, call: Callable[[], Any], closed: threading.Event) -> Any:
    """Run a task in another process, and return its result.

    Dask runs the task again if its worker dies. Waiting ends when `closed` is set.
    """
    from distributed import KilledWorker

    try:
        with credentials_travel():
            future = client.submit(call, key=key, pure=False)
        return _result(client, future, closed)
    except KilledWorker as error:
        raise ShardwinError(
            f"One Dask worker after another died in the same task, most often for want of memory. See their "
            f"logs. {error}"
        ) from error
    except DamagedStoreError as error:
        raise DamagedStoreError(
            f"{error} This was on a Dask worker, which needs the store at the same path."
        ) from error
    except Exception as error:
        if closed.is_set() or (client.status == "running" and not isinstance(error, CancelledError)):
            raise
        raise ShardwinError(
            f"The Dask cluster was closed, restarted or lost ({error}). Start it again and resume."
        ) from error


def _result(client: Any, future: Any, closed: threading.Event) -> Any:
    """Wait for a result. A loop over `future.result(timeout)` would abort the transfer at each time-out."""

    async def fetch() -> Any:
        return await future

    fetching = asyncio.run_coroutine_threadsafe(fetch(), client.loop.asyncio_loop)
    try:
        for polls in itertools.count(1):
            if wait([fetching], _POLL_SECONDS).done:
                return fetching.result()
            if closed.is_set() or client.status not in ("running", "connecting"):
                raise CancelledError
            # Not an error: a cluster that scales with its load may wait long for its first machine.
            if polls == _POLLS_BEFORE_NOTICE and not client.nthreads():
                log.warning("The Dask cluster has no worker. Still waiting for one.")
    finally:
        fetching.cancel()
        future.release()
