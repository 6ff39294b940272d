"""The one way in which shardwin runs a Dask task, whether it scans labels, reads rows or ingests a file."""

import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from shardwin.tasks.locally import LocalScheduler
from shardwin.tasks.metrics import metered
from shardwin.tasks.on_cluster import InProcessTasks, run_remotely
from shardwin.threads import ThreadPool, abandoned_by, adopt_thread

T = TypeVar("T")

_SHARED_TASK_SECONDS = 0.5


def in_process(address: str | None) -> bool:
    """Whether the cluster of the scheduler at `address` lives inside one process."""
    return address is not None and address.startswith("inproc://")


class Runner:
    """Runs at most `threads` tasks at a time: in its own threads, or on the cluster of `client`.

    It belongs to the process that made it. Dask's shared pool is not used, because that hangs after a fork.
    """

    def __init__(self, threads: int, client: Any = None) -> None:
        self.threads = threads
        self.client = client
        self.remote = client is not None and not in_process(client.scheduler and client.scheduler.address)
        """Whether tasks run in other processes, where they get copies of their arguments."""
        self._local = LocalScheduler()
        self._closed = threading.Event()
        self._shared = InProcessTasks(client, self._closed, _SHARED_TASK_SECONDS)
        self._pool = ThreadPool(threads, "shardwin-task", adopt_thread, (self._closed,))

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def submit(self, name: str, function: Callable[..., T], *args: Any) -> Future[T]:
        """Start `function(*args)` as a task that Dask shows as `name`."""
        return self._pool.submit(self.run, name, function, *args)

    def spawn(self, function: Callable[..., T], *args: Any) -> Future[T]:
        """Start a plain call in one of the threads: one that prepares a task, `run`s it and uses its result."""
        return self._pool.submit(function, *args)

    def spawn_each(self, function: Callable[[Any], T], items: Iterable[Any], at_once: int) -> Iterator[T]:
        """Yield the results of `spawn` for each item, in order. No more than `at_once` are under way or waiting."""
        futures: deque[Future[T]] = deque()
        for item in items:
            if len(futures) >= at_once:
                yield futures.popleft().result()
            futures.append(self.spawn(function, item))
        while futures:
            yield futures.popleft().result()

    def run(self, name: str, function: Callable[..., T], *args: Any, shared: bool = False) -> T:
        """Run `function(*args)` as a task that Dask shows as `name`, and wait for its result in this thread.

        A `shared` call is short and one of many. On a cluster inside this process, those take turns in long tasks.
        """
        key = f"{name}-{uuid.uuid4().hex}"  # Dask merges tasks with equal keys.
        call = partial(function, *args)  # Dask looks for keys and tasks in arguments, but not in a partial.
        result: T
        if self.client is None:
            result = self._local.run(key, call)
        elif self.remote:
            result = run_remotely(self.client, key, partial(metered, call), self._closed)
        else:
            watched = abandoned_by(self._closed)(partial(metered, call))
            result = (self._shared if shared else InProcessTasks(self.client, self._closed, 0)).run(
                name, watched
            )
        return result

    def close(self) -> None:
        """Drop the tasks that have not begun, and wait for those in this process that have."""
        self._closed.set()
        self._shared.wake()
        self._pool.shutdown(cancel_futures=True)
        self._local.close()
