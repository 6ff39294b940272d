"""The way of every batch, and the only place that wires its stages and threads.

    order -> locate -> read -> (buffer -> gather) -> transfer -> transform

docs/architecture.md has a picture of them.
"""

import logging
import os
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, repeat, starmap
from typing import Any

import torch

from shardwin.corpus.replay import at_version
from shardwin.corpus.view import View
from shardwin.engine import cuda
from shardwin.engine.buffer import UnbufferedRows
from shardwin.engine.counters import Counters
from shardwin.engine.feed import Feed, Reader, Windows
from shardwin.engine.gather import Gatherer, Helpers
from shardwin.engine.gpu_buffer import DeviceBuffer
from shardwin.engine.host import as_array, single_threaded
from shardwin.engine.lookahead import Lookahead, LookaheadSizes, StoredWindows, WindowSource
from shardwin.engine.lookup import WindowReader
from shardwin.engine.outputs import OutputSpec
from shardwin.engine.resident import ResidentFeed, ResidentRows, ResidentWindows
from shardwin.engine.rolling import RollingFeed
from shardwin.engine.routes import Route, open_route
from shardwin.engine.tasks import OutputReader
from shardwin.errors import ShardwinError
from shardwin.io.client import Cluster
from shardwin.io.tasks import Runner
from shardwin.plan.locate import KnownClasses, Locator
from shardwin.plan.memory import Layout
from shardwin.plan.notices import notice_few_lanes
from shardwin.plan.orders.base import Order, SingleDraws
from shardwin.plan.planner import Planner
from shardwin.plan.settings import BatchOptions, Settings
from shardwin.store.read.reading import ReadOptions
from shardwin.store.schema import TIME
from shardwin.training.batches import Bundle, WorkerBatches, WorkerId, layout_at, windows_left
from shardwin.training.identity import Identity, identity, identity_of_values
from shardwin.training.position import Pass
from shardwin.training.sampled import SampledBatches
from shardwin.training.state import Position
from shardwin.util.arithmetic import key_of
from shardwin.util.threads import Background, Closer, ThreadPool, adopt_thread, core_count

log = logging.getLogger("shardwin")

_REFILLS_BEFORE_NOTICE = 3
_THREADS_FOR_SINGLE_WINDOWS = 16


@dataclass
class _Memory:
    """What is kept from pass to pass. `ahead` is None where the buffer rolls, or is on a GPU.

    The classes of groups that have been read may take `label_bytes`, and the read tasks share `reader_bytes`.
    """

    layout: Layout
    route: Route
    outputs: OutputReader
    resident: ResidentRows | None
    ahead: LookaheadSizes | None
    label_bytes: int
    reader_bytes: int
    known: KnownClasses | None = None


