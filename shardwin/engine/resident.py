"""The feed of a corpus that fits: its rows are read once and stay, and any order is as cheap as any other."""

from collections.abc import Iterable, Mapping
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from time import perf_counter
from typing import Any

import numpy as np

from shardwin.engine.counters import Counters
from shardwin.engine.feed import BYTES_PER_DRAW, Buffer, Destination, HostRows, Job, Reader, Windows
from shardwin.engine.lookahead import LEAST_TASK_BYTES, Outputs
from shardwin.io.storage import ReadCost
from shardwin.plan.anchors import Anchors
from shardwin.plan.census import Census
from shardwin.plan.locate import Locator
from shardwin.plan.orders.base import Order
from shardwin.plan.planner import Planner
from shardwin.store.read.copying import Blocks, Ranges
from shardwin.store.schema import TIME
from shardwin.util.arithmetic import Ints, ranges

_LEAST_TASK_DRAWS = 2**14
_MOST_TASK_DRAWS = 2**17


class ResidentRows:
    """What stays between epochs: the chunks that windows lie in, end to end, and the time of each window.

    Both are read when first needed. Without a `buffer`, windows are gathered from the caller's arrays.
    `shifts` lead from corpus rows to buffer rows, by run of anchors.
    """

    def __init__(self, planner: Planner, buffer: Buffer | None, with_times: bool) -> None:
        self._planner = planner
        self._buffer = buffer
        anchors = planner.anchors
        schema = planner.rule.schema
        self.times = schema.spec(TIME).empty(anchors.total) if with_times else None
        self._timed: Anchors | None = None
        firsts, stops = planner.chunks_in_use()
        self._chunks = ranges(firsts, stops - firsts)
        self._loaded = np.zeros(len(self._chunks), bool)
        self.shifts = np.zeros(len(anchors.firsts), np.int64)
        snapshot = planner.view.snapshot
        for runs, rows, _ in anchors.slabs() if buffer is not None else ():
            parts = snapshot.part_at(rows)
            chunks, inside = np.divmod(rows - snapshot.part_starts[parts], schema.chunk_rows)
            chunk_indexes = np.searchsorted(self._chunks, planner.chunk_starts[parts] + chunks)
            self.shifts[runs] = chunk_indexes * schema.chunk_rows + inside - rows

    def load_rows(self, census: Census, groups: Ints, reader: Reader) -> None:
        """Have the rows of the windows of `groups` in the buffer."""
        buffer = self._buffer
        if buffer is None or not len(groups) or self._loaded.all():
            return
        sizes = self._planner.sizes
        begins, ends = np.searchsorted(self._chunks, self._planner.chunks_around(*census.end_anchors(groups)))
        chunk_indexes = ranges(begins, ends - begins)
        chunk_indexes = chunk_indexes[~self._loaded[chunk_indexes]]
        chunk_bytes = sizes.raw_row_bytes * sizes.chunk_rows
        step = max(min(reader.task_bytes // chunk_bytes, -(-len(chunk_indexes) // reader.runner.threads)), 1)
        tasks = [
            (chunk_indexes[start : start + step], buffer.destination())
            for start in range(0, len(chunk_indexes), step)
        ]
        reads = [reader.start(partial(self._read_rows, reader, *task)) for task in tasks]
        for (some, destination), read in zip(tasks, reads, strict=True):
            reader.wait(read)
            buffer.arrive(destination)
            self._loaded[some] = True

    def load_times(self, census: Census, reader: Reader) -> None:
        """Have the time of each window, by the number of its anchor. A random offset moves them in every epoch."""
        anchors = census.anchors
        geometry = census.rule.geometry
        times = self.times
        if times is None or anchors is self._timed:
            return

        def read(first: int, cost: ReadCost) -> None:
            rows = anchors.rows(np.arange(first, min(first + step, anchors.total)))
            times[first : first + step] = reader.read_times(rows + geometry.x.last - geometry.anchor, cost)

        self._timed = None
        step = _draws_per_task(reader)
        _run_all(reader, (partial(read, first) for first in range(0, anchors.total, step)))
        self._timed = anchors

    def _read_rows(
        self, reader: Reader, chunk_indexes: Ints, destination: Destination, cost: ReadCost
    ) -> None:
        planner = self._planner
        part_starts = planner.view.snapshot.part_starts
        size = planner.sizes.chunk_rows
        chunks = self._chunks[chunk_indexes]
        parts = np.searchsorted(planner.chunk_starts, chunks, "right") - 1
        heads = np.flatnonzero((np.diff(chunks, prepend=-2) != 1) | (np.diff(parts, prepend=-1) != 0))
        parts = parts[heads]
        starts = part_starts[parts] + (chunks[heads] - planner.chunk_starts[parts]) * size
        counts = np.minimum(np.diff(heads, append=len(chunks)) * size, part_starts[parts + 1] - starts)
        for fetch in reader.fetches:
            reader.read_rows(
                fetch, Ranges.of(starts, chunk_indexes[heads] * size, 0, counts), destination, cost
            )


class ResidentFeed:
    """Making it finds the order's draws, and reads whatever they need that `rows` do not have yet."""

    def __init__(
        self, order: Order, locator: Locator, rows: ResidentRows, lookahead: int, reader: Reader
    ) -> None:
        self._order = order
        self._census = locator.known.census
        self._rows = rows
        self._lookahead = lookahead
        self._windows_of_draws = self._find_draws(locator, reader)
        rows.load_times(self._census, reader)
        rows.load_rows(self._census, order.groups, reader)
        reader.counters.buffer_fill = 1.0
        self._known = range(0)

    def read_ahead(self, position: int) -> None:
        """Do nothing, since all rows have been read."""

    def wait_for(self, start: int, stop: int) -> Windows:
        if start not in self._known:
            self._windows = self.locate(self._order.draws(start, max(self._lookahead, stop - start)))
            self._known = range(start, start + len(self._windows))
        return self._windows[start - self._known.start : stop - self._known.start]

    def _find_draws(self, locator: Locator, reader: Reader) -> Ints:
        """Return the start of each draw's window, with its class in the lowest 16 bits."""
        firsts = locator.first_draws
        groups = self._order.groups
        found = np.empty(firsts[-1], np.int64)

        def find(first: int, stop: int, cost: ReadCost) -> None:
            starts, classes = locator.find_rising(np.arange(first, stop), cost)
            found[first:stop] = starts << 16 | classes

        first, stop = (int(firsts[groups[0]]), int(firsts[groups[-1] + 1])) if len(groups) else (0, 0)
        step = min(
            _draws_per_task(reader), max(-(-(stop - first) // reader.runner.threads), _LEAST_TASK_DRAWS)
        )
        _run_all(
            reader, (partial(find, start, min(start + step, stop)) for start in range(first, stop, step))
        )
        return found

    def locate(self, draws: Ints) -> Windows:
        rows = self._rows
        anchors = self._census.anchors
        found = self._windows_of_draws[draws]
        starts = found >> 16
        anchor_rows = starts + self._census.rule.geometry.anchor
        times = None if rows.times is None else rows.times[anchors.before(anchor_rows)]
        return Windows(starts + rows.shifts[anchors.run_at(anchor_rows)], starts, found & 2**16 - 1, times)


@dataclass(frozen=True)
class ResidentWindows:
    """The source of a look-ahead whose rows are in RAM. Up to `threads` of `pool` copy windows of `window_bytes`."""

    feed: ResidentFeed
    rows: HostRows
    pool: Executor
    threads: int
    window_bytes: int
    counters: Counters

    def start(
        self, draws: Ints, windows: Windows, outs: Mapping[str, Blocks], is_ahead: bool
    ) -> list[Future[None]]:
        worthwhile = len(draws) * self.window_bytes // LEAST_TASK_BYTES
        jobs = max(min(self.threads - is_ahead, worthwhile, len(draws)), 1)
        cuts = [len(draws) * job // jobs for job in range(jobs + 1)]
        return [self.pool.submit(self._copy, draws, slice(*own), windows, [outs]) for own in pairwise(cuts)]

    def wait(self, job: Future[Any]) -> None:
        began = perf_counter()
        job.result()
        self.counters.spent("gather", began)

    def _copy(self, draws: Ints, own: slice, windows: Windows, outs: Outputs) -> None:
        found = self.feed.locate(draws[own])
        windows.corpus_starts[own] = found.corpus_starts
        windows.classes[own] = found.classes
        if windows.times is not None:
            windows.times[own] = found.times
        self.rows.copy(found.starts, np.arange(own.start, own.stop), outs.pop())


def _draws_per_task(reader: Reader) -> int:
    return min(max(reader.thread_bytes // BYTES_PER_DRAW, 256), _MOST_TASK_DRAWS)


def _run_all(reader: Reader, jobs: Iterable[Job]) -> None:
    for future in [reader.start(job) for job in jobs]:
        reader.wait(future)
