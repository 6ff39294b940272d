"""A *feed* follows an order: it has the rows of the next windows read, and says where in the buffer they are."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from shardwin.engine.counters import Counters
from shardwin.engine.tasks import OutputReader
from shardwin.io.storage import ReadCost
from shardwin.io.tasks import Runner
from shardwin.plan.classify import Scan, classify
from shardwin.plan.rule import Fetch
from shardwin.store.read.copying import Blocks, Ranges
from shardwin.store.schema import TIME
from shardwin.util.arithmetic import Ints
from shardwin.util.threads import core_count

BYTES_PER_DRAW = 96
"""What a task needs for each draw that it finds and reads."""

_LOCAL_TASK_BYTES = 2**27
_CLUSTER_TASK_BYTES = 2**28

Job = Callable[[ReadCost], None]
ReadInto = Callable[[Ranges, Mapping[str, Blocks]], None]
"""Puts ranges of corpus rows into the tables of some outputs."""


@dataclass(frozen=True)
class Windows:
    """Some windows in turn: where each starts in the buffer and in the corpus, its class and its time."""

    starts: Ints
    corpus_starts: Ints
    classes: NDArray[Any]
    times: NDArray[Any] | None

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, some: slice) -> "Windows":
        times = None if self.times is None else self.times[some]
        return Windows(self.starts[some], self.corpus_starts[some], self.classes[some], times)


class Feed(Protocol):
    """Positions only move forward. The windows before one must have been gathered when it is named."""

    def read_ahead(self, position: int) -> None:
        """Start what reads there is room for, and return."""

    def wait_for(self, start: int, stop: int) -> Windows:
        """Return the windows from `start` on, once their rows are in: up to `stop`, and at least one."""


class HostRows(Protocol):
    def copy(self, starts: Ints, slots: Ints, outs: Mapping[str, Blocks]) -> None:
        """Copy each output of the windows that start at these buffer rows to their slots."""


# Starting a pass's read tasks, and waiting for them.
#
# A *job* finds some draws and reads their rows. In this process the whole job is one Dask task. With a cluster in other
# processes it runs in a thread here, and each of its reads is a task there.


class Destination(Protocol):
    def fill(self, outputs: Sequence[str], wanted: Ranges, read: ReadInto) -> None:
        """Take in whole ranges of some outputs, whose slots are rows of the buffer."""


class Buffer(Protocol):
    """Memory for rows, in RAM or on a GPU. Only the thread that gathers calls these methods."""

    def destination(self) -> Destination:
        """Return the destination of one read task, which may overwrite rows that the gathers so far have used."""

    def arrive(self, destination: Any) -> None:
        """Note that a read task has ended, so that later gathers may use its rows."""


@dataclass
class TaskResult:
    """What a task returns, what it has read, and how long it took where it ran."""

    value: Any
    cost: ReadCost
    seconds: float


class Reader:
    """Starts read jobs, and does their reads. Its threads share `memory`, which they may use beside the buffer.

    Reads that are `cached` wait for no device, so more of them at once than there are cores would only be smaller.
    """

    def __init__(
        self, runner: Runner, outputs: OutputReader, counters: Counters, memory: int, cached: bool
    ) -> None:
        self.runner = runner
        self.counters = counters
        self.cached = cached
        self.tasks_at_once = min(runner.threads, max(core_count(), 2)) if cached else runner.threads
        self.thread_bytes = memory // runner.threads
        self.fetches = outputs.fetches
        self._outputs = outputs
        # Dask takes 0.2 ms for a local task, and 4 ms for one on a cluster.
        self.task_bytes = _CLUSTER_TASK_BYTES if runner.remote else _LOCAL_TASK_BYTES
        """The stored bytes that one task should read, where there is room for as many."""

    def start(self, job: Job) -> Future[None]:
        return self.runner.spawn(self._run_here if self.runner.remote else self._run_task, job)

    def wait(self, future: Future[Any]) -> None:
        began = perf_counter()
        future.result()
        self.counters.spent("starved", began)

    def classify(self, scan: Scan, cost: ReadCost) -> NDArray[np.int32]:
        """Return the class of each window of the scan. Jobs call this and the three methods below."""
        if not self.runner.remote:
            return classify(scan, cost)
        return np.repeat(*self._run_task(partial(_class_runs, scan.detached())))

    def read_windows(
        self, starts: Ints, slots: Ints, outs: Mapping[str, Blocks], cost: ReadCost, cold: bool
    ) -> None:
        """Put the windows that start at these corpus rows into their slots of some batches."""
        self._outputs.read_windows(
            starts, slots, outs, cost, self._read_remotely if self.runner.remote else None, cold
        )

    def read_rows(self, fetch: Fetch, wanted: Ranges, destination: Destination, cost: ReadCost) -> None:
        """Put ranges of corpus rows into a buffer. The time that the buffer takes itself counts as copying."""
        remote = self._read_remotely if self.runner.remote else None

        def read(some: Ranges, outs: Mapping[str, Blocks]) -> None:
            began = perf_counter()
            self._outputs.read(fetch, some, outs, cost, remote)
            cost.copy_seconds -= perf_counter() - began

        began = perf_counter()
        destination.fill(fetch.outputs, wanted, read)
        cost.copy_seconds += perf_counter() - began

    def read_times(self, rows: Ints, cost: ReadCost) -> NDArray[Any]:
        """Return the time of each corpus row."""
        if self.runner.remote:
            return self._read_remotely(TIME, rows, np.ones_like(rows), (0,))[:, 0]
        return self._outputs.rows.read(TIME, rows, np.ones_like(rows), cost)[:, 0]

    def _read_remotely(self, field: str, starts: Ints, counts: Ints, columns: Sequence[int]) -> NDArray[Any]:
        reader = self._outputs.rows.among(starts, starts + counts)
        rows: NDArray[Any] = self._run_task(partial(reader.read, field, starts, counts, columns=columns))
        return rows

    def _run_task(self, function: Callable[[ReadCost], Any]) -> Any:
        began = perf_counter()
        result = self.runner.run("shardwin-read", _timed, function, shared=True)
        self.counters.add_read(result.cost, result.seconds, perf_counter() - began)
        return result.value

    def _run_here(self, job: Job) -> None:
        cost = ReadCost()
        job(cost)
        self.counters.add_read(cost, cost.copy_seconds, cost.copy_seconds)


def _timed(function: Callable[[ReadCost], Any]) -> TaskResult:
    cost = ReadCost()
    began = perf_counter()
    return TaskResult(function(cost), cost, perf_counter() - began)


def _class_runs(scan: Scan, cost: ReadCost) -> tuple[NDArray[np.int32], Ints]:
    """Return the class and the length of each run of windows, which are far fewer bytes to send back."""
    classes = classify(scan, cost)
    heads = np.append(0, np.flatnonzero(classes[1:] != classes[:-1]) + 1)
    return classes[heads], np.diff(heads, append=len(classes))
