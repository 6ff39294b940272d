"""What the two kinds of feed share. A feed says which windows come next, and sees that their rows are in."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

from numpy.typing import NDArray

from shardwin.arithmetic import Ints
from shardwin.batch.buffer import Buffer
from shardwin.metrics.counters import Counters, TimedLanding
from shardwin.read.destination import Landing, ticket_to
from shardwin.read.tasks import Request, Result, timed
from shardwin.tasks.runner import Runner

TASK_BYTES = 2**25


@dataclass(frozen=True)
class Picks:
    """Some windows in turn: where each starts in the buffer and in the corpus, its class and its time."""

    starts: Ints
    corpus_starts: Ints
    classes: NDArray[Any]
    times: NDArray[Any] | None

    def take(self, some: slice) -> "Picks":
        times = None if self.times is None else self.times[some]
        return Picks(self.starts[some], self.corpus_starts[some], self.classes[some], times)


class Feed(Protocol):
    def picks(self, start: int, stop: int) -> Iterator[Picks]:
        """Windows `start` to `stop` of the order; calls only move forward. Cut each lot before the next."""


@dataclass(frozen=True)
class Reader:
    """Runs a pass's read tasks. Each thread may use `thread_bytes` beside the buffer."""

    runner: Runner
    request: Request
    counters: Counters
    thread_bytes: int
    remote: bool

    def start(self, buffer: Buffer, task: Callable[[str], Result]) -> "Reading":
        """Call `task` with a ticket to the buffer, in a thread that may wait for Dask."""
        landing = buffer.landing()
        future = self.runner.spawn(_land, task, TimedLanding(landing, self.counters))
        return Reading(self, buffer, landing, future)

    def run(self, function: Callable[..., Result], *args: Any) -> Result:
        began = time.perf_counter()
        result = self.runner.run("shardwin-read", timed, function, self.request, *args)
        self.counters.add_read(result.cost, result.seconds, time.perf_counter() - began)
        return result

    def wait(self, future: Future[Result]) -> Result:
        began = time.perf_counter()
        result = future.result()
        self.counters.spent("starved", began)
        return result


@dataclass(frozen=True)
class Reading:
    reader: Reader
    buffer: Buffer
    landing: Landing
    future: Future[Result]

    def finish(self) -> None:
        self.reader.wait(self.future)
        self.buffer.arrive(self.landing)


def _land(task: Callable[[str], Result], landing: Landing) -> Result:
    with ticket_to(landing) as ticket:
        result = task(ticket)
    for parcel in result.parcels:
        parcel.land(landing)
    return Result(result.cost)
