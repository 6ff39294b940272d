"""One running pass: reads, gathers and copies, with the threads that do them."""

import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch

from shardwin.background import Background, single_threaded
from shardwin.batch.batches import assemble
from shardwin.batch.gather import Cutter, Helpers
from shardwin.batch.memory import separate
from shardwin.batch.outputs import Recipe
from shardwin.metrics.counters import Counters
from shardwin.order.batches import Course
from shardwin.read.reader import Feed, Reader
from shardwin.read.resident import ResidentFeed
from shardwin.read.rolling import RollingFeed
from shardwin.route import Route
from shardwin.tasks.cluster import Cluster
from shardwin.threads import Closer, adopt_thread


class Pipeline:
    """The batches of `course` from its own number `first` on; `single` ones have no batch axis."""

    def __init__(
        self,
        course: Course,
        first: int,
        recipe: Recipe,
        route: Route,
        cluster: Cluster,
        counters: Counters,
        single: bool,
    ) -> None:
        self._course, self._first, self._recipe, self._route = course, first, recipe, route
        self._counters, self._single, self._moved = counters, single, route.bytes_transferred
        self._threads = ExitStack()
        self.close = Closer(self._threads.close)
        self.closed = False
        self._threads.callback(self._let_go)
        try:
            self._batches: Iterator[Any] = self._start(cluster)
        except BaseException:
            self.close()
            raise

    def __next__(self) -> Any:
        batch = next(self._batches)
        moved, self._moved = self._moved, self._route.bytes_transferred
        self._counters.bytes_transferred += self._moved - moved
        return batch

    def _let_go(self) -> None:
        """A pass that was left half-way still holds its pipeline, and must not hold the buffer with it."""
        self.closed, self._batches = True, iter(())
        del self._route

    def _start(self, cluster: Cluster) -> Iterator[Any]:
        route, threads = self._route, self._threads
        if route.gpu_buffer:
            threads.callback(route.gpu_buffer.settle)
        runner = threads.enter_context(cluster.runner(route.threads, route.cluster_threads))
        thread_bytes = route.budget.reader_bytes // runner.threads
        self._reader = Reader(runner, self._recipe.request, self._counters, thread_bytes, cluster.remote)
        if route.gpu_buffer:
            return self._cut_on_gpu()
        helpers = _gather_threads(self._course.seat.workers) - 1
        pool = threads.enter_context(ThreadPoolExecutor(max(helpers, 1), "shardwin-gather", _set_up_helper))
        bundles = self._cut_on_host(self._cutter(Helpers(pool, helpers, lambda: background.empty())))
        background: Background[Any] = Background(
            bundles, route.budget.ahead, "shardwin-cut", self._set_up_cutter
        )
        threads.callback(background.start().close)
        threads.callback(runner.close)  # First of all, so that the cutting thread stops waiting for reads.
        if route.courier:
            return chain.from_iterable(map(self._unbundle_sent, background))
        return _drained(background)

    def _cutter(self, helpers: Helpers | None = None) -> Cutter:
        route = self._route
        return Cutter(self._course.planner, self._recipe, route.rows, route.workshop, self._counters, helpers)

    def _feed(self) -> Feed:
        course, route, reader = self._course, self._route, self._reader
        census, plan = course.plan(reader.runner)
        if route.residence:
            return ResidentFeed(
                route.residence, census, plan, course.shares, course.seat.rank, route.budget, reader
            )
        assert route.buffer is not None
        schedule = plan.schedule(course.leg, course.seat.rank, course.stream)
        position = course.span(course.batches[self._first])[0]
        return RollingFeed(
            census, plan, schedule, position, course.planner.demand, route.budget, route.buffer, reader
        )

    def _set_up_cutter(self) -> None:
        single_threaded()
        if self._route.courier:
            self._route.courier.adopt()

    def _cut_on_host(self, cutter: Cutter) -> Iterator[Any]:
        feed, courier = self._feed(), self._route.courier
        for spans, cuts in self._course.bundles(self._first, self._route.budget.bundle_batches):
            lots = chain.from_iterable(feed.picks(*span) for span in spans)
            # No name here may hold a bundle, or its memory could not be recycled while this frame waits.
            yield (self._send if courier else self._unbundle)(cutter.cut(lots, cuts[-1]), cuts)

    def _unbundle(self, cut: dict[str, Any], cuts: list[int]) -> list[Any]:
        columns = [separate(whole, None if self._single else cuts) for whole in cut.values()]
        return [assemble(dict(zip(cut, tensors, strict=True))) for tensors in zip(*columns, strict=True)]

    def _send(self, cut: dict[str, Any], cuts: list[int]) -> tuple[Any, list[int]]:
        assert self._route.courier is not None
        began = time.perf_counter()
        sent = self._route.courier.send(
            {name: torch.as_tensor(whole, device="cpu") for name, whole in cut.items()}, ours=True
        )
        self._counters.spent("transfer", began)
        return sent, cuts

    def _unbundle_sent(self, item: tuple[Any, list[int]]) -> Iterator[Any]:
        """Each batch is received on the stream that is current when it is taken."""
        assert self._route.courier is not None
        sent, cuts = item
        for begin, end in pairwise(cuts):
            which = begin if self._single else slice(begin, end)
            yield assemble({name: whole[which] for name, whole in self._route.courier.receive(sent).items()})

    def _cut_on_gpu(self) -> Iterator[Any]:
        """In the caller's thread: it only queues work, on the caller's stream."""
        buffer = self._route.gpu_buffer
        assert buffer is not None
        buffer.follow()
        feed, cutter = self._feed(), self._cutter()
        for (span,), cuts in self._course.bundles(self._first, 1):
            buffer.follow()
            yield self._finish_on_gpu(cutter.cut(feed.picks(*span), cuts[-1]))

    def _finish_on_gpu(self, cut: dict[str, Any]) -> Any:
        assert self._route.gpu_buffer is not None
        upload = self._route.gpu_buffer.upload
        tensors = {
            name: upload(value) if isinstance(value, np.ndarray) else value for name, value in cut.items()
        }
        return assemble({name: tensor[0] for name, tensor in tensors.items()} if self._single else tensors)


def _drained(bundles: Iterator[list[Any]]) -> Iterator[Any]:
    """The items of each list, none of which is held once it has been handed over."""
    for bundle in bundles:
        bundle.reverse()
        while bundle:
            yield bundle.pop()


def _set_up_helper() -> None:
    adopt_thread()
    single_threaded()


def _gather_threads(workers: int) -> int:
    """A few threads already copy as fast as memory can."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(min(cores, max(cores // 2, 2), 8) // workers, 1)
