"""What a pass has done so far, and where its time went."""

import threading
from collections import Counter, deque
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, Protocol

import numpy as np

from shardwin.errors import printable
from shardwin.io.storage import ReadCost
from shardwin.util.arithmetic import Ints

_MOST_CHARACTERS = 300

STAGES = ("starved", "gather", "transfer", "transform")
"""What can stand between the caller and a batch. While *starved*, gathering stands still for want of rows."""


def failure_text(error: BaseException | None) -> str:
    """Return an error as one short line. That is empty for no error, a closed generator and a clean exit."""
    if (
        error is None
        or isinstance(error, GeneratorExit)
        or (isinstance(error, SystemExit) and not error.code)
    ):
        return ""
    words = " ".join(str(error).split())
    return shortened(f"{type(error).__name__}: {words}".removesuffix(": "))


def shortened(text: str) -> str:
    """Return the text shortened and escaped, since Dask cannot send a file name that is not valid Unicode."""
    return printable(text if len(text) <= _MOST_CHARACTERS else text[: _MOST_CHARACTERS - 1] + "…")


def state_of(error: str, finished: bool, ended: bool) -> str:
    """Return the word for the state of a pass. One that has `ended` without having `finished` was "stopped"."""
    if error:
        return "failed"
    if finished:
        return "finished"
    return "stopped" if ended else "running"


# How much of the host's wait holds up a device that still has work.
#
# A wait is cut into *laps*, each between two stamps in the device's queue. The device reaches the first when it has
# done all earlier work, and the second when the lap has ended and the copies that it ordered are there. So a lap
# costs training no more than the time between its stamps, which is known only once the device has come that far.


class DeviceClock(Protocol):
    """A clock in the device queue that the calling thread's work goes to."""

    def busy(self) -> bool: ...

    def stamp(self) -> Any:
        """Queue a note of the time."""

    def seconds_between(self, first: Any, second: Any) -> float | None:
        """Return the time between two stamps, or None until the device has reached both."""


@dataclass
class Lap:
    """One part of a wait.

    `seconds` are the host's, and `waits` their parts by stage. A `startup` lap is before the buffer is full.
    """

    began: float
    waits: dict[str, float]
    startup: bool
    first: Any
    second: Any = None
    seconds: float = 0.0


class Laps:
    """The lap that is running, and those that the device has yet to reach."""

    def __init__(self, clock: DeviceClock) -> None:
        self._clock = clock
        self._ended: deque[Lap] = deque()
        self._thread = 0
        self.running: Lap | None = None

    def begin(self, began: float, waits: dict[str, float], startup: bool) -> None:
        """Begin a lap if the device is busy. A device without work waits as long as the host, and needs no laps."""
        self._thread = threading.get_ident()
        self.running = Lap(began, waits, startup, self._clock.stamp()) if self._clock.busy() else None

    def cut(self, now: float) -> None:
        """Begin the next lap, if one is running in this thread."""
        if (lap := self.running) and self._thread == threading.get_ident():
            self.end(now)
            self.running = Lap(now, dict.fromkeys(lap.waits, 0.0), lap.startup, lap.second)

    def end(self, now: float) -> None:
        if lap := self.running:
            lap.second = self._clock.stamp()
            lap.seconds = now - lap.began
            self._ended.append(lap)
            self.running = None

    def reached(self) -> Iterator[tuple[Lap, float]]:
        """Yield each lap that the device has passed, once, with the share of it that held the device up."""
        while self._ended:
            lap = self._ended[0]
            seconds = self._clock.seconds_between(lap.first, lap.second)
            if seconds is None:
                return
            self._ended.popleft()
            yield lap, seconds / lap.seconds if seconds < lap.seconds else 1.0


def _by_stage() -> dict[str, float]:
    return dict.fromkeys(STAGES, 0.0)


@dataclass
class Figures:
    """The figures of one pass in one process, as plain data. Instants are of `perf_counter`.

    The pass has lasted from `began` to `seen`. `waits` is how much of the caller's `wait_seconds` fell into
    each stage. The `startup_` figures are the same until the buffer is `filled`. The seconds of read tasks are
    summed over their threads: `task_seconds` holds those of reading, of decoding and of *placing*, which is
    copying rows into the buffer or the batches, or uploading them; `travel_seconds` are those to Dask and back.
    `route` is the `name` of a `Route`. `error` is what ended the pass, if the loader raised it.
    The caller has not yet come back from the step on the last `windows_in_step` of its `windows`.
    """

    began: float = field(default_factory=perf_counter)
    seen: float = 0.0
    filled: bool = False
    ended: bool = False
    error: str = ""
    route: str = "host"
    batches: int = 0
    windows: int = 0
    windows_in_step: int = 0
    class_windows: list[tuple[int, int]] = field(default_factory=list)
    bytes_read: int = 0
    requests: int = 0
    bytes_transferred: int = 0
    buffer_fill: float = 0.0
    task_seconds: float = 0.0
    travel_seconds: float = 0.0
    read_seconds: float = 0.0
    decode_seconds: float = 0.0
    placing_seconds: float = 0.0
    stage_seconds: dict[str, float] = field(default_factory=_by_stage)
    wait_seconds: float = 0.0
    waits: dict[str, float] = field(default_factory=_by_stage)
    startup_seconds: float = 0.0
    startup_waits: dict[str, float] = field(default_factory=_by_stage)

    @property
    def seconds(self) -> float:
        return max(self.seen - self.began, 0.0)