class _Stages:
    """The running stages of one pass, from its batch number `first` on. They own `memory` until `close`."""

    def __init__(
        self, pipeline: "Pipeline", memory: _Memory, batches: WorkerBatches, first: int, counters: Counters
    ) -> None:
        self._pipeline = pipeline
        self._memory = memory
        self._batches = batches
        self._first = first
        self._counters = counters
        self._transferred = memory.route.bytes_transferred
        self.device = memory.route.device
        self.closed = False
        with ExitStack() as stack:
            stack.callback(self._let_go)
            receive = partial(memory.route.receive, counters=counters)
            self._ready = chain.from_iterable(map(receive, self._start(stack)))
            threads = stack.pop_all()
        threads.callback(setattr, self, "closed", True)
        self.close = Closer(threads.close)

    def __next__(self) -> Any:
        route = self._memory.route
        batch = next(self._ready)
        self._counters.bytes_transferred += route.bytes_transferred - self._transferred
        self._transferred = route.bytes_transferred
        return batch

    def _start(self, stack: ExitStack) -> Iterator[Any]:
        """Start the threads. `stack` stops them, last first."""
        pipeline = self._pipeline
        layout = self._memory.layout
        route = self._memory.route
        stack.callback(route.settle)
        # A cluster's tasks cost milliseconds each, so more of them in flight must not make them small.
        most = layout.reader_bytes // max(layout.read_bytes, 2**24)
        threads = pipeline.read_threads(layout, self._batches.worker.workers)
        runner = stack.enter_context(pipeline.cluster.runner(threads, most))
        cached = pipeline.reads_are_cached and not runner.remote
        reader = Reader(runner, self._memory.outputs, self._counters, self._memory.reader_bytes, cached)
        if not route.in_background:
            return self._bundles(reader, None, 1)
        count = _gather_threads(self._batches.worker.workers)
        pool = stack.enter_context(ThreadPool(count, "shardwin-gather", _set_up_thread))
        sizes = self._memory.ahead
        if (
            sizes
            and sizes.bundles > 3
            and route.name in ("host", "copies")
            and not pipeline.spec.needs_finishing
        ):
            # The look-ahead's threads leave nothing to do, and another in between would only pass the GIL around.
            stack.callback(runner.close)
            return self._bundles(reader, Helpers(pool, count - 1, bool), 1)
        bundles = self._bundles(
            reader, Helpers(pool, count - 1, lambda: ahead.empty()), layout.bundle_batches
        )
        ahead: Background[Any] = Background(
            bundles, 1 if sizes else layout.bundles_ahead, "shardwin-gather", _set_up_thread
        )
        stack.callback(ahead.start().close)
        stack.callback(runner.close)  # First of all, so that the gathering thread stops waiting for reads.
        return ahead

    def _bundles(self, reader: Reader, helpers: Helpers | None, size: int) -> Iterator[Any]:
        """Yield the bundles of the pass.

        No name here may hold a bundle, or its memory could not be recycled while this frame waits.
        """
        spec = self._pipeline.spec
        memory = self._memory
        layout = memory.layout
        route = memory.route
        route.prepare()
        planner = self._pipeline.planner.in_epoch(self._batches.position.epoch, reader.runner)
        order, locator = self._order(planner, reader)
        gatherer = Gatherer(
            planner, spec, None if memory.ahead else route.buffer, route.allocator, self._counters, helpers
        )
        if memory.ahead:
            source: WindowSource = StoredWindows(locator, reader, memory.ahead)
            if memory.resident:
                assert helpers and not isinstance(route.buffer, DeviceBuffer)
                source = ResidentWindows(
                    ResidentFeed(order, locator, memory.resident, layout.lookahead, reader),
                    route.buffer or UnbufferedRows(memory.outputs),
                    helpers.pool,
                    helpers.count + 1,
                    planner.sizes.window_bytes,
                    self._counters,
                )

            def allocate(windows: int) -> tuple[Any, dict[str, Any]]:
                tensors = gatherer.allocate(windows)
                return tensors, {name: as_array(tensors[name]) for name in spec.outputs}

            time_dtype = spec.rule.schema.spec(TIME).dtype if spec.with_times else None
            least = 1 if isinstance(order, SingleDraws) else layout.lookahead
            lookahead = Lookahead(order, source, memory.ahead, allocate, time_dtype, self._counters, least)
            yield from starmap(partial(self._finish, gatherer), lookahead.bundles(self._batches, self._first))
            return
        assert route.buffer is not None
        feed: Feed
        if memory.resident:
            feed = ResidentFeed(order, locator, memory.resident, layout.lookahead, reader)
        else:
            feed = RollingFeed(order, locator, planner.sizes, layout, route.buffer, reader, spec.with_times)
        for bundle in self._batches.bundles(self._first, repeat(size)):
            route.prepare()
            yield self._make(bundle, feed, gatherer)

    def _order(self, planner: Planner, reader: Reader) -> tuple[Order, Locator]:
        batches = self._batches
        memory = self._memory
        census = planner.census_with(memory.layout.group_chunks, reader.runner)
        epoch = planner.epoch(batches.position.epoch, census, batches.shuffle)
        order = batches.order(epoch, self._first)
        if memory.known is None or memory.known.census is not census:
            memory.known = KnownClasses(census, memory.label_bytes)
        return order, Locator(
            memory.known, epoch.thinning, epoch.first_draws, reader.thread_bytes // 2, reader.classify
        )

    def _finish(self, gatherer: Gatherer, bundle: Bundle, tensors: dict[str, Any], windows: Windows) -> Any:
        """Send a bundle whose windows have been read into it."""
        gatherer.gather(windows, tensors, 0)
        return self._send(gatherer.finish(tensors, [windows]), bundle)

    def _make(self, bundle: Bundle, feed: Feed, gatherer: Gatherer) -> Any:
        """Gather a bundle from the buffer, and send it."""
        tensors = gatherer.allocate(bundle.cuts[-1])
        gathered: list[Windows] = []
        filled = 0
        if bundle.draws is not None:
            assert isinstance(feed, ResidentFeed)
            gathered.append(feed.locate(bundle.draws))
            self._counters.before_kernels()
            gatherer.gather(gathered[0], tensors, 0)
        for position, stop in bundle.spans:
            while position < stop:
                windows = feed.wait_for(position, stop)
                self._counters.before_kernels()
                gatherer.gather(windows, tensors, filled)
                gathered.append(windows)
                filled += len(windows)
                position += len(windows)
            feed.read_ahead(position)
        return self._send(gatherer.finish(tensors, gathered), bundle)

    def _send(self, finished: dict[str, Any], bundle: Bundle) -> Any:
        route = self._memory.route
        began = time.perf_counter()
        if bundle.resets is not None and self._pipeline.spec.info:
            finished["reset"] = bundle.resets
        sent = route.send(finished, bundle.cuts)
        self._counters.spent("transfer" if route.name == "batches" else "gather", began)
        return sent

    def _let_go(self) -> None:
        """Drop the buffer, which a pass that was left half-way would otherwise keep alive through its stages."""
        self._ready = chain()
        del self._memory, self._pipeline


