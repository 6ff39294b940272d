"""Filling the coming batches in parallel, for an order whose draws are known in advance.

The future of a permutation is known, so its shuffle buffer is the batches that come next. A *round* takes the draws of
as many batches as there is memory for, and shares them out to threads. From a store, the draws are first sorted into
corpus order. Each task then gets one stretch of them, reads each chunk group there once, and copies its rows straight
into every window that wants them. Wide rows cost one read and one copy. Narrow windows share checksum units, chunks
and requests.

The first round is one batch, so that it comes at once, and each is twice as large as the last until two fill the
memory. One is read while the other is handed over.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, pairwise, repeat
from time import perf_counter
from typing import Any, Protocol

import numpy as np

from shardwin.engine.counters import Counters
from shardwin.engine.feed import Reader, Windows
from shardwin.io.files import outgrows_page_cache
from shardwin.io.storage import ReadCost
from shardwin.plan.locate import Locator
from shardwin.plan.memory import Layout
from shardwin.plan.orders.base import Order
from shardwin.plan.planner import Planner
from shardwin.store.read.copying import Blocks
from shardwin.store.read.reading import REQUEST_GAP_BYTES, ReadOptions
from shardwin.store.read.snapshot import HOT_SHARE
from shardwin.store.schema import FEATURES
from shardwin.training.batches import Bundle, WorkerBatches
from shardwin.util.arithmetic import Ints

LEAST_TASK_BYTES = 2**20

_BUNDLE_BYTES = 2**23
_BUNDLES_IN_MEMORY = 8
_MOST_BUNDLE_BATCHES = 256
_RESIDENT_BYTES = 2**26
_MOST_MAPPED_MEMORIES = 32
_MOST_MAPPED_WINDOW_BYTES = 2**14
_SPARSE_ROUND_BYTES = 2**28
_SPARSE_ROUND_WINDOWS = 4096
_LARGE_WINDOW_BYTES = 2**17
_TASKS_FOR_LARGE_WINDOWS = 6
_LEAST_TASK_WINDOWS = 16
_WINDOWS_PER_STREAM = 256
_AHEAD_WAIT_SHARE = 0.05
_STREAMING_FROM_BYTES = 2**22

Allocate = Callable[[int], tuple[Any, Mapping[str, Any]]]
"""Returns memory for a bundle of so many windows: as its owner wants it back, and as an array for each output."""

Outputs = list[Mapping[str, Blocks]]
"""The batches of a round, in a list that the job empties.

