"""The true permutation of a corpus that does not fit. Its shuffle buffer is the batches that come next.

The future of a permutation is known. So a *round* takes the draws of as many batches as there is memory for, and
sorts them into corpus order. Each task gets one stretch of them, reads each chunk group there once, and copies its
rows straight into every window that wants them. Wide rows then cost one read and one copy. Narrow windows share
checksum units, chunks and requests.

The first round is one batch, so that it comes at once, and each is twice as large as the last until two fill the
memory. One is read while the other is handed over.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise
from typing import Any

import numpy as np

from shardwin.arithmetic import Ints
from shardwin.engine.copying import Blocks
from shardwin.engine.reading import REQUEST_GAP_BYTES
from shardwin.order.base import Order
from shardwin.order.layout import Layout
from shardwin.planner import Planner
from shardwin.read.feed import Windows
from shardwin.read.reader import Reader
from shardwin.resume.batches import Bundle, WorkerBatches
from shardwin.select.locate import Locator
from shardwin.storage.local import LocalStorage
from shardwin.store.schema import FEATURES, TIME
from shardwin.store.shards import ReadCost

_BUNDLE_BYTES = 2**22
_BUNDLES_IN_MEMORY = 16
_MOST_BUNDLE_BATCHES = 256
_SPARSE_ROUND_BYTES = 2**28
_SPARSE_ROUND_WINDOWS = 1024
_LEAST_TASK_BYTES = 2**20
_LEAST_TASK_WINDOWS = 16
_WINDOWS_PER_STREAM = 256
_STREAMING_FROM_BYTES = 2**22

Allocate = Callable[[int], tuple[Any, Mapping[str, Any]]]
"""Returns memory for a bundle of so many windows: as its owner wants it back, and as an array for each output."""


@dataclass(frozen=True)
class LookaheadSizes:
    """How a layout's room is spent. Up to `bundles` of `bundle_batches` are being read or wait, `round_bundles` at once.

    `is_dense` says that the windows of a round lie so close together that they share requests to a bucket.
    """

    bundle_batches: int
    bundles: int
    round_bundles: int
    label_bytes: int
    checksum_bytes: int
    window_bytes: int
    in_bucket: bool
    is_dense: bool

    @classmethod
    def of(cls, planner: Planner, layout: Layout, pinned: bool) -> "LookaheadSizes":
        """torch rounds `pinned` memory up to a power of two."""
        sizes = planner.sizes
        sources = planner.view.sources
        stored = sum(part.arrays[FEATURES].bytes for part in planner.view.snapshot.summaries)
        label_bytes = min(planner.census.most_packed_bytes, layout.buffer_bytes // 4)
        checksum_bytes = min(stored // 128 + 4096, layout.buffer_bytes // 32)
        room = layout.batch_bytes + layout.buffer_bytes - label_bytes - checksum_bytes
        batch = sizes.batch_size * sizes.window_bytes
        bundle_batches = min(
            max(min(room // _BUNDLES_IN_MEMORY, _BUNDLE_BYTES) // batch, 1), _MOST_BUNDLE_BATCHES
        )
        bundle = 1 << (bundle_batches * batch - 1).bit_length() if pinned else bundle_batches * batch
        bundles = max(room // bundle - 1, 1)  # The caller holds one more.
        windows = bundle_batches * sizes.batch_size
        in_bucket = any(not isinstance(each.features_storage, LocalStorage | None) for each in sources)
        # What one read takes in: the window, and any other that begins this close to it.
        shared = sizes.reach * sizes.raw_row_bytes
        shared += REQUEST_GAP_BYTES if in_bucket else sizes.chunk_rows * sizes.raw_row_bytes
        if 10 * (bundles // 2) * windows * shared < stored:
            # Even the largest round would share few reads, so it need only keep the disk busy.
            bundles = min(
                bundles, 2 * max(_SPARSE_ROUND_BYTES // bundle, -(-_SPARSE_ROUND_WINDOWS // windows))
            )
        round_bundles = 2 if bundles == 3 else max(bundles // 2, 1)
        is_dense = round_bundles * windows * shared > stored
        window_bytes = sizes.reach * sizes.raw_row_bytes
        return cls(
            bundle_batches,
            bundles,
            round_bundles,
            label_bytes,
            checksum_bytes,
            window_bytes,
            in_bucket,
            is_dense,
        )


@dataclass(frozen=True)
class _Round:
    """Its `bundles` that have not been handed over, each with its memory and its windows, which `reads` fill in."""

    bundles: deque[tuple[Bundle, Any, Windows]]
    reads: list[Future[None]]


class Lookahead:
    def __init__(
        self,
        order: Order,
        locator: Locator,
        reader: Reader,
        sizes: LookaheadSizes,
        allocate: Allocate,
        times: bool,
    ) -> None:
        self._order = order
        self._locator = locator
        self._reader = reader
        self._sizes = sizes
        self._allocate = allocate
        self._rule = locator.known.census.rule
        self._times = times
        self._is_ahead = False

    def bundles(self, batches: WorkerBatches, first: int) -> Iterator[tuple[Bundle, Any, Windows]]:
        """Yield the batches from number `first` on, a bundle at a time, with their memory and their windows."""
        planned = self._plan(batches, first)
        upcoming = next(planned, None)
        rounds: deque[_Round] = deque()
        while upcoming or rounds:
            held = sum(len(each.bundles) for each in rounds)
            if upcoming and len(rounds) < 2 and held + len(upcoming) <= self._sizes.bundles:
                rounds.append(self._start(upcoming))
                upcoming = next(planned, None)
                continue
            reads = rounds[0].reads
            if reads:
                self._is_ahead = all(read.done() for read in reads)
            while reads:
                self._reader.wait(reads.pop(0))
            self._reader.counters.buffer_fill = len(rounds[0].bundles) / self._sizes.round_bundles
            # No name here may hold a bundle, or its memory could not be recycled while this frame waits.
            yield (rounds[0] if len(rounds[0].bundles) > 1 else rounds.popleft()).bundles.popleft()

    def _plan(self, batches: WorkerBatches, first: int) -> Iterator[list[Bundle]]:
        """Yield the bundles of each round."""
        most = self._sizes.bundle_batches
        small = [2**power for power in range((most - 1).bit_length())]
        bundles = batches.bundles(first, (small[i] if i < len(small) else most for i in range(batches.total)))
        yield from ([bundle] for bundle in islice(bundles, len(small)))
        count = 1
        while some := list(islice(bundles, count)):
            yield some
            count = min(2 * count, self._sizes.round_bundles)

    def _start(self, bundles: list[Bundle]) -> _Round:
        spans = [list(bundles[0].spans[0])]
        for start, stop in [span for bundle in bundles for span in bundle.spans][1:]:
            if start == spans[-1][1]:
                spans[-1][1] = stop
            else:
                spans.append([start, stop])
        draws = np.concatenate([self._order.draws(start, stop - start) for start, stop in spans])
        memory, arrays = zip(*(self._allocate(bundle.cuts[-1]) for bundle in bundles), strict=True)
        size = len(draws) * self._sizes.window_bytes
        outs = {
            name: Blocks([each[name] for each in arrays], size > _STREAMING_FROM_BYTES) for name in arrays[0]
        }
        starts, classes = np.empty((2, len(draws)), np.int64)
        windows = Windows(
            starts, starts, classes, self._rule.schema.spec(TIME).empty(len(draws)) if self._times else None
        )
        slots = draws.argsort()
        tasks = self._task_count(len(draws))
        cuts = [len(draws) * task // tasks for task in range(tasks + 1)]
        jobs = [partial(self._read, draws, slots[a:b], windows, [outs]) for a, b in pairwise(cuts)]
        reads = [self._reader.start(job) for job in jobs]
        ready: deque[tuple[Bundle, Any, Windows]] = deque()
        done = 0
        for bundle, own in zip(bundles, memory, strict=True):
            ready.append((bundle, own, windows[done : done + bundle.cuts[-1]]))
            done += bundle.cuts[-1]
        return _Round(ready, reads)

    def _task_count(self, windows: int) -> int:
        reader = self._reader
        size = windows * self._sizes.window_bytes
        if reader.cached:
            # While the loader is ahead, it leaves a core to the training step.
            wanted = min(reader.tasks_at_once - self._is_ahead, size // _LEAST_TASK_BYTES)
        elif self._sizes.in_bucket:
            wanted = min(
                reader.tasks_at_once, windows // _WINDOWS_PER_STREAM if self._sizes.is_dense else windows
            )
        else:
            wanted = min(reader.tasks_at_once, windows // _LEAST_TASK_WINDOWS)
        return min(max(wanted, -(-size // reader.task_bytes), 1), windows)

    def _read(
        self, draws: Ints, slots: Ints, windows: Windows, outs: list[Mapping[str, Blocks]], cost: ReadCost
    ) -> None:
        """The job of one task. It writes only to its own slots, and takes the batches out of `outs`.

        Dask still names a job for a moment after its end, which must not keep those batches from being recycled.
        """
        starts, windows.classes[slots] = self._locator.find_rising(draws[slots], cost)
        windows.corpus_starts[slots] = starts
        self._reader.read_windows(starts, slots, outs.pop(), cost)
        if windows.times is not None:
            windows.times[slots] = self._reader.read_times(starts + self._rule.geometry.x.last, cost)
