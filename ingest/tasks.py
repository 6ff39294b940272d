"""Running many tasks on Dask, with a progress bar and a way to stop them early."""

import sys
import threading
import uuid
import weakref
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing
from functools import partial
from itertools import chain, islice
from typing import Any, TypeVar

from tqdm import tqdm

from shardwin.errors import ShardwinError, whole_number
from shardwin.io.tasks import Runner, in_process, meter_bytes
from shardwin.monitor.broadcast import CommandMetrics, TaskNews, news_of
from shardwin.util.threads import core_count

T = TypeVar("T")

_TOPIC = "shardwin-progress"
_NEWS_SECONDS = 0.2

_remote_tasks: weakref.WeakValueDictionary[str, "Progress"] = weakref.WeakValueDictionary()
"""The tasks that this process has running on a cluster, by the key under which their news comes."""


class Stopped(ShardwinError):
    """Ends a task whose result nobody waits for any more."""


class Progress:
    """What a task has done so far, and whether it should stop. A task in another process gets a new one."""

    def __init__(self) -> None:
        self.bytes = 0.0
        self.stopped = False
        self.remote_news: TaskNews | None = None
        self._failure_by_file: dict[str, str] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Progress, ()

    def advance(self, size: float) -> None:
        if self.stopped:
            raise Stopped
        self.bytes += size
        meter_bytes(size)

    def file_ended(self, path: str, failure: str = "") -> None:
        """Note that the task is done with a source file, and why that has failed if it has. A file counts once."""
        self._failure_by_file[path] = failure

    def news(self) -> TaskNews:
        """Return what the task has done so far. Any thread may call this."""
        files = self._failure_by_file.copy()
        failures = (f"{path}: {failure}" for path, failure in files.items() if failure)
        return self.remote_news or news_of(failures, float(self.bytes), len(files))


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
    failures: Callable[[T], Iterable[str]] | None = None,
) -> Generator[list[tuple[int, T]], None, None]:
    """Yield the indexes and results of the tasks that have ended since the last time. Close it when done.

    A task is taken from `tasks` just before it is handed in, so a generator can use the results so far.
    The dashboard shows the bytes in `sizes` and the source `files` of each task as they are done. It shows the
    failures that a task tells its `Progress`, or once it has ended, the lines that `failures` finds in its result.
    """
    waiting = enumerate(tasks)
    running: dict[Future[tuple[T, TaskNews]], tuple[int, Progress]] = {}
    metrics = CommandMetrics(name, sizes, files)
    if runner.remote and runner.client.status == "running":
        runner.client.subscribe_topic(_TOPIC, _receive_news)
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    pace = {"mininterval": 0.2, "delay": 0.2} if on_terminal else {"mininterval": 10, "delay": 2}
    bar = _ProgressBar(desc=name, total=sum(sizes), unit="B", unit_scale=True, disable=not show_bar, **pace)
    with closing(bar), metrics.shown_on(runner.client):
        try:
            while True:
                for index, task in islice(waiting, 2 * runner.threads - len(running)):
                    progress = Progress()
                    running[_submit(runner, f"shardwin-{name}", task, progress)] = index, progress
                if not running:
                    return
                ended = wait(running, 0.2, FIRST_COMPLETED).done
                failed = [future for future in ended if future.exception()]
                results = []
                for future in ended.difference(failed):
                    index, _ = running.pop(future)
                    result, news = future.result()
                    results.append((index, result))
                    metrics.task_ended(index, news if failures is None else news_of(failures(result)))
                metrics.tasks_running((index, progress.news()) for index, progress in running.values())
                bar.update(metrics.bytes - bar.n)
                if results:
                    yield results
                for future in failed:  # Only now, so that the caller can commit what ended beside them.
                    future.result()
        finally:
            for future, (_, progress) in running.items():
                progress.stopped = True
                future.cancel()


def _submit(
    runner: Runner, name: str, task: Callable[[Progress], T], progress: Progress
) -> Future[tuple[T, TaskNews]]:
    """Start a task, whose result comes with its last news."""
    if not runner.remote:
        return runner.submit(name, lambda: (task(progress), progress.news()))
    key = uuid.uuid4().hex
    _remote_tasks[key] = progress
    return runner.submit(name, partial(_run_on_worker, task, key))


def _run_on_worker(task: Callable[[Progress], T], key: str) -> tuple[T, TaskNews]:
    """Run a task on a cluster, beside a thread that sends its news to the command as Dask events."""
    from distributed import get_worker

    worker = get_worker()
    progress = Progress()
    ended = threading.Event()

    def send_news() -> None:
        sent = progress.news()
        while not ended.wait(_NEWS_SECONDS):
            if (news := progress.news()) != sent:
                worker.log_event(_TOPIC, [key, *news])
                sent = news

    sender = threading.Thread(target=send_news, name="shardwin-progress", daemon=True)
    sender.start()
    try:
        return task(progress), progress.news()
    finally:
        ended.set()
        sender.join()


def _receive_news(event: tuple[float, Sequence[Any]]) -> None:
    key, *news = event[1]
    if progress := _remote_tasks.get(key):
        progress.remote_news = TaskNews(*news)


def results_of(
    runner: Runner,
    name: str,
    tasks: Sequence[Callable[[Progress], T]],
    sizes: Sequence[int] | None = None,
    *,
    quiet: bool = False,
    files: Sequence[int] | None = None,
    failures: Callable[[T], Iterable[str]] | None = None,
) -> list[T]:
    """The results of all tasks, in their order. With `sizes`, in bytes, a progress bar is shown unless `quiet`."""
    show_bar = sizes is not None and not quiet
    rounds = run_all(runner, name, tasks, sizes or [0] * len(tasks), show_bar, files=files, failures=failures)
    with closing(rounds):
        results = dict(chain.from_iterable(rounds))
    return [results[index] for index in range(len(tasks))]
