"""The owner of a dataset's position: where the next pass starts, and how far each pass has come."""

import os
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

from shardwin.errors import ShardwinError, ShardwinWarning
from shardwin.training.batches import WorkerBatches
from shardwin.training.state import Position
from shardwin.util.processes import SharedDocument, rank_pid

_STARTS_BEFORE_WARNING = 3
_GROUPS_KEPT = 8

Plan = Callable[[Position, int], WorkerBatches]
"""The caller's own batches from a position on, given the worker whose batch the DataLoader takes first."""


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


class Pass:
    """One pass over `batches`, and its own position. `end` is called with it as its last batch is handed over.

    `number` is the last batch that was handed over, at the time `handed_at`, to `thread`.
    """

    def __init__(self, batches: WorkerBatches, numbers: range, end: Callable[["Pass"], None]) -> None:
        self.batches = batches
        self.numbers = numbers
        self.number: int | None = None
        self.handed_at = 0.0
        self.thread: threading.Thread | None = None
        self.open = True
        self._end = end
        self._pid = os.getpid()
        if not numbers:
            end(self)

    def __enter__(self) -> "Pass":
        return self

    def __exit__(self, *error: object) -> None:
        self.open = False

    def require_own_process(self) -> None:
        if os.getpid() != self._pid:
            raise ShardwinError(
                "This iterator was begun before the process forked, and its threads stayed in the parent. Call "
                "iter() on the dataset again here. To go on from the same batch, first load the parent's state_dict()."
            )

    def hand_over(self, number: int) -> None:
        """Note that a batch is about to be yielded, so that a state taken on the last one starts the next epoch."""
        self.number = number
        self.handed_at = time.monotonic()
        self.thread = threading.current_thread()
        if self.finished:
            self._end(self)

    @property
    def finished(self) -> bool:
        return not self.numbers or self.number == self.numbers[-1]

    @property
    def position(self) -> Position:
        return self.batches.position if self.number is None else self.batches.after(self.number)


