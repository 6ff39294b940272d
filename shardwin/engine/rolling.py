"""The feed of a corpus that does not fit: each visit is read into a *slot* of the buffer, and later makes way."""

from bisect import bisect_right
from collections import deque
from concurrent.futures import Future
from functools import partial

import numpy as np

from shardwin.engine.feed import BYTES_PER_DRAW, Buffer, Destination, Reader, Windows
from shardwin.io.storage import ReadCost
from shardwin.plan.locate import Locator
from shardwin.plan.memory import Layout, Sizes
from shardwin.plan.orders.base import Order, Visits
from shardwin.store.read.copying import Ranges
from shardwin.store.schema import TIME
from shardwin.util.arithmetic import Ints, joined, ranges

_TASKS_PER_THREAD = 4


class RollingFeed:
    """The feed of an order that reads visits into slots.

    There are more slots than the order has open visits, so it never sticks, and the spare ones are read ahead.
    """

    def __init__(
        self,
        order: Order,
        locator: Locator,
        sizes: Sizes,
        layout: Layout,
        buffer: Buffer,
        reader: Reader,
        with_times: bool,
    ) -> None:
        self._order = order
        self._locator = locator
        self._census = census = locator.known.census
        self._buffer = buffer
        self._reader = reader
        self._slot_rows = sizes.slot_rows(layout.group_chunks)
        self._lookahead = layout.lookahead

        stored = self._slot_rows * sizes.raw_row_bytes
        spare = layout.slots - order.open_visits
        self._task_draws = reader.thread_bytes // 2 // BYTES_PER_DRAW
        self._task_visits = max(min(reader.task_bytes // stored, spare // reader.tasks_at_once, 1024), 1)
        self._most_reads = reader.runner.threads * _TASKS_PER_THREAD
        # A slot that is never needed is left untouched, since touching new memory is slow.
        useful = max(
            self._task_visits * self._most_reads, layout.slots - layout.lanes if order.open_visits > 1 else 0
        )
        slots = order.open_visits + min(spare, useful)

        # By slot: its visit, the position by which that has ended, and the way from its rows to the corpus's.
        self._visits = np.full(slots, -1)
        self._ends = np.zeros(slots, np.int64)
        self._shifts = np.zeros(slots, np.int64)
        # Visit v is in the slot that this has at v modulo its length, which is a power of two.
        self._slot_of_visit = np.zeros(1, np.int64)
        self._room_at = 0
        """Before this position, too few slots are free for the next task."""
        # By slot and turn: each window's start within the slot, its class and its time.
        cells = slots * order.largest_visit
        self._offsets = np.empty(cells, np.int32)
        self._classes = np.empty(cells, np.uint16)
        self._times = census.rule.schema.spec(TIME).empty(cells) if with_times else None

        self._reads: deque[tuple[int, Future[None], Destination]] = deque()
        self._started = 0
        self._arrived = 0
        self._next_task = self._plan_task()
        self._known = range(0)

    def read_ahead(self, position: int) -> None:
        self._start_reads(position, 0)

    def wait_for(self, start: int, stop: int) -> Windows:
        if start not in self._known:
            self._known_visits, self._known_turns = self._order.windows(start, self._lookahead)
            self._known = range(start, start + len(self._known_visits))
            # How many visits must have arrived for each window and all before it.
            self._needs = np.maximum.accumulate(self._known_visits) + 1
        first = start - self._known.start
        needs = self._needs[first : stop - self._known.start]
        self._wait_for_visits(start, int(needs[-1]))
        ready = slice(first, first + bisect_right(needs, self._arrived))
        assert ready.stop > first, "the order has more open visits than it says"

        slots = self._slot_of_visit[self._known_visits[ready] & len(self._slot_of_visit) - 1]
        cells = slots * self._order.largest_visit + self._known_turns[ready]
        starts = slots * self._slot_rows + self._offsets[cells]
        times = None if self._times is None else self._times[cells]
        return Windows(starts, starts + self._shifts[slots], self._classes[cells], times)

    def _wait_for_visits(self, position: int, wanted: int) -> None:
        """Have the first `wanted` visits in, or as many as there is room for."""
        while True:
            self._start_reads(position, wanted)
            if not self._reads or (self._arrived >= wanted and not self._reads[0][1].done()):
                return
            stop, read, destination = self._reads.popleft()
            self._reader.wait(read)
            self._buffer.arrive(destination)
            self._arrived = stop

    def _start_reads(self, position: int, wanted: int) -> None:
        """Start tasks in the free slots: full ones, and smaller ones for the first `wanted` visits."""
        if not self._next_task or len(self._reads) >= self._most_reads:
            return
        if position < self._room_at and self._started >= wanted:
            return
        free = np.flatnonzero((self._ends <= position) & (self._visits < self._arrived))
        self._reader.counters.buffer_fill = 1 - (len(free) + self._started - self._arrived) / len(self._ends)
        before = self._started
        while len(free) and self._next_task and len(self._reads) < self._most_reads:
            if len(free) < self._next_task and self._started >= wanted:
                break
            slots, free = np.split(free, [self._next_task])
            visits = self._order.visits(self._started, len(slots))
            self._visits[slots] = self._started + np.arange(len(slots))
            self._ends[slots] = visits.ends()
            self._started += len(slots)
            destination = self._buffer.destination()
            read = self._reader.start(partial(self._read, visits, slots, destination))
            self._reads.append((self._started, read, destination))
            self._next_task = self._plan_task()
        self._room_at = int(np.partition(self._ends, self._next_task - 1)[self._next_task - 1])
        if self._started > before:
            self._note_slots(position)

    def _note_slots(self, position: int) -> None:
        in_use = np.flatnonzero(self._ends > position)
        visits = self._visits[in_use]
        span = self._started - int(visits.min(initial=self._started))
        if span > len(self._slot_of_visit):
            self._slot_of_visit = np.zeros(1 << span.bit_length(), np.int64)
        self._slot_of_visit[visits & len(self._slot_of_visit) - 1] = in_use

    def _plan_task(self) -> int:
        """Return how many of the next visits a thread has the memory to work out at once; 0 after the last."""
        visits = self._order.visits(self._started, self._task_visits)
        return min(max(int(np.searchsorted(visits.sizes.cumsum(), self._task_draws)), 1), len(visits))

    def _read(self, visits: Visits, slots: Ints, destination: Destination, cost: ReadCost) -> None:
        """Read some visits into their slots. This is the job of one task, and writes only to those."""
        geometry = self._census.rule.geometry
        groups = self._census.groups
        starts, classes = self._locator.find(visits.draws(), cost)
        # A slot begins with the first chunk that any window of its group could need.
        origins = groups.part_starts[groups.part_of(visits.groups)]
        inside = np.maximum(groups.bounds[visits.groups] - origins - geometry.anchor, 0)
        first_rows = origins + inside - inside % groups.chunk_rows
        in_slots = starts - np.repeat(first_rows, visits.sizes)
        self._shifts[slots] = first_rows - slots * self._slot_rows
        cells = ranges(slots * self._order.largest_visit, visits.sizes)
        self._offsets[cells] = in_slots
        self._classes[cells] = classes
        if self._times is not None:
            self._times[cells] = self._reader.read_times(starts + geometry.x.last, cost)
        # Laid out with room between them, the windows of all visits are merged into ranges in one go.
        width = self._slot_rows + geometry.reach + 1
        on_line = np.sort(in_slots + np.repeat(np.arange(len(slots)) * width, visits.sizes))
        for fetch in self._reader.fetches:
            begins, ends = joined(on_line + fetch.first, on_line + fetch.last + 1)
            own = (ends - 1) // width
            begins = np.maximum(begins - own * width, 0)  # Padding may lie before the slot.
            rows = slots[own] * self._slot_rows + begins
            wanted = Ranges.of(first_rows[own] + begins, rows, 0, ends - own * width - begins)
            self._reader.read_rows(fetch, wanted, destination, cost)