class Counters:
    """Keeps a `Figures` for the caller's thread, the gathering thread and the read threads.

    Each figure has one thread that writes it, or else is under the lock, which the caller never takes.
    The buffer fills while the first `startup_batches` are gathered. A wait that begins while the device has work
    counts later, and only as far as it held the device up.
    """

    def __init__(self, startup_batches: int = 1) -> None:
        self._startup_batches = startup_batches
        self.route = "host"
        self.buffer_fill = 0.0
        self.bytes_transferred = 0
        self._figures = Figures()
        self._lock = threading.Lock()
        self._waiting_since: float | None = self._figures.began
        self._laps: Laps | None = None
        self._classes: Counter[int] = Counter()
        self._ahead: deque[Ints] = deque()
        self._classified = 0

    @property
    def wait_seconds(self) -> float:
        """How long the caller has waited for the batches that it has got."""
        return self._figures.wait_seconds

    def begin_wait(self) -> None:
        """Note that the caller asks for a batch. The wait for the first began when these counters were made."""
        if self._waiting_since is None:
            self._waiting_since = perf_counter()
            self._figures.windows_in_step = 0
            self._begin_laps()

    def before_kernels(self) -> None:
        """Note that this thread is about to queue work on the device, which must not pass for waiting."""
        if laps := self._laps:
            laps.cut(perf_counter())

    def end_wait(self, windows: int) -> None:
        """Note that the caller gets a batch."""
        figures = self._figures
        since = self._waiting_since
        assert since is not None
        figures.seen = perf_counter()
        self._waiting_since = None
        if self._laps and self._laps.running:
            self._laps.end(figures.seen)
        else:
            figures.wait_seconds += figures.seen - since
        self._count_laps()
        figures.batches += 1
        figures.windows_in_step = windows
        figures.windows += windows
        if not figures.filled:
            figures.startup_seconds, figures.startup_waits = figures.wait_seconds, dict(figures.waits)
            figures.filled = figures.batches >= self._startup_batches

    def __enter__(self) -> "Counters":
        return self

    def __exit__(self, *error: Any) -> None:
        """End the pass.

        A caller that finished came back after its last batch. One that left did so at no known time.
        """
        since = self._waiting_since
        if error[0] is None:
            self._figures.windows_in_step = 0
            self._figures.seen = perf_counter()
            self._count_laps()
        elif since is not None:
            # The loader has failed, which ends the wait that `figures` has counted so far.
            self._figures.seen = perf_counter()
            if not (self._laps and self._laps.running):
                self._figures.wait_seconds += self._figures.seen - since
        self._figures.error = failure_text(error[1])
        self._figures.ended = True
        self._waiting_since = None
        self._laps = None

    def spent(self, stage: str, began: float) -> None:
        """Note that a stage has just ended. No wait ends inside a stage of the batch that is waited for."""
        now = perf_counter()
        since = self._waiting_since
        self._figures.stage_seconds[stage] += now - began
        if since is not None:
            laps = self._laps
            lap = laps.running if laps else None
            (lap or self._figures).waits[stage] += max(now - max(began, since), 0.0)

    def add_read(self, cost: ReadCost, task_seconds: float, round_trip_seconds: float) -> None:
        with self._lock:
            self._figures.bytes_read += cost.bytes
            self._figures.requests += cost.requests
            self._figures.read_seconds += cost.read_seconds
            self._figures.decode_seconds += cost.decode_seconds
            self._figures.placing_seconds += cost.copy_seconds
            self._figures.task_seconds += task_seconds
            self._figures.travel_seconds += round_trip_seconds - task_seconds

    def add_gathered(self, classes: Ints) -> None:
        """Note the classes of the next windows. They are counted once the caller has the windows."""
        with self._lock:
            self._settle()
            self._ahead.append(classes.astype(np.int32))  # A copy, since the caller may get them as its y.

    def restart(self, route: str, clock: DeviceClock | None = None) -> None:
        """Note that the stages start anew. Windows that were gathered and not handed over will be gathered again."""
        self.route = route
        if clock and not self._laps:
            self._laps = Laps(clock)
            self._begin_laps()
        with self._lock:
            self._settle()
            self._ahead.clear()

    def figures(self) -> Figures:
        """Return a copy, for any thread. A wait that is going on counts so far, unless it began on a busy device."""
        now = perf_counter()  # First, so that these figures never seem newer than those of the pass's end.
        with self._lock:
            figures = deepcopy(self._figures)
            since = self._waiting_since
            laps = self._laps
            self._settle()
            figures.class_windows = sorted(self._classes.items())
        if since is not None and since >= figures.seen:
            figures.seen = max(now, since)
            if not (laps and laps.running):
                figures.wait_seconds += figures.seen - since
        figures.route = self.route
        figures.buffer_fill = self.buffer_fill
        figures.bytes_transferred = self.bytes_transferred
        return figures

    def _begin_laps(self) -> None:
        if self._laps and self._waiting_since is not None:
            self._laps.begin(self._waiting_since, _by_stage(), not self._figures.filled)

    def _count_laps(self) -> None:
        figures = self._figures
        for lap, share in self._laps.reached() if self._laps else ():
            figures.wait_seconds += share * lap.seconds
            figures.startup_seconds += share * lap.seconds * lap.startup
            for stage, seconds in lap.waits.items():
                figures.waits[stage] += share * seconds
                figures.startup_waits[stage] += share * seconds * lap.startup

    def _settle(self) -> None:
        while self._ahead and (handed := self._figures.windows - self._classified) > 0:
            classes = self._ahead.popleft()
            if handed < len(classes):
                self._ahead.appendleft(classes[handed:])
            counts = np.bincount(classes[:handed])
            self._classes.update({label: int(counts[label]) for label in counts.nonzero()[0].tolist()})
            self._classified += min(handed, len(classes))
