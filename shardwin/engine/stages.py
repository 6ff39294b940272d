"""The running stages of one pass, and the only place that wires them and their threads.

    order or sampler -> locate -> read -> (buffer -> gather) -> transfer

docs/architecture.md follows one batch through them.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import chain, repeat, starmap
from typing import Any

from shardwin.engine.buffer import UnbufferedRows
from shardwin.engine.counters import Counters
from shardwin.engine.feed import Feed, Reader, Windows
from shardwin.engine.gather import Gatherer, Helpers
from shardwin.engine.gpu_buffer import DeviceBuffer
from shardwin.engine.host import as_array, single_threaded
from shardwin.engine.lookahead import Lookahead, LookaheadSizes, StoredWindows, WindowSource
from shardwin.engine.outputs import OutputSpec
from shardwin.engine.resident import ResidentFeed, ResidentRows, ResidentWindows
from shardwin.engine.rolling import RollingFeed
from shardwin.engine.routes import Route
from shardwin.engine.tasks import OutputReader
from shardwin.io.client import Cluster
from shardwin.plan.locate import KnownClasses, Locator
from shardwin.plan.memory import Layout
from shardwin.plan.orders.base import Order, SingleDraws
from shardwin.plan.planner import Planner
from shardwin.store.schema import TIME
from shardwin.training.batches import Bundle, WorkerBatches
from shardwin.util.threads import Background, Closer, ThreadPool, adopt_thread, core_count


@dataclass
class KeptMemory:
    """What is kept from pass to pass. `ahead` is None where the buffer rolls, or is on a GPU.

    The classes of groups that have been read may take `label_bytes`, and the read tasks share `reader_bytes`. Up to
    `read_threads` of those run at once. Reads that are `cached` wait for no device.
    """

    planner: Planner
    spec: OutputSpec
    layout: Layout
    route: Route
    outputs: OutputReader
    resident: ResidentRows | None
    ahead: LookaheadSizes | None
    label_bytes: int
    reader_bytes: int
    read_threads: int
    cached: bool
    known: KnownClasses | None = None


class Stages:
    """The running stages of one pass, from its batch number `first` on. They own `memory` until `close`."""

    def __init__(
        self, cluster: Cluster, memory: KeptMemory, batches: WorkerBatches, first: int, counters: Counters
    ) -> None:
        self._cluster = cluster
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
        layout = self._memory.layout
        route = self._memory.route
        stack.callback(route.settle)
        # A cluster's tasks cost milliseconds each, so more of them in flight must not make them small.
        most = layout.reader_bytes // max(layout.read_bytes, 2**24)
        runner = stack.enter_context(self._cluster.runner(self._memory.read_threads, most))
        cached = self._memory.cached and not runner.remote
        reader = Reader(runner, self._memory.outputs, self._counters, self._memory.reader_bytes, cached)
        if not route.in_background:
            return self._bundles(reader, None, 1)
        count = gather_threads(self._batches.worker.workers)
        pool = stack.enter_context(ThreadPool(count, "shardwin-gather", _set_up_thread))
        sizes = self._memory.ahead
        if (
            sizes
            and sizes.bundles > 3
            and route.name in ("host", "copies")
            and not self._memory.spec.needs_finishing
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
        spec = self._memory.spec
        memory = self._memory
        layout = memory.layout
        route = memory.route
        route.prepare()
        planner = self._memory.planner.in_epoch(self._batches.position.epoch, reader.runner)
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
        if bundle.resets is not None and self._memory.spec.info:
            finished["reset"] = bundle.resets
        sent = route.send(finished, bundle.cuts)
        self._counters.spent("transfer" if route.name == "batches" else "gather", began)
        return sent

    def _let_go(self) -> None:
        """Drop the buffer, which a pass that was left half-way would otherwise keep alive through its stages."""
        self._ready = chain()
        del self._memory


def _set_up_thread() -> None:
    adopt_thread()
    single_threaded()


def gather_threads(workers: int) -> int:
    """Return how many threads should copy windows. A few already copy as fast as memory can."""
    cores = core_count()
    return max(min(cores, max(cores // 2, 2), 8) // workers, 1)
