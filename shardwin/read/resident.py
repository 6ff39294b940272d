"""The feed of a corpus that fits: its rows are read once and stay, and any order is as cheap as any other."""

import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np

from shardwin.arithmetic import Ints, offsets, ranges, unhashed
from shardwin.batch.buffer import Buffer
from shardwin.order.epoch import EpochPlan
from shardwin.order.layout import SORT_BYTES, Budget
from shardwin.order.shares import Shares
from shardwin.planner import Planner
from shardwin.read.destination import Load
from shardwin.read.reader import TASK_BYTES, Picks, Reader
from shardwin.read.tasks import Result, read_chunks, read_labels
from shardwin.select.anchors import Streaks
from shardwin.select.census import Census
from shardwin.store.schema import TIME


class Residence:
    """What stays between epochs: the chunks that windows lie in, end to end, and each anchor's class.

    Both are read when first needed. Without a `buffer`, windows are cut from the caller's arrays.
    """

    def __init__(self, planner: Planner, buffer: Buffer | None, with_times: bool) -> None:
        self._planner, self._buffer = planner, buffer
        anchors, schema = planner.anchors, planner.rule.schema
        self.classes = np.empty(anchors.total, np.int32)
        self.times = schema.spec(TIME).empty(anchors.total) if with_times else None
        self._labelled = np.zeros(len(planner.census.groups), bool)
        self._firsts, stops = planner.chunks_around(anchors.firsts, anchors.lasts)
        self._chunks = ranges(self._firsts, stops - self._firsts)
        self._loaded = np.zeros(len(self._chunks), bool)
        self.shifts = np.zeros(len(anchors.firsts), np.int64)
        """By run of anchors, from corpus rows to buffer rows."""
        if buffer is not None:
            parts = planner.view.snapshot.part_at(anchors.firsts)
            chunks, inside = np.divmod(
                anchors.firsts - planner.view.snapshot.part_starts[parts], schema.chunk_rows
            )
            places = np.searchsorted(self._chunks, planner.chunk_starts[parts] + chunks)
            self.shifts = places * schema.chunk_rows + inside - anchors.firsts

    def prepare(self, census: Census, groups: Ints, reader: Reader, slot_chunks: int) -> None:
        """Have the rows of the windows of `groups` in the buffer."""
        if self._buffer is None or not len(groups):
            return
        anchors, bounds = census.anchors, census.groups.bounds
        first, last = (
            anchors.rows(anchors.before(bounds[groups])),
            anchors.rows(anchors.before(bounds[groups + 1]) - 1),
        )
        begins, ends = (
            np.searchsorted(self._chunks, edge) for edge in self._planner.chunks_around(first, last)
        )
        places = ranges(begins, ends - begins)
        places = places[~self._loaded[places]]
        chunk_bytes = self._planner.demand.raw_row_bytes * self._planner.rule.schema.chunk_rows
        step = max(min(TASK_BYTES, reader.thread_bytes if reader.remote else TASK_BYTES) // chunk_bytes, 1)
        lots = [places[start : start + step] for start in range(0, len(places), step)]
        readings = [reader.start(self._buffer, partial(self._read, reader, lot, slot_chunks)) for lot in lots]
        for lot, reading in zip(lots, readings, strict=True):
            reading.finish()
            self._loaded[lot] = True

    def label(self, census: Census, groups: Ints, reader: Reader) -> None:
        """Have the classes and the times of the anchors of `groups`."""
        own = self._planner.census
        if census is not own:
            bounds = census.groups.bounds
            first, last = own.groups.holding(bounds[groups]), own.groups.holding(bounds[groups + 1] - 1)
            groups = np.unique(ranges(first, last - first + 1))
            groups = np.intersect1d(groups, own.cells.groups)
        slabs = list(own.slabs(groups[~self._labelled[groups]], reader.thread_bytes // SORT_BYTES))
        for slab, future in zip(
            slabs, [reader.runner.spawn(self._label, reader, s) for s in slabs], strict=True
        ):
            reader.wait(future)
            self._labelled[slab] = True

    def _label(self, reader: Reader, groups: Ints) -> Result:
        census = self._planner.census
        sites = census.sites(groups)
        result = reader.run(read_labels, sites)
        numbers = ranges(census.anchors.before(sites.starts), sites.anchors.sizes)
        self.classes[numbers] = result.classes
        if self.times is not None:
            self.times[numbers] = result.times
        return Result(result.cost)

    def _read(self, reader: Reader, places: Ints, slot_chunks: int, ticket: str) -> Result:
        planner, chunks = self._planner, self._chunks[places]
        parts = np.searchsorted(planner.chunk_starts, chunks, "right") - 1
        breaks = (
            (np.diff(chunks) != 1) | (np.diff(parts) != 0) | (np.arange(1, len(chunks)) % slot_chunks == 0)
        )
        cuts = [0, *(np.flatnonzero(breaks) + 1).tolist(), len(chunks)]
        loads = []
        for begin, end in itertools.pairwise(cuts):
            part, row = (
                planner.view.snapshot.parts[parts[begin]],
                int(places[begin]) * planner.rule.schema.chunk_rows,
            )
            first = int(chunks[begin] - planner.chunk_starts[parts[begin]])
            loads += [Load(part, fetch, first, first + end - begin, row) for fetch in reader.request.fetches]
        return reader.run(read_chunks, loads, ticket)


class ResidentFeed:
    """One rank's share of one permutation of all draws: every n-th of them, or in corpus order a stretch."""

    def __init__(
        self,
        residence: Residence,
        census: Census,
        plan: EpochPlan,
        shares: Shares,
        rank: int,
        budget: Budget,
        reader: Reader,
    ) -> None:
        self._residence, self._census, self._key = residence, census, plan.key
        self._tile_windows = budget.tile_windows
        order, count = plan.permutation(), shares.rank_windows(rank)
        groups = np.flatnonzero(plan.left)
        if plan.key is None:
            start, bounds = shares.rank_start(rank), offsets(plan.left[groups])
            self._order = order[start : start + count]
            groups = groups[(bounds[1:] > start) & (bounds[:-1] < start + count)]
        else:
            self._order = order[rank :: shares.ranks][:count]
        slot_chunks = budget.group_chunks + census.rule.geometry.overlap_chunks(census.groups.chunk_rows)
        residence.label(census, groups, reader)
        residence.prepare(census, groups, reader, slot_chunks)
        reader.counters.buffer_fill = 1.0
        self._drawn = self._draw(plan, groups, reader.thread_bytes // SORT_BYTES)
        self._tile_start = self._tile_stop = 0

    def picks(self, start: int, stop: int) -> Iterator[Picks]:
        while start < stop:
            if start >= self._tile_stop:
                self._lay_tile(start, max(self._tile_windows, stop - start))
            end = min(stop, self._tile_stop)
            yield self._tile.take(slice(start - self._tile_start, end - self._tile_start))
            start = end

    def _draw(self, plan: EpochPlan, groups: Ints, slab: int) -> Ints | None:
        """The anchor of each draw, by their numbers; None where these are the same."""
        census = self._census
        if plan.thinning.keeps_all and plan.numbers[-1] == census.anchors.total:
            return None
        drawn = np.empty(plan.numbers[-1], np.int64)
        for some in census.slabs(groups, min(slab, 2**16)):
            sites = census.sites(some)
            numbers = ranges(census.anchors.before(sites.starts), sites.anchors.sizes)
            streaks = Streaks.of(self._residence.classes[numbers])
            places = plan.thinning.sieve(some).drawn(sites.anchors, streaks, census.groups.chunk_rows)
            drawn[ranges(plan.numbers[some], plan.numbers[some + 1] - plan.numbers[some])] = numbers[places]
        return drawn

    def _lay_tile(self, start: int, count: int) -> None:
        residence, anchors = self._residence, self._census.anchors
        hashes = self._order[start : start + count]
        numbers = hashes.view(np.int64) if self._key is None else unhashed(self._key, hashes)
        numbers = numbers if self._drawn is None else self._drawn[numbers]
        runs = anchors.run_of(numbers)
        starts = anchors.rows(numbers, runs) - self._census.rule.geometry.anchor
        times = None if residence.times is None else residence.times[numbers]
        self._tile = Picks(starts + residence.shifts[runs], starts, residence.classes[numbers], times)
        self._tile_start, self._tile_stop = start, start + len(hashes)
