"""The feed of a corpus that does not fit: pieces roll through the slots of the buffer."""

from collections import deque
from collections.abc import Iterator
from functools import partial

import numpy as np

from shardwin.arithmetic import Ints, ranges
from shardwin.batch.buffer import Buffer
from shardwin.order.epoch import EpochPlan
from shardwin.order.lanes import Schedule
from shardwin.order.layout import SORT_BYTES, Budget, Demand
from shardwin.read.reader import TASK_BYTES, Picks, Reader, Reading
from shardwin.read.tasks import Result, read_pieces
from shardwin.select.census import Census
from shardwin.store.schema import TIME

_TASKS_PER_THREAD = 4
_BYTES_PER_PIECE = 2**13


class RollingFeed:
    """Loads pieces in the order in which they are needed, each into any slot whose last piece is used up.

    There are more slots than lanes, so every round can be loaded, and the spare ones are read ahead.
    """

    def __init__(
        self,
        census: Census,
        plan: EpochPlan,
        schedule: Schedule,
        position: int,
        demand: Demand,
        budget: Budget,
        buffer: Buffer,
        reader: Reader,
    ) -> None:
        self._census, self._plan, self._schedule = census, plan, schedule
        self._buffer, self._reader = buffer, reader
        self._slot_rows = demand.slot_rows(budget.group_chunks)
        self._tile_rounds = max(budget.tile_windows // schedule.lanes, 1)
        self._queue = schedule.load_order(position)
        self._stop_rounds = schedule.stop_rounds
        # A piece that was used up before `position` keeps place -1, so nothing waits for it.
        self._places = np.full(len(schedule.pieces), -1)
        self._places[self._queue] = np.arange(len(self._queue))
        self._slot_of = np.zeros(len(schedule.pieces), np.int32)
        slots = self._size_tasks(demand, budget)
        self._slot_stop, self._slot_place = np.zeros(slots, np.int64), np.full(slots, -1)
        self._width = int(schedule.pieces.sizes.max(initial=0))
        self._shifts = np.zeros(slots, np.int64)
        self._offsets = np.empty(slots * self._width, np.int32)
        self._classes = np.empty(slots * self._width, np.uint16)
        self._times = (
            census.rule.schema.spec(TIME).empty(slots * self._width) if reader.request.times else None
        )
        self._readings: deque[tuple[int, Reading]] = deque()
        self._started = self._loaded = self._tile_start = self._tile_stop = 0
        self._upcoming = self._next_task()

    def picks(self, start: int, stop: int) -> Iterator[Picks]:
        while start < stop:
            if start >= self._tile_stop:
                self._lay_tile(start // self._schedule.lanes)
            first, last = start - self._tile_start, min(stop, self._tile_stop) - self._tile_start
            self._load(start // self._schedule.lanes, int(self._needs[first]), int(self._needs[last - 1]))
            last = first + int(np.searchsorted(self._needs[first:last], self._loaded, "right"))
            slots = self._slot_of[self._pieces[first:last]].astype(np.int64)
            cells = slots * self._width + self._turns[first:last]
            starts = slots * self._slot_rows + self._offsets[cells]
            times = None if self._times is None else self._times[cells]
            yield Picks(starts, starts + self._shifts[slots], self._classes[cells], times)
            start += last - first
        self._start_reads(start // self._schedule.lanes, 0)

    def _size_tasks(self, demand: Demand, budget: Budget) -> int:
        """Set the limits of a task, and return how many slots are worth using."""
        reader, lanes, threads = self._reader, self._schedule.lanes, self._reader.runner.threads
        stored = self._slot_rows * demand.raw_row_bytes
        self._piece_bytes = _BYTES_PER_PIECE + stored * reader.remote
        self._task_bytes = reader.thread_bytes - 2 * stored
        self._task_pieces = max(min(TASK_BYTES // stored, (budget.slots - lanes) // threads, 1024), 1)
        ahead = self._task_pieces * threads * _TASKS_PER_THREAD
        return min(budget.slots, lanes + max(budget.slots - budget.lanes if lanes > 1 else 0, ahead))

    def _next_task(self) -> Ints:
        """As many of the next pieces as a thread has the memory to work out at once."""
        pieces = self._queue[self._started : self._started + self._task_pieces]
        groups = self._schedule.pieces.groups[pieces]
        items = self._plan.numbers[groups + 1] - self._plan.numbers[groups] + self._census.streaks[groups]
        sizes = np.cumsum(items * SORT_BYTES + self._piece_bytes)
        return pieces[: max(int(np.searchsorted(sizes, self._task_bytes)), 1)]

    def _lay_tile(self, first_round: int) -> None:
        self._pieces, self._turns = self._schedule.rounds(first_round, first_round + self._tile_rounds)
        self._needs = np.maximum.accumulate(self._places[self._pieces]) + 1
        self._tile_start = first_round * self._schedule.lanes
        self._tile_stop = self._tile_start + len(self._pieces)

    def _load(self, round_: int, least: int, wanted: int) -> None:
        """Have the first `wanted` pieces of the queue in, or as many as fit; the first `least` always do."""
        while True:
            self._start_reads(round_, wanted)
            if not self._readings or (self._loaded >= wanted and not self._readings[0][1].future.done()):
                break
            stop, reading = self._readings.popleft()
            reading.finish()
            self._loaded = stop
        assert self._loaded >= least

    def _start_reads(self, round_: int, wanted: int) -> None:
        """Start tasks in the free slots: full ones, and smaller ones for the first `wanted` pieces."""
        most = self._reader.runner.threads * _TASKS_PER_THREAD
        if self._started == len(self._queue) or len(self._readings) >= most:
            return
        free = np.flatnonzero((self._slot_stop <= round_) & (self._slot_place < self._loaded))
        unready = len(free) + self._started - self._loaded
        self._reader.counters.buffer_fill = 1 - unready / len(self._slot_stop)
        while len(free) and len(pieces := self._upcoming) and len(self._readings) < most:
            if len(free) < len(pieces) and self._started >= wanted:
                break
            pieces, slots, free = pieces[: len(free)], free[: len(pieces)], free[len(pieces) :]
            self._slot_of[pieces] = slots
            self._slot_stop[slots], self._slot_place[slots] = self._stop_rounds[pieces], self._places[pieces]
            self._started += len(pieces)
            self._upcoming = self._next_task()
            self._readings.append(
                (self._started, self._reader.start(self._buffer, partial(self._read, pieces, slots)))
            )

    def _read(self, numbers: Ints, slots: Ints, ticket: str) -> Result:
        """In a thread of the runner. It writes only to its own slots."""
        pieces = self._schedule.pieces.take(numbers)
        sites, order = self._census.sites(pieces.groups), self._plan.order(pieces)
        result = self._reader.run(read_pieces, sites, order, slots, self._slot_rows, ticket)
        cells = ranges(slots * self._width, pieces.sizes)
        self._shifts[slots] = result.shifts
        self._offsets[cells] = result.starts - np.repeat(slots * self._slot_rows, pieces.sizes)
        self._classes[cells] = result.classes
        if self._times is not None:
            self._times[cells] = result.times
        return result
