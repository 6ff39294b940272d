"""Running many tasks on Dask, with a progress bar and a way to stop them early."""

import sys
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing
from itertools import chain, islice
from typing import Any, TypeVar

from tqdm import tqdm

from shardwin.errors import ShardwinError, whole_number
from shardwin.io.tasks import Runner, in_process, meter_bytes
from shardwin.monitor.broadcast import CommandMetrics
from shardwin.util.threads import core_count

T = TypeVar("T")


class Stopped(ShardwinError):
    """Ends a task whose result nobody waits for any more."""


class Progress:
    """The bytes that a task has done, and whether it should stop. Neither reaches another process."""

    def __init__(self) -> None:
        self.bytes = 0.0
        self.stopped = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Progress, ()

    def advance(self, size: float) -> None:
        if self.stopped:
            raise Stopped
        self.bytes += size
        meter_bytes(size)


class _ProgressBar(tqdm):  # type: ignore[misc]
    monitor_interval = 0  # Its monitor is a thread that nothing would stop.
    _lock = threading.RLock()  # Its own lock is a semaphore that is shared between processes.


def open_runner(threads: int | None, client: Any) -> Runner:
    """Return a runner.

    By default it has one thread more than there are cores, to work while another waits for the disk.
    """
    if threads is None:
        remote = client and not in_process(client.scheduler and client.scheduler.address)
        threads = max(sum(client.nthreads().values()), 1) if remote else min(core_count() + 1, 8)
    return Runner(whole_number("threads", threads, 1), client)


def run_all(
    runner: Runner,
    name: str,
    tasks: Iterable[Callable[[Progress], T]],
    sizes: Sequence[int],
    show_bar: bool,
    *,
    files: Sequence[int] | None = None,
    failures: Callable[[T], Iterable[str]] = lambda result: (),
) -> Generator[list[tuple[int, T]], None, None]:
    """Yield the indexes and results of the tasks that have ended since the last time. Close it when done.

    A task is taken from `tasks` just before it is handed in, so a generator can use the results so far.
    The dashboard shows the bytes in `sizes` and the source `files` of each task as they are done, and what
    `failures` finds in each result, a line each.
    """
    waiting = enumerate(tasks)
    running: dict[Future[T], tuple[int, Progress]] = {}
    metrics = CommandMetrics(name, sizes, files)
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    pace = {"mininterval": 0.2, "delay": 0.2} if on_terminal else {"mininterval": 10, "delay": 2}
    bar = _ProgressBar(desc=name, total=sum(sizes), unit="B", unit_scale=True, disable=not show_bar, **pace)
    with closing(bar), metrics.shown_on(runner.client):
        try:
            while True:
                for index, task in islice(waiting, 2 * runner.threads - len(running)):
                    progress = Progress()
                    running[runner.submit(f"shardwin-{name}", task, progress)] = index, progress
                if not running:
                    return
                ended = wait(running, 0.2, FIRST_COMPLETED).done
                failed = [future for future in ended if future.exception()]
                results = [(running.pop(future)[0], future.result()) for future in ended.difference(failed)]
                for index, result in results:
                    metrics.task_ended(index, failures(result))
                metrics.tasks_running((index, progress.bytes) for index, progress in running.values())
                bar.update(metrics.bytes - bar.n)
                if results:
                    yield results
                for future in failed:  # Only now, so that the caller can commit what ended beside them.
                    future.result()
        finally:
            for future, (_, progress) in running.items():
                progress.stopped = True
                future.cancel()


def results_of(
    runner: Runner,
    name: str,
    tasks: Sequence[Callable[[Progress], T]],
    sizes: Sequence[int] | None = None,
    *,
    quiet: bool = False,
    files: Sequence[int] | None = None,
    failures: Callable[[T], Iterable[str]] = lambda result: (),
) -> list[T]:
    """The results of all tasks, in their order. With `sizes`, in bytes, a progress bar is shown unless `quiet`."""
    show_bar = sizes is not None and not quiet
    rounds = run_all(runner, name, tasks, sizes or [0] * len(tasks), show_bar, files=files, failures=failures)
    with closing(rounds):
        results = dict(chain.from_iterable(rounds))
    return [results[index] for index in range(len(tasks))]
