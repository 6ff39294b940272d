"""Cross-sections: the windows of all series that end at one time, found without a list of windows.

The *calendar* is the sorted list of the times at which any window ends. It is divided into *spells* of 64 times. Draws
are numbered series after series, so the windows that a series has in a spell are consecutive draws. One *entry* holds
them: the first draw, and a bitmap of their times. If the first draw is 500 and the bits 0, 1 and 3 are set, then the
series has no window at the spell's time 2, and draw 502 at time 3. That takes about two bits for each window.
"""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from shardwin.corpus.times import time_axis
from shardwin.errors import ShardwinError, whole_number
from shardwin.io.tasks import Runner
from shardwin.native import kernels
from shardwin.plan.anchors import Anchors
from shardwin.plan.census import Census
from shardwin.plan.naming import end_times, usable_anchors
from shardwin.plan.orders.permutation import Bijection
from shardwin.plan.samplers.base import BatchTurns, Request, SampledBatch, Sampling, WindowSampler
from shardwin.store.read.snapshot import Snapshot
from shardwin.util.arithmetic import Ints, hashed, key_of, offsets, owners, ranges
from shardwin.util.threads import core_count
from shardwin.util.units import format_bytes

_SPELL = 64
_DRAW_BITS = 40
_SLAB_WINDOWS = (2**10, 2**17)
_SLAB_BYTES_PER_WINDOW = 192
_SECTIONS_AT_ONCE = 256