class Pipeline:
    """A dataset's windows on one version of its store, and the memory and the threads that serve them.

    The buffer belongs to one pass at a time, which keeps the dataset within `memory`. A pass that needs it stops
    the stages of the other, and that one starts new stages where it was when it is next asked for a batch.
    """

    def __init__(self, view: View, settings: Settings, options: BatchOptions, cluster: Cluster) -> None:
        self.cluster = cluster
        self.options = options
        with cluster.runner(view.snapshot.concurrency) as runner:
            self.planner = Planner(view, settings, runner)
        self.spec = OutputSpec(view, self.planner.rule, options.dtype, options.normalize, options.info)
        # Both are by process id, since what a fork has copied is not the child's.
        self._turns: dict[int, threading.Lock] = {}
        self._latest: dict[int, tuple[_Memory, _Stages]] = {}

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: value for name, value in vars(self).items() if name != "window_reader"}
        return kept | {"_turns": {}, "_latest": {}}

    @cached_property
    def window_reader(self) -> WindowReader:
        return WindowReader(self.planner, self.spec, self.reads_are_cached)

    @cached_property
    def identity_of_windows(self) -> Identity:
        return identity(self.planner)

    @cached_property
    def identity(self) -> Identity:
        return self.identity_of_windows | identity_of_values(self.spec.scales, self.spec.statics)

    def is_at(self, version: int | None, each_by_last: bool) -> bool:
        planner = self.planner
        has_same_rule = each_by_last == planner.settings.each_by_last or not planner.depends_on_each_by_last
        return has_same_rule and (version is None or planner.view.snapshot.version in (None, version))

    def at(self, version: int | None, each_by_last: bool) -> "Pipeline":
        """Return this pipeline, or one with the same view on another version of the store, or by the other rule."""
        if self.is_at(version, each_by_last):
            return self
        view = self.planner.view
        settings = replace(self.planner.settings, each_by_last=each_by_last)
        if version is None or view.snapshot.version in (None, version):
            return Pipeline(view, settings, self.options, self.cluster)
        try:
            return Pipeline(at_version(view, version), settings, self.options, self.cluster)
        except ShardwinError as error:
            raise ShardwinError(f"The state is of version {version} of a store, and here: {error}") from error

    def runner(self) -> AbstractContextManager[Runner]:
        """Return a runner for work outside a pass."""
        return self.cluster.runner(self.planner.view.snapshot.concurrency)

    def planner_in(self, epoch: int) -> Planner:
        if not self.planner.moves_in(epoch):
            return self.planner
        with self.runner() as runner:
            return self.planner.in_epoch(epoch, runner)

    def batches(self, position: Position, worker: WorkerId) -> WorkerBatches:
        """Return the batches that a worker has left of the position's epoch."""
        if self.planner.sampling:
            return SampledBatches(self.planner_in(position.epoch), position, worker)
        return WorkerBatches(self.planner, position, worker)

    def length(self, position: Position, rank: int, ranks: int) -> int:
        """Return the batches that a rank gets in the whole of the position's epoch."""
        if self.planner.sampling:
            return self.batches(Position(position.epoch, position.version), WorkerId(rank, ranks)).total
        return self.planner.shares(ranks).batches(rank)

    def verify(self, position: Position) -> None:
        """Raise if the position's epoch cannot be finished, which is better known now than at the first batch."""
        layout_at(self.planner, position, 1)
        if not self.planner.sampling:
            windows_left(self.planner, position.segments)
        elif position.segments:
            SampledBatches(self.planner_in(position.epoch), position, WorkerId(0, 1)).verify()

    def run(self, current: Pass, counters: Counters) -> Generator[Any]:
        """Yield the batches of a pass, which is told of each just before it is yielded."""
        cuda.refuse_worker(self.options.device)
        batches = current.batches
        turn = self._turns.setdefault(os.getpid(), threading.Lock())
        stages = None
        starts = 0
        try:
            for number in batches.numbers:
                counters.begin_wait()
                batch: list[Any] = []  # In a list, so that this frame does not hold it while the caller does.
                with turn:
                    while not batch:
                        if stages is None or stages.closed:
                            stages = self._start(batches, number, counters)
                            starts += 1
                            _notice_refills(starts - 1)
                        batch = _next_unless_closed(stages)
                assert stages is not None
                if number == batches.numbers[-1]:
                    stages.close.now()
                if self.options.transform:
                    counters.before_kernels()
                    began = time.perf_counter()
                    batch = [self.options.transform(batch.pop(), _generator(batches, number, stages.device))]
                    counters.spent("transform", began)
                counters.end_wait(batches.size(number))
                current.hand_over(number)
                yield batch.pop()
                current.require_own_process()
        finally:
            if stages is not None:
                stages.close()

    def close(self) -> None:
        """Stop the threads and free the buffer, from any thread."""
        if latest := self._latest.pop(os.getpid(), None):
            latest[1].close.now()

    @property
    def reads_are_cached(self) -> bool:
        """Whether the cores bound the reads, and no device or server."""
        sources = self.planner.view.sources
        return all(each.storage is None or each.may_be_cached for each in sources)

    def read_threads(self, layout: Layout, workers: int) -> int:
        wanted = self.planner.view.snapshot.concurrency
        if layout.direct and self.reads_are_cached and not self.cluster.remote:
            wanted = _gather_threads(workers)
        elif layout.direct:
            wanted = max(wanted, _THREADS_FOR_SINGLE_WINDOWS)  # A device needs many small reads in flight.
        return max(min(layout.reader_bytes // layout.read_bytes, wanted), 1)

    def _start(self, batches: WorkerBatches, first: int, counters: Counters) -> _Stages:
        memory, previous = self._latest.pop(os.getpid(), (None, None))
        if previous:
            previous.close.now()
        if memory is None or memory.layout != batches.layout:
            memory = None  # The old buffer goes before the new one comes.
            memory = self._allocate(batches.layout, batches.worker.workers)
        counters.restart(memory.route.name, memory.route.clock)
        stages = _Stages(self, memory, batches, first, counters)
        self._latest[os.getpid()] = memory, stages
        return stages

    def _allocate(self, layout: Layout, workers: int) -> _Memory:
        planner = self.planner
        spec = self.spec
        notice_few_lanes(planner, layout)
        threads = self.read_threads(layout, workers)
        ahead = None
        if not layout.slots:
            ahead = LookaheadSizes.of(planner, layout, workers, self.options.device.type == "cuda")
        reader_bytes = layout.reader_bytes
        if ahead:
            label_bytes = ahead.label_bytes
            bundles = ahead.bundle_batches, ahead.bundles + 1
        else:
            bundles = layout.bundle_batches, layout.bundles_ahead + layout.spare_bundle
            label_bytes = 0
            if planner.settings.per_visit:  # It comes back to groups.
                label_bytes = min(reader_bytes // 3, max(reader_bytes - threads * layout.read_bytes, 0))
                reader_bytes -= label_bytes
        with torch.inference_mode(False):  # Other threads could not write to inference tensors.
            route = open_route(planner, spec, layout, self.options, threads, bundles)
        options = ReadOptions(reader_bytes // threads // 2)
        if ahead and layout.direct:
            options = replace(
                options,
                window_bytes=ahead.window_bytes,
                checksum_bytes=ahead.checksum_bytes,
                mapped=ahead.mapped,
            )
        elif (
            layout.slots
        ):  # These orders are chosen to save bytes, so their visits do not read what lies between.
            options = replace(options, request_gap_bytes=0)
        outputs = OutputReader(planner.reader, spec.fetches, spec.cuts(), options, route.buffer is not None)
        resident = ResidentRows(planner, route.buffer, spec.with_times) if layout.resident else None
        return _Memory(
            layout,
            route,
            outputs,
            resident,
            ahead if route.in_background else None,
            label_bytes,
            reader_bytes,
        )


def _next_unless_closed(stages: _Stages) -> list[Any]:
    """Return the next batch in a list, which is empty if another thread has closed the dataset meanwhile."""
    try:
        return [next(stages)]
    except Exception:
        if not stages.closed:
            raise
        return []


def _notice_refills(refills: int) -> None:
    if refills == _REFILLS_BEFORE_NOTICE:
        log.warning(
            "A pass has had to fill its buffer again three times, because another pass over the same dataset, or "
            "close(), took it. The batches are right, but this is slow. Give each pass a dataset of its own."
        )


def _generator(batches: WorkerBatches, number: int, device: torch.device) -> torch.Generator:
    """Return the generator for the transform of one batch. A resumed run gets the same one."""
    words = (
        batches.planner.settings.seed,
        batches.position.epoch,
        batches.worker.rank,
        len(batches.segments) - 1,
    )
    return torch.Generator(device).manual_seed(key_of("transform", *words, number))


def _set_up_thread() -> None:
    adopt_thread()
    single_threaded()


def _gather_threads(workers: int) -> int:
    """Return how many threads should copy windows. A few already copy as fast as memory can."""
    cores = core_count()
    return max(min(cores, max(cores // 2, 2), 8) // workers, 1)
