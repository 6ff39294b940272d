"""The threads that share one task's work. Their number changes no result, and no error."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from functools import partial
from typing import TypeVar

from shardwin.threads import ThreadPool, adopt_thread, closed_event

T = TypeVar("T")
R = TypeVar("R")

Job = Callable[[], object]


class TaskThreads:
    """Enough to keep `cores` busy. With one, all work is done in the caller's thread."""

    def __init__(self, cores: int = 1) -> None:
        self._cores = cores
        # One thread more, since a job of `Turns` may wait for others.
        self._pool = (
            ThreadPool(cores + 1, "shardwin-share", adopt_thread, (closed_event(),)) if cores > 1 else None
        )

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def start(self, job: Callable[[], R]) -> Callable[[], R]:
        """Returns a function that waits for the job's result."""
        if self._pool:
            return self._pool.submit(job).result
        result = job()
        return lambda: result

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> Generator[R, None, None]:
        """The results in order, made a few ahead. An error of `items` comes after the results before it."""
        if self._pool is None:
            yield from map(function, items)
            return
        started: deque[Callable[[], R]] = deque()
        waiting = iter(items)
        while True:
            try:
                item = next(waiting)
            except StopIteration:
                break
            except Exception:
                yield from (result() for result in started)
                raise
            started.append(self.start(partial(function, item)))
            if len(started) > self._cores:
                yield started.popleft()()
        yield from (result() for result in started)


class Turns:
    """Jobs that run one after another, while the caller may go on. A job's error is raised by the next call."""

    def __init__(self, threads: TaskThreads) -> None:
        self._threads = threads
        self._unfinished: list[Job] = []

    def start(self, job: Job) -> None:
        self.close()
        self._unfinished.append(self._threads.start(job))

    def run(self, job: Job) -> None:
        """In the caller's thread."""
        self.close()
        job()

    def close(self) -> None:
        """Wait for the last job."""
        if self._unfinished:
            self._unfinished.pop()()


ONE_THREAD = TaskThreads()