@dataclass(frozen=True)
class CrossSections(WindowSampler):
    """A sampler whose every batch has the windows of all series that end at one time, in corpus order.

    Times come in random order, or in turn with `shuffle=False`. A batch is as large as its cross-section, so the
    dataset needs no `batch_size`.

    Args:
        size: The most windows in a batch. A larger cross-section gives a random sample, and another in each epoch.

    Examples:
        >>> corpus = sw.from_arrays([np.zeros((4, 1)), np.zeros((3, 1))], time=[np.arange(4), np.arange(2, 5)])
        >>> data = sw.WindowDataset(corpus, 2, sampler=sw.CrossSections(), shuffle=False, info=True)
        >>> [(info.time[0].item(), info.series.tolist()) for x, info in data]
        [(1, [0]), (2, [0]), (3, [0, 1]), (4, [1])]
    """

    size: int | None = None

    def __post_init__(self) -> None:
        if self.size is not None:
            object.__setattr__(self, "size", whole_number("The size of CrossSections", self.size, 1))

    def _apply(self, census: Census, runner: Runner, memory: int) -> Sampling:
        time_axis(census.view.snapshot, "CrossSections")
        usable = usable_anchors(census, runner, memory // 4)
        return _SectionSampling(_index(census, usable, runner, memory), self.size)


class _SectionIndex:
    """The calendar and the entries while they are made. An entry's key has its spell above its first draw.

    `slabs` are those whose entries it has. The entries lie in two blocks, which go back to the system when freed.
    """

    def __init__(self) -> None:
        self.calendar = np.empty(0, np.int64)
        self.new_times: list[Ints] = []
        self.slabs: set[int] = set()
        self.keys = array("q")
        self.bitmaps = array("q")

    def add(self, slab: int, entries: Ints) -> None:
        self.slabs.add(slab)
        self.keys.frombytes(entries[0].tobytes())
        self.bitmaps.frombytes(entries[1].tobytes())

    def extend_calendar(self) -> None:
        """Take in the `new_times`. If any is really new, the entries so far are out of date."""
        longer = _distinct(np.concatenate([self.calendar, *self.new_times]))
        self.new_times.clear()
        if len(longer) > len(self.calendar):
            self.calendar = longer
            self.slabs.clear()
            del self.keys[:], self.bitmaps[:]

    def require_room(self, memory: int) -> None:
        """Sorting takes as much again as the entries and the calendar do."""
        times = len(self.calendar)
        if 2 * (16 * len(self.keys) + 16 * times) > memory or times // _SPELL >= 2 ** (63 - _DRAW_BITS):
            raise ShardwinError(
                f"The windows end at {times:,} distinct times or more, and {format_bytes(memory)} is too little to "
                "index them for CrossSections. Raise memory. If the series do not share their times, as with ticks, "
                "resample them to a common clock before ingest."
            )


class _SectionSampling(Sampling):
    """The sections of an index, whose entries it sorts in place and takes over."""

    def __init__(self, index: _SectionIndex, size: int | None) -> None:
        self._times = len(index.calendar)
        self._size = size
        keys = np.frombuffer(index.keys, np.int64)
        self._bitmaps = np.frombuffer(index.bitmaps, np.uint64)
        self._bitmaps[:] = self._bitmaps[keys.argsort()]
        keys.sort()
        self._spell_bounds = np.searchsorted(keys, np.arange(-(-self._times // _SPELL) + 1) << _DRAW_BITS)
        keys &= 2**_DRAW_BITS - 1
        self._first_draws = keys
        most = int(np.diff(self._spell_bounds).max())
        self.largest_batch = min(most, size or most)
        self.table_bytes = self._first_draws.nbytes + self._bitmaps.nbytes + self._spell_bounds.nbytes

    def count(self, request: Request) -> int:
        return BatchTurns.of(self._times, request).count(request.rank)

    def batches(self, request: Request) -> Iterator[SampledBatch]:
        turns = BatchTurns.of(self._times, request)
        shuffled = Bijection(key_of("sections", request.key), self._times) if request.shuffled else None
        left = range(request.segments[-1].done, turns.count(request.rank))
        for first in range(0, len(left), _SECTIONS_AT_ONCE):
            numbers = np.array([turns.batch(request.rank, turn) for turn in left[first:][:_SECTIONS_AT_ONCE]])
            for time in (shuffled(numbers) if shuffled else numbers).tolist():
                yield SampledBatch(self._sample(self._section(time), request.key))

    def _section(self, time: int) -> Ints:
        """Return the draws of the windows that end at this index of the calendar."""
        spell, bit = divmod(time, _SPELL)
        own = slice(*self._spell_bounds[spell : spell + 2])
        # The shift leaves this time's bit as the highest, above those of the earlier times.
        bitmaps = self._bitmaps[own] << np.uint64(_SPELL - 1 - bit)
        draws: Ints = self._first_draws[own] + np.bitwise_count(bitmaps) - 1
        return draws.compress(bitmaps.view(np.int64) < 0)

    def _sample(self, draws: Ints, key: int) -> Ints:
        if self._size is None or len(draws) <= self._size:
            return draws
        return draws[np.sort(hashed(key, draws).argpartition(self._size)[: self._size])]


def _index(census: Census, usable: Anchors, runner: Runner, memory: int) -> _SectionIndex:
    """Return the index of the usable windows.

    The windows are read in slabs, and the calendar grows as they come. The slabs that came before it was complete
    are read a second time.
    """
    at_once = max(min(runner.threads, memory // 2**24), 1)
    if census.view.snapshot.may_be_cached:
        at_once = min(at_once, core_count())
    step = int(np.clip(memory // 2 // at_once // _SLAB_BYTES_PER_WINDOW, *_SLAB_WINDOWS))
    firsts = np.arange(0, usable.total, step)
    index = _SectionIndex()
    scan = partial(_scan, census, usable, step)
    slabs = ordered = firsts[_outermost_first(census.view.snapshot, usable.rows(firsts))].tolist()
    while slabs:
        # Each slab gets the calendar as it is when its turn comes.
        jobs = ((first, index.calendar) for first in slabs)
        for first, calendar, found in runner.spawn_each(scan, jobs, at_once):
            if found.ndim == 1:
                index.new_times.append(found)
            elif calendar is index.calendar:
                index.add(first, found)
            if 8 * sum(map(len, index.new_times)) > len(index.calendar):
                index.extend_calendar()
            index.require_room(memory)
        if index.new_times:
            index.extend_calendar()
        slabs = [first for first in ordered if first not in index.slabs]
    return index


def _outermost_first(snapshot: Snapshot, rows: Ints) -> Ints:
    """Return an order of the slabs that begin at these rows, by the bounds that the index has on their times.

    Few series have the earliest and the latest times, so with those first the calendar is soon complete.
    """
    bounds = [summary.times for summary in snapshot.summaries]
    parts = snapshot.part_at(rows)
    blocks = offsets(np.array(list(map(len, bounds))))[parts]
    blocks += (rows - snapshot.part_starts[parts]) // snapshot.schema.block_rows
    lows, highs, _ = np.concatenate(bounds).T
    earliest = np.minimum.reduceat(lows, blocks).argsort().argsort()
    latest = np.maximum.reduceat(highs, blocks).argsort()[::-1].argsort()
    order: Ints = np.minimum(earliest, latest).argsort()
    return order


def _distinct(times: Ints) -> Ints:
    times = np.sort(times, kind="stable")  # They come in a few sorted runs, which this sort merges.
    return times.compress(np.append(True, times[1:] != times[:-1]))


def _scan(census: Census, usable: Anchors, step: int, job: tuple[int, Ints]) -> tuple[int, Ints, Ints]:
    """Read the times of one slab. Return the job with the slab's entries, or else with times that are new."""
    first, calendar = job
    ends = usable.rows(np.array([first, min(first + step, usable.total) - 1]))
    times = end_times(census, usable.within(ends[:1], ends[1:] + 1)[0])
    if times.dtype.kind == "f":
        # As integers, the bits of floats sort as the floats do once those of negative ones are flipped.
        times = (times + 0.0).view(np.int64)
        times ^= (times >> 63) & (2**63 - 1)
    indexes = find_sorted(calendar, times)
    if indexes.min() < 0:
        return first, calendar, _distinct(times[indexes < 0])
    return first, calendar, _entries(indexes, first)


def find_sorted(rising: Ints, values: Ints) -> Ints:
    """Return the index of each value among the `rising` ones, or -1. It is quickest if the values mostly rise too."""
    if kernels.engine:
        indexes = np.empty_like(values)
        kernels.engine.find((indexes, rising, values))
        return indexes
    indexes = np.searchsorted(rising, values)
    return np.where((indexes < len(rising)) & (np.append(rising, 0)[indexes] == values), indexes, -1)


def _entries(indexes: Ints, first_draw: int) -> Ints:
    """Return the keys and the bitmaps of consecutive draws, whose times have these indexes in the calendar."""
    heads = np.append(0, np.flatnonzero(np.diff(indexes) != 1) + 1)
    begins = indexes[heads]
    ends = begins + np.diff(heads, append=len(indexes))
    # Each run of consecutive times is cut into one piece for each spell.
    counts = (ends - 1) // _SPELL - begins // _SPELL + 1
    spells = ranges(begins // _SPELL, counts)
    runs = owners(counts)
    lows = np.maximum(begins[runs], spells * _SPELL)
    highs = np.minimum(ends[runs], (spells + 1) * _SPELL)
    bitmaps = ~np.uint64(0) >> (_SPELL - (highs - lows)).view(np.uint64) << (lows % _SPELL).view(np.uint64)
    # Pieces share an entry as long as their times rise within one spell.
    firsts = np.flatnonzero(np.append(True, (spells[1:] != spells[:-1]) | (lows[1:] < highs[:-1])))
    draws = first_draw + heads[runs] + lows - begins[runs]
    keys = spells[firsts] << _DRAW_BITS | draws[firsts]
    return np.stack([keys, np.bitwise_or.reduceat(bitmaps, firsts).view(np.int64)])
