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
from shardwin.read.wanted import wanted_draws
from shardwin.select.known_runs import KnownRuns
from shardwin.store.shards import ReadCost
from shardwin.tasks.runner import Runner

_GROUPS_PER_TASK = 64
_TASK_MEMORY = 2**25


class FirstEpoch:
    """The rank gets `windows` windows."""

    def __init__(self, planner: Planner, ranks: int) -> None:
        self.planner = planner
        self.ranks = ranks
        self.layout = planner.layout()
        self.epoch = planner.epoch(0, planner.census)
        self.windows = planner.shares(ranks).rank_windows(0)
        self._segment = segment_for(planner.settings, self.layout, ranks, 1)
        self.is_permutation = self._segment.order in ("permutation", "global")

    @cached_property
    def order(self) -> Order:
        return make_order(self.epoch, [self._segment], 0, 0, 0)

    def permuted(self) -> "FirstEpoch":
        """The same windows in a true permutation."""
        other = copy(self)
        other.epoch = Epoch(self.epoch.thinning, self.planner.census.groups, key=0)
        other.order = make_order(other.epoch, [replace(self._segment, order="global")], 0, 0, 0)
        return other

    def draws(self, start: int, count: int) -> Ints:
        """Exactly `count`, from the position `start` on."""
        found = []
        while count:
            found.append(self.order.draws(start, count)[:count])
            start += len(found[-1])
            count -= len(found[-1])
        return np.concatenate(found)

    def starts(self, draws: Ints) -> tuple[Ints, int]:
        """The corpus row at which the window of each draw begins, and the bytes of labels that were read."""
        starts, _, read = self.find(draws)
        return starts, read

    def find(self, draws: Ints) -> tuple[Ints, Ints, int]:
        """As `starts`, with each window's class after its start."""
        planner = self.planner
        distinct, places = np.unique(draws, return_inverse=True)
        groups = np.searchsorted(self.epoch.first_draws, distinct, "right") - 1
        heads = np.flatnonzero(np.diff(groups, prepend=-1))
        tasks = np.split(distinct, heads[_GROUPS_PER_TASK::_GROUPS_PER_TASK])
        with Runner(planner.view.snapshot.concurrency) as runner:
            futures = [runner.submit("shardwin-scan", self._find, some) for some in tasks]
            anchors, classes, costs = zip(*(future.result() for future in futures), strict=True)
        starts = np.concatenate(anchors)[places] - planner.rule.geometry.anchor
        return starts, np.concatenate(classes)[places], sum(costs)

    def _find(self, draws: Ints) -> tuple[Ints, Ints, int]:
        cost = ReadCost()
        wanted = wanted_draws(self.planner.census, self.epoch, draws, _TASK_MEMORY)
        return *wanted.find(self.planner.rule, cost, KnownRuns()), cost.bytes
