"""Running one Dask task, whether it scans labels, reads rows or ingests a file."""

import os
import sys
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

import dask.local
from dask.callbacks import Callback

from shardwin.io.cluster import InProcessTasks, run_remotely
from shardwin.io.storage import ReadCost
from shardwin.util.threads import ThreadPool, abandoned_by, adopt_thread

_lock = threading.RLock()
_watched: dict[tuple[Any, ...], set["LocalScheduler"]] = {}
"""Each callback that has been started, with the schedulers that have shown it a task and are still open."""

T = TypeVar("T")

_SHARED_TASK_SECONDS = 0.5


def metered(call: Callable[[], T]) -> T:
    """Run `call` in a task of a cluster, and add its result's `cost`, if it has one, to Dask's metrics."""
    result = call()
    if isinstance(cost := getattr(result, "cost", None), ReadCost):
        meter_bytes(cost.bytes)
        _meter("shardwin-fetch", cost.read_seconds, "seconds")
        _meter("shardwin-decode", cost.decode_seconds, "seconds")
    return result


def meter_bytes(size: float) -> None:
    """Add to the bytes that the running task has fetched. Outside a task of a cluster this does nothing."""
    _meter("shardwin-fetch", size, "bytes")


def _meter(activity: str, value: float, unit: str) -> None:
    # Where `distributed` has not been imported there is no cluster, and it need not be installed.
    if meter := getattr(sys.modules.get("distributed.metrics"), "context_meter", None):
        meter.digest_metric(activity, value, unit)


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _watched.clear()


os.register_at_fork(after_in_child=_after_fork)


class LocalScheduler:
    """A read can only be planned once the buffer has room for it, so tasks come one by one and not as a graph.

    Callbacks such as Dask's `Profiler` and `ProgressBar` expect one computation at a time. So they are shown one:
    it starts with the first task, and finishes when every scheduler that took part has been closed.
    """

    def __init__(self) -> None:
        self._state: dict[str, Any] = {}

    def run(self, key: str, call: Callable[[], Any]) -> Any:
        graph = {key: (call,)}
        hooks = [self._join(callback) for callback in tuple(Callback.active)]
        return dask.local.get_sync(graph, key, callbacks=hooks)

    def close(self) -> None:
        with _lock:
            for callback, schedulers in list(_watched.items()):
                schedulers.discard(self)
                if not schedulers:
                    del _watched[callback]
                    if finish := callback[-1]:
                        finish({}, self._state, False)

    def _join(self, callback: tuple[Any, ...]) -> tuple[Any, ...]:
        """Return the hooks for one task."""
        start, start_state, pretask, posttask, _ = callback

        def begin(graph: Any, state: dict[str, Any]) -> None:
            self._state = state
            if callback not in _watched:
                if start:
                    start(graph)
                if start_state:
                    start_state(graph, state)
            _watched.setdefault(callback, set()).add(self)

        return None, _locked(begin), pretask and _locked(pretask), posttask and _locked(posttask), None


def _locked(hook: Callable[..., object]) -> Callable[..., None]:
    def call(*args: Any) -> None:
        with _lock:
            hook(*args)

    return call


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
