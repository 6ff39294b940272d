"""Where the next pass starts, as a rank's process and its DataLoader workers all see it."""

import os
import time
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

from shardwin.errors import ShardwinWarning
from shardwin.processes import SharedDocument, rank_pid
from shardwin.resume.state import Position

_STARTS_BEFORE_WARNING = 3
_GROUPS_KEPT = 8


@dataclass
class WorkerGroup:
    """The workers of one DataLoader, and the pass that they have agreed on.

    They start at `position`, and the DataLoader takes its first batch from worker `turn`. A group that is `led`
    works for a pass in the rank's process, which counts the batches and ends the epoch. `moves` is the shared
    count that the group knows of. `begun` is the latest epoch that a worker has begun, and `finished` the latest
    that each has finished.
    """

    position: Position
    moves: int
    turn: int
    led: bool
    pass_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    begun: int | None = None
    finished: dict[str, int] = field(default_factory=dict)


@dataclass
class Start:
    """Where the next pass starts. `moves` counts its changes, so that a stale pass cannot end the epoch.

    `passes` have begun there. With `uncounted`, workers are in a pass whose batches nobody counts.
    """

    position: Position
    moves: int = 0
    moved_at: float = 0.0
    passes: int = 0
    uncounted: bool = False
    groups: dict[str, WorkerGroup] = field(default_factory=dict)

    def move(self, position: Position) -> None:
        self.position = position
        self.moves += 1
        self.moved_at = time.monotonic()
        self.passes = 0
        self.uncounted = False

    def assign(self, name: str, *, turn: int = 0, led: bool = False) -> WorkerGroup:
        """Have a group of workers begin a new pass here."""
        self.groups.pop(name, None)
        self.groups[name] = WorkerGroup(self.position, self.moves, turn, led)
        self.groups = dict(list(self.groups.items())[-_GROUPS_KEPT:])
        return self.groups[name]


class SharedStart:
    def __init__(self, position: Position, shuffled: bool) -> None:
        self.shuffled = shuffled
        self._owner = str(os.getpid())
        self._document = SharedDocument({self._owner: asdict(Start(position))})

    def read(self) -> Start:
        with self.edit() as start:
            return start

    @contextmanager
    def edit(self) -> Iterator[Start]:
        """Ranks that were forked or spawned from one process share the document, so each has its own entry."""
        owner = str(rank_pid())
        with self._document.edit() as entries:
            start = _parse(entries.get(owner) or entries[self._owner])
            if owner not in entries:
                start = Start(start.position)
            self._owner = owner
            yield start
            entries[owner] = asdict(start)

    def warn_if_stuck(self, start: Start) -> None:
        """Warn when an epoch starts for the third time. Call this after a pass has been counted in `start`."""
        if self.shuffled and start.passes == _STARTS_BEFORE_WARNING:
            warnings.warn(
                f"Epoch {start.position.epoch} is starting for the third time, with the same batches, because "
                "no pass reached its end. If you stop passes early, call set_epoch(n) before each.",
                ShardwinWarning,
                stacklevel=4,
            )


def _parse(entry: dict[str, Any]) -> Start:
    start = Start(**entry)
    start.groups = {}
    start.position = Position.from_dict(entry["position"])
    for name, fields in entry["groups"].items():
        start.groups[name] = WorkerGroup(**fields)
        start.groups[name].position = Position.from_dict(fields["position"])
    return start
