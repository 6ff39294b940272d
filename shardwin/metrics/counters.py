"""What a pass has done so far, and where its time went."""

import threading
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.arithmetic import Ints
from shardwin.read.destination import Landing
from shardwin.store.shards import ReadCost

STAGES = ("starved", "gather", "transfer", "transform")
"""What can stand between the caller and a batch. While *starved*, cutting stands still for want of rows."""


def _by_stage() -> dict[str, float]:
    return dict.fromkeys(STAGES, 0.0)


@dataclass
class Tally:
    """The figures of one pass in one process, as plain data. Instants are of `perf_counter`.

    The pass has lasted from `began` to `seen`. `waits` is how much of the caller's `wait_seconds` fell into
    each stage. The `startup_` figures are the same until the buffer is `filled`. The seconds of read tasks are
    summed over their threads: `task_seconds` holds those of reading, of decoding and of *landing*, which is
    converting rows into the buffer or uploading them; `travel_seconds` are those from Dask and back besides.
    `route` is "host", "batches" or "rows", as in `Route`.
    """

    began: float = field(default_factory=perf_counter)
    seen: float = 0.0
    filled: bool = False
    ended: bool = False
    route: str = "host"
    batches: int = 0
    windows: int = 0
    class_windows: list[tuple[int, int]] = field(default_factory=list)
    bytes_read: int = 0
    bytes_transferred: int = 0
    buffer_fill: float = 0.0
    task_seconds: float = 0.0
    travel_seconds: float = 0.0
    read_seconds: float = 0.0
    decode_seconds: float = 0.0
    landing_seconds: float = 0.0
    stage_seconds: dict[str, float] = field(default_factory=_by_stage)
    wait_seconds: float = 0.0
    waits: dict[str, float] = field(default_factory=_by_stage)
    startup_seconds: float = 0.0
    startup_waits: dict[str, float] = field(default_factory=_by_stage)

    @property
    def seconds(self) -> float:
        return max(self.seen - self.began, 0.0)


class Counters:
    """Keeps a `Tally` for the caller's thread, the cutting thread and the read threads.

    Each figure has one thread that writes it, or else is under the lock, which the caller never takes.
    The buffer fills while the first `startup_batches` are cut.
    """

    def __init__(self, startup_batches: int = 1) -> None:
        self._startup_batches = startup_batches
        self.route, self.buffer_fill, self.bytes_transferred = "host", 0.0, 0
        self._tally, self._lock = Tally(), threading.Lock()
        self._waiting_since: float | None = self._tally.began
        self._classes: Counter[int] = Counter()
        self._ahead: deque[Ints] = deque()
        self._classified = 0

    def begin_wait(self) -> None:
        """The caller asks for a batch. The first it has asked for since these counters were made."""
        if self._waiting_since is None:
            self._waiting_since = perf_counter()

    def end_wait(self, windows: int) -> None:
        """The caller gets a batch."""
        tally, since = self._tally, self._waiting_since
        assert since is not None
        tally.seen, self._waiting_since = perf_counter(), None
        tally.wait_seconds += tally.seen - since
        tally.batches += 1
        tally.windows += windows
        if not tally.filled:
            tally.startup_seconds, tally.startup_waits = tally.wait_seconds, dict(tally.waits)
            tally.filled = tally.batches >= self._startup_batches

    def end(self, *, finished: bool) -> None:
        """A caller that has `finished` came back after its last batch. One that left did so at no known time."""
        if finished:
            self._tally.seen = perf_counter()
        self._tally.ended, self._waiting_since = True, None

    def spent(self, stage: str, began: float) -> None:
        """A stage has just ended. No wait ends inside a stage of the batch that is waited for."""
        now, since = perf_counter(), self._waiting_since
        self._tally.stage_seconds[stage] += now - began
        if since is not None:
            self._tally.waits[stage] += max(now - max(began, since), 0.0)

    def add_read(self, cost: ReadCost, task_seconds: float, round_trip_seconds: float) -> None:
        with self._lock:
            self._tally.bytes_read += cost.bytes
            self._tally.read_seconds += cost.read_seconds
            self._tally.decode_seconds += cost.decode_seconds
            self._tally.task_seconds += task_seconds
            self._tally.travel_seconds += round_trip_seconds - task_seconds

    def add_landing(self, seconds: float) -> None:
        with self._lock:
            self._tally.landing_seconds += seconds

    def add_cut(self, classes: Ints) -> None:
        """The classes of the next windows. They count once the caller has them."""
        with self._lock:
            self._settle()
            self._ahead.append(classes.astype(np.int32))  # A copy, since the caller may get them as its y.

    def drop_cuts(self) -> None:
        """The windows that were cut and not handed over will be cut again."""
        with self._lock:
            self._settle()
            self._ahead.clear()

    def tally(self) -> Tally:
        """A copy, for any thread. A wait that is going on counts so far."""
        with self._lock:
            tally, since = deepcopy(self._tally), self._waiting_since
            self._settle()
            tally.class_windows = sorted(self._classes.items())
        if since is not None and since >= tally.seen:
            tally.seen = perf_counter()
            tally.wait_seconds += tally.seen - since
        tally.route, tally.buffer_fill = self.route, self.buffer_fill
        tally.bytes_transferred = self.bytes_transferred
        return tally

    def _settle(self) -> None:
        while self._ahead and (handed := self._tally.windows - self._classified) > 0:
            classes = self._ahead.popleft()
            if handed < len(classes):
                self._ahead.appendleft(classes[handed:])
            counts = np.bincount(classes[:handed])
            self._classes.update({label: int(counts[label]) for label in counts.nonzero()[0].tolist()})
            self._classified += min(handed, len(classes))


@dataclass(frozen=True)
class TimedLanding:
    """Counts the time that `landing` itself takes, before and after the rows are put in."""

    landing: Landing
    counters: Counters

    @contextmanager
    def place(self, field: str, row: int, count: int) -> Iterator[NDArray[Any]]:
        began = perf_counter()
        with self.landing.place(field, row, count) as out:
            lent = perf_counter()
            yield out
            returned = perf_counter()
        self.counters.add_landing(lent - began + perf_counter() - returned)
