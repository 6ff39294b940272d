"""A dataset's windows on one version of its store, and the memory that its passes take turns in."""

import logging
import os
import threading
import time
from collections.abc import Generator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from shardwin.corpus.replay import at_version
from shardwin.corpus.view import View
from shardwin.engine import cuda
from shardwin.engine.counters import Counters
from shardwin.engine.lookahead import LookaheadSizes
from shardwin.engine.lookup import WindowReader
from shardwin.engine.outputs import OutputSpec
from shardwin.engine.resident import ResidentRows
from shardwin.engine.routes import open_route
from shardwin.engine.stages import KeptMemory, Stages, gather_threads
from shardwin.engine.tasks import OutputReader
from shardwin.errors import ShardwinError
from shardwin.io.client import Cluster
from shardwin.io.tasks import Runner
from shardwin.plan.memory import Layout
from shardwin.plan.notices import notice_few_lanes
from shardwin.plan.planner import Planner
from shardwin.plan.settings import BatchOptions, Settings
from shardwin.store.read.reading import ReadOptions
from shardwin.training.batches import WorkerBatches, WorkerId, layout_at, windows_left
from shardwin.training.identity import Identity, identity, identity_of_values
from shardwin.training.position import Pass
from shardwin.training.sampled import SampledBatches
from shardwin.training.state import Position
from shardwin.util.arithmetic import key_of

log = logging.getLogger("shardwin")

_REFILLS_BEFORE_NOTICE = 3
_THREADS_FOR_SINGLE_WINDOWS = 16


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
        self._latest: dict[int, tuple[KeptMemory, Stages]] = {}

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
            wanted = gather_threads(workers)
        elif layout.direct:
            wanted = max(wanted, _THREADS_FOR_SINGLE_WINDOWS)  # A device needs many small reads in flight.
        return max(min(layout.reader_bytes // layout.read_bytes, wanted), 1)

    def _start(self, batches: WorkerBatches, first: int, counters: Counters) -> Stages:
        memory, previous = self._latest.pop(os.getpid(), (None, None))
        if previous:
            previous.close.now()
        if memory is None or memory.layout != batches.layout:
            memory = None  # The old buffer goes before the new one comes.
            memory = self._allocate(batches.layout, batches.worker.workers)
        counters.restart(memory.route.name, memory.route.clock)
        stages = Stages(self.cluster, memory, batches, first, counters)
        self._latest[os.getpid()] = memory, stages
        return stages

    def _allocate(self, layout: Layout, workers: int) -> KeptMemory:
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
        return KeptMemory(
            planner,
            spec,
            layout,
            route,
            outputs,
            resident,
            ahead if route.in_background else None,
            label_bytes,
            reader_bytes,
            threads,
            self.reads_are_cached,
        )


def _next_unless_closed(stages: Stages) -> list[Any]:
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
