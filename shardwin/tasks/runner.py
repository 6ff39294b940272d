"""Where Dask tasks run: on the threaded scheduler with a pool of our own, or on a cluster."""

import threading
import uuid
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import dask.threaded

from shardwin.tasks.metrics import metered
from shardwin.tasks.remote import run_remotely
from shardwin.tasks.shifts import Shifts
from shardwin.threads import abandoned_by, adopt_thread

T = TypeVar("T")


def in_process(address: str | None) -> bool:
    """Whether the cluster of the scheduler at `address` lives inside one process."""
    return address is not None and address.startswith("inproc://")


class Runner:
    """Runs at most `threads` tasks at a time. It belongs to the process that made it.

    Dask's schedulers block their caller until the result is in, so each task in flight has a thread that
    waits for it. Dask's shared pool is not used, because it hangs after a fork.
    """

    def __init__(self, threads: int, client: Any = None) -> None:
        self.threads = threads
        self._client = client
        self._in_process = client is not None and in_process(client.scheduler and client.scheduler.address)
        self._shifts: dict[str, Shifts] = {}
        self._closed = threading.Event()
        self._waiters = ThreadPoolExecutor(threads, "shardwin-wait", adopt_thread, (self._closed,))
        self._pool = ThreadPoolExecutor(threads, "shardwin-task", adopt_thread, (self._closed,))

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def submit(self, name: str, function: Callable[..., T], *args: Any) -> Future[T]:
        """Run `function(*args)` as a task that Dask shows as `name`."""
        return self._waiters.submit(self.run, name, function, *args)

    def run(self, name: str, function: Callable[..., T], *args: Any) -> T:
        """As `submit`, but wait for the result in this thread."""
        # Dask merges equal keys, and looks into arguments for keys and tasks; it leaves a partial alone.
        key, call = f"{name}-{uuid.uuid4().hex}", partial(function, *args)
        result: T
        if self._client is None:
            # Dask's global callbacks, such as a ProgressBar, are not safe for several graphs at once.
            result = dask.threaded.get({key: (call,)}, key, pool=self._pool, callbacks=())
        elif self._in_process:
            result = self._in_shift(name, partial(metered, call))
        else:
            result = run_remotely(self._client, key, partial(metered, call), self._closed)
        return result

    def spawn(self, function: Callable[..., T], *args: Any) -> Future[T]:
        """Call `function` in this process, in one of the waiting threads. It may call `run`."""
        return self._waiters.submit(function, *args)

    def close(self) -> None:
        """Drop the tasks that have not begun, and wait for the local ones that have."""
        self._closed.set()
        for shifts in list(self._shifts.values()):
            shifts.close()
        self._waiters.shutdown(cancel_futures=True)
        self._pool.shutdown()

    def _in_shift(self, name: str, call: Callable[[], Any]) -> Any:
        shifts = self._shifts.get(name) or self._shifts.setdefault(name, Shifts(self._client, name))
        if self._closed.is_set():
            raise CancelledError
        return shifts.run(abandoned_by(self._closed)(call))