class Tracker:
    """The owner of the position in a rank's own process.

    The position is that of whatever came last: a batch of any pass, `set_epoch` or a loaded state.
    """

    def __init__(self, shared: SharedStart) -> None:
        self.shared = shared
        self._loaded = False
        self._epoch_set: int | None = None
        self._set_at = 0.0
        self._pid = os.getpid()
        self._passes: dict[Pass, int] = {}
        """The open passes and the latest closed one, each with the count of moves at which it began."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_passes": {}}

    def start(self) -> Position:
        """Return where the next pass starts."""
        return self.shared.read().position

    def epoch(self) -> int:
        return self._position(self._leading_pass()).epoch

    def position(self) -> tuple[Position, int]:
        """Return training's position for a state, or raise if it cannot be known.

        The second value is for workers, which add whose turn it is.
        """
        if self.shared.read().uncounted:
            raise ShardwinError(
                "DataLoader workers run ahead of training, so the dataset cannot tell which batches were used. "
                "Iterate over data.loader(num_workers=...) and save its state_dict()."
            )
        leading = self._leading_pass()
        position = self._position(leading)
        if leading is not None and not (leading.open and leading.thread is threading.current_thread()):
            self._check_others(leading)
        return position, 0

    def load(self, position: Position, turn: int) -> None:
        with self.shared.edit() as start:
            start.move(position)
        self._loaded = True
        self._epoch_set = None
        self._set_at = start.moved_at

    def discards_loaded(self, epoch: int) -> bool:
        """Whether `set_epoch` would go back from a state that no pass has used yet."""
        start = self.shared.read()
        return (
            self._loaded
            and start.moved_at == self._set_at
            and not start.passes
            and epoch < start.position.epoch
        )

    def set_epoch(self, epoch: int) -> None:
        discards = self.discards_loaded(epoch)
        repeats = self._repeats(epoch)
        with self.shared.edit() as start:
            before = start.position.epoch
            start.move(start.position.at_epoch(epoch))
        self._loaded = self._loaded and epoch == before and self._epoch_set is None
        self._epoch_set = epoch
        self._set_at = start.moved_at
        if discards:
            _warn(
                f"set_epoch({epoch}) discards the position in epoch {before} that was just loaded. To go on "
                "from there, loop over range(data.epoch, epochs)."
            )
        elif repeats:
            _warn(
                f"set_epoch({epoch}) will repeat batches: the dataset was gone through more than once since "
                f"set_epoch({epoch - 1}), and each pass takes the next epoch. Lightning does this to the shorter of "
                'several loaders. Combine them with mode="min_size" or "max_size", or leave set_epoch out.'
            )

    def begin(self, plan: Plan, group: str | None = None) -> Pass:
        """Begin a pass. With a `group` of workers, they make the batches that this pass counts."""
        with self.shared.edit() as start:
            start.passes += 1
            start.uncounted = False
            if group:
                start.assign(group, led=True)
        self.shared.warn_if_stuck(start)
        batches = plan(start.position, 0)

        def end(_: Pass) -> None:
            with self.shared.edit() as now:
                if now.moves == start.moves:
                    now.move(start.position.next_epoch())

        new = Pass(batches, range(batches.segment.done, batches.total), end)
        closed = [each for each in self._by_recency() if not each.open]
        for each in closed[:-1]:
            self._passes.pop(each, None)
        self._passes[new] = start.moves
        return new

    def own_pass(self) -> Pass | None:
        """Return the pass that last handed a batch to this thread."""
        own = [each for each in self._by_recency() if each.thread is threading.current_thread()]
        return own[-1] if own else None

    def take_back(self, closed: Pass, number: int | None) -> None:
        """Move a closed pass back to batch `number`, the last that training got from a Prefetcher that has stopped."""
        with self.shared.edit() as start:
            ended_the_epoch = closed.finished and self._passes.get(closed) == start.moves - 1
            closed.number = number
            closed.thread = None
            if ended_the_epoch and not closed.finished and start.moved_at != self._set_at:
                start.move(closed.batches.position)
                closed.handed_at = time.monotonic()

    def _by_recency(self) -> list[Pass]:
        if self._pid != os.getpid():  # The passes that a fork has copied are not this rank's.
            self._pid = os.getpid()
            self._passes = {}
        return sorted(self._passes.copy(), key=lambda each: each.handed_at)

    def _leading_pass(self) -> Pass | None:
        """Return the one that is open in this thread, or else the one that last handed over a batch."""
        if (own := self.own_pass()) and own.open:
            return own
        served = [each for each in self._by_recency() if each.handed_at]
        return served[-1] if served else None

    def _position(self, leading: Pass | None) -> Position:
        start = self.shared.read()
        current = leading is not None and not leading.finished and leading.handed_at >= start.moved_at
        return leading.position if leading and current else start.position

    def _check_others(self, leading: Pass) -> None:
        """Raise or warn if a state taken outside the loop of the `leading` pass may not be training's position."""
        known = (None, threading.current_thread(), threading.main_thread())
        advice = "Save the state_dict() of the Prefetcher, or of whatever else runs that thread."
        since_set = [each for each in self._by_recency() if each.handed_at > self._set_at]
        for each in since_set:
            if each.open and each.thread and each.thread not in known and each.thread.is_alive():
                raise ShardwinError(f"Another thread is taking batches ahead of the training loop. {advice}")
        if leading in since_set and leading.thread not in known:
            _warn(
                f"This state counts all batches that another thread took, which training may not have had. {advice}"
            )
        elif any(each.open and not each.finished and each is not leading for each in since_set):
            _warn(
                "This state is that of the latest pass, but an earlier pass over the dataset is still open. If that "
                "is the training loop, take the state after its next batch; if not, delete its iterator."
            )

    def _repeats(self, epoch: int) -> bool:
        """Whether passes have run on into `epoch`, by more than a peek, since the one before it was set."""
        if not self.shared.shuffled or self._epoch_set != epoch - 1:
            return False
        peeks = (None, 0)
        served = [
            each for each in self._by_recency() if each.handed_at > self._set_at and each.number not in peeks
        ]
        return self.start().epoch > epoch or any(each.batches.position.epoch == epoch for each in served)


def _warn(message: str) -> None:
    warnings.warn(message, ShardwinWarning, stacklevel=4)
