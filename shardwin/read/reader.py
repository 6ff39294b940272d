"""Starting a pass's read tasks, and waiting for them."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Protocol

from numpy.typing import NDArray

from shardwin.metrics.counters import Counters
from shardwin.read.destination import Destination, ReadInto, RowRange
from shardwin.read.tasks import ReadResult, ReadSpec, timed
from shardwin.tasks.runner import Runner
from shardwin.threads import core_count

_LOCAL_TASK_BYTES = 2**27
_CLUSTER_TASK_BYTES = 2**28


class Buffer(Protocol):
    """Only the thread that gathers calls these."""

    def destination(self) -> Destination:
        """For one read task. The rows that it overwrites are those that all gathers so far may have used."""

    def arrive(self, destination: Any) -> None:
        """The task has ended, and later gathers may use its rows."""


@dataclass(frozen=True)
class Read:
    """A task that has been started."""

    future: Future[None]
    buffer: Buffer
    destination: Destination


class Reader:
    """Its threads share `memory`, which is what they may use beside the buffer.

    Reads that are `cached` wait for no device, so more of them at once than there are cores would only be smaller.
    """

    def __init__(self, runner: Runner, spec: ReadSpec, counters: Counters, memory: int, cached: bool) -> None:
        self.tasks_at_once = min(runner.threads, max(core_count(), 2)) if cached else runner.threads
        self.runner = runner
        self.spec = spec
        self.counters = counters
        self.thread_bytes = memory // runner.threads
        # Dask takes 0.2 ms for a local task, and 4 ms for one on a cluster.
        self.task_bytes = _LOCAL_TASK_BYTES if runner.client is None else _CLUSTER_TASK_BYTES
        """The stored bytes that one task should read, where there is room for as many."""

    def start(self, buffer: Buffer, job: Callable[[Destination], None]) -> Read:
        """Call `job` in a thread of the runner, where it calls `read_into`."""
        destination = buffer.destination()
        return Read(self.runner.spawn(job, _Timed(destination, self.counters)), buffer, destination)

    def finish(self, read: Read) -> None:
        self.wait(read.future)
        read.buffer.arrive(read.destination)

    def wait(self, future: Future[Any]) -> None:
        began = perf_counter()
        future.result()
        self.counters.spent("starved", began)

    def run(self, task: Callable[..., ReadResult], *args: Any) -> ReadResult:
        """One Dask task, from a thread of the runner."""
        began = perf_counter()
        result = self.runner.run("shardwin-read", timed, task, self.spec, *args)
        self.counters.add_read(result.cost, result.seconds, perf_counter() - began)
        return result

    def read_into(self, destination: Destination, task: Callable[..., ReadResult], *args: Any) -> ReadResult:
        """As `run`, for a task whose last argument is its destination."""
        result = self.run(task, *args, None if self.runner.remote else destination)
        while result.rows:
            result.rows.pop(0).write_to(destination)
        return result


@dataclass(frozen=True)
class _Timed:
    """Counts the time that `destination` itself takes, before and after the rows are put in."""

    destination: Destination
    counters: Counters

    def fill(self, ranges: Sequence[RowRange], read: ReadInto) -> Sequence[RowRange]:
        reading = 0.0

        def timed_read(some: Sequence[RowRange], outs: Sequence[NDArray[Any]]) -> None:
            nonlocal reading
            lent = perf_counter()
            read(some, outs)
            reading += perf_counter() - lent

        began = perf_counter()
        others = self.destination.fill(ranges, timed_read)
        self.counters.add_placing(perf_counter() - began - reading)
        return others

    @contextmanager
    def place(self, field: str, row: int, count: int) -> Iterator[NDArray[Any]]:
        began = perf_counter()
        with self.destination.place(field, row, count) as out:
            lent = perf_counter()
            yield out
            returned = perf_counter()
        self.counters.add_placing(lent - began + perf_counter() - returned)
