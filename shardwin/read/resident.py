"""The feed of a corpus that fits: its rows are read once and stay, and any order is as cheap as any other."""

import itertools
from functools import partial

import numpy as np

from shardwin.arithmetic import Ints, joined, offsets, ranges
from shardwin.order.base import Order
from shardwin.order.epoch import Epoch
from shardwin.planner import Planner
from shardwin.read.destination import Destination, RowRange
from shardwin.read.feed import Windows
from shardwin.read.reader import Buffer, Reader
from shardwin.read.tasks import read_labels, read_rows
from shardwin.read.wanted import BYTES_PER_ITEM
from shardwin.select.anchors import ClassRuns
from shardwin.select.census import Census
from shardwin.store.schema import TIME


class ResidentRows:
    """What stays between epochs: the chunks that windows lie in, end to end, and each anchor's class and time.

    All are read when first needed. Without a `buffer`, windows are gathered from the caller's arrays.
    `shifts` lead from corpus rows to buffer rows, by run of anchors.
    """

    def __init__(self, planner: Planner, buffer: Buffer | None, with_times: bool) -> None:
        self._planner = planner
        self._buffer = buffer
        anchors = planner.anchors
        schema = planner.rule.schema
        self.classes = np.empty(anchors.total, np.int32)
        self.times = schema.spec(TIME).empty(anchors.total) if with_times else None
        self._labelled = np.zeros(len(planner.census.groups), bool)
        firsts, stops = planner.chunks_in_use()
        self._chunks = ranges(firsts, stops - firsts)
        self._loaded = np.zeros(len(self._chunks), bool)
        self.shifts = np.zeros(len(anchors.firsts), np.int64)
        snapshot = planner.view.snapshot
        for runs, rows, _ in anchors.slabs() if buffer is not None else ():
            parts = snapshot.part_at(rows)
            chunks, inside = np.divmod(rows - snapshot.part_starts[parts], schema.chunk_rows)
            places = np.searchsorted(self._chunks, planner.chunk_starts[parts] + chunks)
            self.shifts[runs] = places * schema.chunk_rows + inside - rows

    def follow(self, planner: Planner) -> None:
        """Serve the planner of an epoch. If its windows have moved, the rows stay and their classes do not."""
        if planner is not self._planner:
            self._planner = planner
            self._labelled[:] = False

    def load_rows(self, census: Census, groups: Ints, reader: Reader) -> None:
        """Have the rows of the windows of `groups` in the buffer."""
        if self._buffer is None or not len(groups):
            return
        sizes = self._planner.sizes
        begins, ends = np.searchsorted(self._chunks, self._planner.chunks_around(*census.end_anchors(groups)))
        places = ranges(begins, ends - begins)
        places = places[~self._loaded[places]]
        chunk_bytes = sizes.raw_row_bytes * sizes.chunk_rows
        task_bytes = (
            min(reader.task_bytes, reader.thread_bytes) if reader.runner.remote else reader.task_bytes
        )
        step = max(min(task_bytes // chunk_bytes, -(-len(places) // reader.runner.threads)), 1)
        tasks = [places[start : start + step] for start in range(0, len(places), step)]
        longest = census.groups.chunks + sizes.overlap_chunks
        reads = [
            reader.start(self._buffer, partial(self._read_rows, reader, some, longest)) for some in tasks
        ]
        for some, read in zip(tasks, reads, strict=True):
            reader.finish(read)
            self._loaded[some] = True

    def load_labels(self, census: Census, groups: Ints, reader: Reader) -> None:
        """Have the classes and the times of the anchors of `groups`."""
        own = self._planner.census
        if census is not own:  # A resumed epoch has groups of another length.
            first, last = map(own.groups.holding, census.end_anchors(groups))
            groups = np.intersect1d(ranges(first, last - first + 1), own.cells.groups)
        slabs = list(own.slabs(groups[~self._labelled[groups]], reader.thread_bytes // BYTES_PER_ITEM))
        for future in [reader.runner.spawn(self._read_labels, reader, slab) for slab in slabs]:
            reader.wait(future)

    def _read_labels(self, reader: Reader, groups: Ints) -> None:
        census = self._planner.census
        task_groups = census.task_groups(groups)
        result = reader.run(read_labels, task_groups)
        begins = census.anchors.before(task_groups.starts)
        done = 0
        for begin, end in zip(*joined(begins, begins + task_groups.anchors.sizes), strict=True):
            own = slice(done, done + end - begin)
            self.classes[begin:end] = result.classes[own]
            if self.times is not None and result.times is not None:
                self.times[begin:end] = result.times[own]
            done = own.stop
        self._labelled[groups] = True

    def _read_rows(self, reader: Reader, places: Ints, longest: int, destination: Destination) -> None:
        """No range has more than `longest` chunks, which is what the destination has room to convert."""
        planner = self._planner
        chunks = self._chunks[places]
        parts = np.searchsorted(planner.chunk_starts, chunks, "right") - 1
        breaks = (np.diff(chunks) != 1) | (np.diff(parts) != 0) | (np.arange(1, len(chunks)) % longest == 0)
        size = planner.sizes.chunk_rows
        wanted = []
        for begin, end in itertools.pairwise([0, *(np.flatnonzero(breaks) + 1).tolist(), len(chunks)]):
            part = planner.view.snapshot.parts[parts[begin]]
            start = int(chunks[begin] - planner.chunk_starts[parts[begin]]) * size
            stop = start + (end - begin) * size
            wanted += [
                RowRange(part, fetch, start, stop, int(places[begin]) * size) for fetch in reader.spec.fetches
            ]
        reader.read_into(destination, read_rows, wanted)


class ResidentFeed:
    """Making it reads whatever the order will need and `rows` do not have yet."""

    def __init__(
        self, order: Order, epoch: Epoch, census: Census, rows: ResidentRows, lookahead: int, reader: Reader
    ) -> None:
        self._order = order
        self._census = census
        self._rows = rows
        self._lookahead = lookahead
        rows.load_labels(census, order.groups, reader)
        rows.load_rows(census, order.groups, reader)
        reader.counters.buffer_fill = 1.0
        self._anchor_of_draw = self._find_draws(epoch, min(reader.thread_bytes // BYTES_PER_ITEM, 2**20))
        self._known = range(0)

    def read_ahead(self, position: int) -> None:
        """All rows are in."""

    def wait_for(self, start: int, stop: int) -> Windows:
        if start not in self._known:
            self._windows = self._locate(self._order.draws(start, max(self._lookahead, stop - start)))
            self._known = range(start, start + len(self._windows))
        return self._windows[start - self._known.start : stop - self._known.start]

    def _find_draws(self, epoch: Epoch, slab: int) -> Ints | None:
        """The anchor of each draw, by their numbers; None where these are the same."""
        census = self._census
        firsts = epoch.first_draws
        if epoch.thinning.keeps_all and firsts[-1] == census.anchors.total:
            return None
        anchors = np.empty(firsts[-1], np.int64)
        for groups in census.slabs(self._order.groups, slab):
            found = census.task_groups(groups)
            begins = census.anchors.before(found.starts)
            shifts = begins - offsets(found.anchors.sizes)[:-1]
            classes = [
                self._rows.classes[a:b]
                for a, b in zip(*joined(begins, begins + found.anchors.sizes), strict=True)
            ]
            class_runs = ClassRuns.of(classes[0] if len(classes) == 1 else np.concatenate(classes))
            finder = epoch.thinning.finder(groups)
            bounds = offsets(firsts[groups + 1] - firsts[groups])
            # Repeated windows can make many more draws than there are anchors.
            for start in range(0, bounds[-1], step := max(found.anchors.moved.total, slab)):
                places = np.arange(start, min(start + step, bounds[-1]))
                sizes = np.diff(np.clip(bounds, start, start + step)).astype(np.int64)
                drawn = finder.find(found.anchors, class_runs, census.groups.chunk_rows, places)
                anchors[places + np.repeat(firsts[groups] - bounds[:-1], sizes)] = drawn + np.repeat(
                    shifts, sizes
                )
        return anchors

    def _locate(self, draws: Ints) -> Windows:
        rows = self._rows
        anchors = self._census.anchors
        numbers = draws if self._anchor_of_draw is None else self._anchor_of_draw[draws]
        runs = anchors.run_of(numbers)
        starts = anchors.rows(numbers, runs) - self._census.rule.geometry.anchor
        times = None if rows.times is None else rows.times[numbers]
        return Windows(starts + rows.shifts[runs], starts, rows.classes[numbers], times)