A pool still names a job for a moment after its end, which must not keep those batches from being recycled.
"""


@dataclass(frozen=True)
class LookaheadSizes:
    """How a layout's room is spent. Up to `bundles` of `bundle_batches` each are being filled or wait.

    A round of `dense_from` windows has one for each stretch of the store that a single read takes in. The
    windows of `cold_classes` are read past the page cache, to leave it to the rare classes. Small
    windows of a store that the page cache holds are `mapped`.
    """

    bundle_batches: int
    bundles: int
    window_bytes: int
    label_bytes: int
    checksum_bytes: int = 0
    in_bucket: bool = False
    dense_from: float = 1.0
    cold_classes: tuple[int, ...] = ()
    mapped: bool = False

    @property
    def round_bundles(self) -> int:
        return 2 if self.bundles == 3 else max(self.bundles // 2, 1)

    @classmethod
    def of(cls, planner: Planner, layout: Layout, workers: int = 1, pinned: bool = False) -> "LookaheadSizes":
        """torch rounds `pinned` memory up to a power of two."""
        sizes = planner.sizes
        window_bytes = sizes.reach * sizes.raw_row_bytes
        stored = _stored_bytes(planner)
        if layout.resident:
            label_bytes, checksum_bytes = 4 * sizes.anchors, 0
            unused = max(planner.settings.memory // workers - layout.total_bytes, 0)
            room = max(layout.batch_bytes, min(layout.batch_bytes + unused, _RESIDENT_BYTES))
        else:
            label_bytes = min(planner.census.most_packed_bytes, layout.buffer_bytes // 4)
            checksum_bytes = min(stored // 128 + 4096, layout.buffer_bytes // 32)
            room = layout.batch_bytes + layout.buffer_bytes - label_bytes - checksum_bytes
        batch = sizes.batch_size * sizes.window_bytes
        bundle_batches = min(room // (_BUNDLES_IN_MEMORY + 1), _BUNDLE_BYTES) // batch
        bundle_batches = min(max(bundle_batches, 1), _MOST_BUNDLE_BATCHES)
        bundle = 1 << (bundle_batches * batch - 1).bit_length() if pinned else bundle_batches * batch
        bundles = max(room // bundle - 1, 1)  # The caller holds one more.
        found = cls(bundle_batches, bundles, window_bytes, label_bytes, checksum_bytes)
        if layout.resident:
            return found
        windows = bundle_batches * sizes.batch_size
        in_bucket = planner.is_in_bucket
        # What one read takes in: the window, and any other that begins this close to it.
        shared = window_bytes + (REQUEST_GAP_BYTES if in_bucket else sizes.chunk_rows * sizes.raw_row_bytes)
        if 10 * found.round_bundles * windows * shared < stored:
            # Even the largest round would share few reads, so it need only be large enough to spread its fixed cost.
            enough = max(_SPARSE_ROUND_BYTES // bundle, -(-_SPARSE_ROUND_WINDOWS // windows))
            found = replace(found, bundles=min(bundles, 2 * enough))
        if window_bytes >= _LARGE_WINDOW_BYTES and not in_bucket and outgrows_page_cache(stored // 2):
            found = replace(found, cold_classes=_common_classes(planner))
        mapped = _is_mapped(stored, window_bytes, room)
        return replace(found, in_bucket=in_bucket, dense_from=stored / shared, mapped=mapped)


def lone_read_options(planner: Planner) -> ReadOptions:
    """Return the options for windows that are read outside a pass, which keep to a small share of `memory`."""
    memory = planner.settings.memory
    window_bytes = planner.sizes.reach * planner.sizes.raw_row_bytes
    stored = _stored_bytes(planner)
    return ReadOptions(
        window_bytes=window_bytes,
        checksum_bytes=min(stored // 128 + 4096, memory // 32),
        mapped=_is_mapped(stored, window_bytes, memory),
    )


def _stored_bytes(planner: Planner) -> int:
    return sum(part.arrays[FEATURES].bytes for part in planner.view.snapshot.summaries)


def _is_mapped(stored: int, window_bytes: int, memory: int) -> bool:
    # Page tables take a 500th of what is mapped, which must stay small beside `memory`.
    fits = stored <= _MOST_MAPPED_MEMORIES * memory and not outgrows_page_cache(2 * stored)
    return fits and window_bytes <= _MOST_MAPPED_WINDOW_BYTES


def _common_classes(planner: Planner) -> tuple[int, ...]:
    """Return the classes that fill the corpus, if rare ones that fill little of it make up much of an epoch."""
    by_size = planner.available.argsort()
    is_rare = planner.available[by_size].cumsum() <= HOT_SHARE * planner.available.sum()
    return (
        tuple(by_size[~is_rare].tolist())
        if 4 * planner.quotas[by_size[is_rare]].sum() > planner.windows
        else ()
    )


class WindowSource(Protocol):
    """Where the rows of a look-ahead come from."""

    def start(
        self, draws: Ints, windows: Windows, outs: Mapping[str, Blocks], is_ahead: bool
    ) -> list[Future[None]]:
        """Start to fill in the `windows` of some draws, and to copy their rows to `outs`.

        While the loader `is_ahead`, it leaves a core to the training step.
        """

    def wait(self, job: Future[None]) -> None: ...


class StoredWindows:
    """The source that reads each round from the store."""

    def __init__(self, locator: Locator, reader: Reader, sizes: LookaheadSizes) -> None:
        self._locator = locator
        self._reader = reader
        self._sizes = sizes
        self.wait = reader.wait

    def start(
        self, draws: Ints, windows: Windows, outs: Mapping[str, Blocks], is_ahead: bool
    ) -> list[Future[None]]:
        shares = np.array_split(draws.argsort(), self._task_count(len(draws), is_ahead))
        return [self._reader.start(partial(self._read, draws, slots, windows, [outs])) for slots in shares]

    def _task_count(self, windows: int, is_ahead: bool) -> int:
        reader = self._reader
        size = windows * self._sizes.window_bytes
        if reader.cached:
            wanted = min(reader.tasks_at_once - is_ahead, size // LEAST_TASK_BYTES)
        elif self._sizes.in_bucket:
            # A window needs a request of its own if no other lies close before it.
            requests = windows * math.exp(-windows / self._sizes.dense_from)
            wanted = max(windows // _WINDOWS_PER_STREAM, math.ceil(requests))
        else:
            wanted = windows // _LEAST_TASK_WINDOWS
            if self._sizes.window_bytes >= _LARGE_WINDOW_BYTES:
                # Two rounds of these keep a disk busy, and each further task costs a millisecond of Python.
                wanted = min(wanted, _TASKS_FOR_LARGE_WINDOWS)
        return min(max(min(wanted, reader.tasks_at_once), size // (4 * reader.task_bytes), 1), windows)

    def _read(self, draws: Ints, slots: Ints, windows: Windows, outs: Outputs, cost: ReadCost) -> None:
        """Locate some draws and read their windows. This is the job of one task, and writes only to its own slots."""
        starts, windows.classes[slots] = self._locator.find_rising(draws[slots], cost)
        windows.corpus_starts[slots] = starts
        blocks = outs.pop()
        if self._sizes.cold_classes:
            is_cold = np.isin(windows.classes[slots], self._sizes.cold_classes)
            for own, cold in ((is_cold, True), (~is_cold, False)):
                if own.any():
                    self._reader.read_windows(starts[own], slots[own], blocks, cost, cold)
        else:
            self._reader.read_windows(starts, slots, blocks, cost, cold=False)
        if windows.times is not None:
            last_row = self._locator.known.census.rule.geometry.x.last
            windows.times[slots] = self._reader.read_times(starts + last_row, cost)


@dataclass(frozen=True)
class _Round:
    """The `bundles` of a round that have not been handed over, with their memory and windows, which `jobs` fill."""

    bundles: deque[tuple[Bundle, Any, Windows]]
    jobs: list[Future[None]]


@dataclass
class Lookahead:
    """The rounds of one pass. `time_dtype` is None unless each window's time is wanted."""

    order: Order
    source: WindowSource
    sizes: LookaheadSizes
    allocate: Allocate
    time_dtype: str | None
    counters: Counters
    least_draws: int
    """Working out an order has a fixed cost, so it is done for at least so many windows at a time."""
    _waits: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=4))
    _known: tuple[int, Ints] = field(default_factory=lambda: (0, np.empty(0, np.int64)))

    def bundles(self, batches: WorkerBatches, first: int) -> Iterator[tuple[Bundle, Any, Windows]]:
        """Yield the batches from number `first` on, a bundle at a time, with their memory and their windows."""
        planned = self._plan(batches, first)
        upcoming = next(planned, None)
        rounds: deque[_Round] = deque()
        held = 0
        while upcoming or rounds:
            if upcoming and len(rounds) < 2 and (not rounds or held + upcoming[1] <= self.sizes.bundles):
                rounds.append(self._start(upcoming[0], self._is_ahead()))
                held += upcoming[1]
                upcoming = next(planned, None)
                continue
            held -= self._room(batches, rounds[0].bundles[0][0])
            jobs = rounds[0].jobs
            while jobs:
                self.source.wait(jobs.pop(0))
            if not batches.layout.resident:
                self.counters.buffer_fill = len(rounds[0].bundles) / self.sizes.round_bundles
            # No name here may hold a bundle, or its memory could not be recycled while this frame waits.
            yield (rounds[0] if len(rounds[0].bundles) > 1 else rounds.popleft()).bundles.popleft()

    def _is_ahead(self) -> bool:
        """Whether the caller has hardly waited since one of the last few rounds began."""
        self._waits.append((perf_counter(), self.counters.wait_seconds))
        (then, waited_then), (now, waited) = self._waits[0], self._waits[-1]
        return len(self._waits) == self._waits.maxlen and waited - waited_then < _AHEAD_WAIT_SHARE * (
            now - then
        )

    def _plan(self, batches: WorkerBatches, first: int) -> Iterator[tuple[list[Bundle], int]]:
        """Yield the bundles of each round, and the room that they take."""
        most = self.sizes.bundle_batches
        small = [2**power for power in range((most - 1).bit_length())]
        some: list[Bundle] = []
        room = 0
        count = 1
        for number, bundle in enumerate(batches.bundles(first, chain(small, repeat(most)))):
            some.append(bundle)
            room += self._room(batches, bundle)
            if room >= count:
                yield some, room
                some, room = [], 0
                count = 1 if number < len(small) else min(2 * count, self.sizes.round_bundles)
        if some:
            yield some, room

    def _room(self, batches: WorkerBatches, bundle: Bundle) -> int:
        """Return how many bundles this one counts as. A sampler's batch can be larger than a whole bundle."""
        return -(-bundle.cuts[-1] // (self.sizes.bundle_batches * batches.planner.sizes.batch_size))

    def _start(self, bundles: list[Bundle], is_ahead: bool) -> _Round:
        draws = np.concatenate(list(self._draws(bundles)))
        memory, arrays = zip(*(self.allocate(bundle.cuts[-1]) for bundle in bundles), strict=True)
        streaming = len(draws) * self.sizes.window_bytes > _STREAMING_FROM_BYTES
        outs = {name: Blocks([each[name] for each in arrays], streaming) for name in arrays[0]}
        starts, classes = np.empty((2, len(draws)), np.int64)
        times = np.empty(len(draws), self.time_dtype) if self.time_dtype else None
        windows = Windows(starts, starts, classes, times)
        jobs = self.source.start(draws, windows, outs, is_ahead)
        bounds = np.cumsum([0, *(bundle.cuts[-1] for bundle in bundles)]).tolist()
        own_windows = (windows[begin:end] for begin, end in pairwise(bounds))
        return _Round(deque(zip(bundles, memory, own_windows, strict=True)), jobs)

    def _draws(self, bundles: list[Bundle]) -> Iterator[Ints]:
        yield from (bundle.draws for bundle in bundles if bundle.draws is not None)
        spans: list[list[int]] = []
        for start, stop in (span for bundle in bundles for span in bundle.spans):
            if spans and start == spans[-1][1]:
                spans[-1][1] = stop
            else:
                spans.append([start, stop])
        for start, stop in spans:
            while start < stop:
                if start >= self._known[0] + len(self._known[1]):
                    self._known = start, self.order.draws(start, max(stop - start, self.least_draws))
                draws = self._known[1][start - self._known[0] : stop - self._known[0]]
                start += len(draws)
                yield draws
