"""How much of the host's wait holds up a device that still has work.

A wait is cut into *laps*, each between two stamps in the device's queue. The device reaches the first when it has
done all earlier work, and the second when the lap has ended and the copies that it ordered are there. So a lap
costs training no more than the time between its stamps, which is known only once the device has come that far.
"""

import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol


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
