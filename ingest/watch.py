"""Following tasks from outside: the progress bar, and stopping them early."""

import os
import sys
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import islice
from typing import Any, TypeVar

from tqdm import tqdm

from shardwin.errors import ShardwinError, whole_number
from shardwin.tasks.metrics import meter_bytes
from shardwin.tasks.runner import Runner, in_process

T = TypeVar("T")
Item = TypeVar("Item")


class Stopped(ShardwinError):
    """Ends a task whose result nobody waits for any more."""


class Watch:
    """A task's line to whoever started it. In another process it is a dead line."""

    def __init__(self) -> None:
        self.bytes = 0.0
        self.stopped = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Watch, ()

    def advance(self, size: float) -> None:
        if self.stopped:
            raise Stopped
        self.bytes += size
        meter_bytes(size)


class _Bar(tqdm):  # type: ignore[misc]
    monitor_interval = 0  # Its monitor is a thread that nothing would stop.
    _lock = threading.RLock()  # Its own lock is a semaphore that is shared between processes.


def open_runner(threads: int | None, client: Any) -> Runner:
    """By default a task more than there are cores, to work while another waits for the disk."""
    if threads is None:
        remote = client and not in_process(client.scheduler and client.scheduler.address)
        threads = max(sum(client.nthreads().values()), 1) if remote else min((os.cpu_count() or 1) + 1, 8)
    return Runner(whole_number("threads", threads, 1), client)


def run_all(
    runner: Runner,
    name: str,
    items: Iterable[Item],
    call: Callable[[Item], Callable[[Watch], T]],
    size: Callable[[Item], int],
    progress: bool,
) -> Generator[list[tuple[Item, T]], None, None]:
    """Run a task for each item, and yield those that have ended since the last time. Close it when done.

    `call` makes each task just before it is handed in, so that it can know the results so far.
    """
    items = list(items)
    waiting, done = iter(items), 0
    running: dict[Future[T], tuple[Item, Watch]] = {}
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    pace = {"mininterval": 0.2, "delay": 0.2} if on_terminal else {"mininterval": 10, "delay": 2}
    bar = _Bar(
        desc=name, total=sum(map(size, items)), unit="B", unit_scale=True, disable=not progress, **pace
    )
    try:
        while True:
            for item in islice(waiting, 2 * runner.threads - len(running)):
                watch = Watch()
                running[runner.submit(f"shardwin-{name}", call(item), watch)] = item, watch
            if not running:
                return
            ended = wait(running, 0.2, FIRST_COMPLETED).done
            failed = [future for future in ended if future.exception()]
            results = [(running.pop(future)[0], future.result()) for future in ended if future not in failed]
            done += sum(size(item) for item, _ in results)
            bar.update(done + sum(min(int(w.bytes), size(item)) for item, w in running.values()) - bar.n)
            if results:
                yield results
            for future in failed:
                future.result()
    finally:
        for future, (_, watch) in running.items():
            watch.stopped = True
            future.cancel()
        bar.close()
