"""A dataset's windows on one version of its store, and the memory and the threads that serve them."""

import os
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from shardwin.arithmetic import key_of
from shardwin.batch.outputs import Recipe
from shardwin.corpus.corpus import View
from shardwin.device import cuda
from shardwin.errors import ShardwinError
from shardwin.metrics.counters import Counters
from shardwin.order.batches import Course
from shardwin.pipeline import Pipeline
from shardwin.planner import Planner, Settings
from shardwin.resume.state import identity
from shardwin.route import Route
from shardwin.tasks.cluster import Cluster


@dataclass(frozen=True)
class Delivery:
    """The arguments that decide what a batch looks like and where it is made, but not the order."""

    device: torch.device
    buffer: str
    dtype: torch.dtype
    normalize: Any
    transform: Callable[[Any, torch.Generator], Any] | None
    info: bool
    single: bool
    cluster: Cluster


class Engine:
    """One pipeline runs at a time, which keeps it within `memory`.

    A pass that finds its pipeline stopped, by `close` or by a later pass, starts another where it was.
    """

    def __init__(self, view: View, settings: Settings, delivery: Delivery) -> None:
        self._delivery = delivery
        with delivery.cluster.runner(view.snapshot.concurrency) as runner:
            self.planner = Planner(view, settings, runner)
        self.recipe = Recipe(view, self.planner.rule, delivery.dtype, delivery.normalize, delivery.info)
        self._live: tuple[int, Route, Pipeline | None] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_live": None}

    @cached_property
    def identity(self) -> dict[str, Any]:
        return identity(self.planner)

    def at_version(self, version: int | None) -> "Engine":
        """This engine, or one that makes the same view on an earlier version of the store."""
        view = self.planner.view
        if version is None or view.snapshot.version in (None, version):
            return self
        try:
            return Engine(view.at_version(version), self.planner.settings, self._delivery)
        except ShardwinError as error:
            raise ShardwinError(f"The state is of version {version} of a store, and here: {error}") from error

    def run(self, course: Course, counters: Counters, handing: Callable[[int], None]) -> Generator[Any]:
        """The batches of `course`. `handing` is told each batch's number just before it is yielded."""
        cuda.refuse_worker(self._delivery.device)
        pipeline = None
        try:
            for place, number in enumerate(course.batches):
                counters.begin_wait()
                if pipeline is None or pipeline.closed:
                    pipeline = self._start(course, place, counters)
                # In a list, so that this frame does not hold the batch while the caller does.
                batch = [next(pipeline)]
                if number == course.batches[-1]:
                    pipeline.close.now()
                if self._delivery.transform:
                    began = time.perf_counter()
                    batch = [self._delivery.transform(batch.pop(), self._generator(course, number))]
                    counters.spent("transform", began)
                counters.end_wait(course.size(number))
                handing(number)
                yield batch.pop()
        finally:
            if pipeline is not None:
                pipeline.close()

    def close(self) -> None:
        self._stop()
        self._live = None

    def _start(self, course: Course, first: int, counters: Counters) -> Pipeline:
        delivery, route = self._delivery, self._stop()
        if route is None or route.budget != course.budget:
            route = self._live = None  # The old buffer goes before the new one comes.
            with torch.inference_mode(False):  # Other threads could not write to inference tensors.
                route = Route(self.planner, self.recipe, course.budget, delivery.device, delivery.buffer)
        self._live = os.getpid(), route, None
        counters.route = "rows" if route.gpu_buffer else "batches" if route.courier else "host"
        counters.drop_cuts()
        pipeline = Pipeline(course, first, self.recipe, route, delivery.cluster, counters, delivery.single)
        self._live = os.getpid(), route, pipeline
        return pipeline

    def _stop(self) -> Route | None:
        """End this process's pipeline, and return its route. What a fork has copied is not ours."""
        if self._live is None or self._live[0] != os.getpid():
            return None
        _, route, pipeline = self._live
        if pipeline is not None:
            pipeline.close.now()
        return route

    def _generator(self, course: Course, batch: int) -> torch.Generator:
        assert self._live is not None
        gpu = self._live[1].gpu
        device = gpu.device if gpu else self._delivery.device
        words = self.planner.settings.seed, course.cursor.epoch, course.seat.rank, len(course.earlier), batch
        return torch.Generator(device).manual_seed(key_of("transform", *words))
