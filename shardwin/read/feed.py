"""A *feed* follows an order: it has the rows of the next windows read, and says where in the buffer they are."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from numpy.typing import NDArray

from shardwin.arithmetic import Ints
from shardwin.engine.copying import Blocks

BYTES_PER_DRAW = 96
"""What a task needs for each draw that it finds and reads."""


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
