"""A look at rank 0's first epoch, from its plan and its labels. No feature is read."""

from copy import copy
from dataclasses import replace
from functools import cached_property

import numpy as np

from shardwin.arithmetic import Ints
from shardwin.order.base import Order
from shardwin.order.choice import make_order, segment_for
from shardwin.order.epoch import Epoch
from shardwin.planner import Planner
from shardwin.select.locate import KnownClasses, Locator
from shardwin.store.shards import ReadCost
from shardwin.tasks.runner import Runner

_LEAST_TASK_DRAWS = 256
_TASK_MEMORY = 2**24


class FirstEpoch:
    """The rank gets `windows` windows."""

    def __init__(self, planner: Planner, ranks: int) -> None:
        self.planner = planner
        self.ranks = ranks
        self.shuffle = planner.fitted_shuffle()
        self.layout = planner.layout()
        with Runner(planner.view.snapshot.concurrency) as runner:
            self.census = planner.census_with(self.layout.group_chunks, runner)
        self.epoch = planner.epoch(0, self.census, self.shuffle)
        self.windows = planner.shares(ranks).rank_windows(0)
        self._segment = segment_for(planner.settings, self.shuffle, self.layout, ranks, 1)
        self.is_permutation = self._segment.order in ("permutation", "global")

    @cached_property
    def order(self) -> Order:
        return make_order(self.epoch, [self._segment], 0, 0, 0)

    def permuted(self) -> "FirstEpoch":
        """Return the same windows in a true permutation."""
        other = copy(self)
        other.epoch = Epoch(self.epoch.thinning, self.census.groups, key=0)
        other.order = make_order(other.epoch, [replace(self._segment, order="global")], 0, 0, 0)
        return other

    def draws(self, start: int, count: int) -> Ints:
        """Return exactly `count` draws from the position `start` on."""
        found = []
        while count:
            found.append(self.order.draws(start, count)[:count])
            start += len(found[-1])
            count -= len(found[-1])
        return np.concatenate(found)

    def starts(self, draws: Ints) -> tuple[Ints, int]:
        """Return the corpus row at which the window of each draw begins, and the bytes of labels that were read."""
        starts, _, read = self.find(draws)
        return starts, read

    def find(self, draws: Ints) -> tuple[Ints, Ints, int]:
        """Return the start row and the class of each draw's window, and the bytes of labels that were read."""
        distinct, indexes = np.unique(draws, return_inverse=True)
        locator = Locator(
            KnownClasses(self.census, 0), self.epoch.thinning, self.epoch.first_draws, _TASK_MEMORY
        )
        with Runner(self.planner.view.snapshot.concurrency) as runner:
            tasks = np.array_split(distinct, min(runner.threads, len(distinct) // _LEAST_TASK_DRAWS + 1))
            costs = [ReadCost() for _ in tasks]
            futures = [
                runner.submit("shardwin-scan", locator.find_rising, *each)
                for each in zip(tasks, costs, strict=True)
            ]
            starts, classes = np.hstack([future.result() for future in futures])[:, indexes]
        return starts, classes, sum(cost.bytes for cost in costs)
