"""A look at rank 0's first epoch, from its plan and its labels. No feature is read.

*Variety* over n batches: the distinct neighbourhoods in n batches in a row, over the same for a true permutation.

A window's *neighbourhood* is its series and `start // (the rows that it spans)`. Windows that share one are much alike.

A long epoch is only sampled. If a window's neighbourhood comes m times in a run of batches, the mean of
1 / m over a sample of windows is the share of distinct neighbourhoods.
"""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from shardwin.io.storage import ReadCost
from shardwin.io.tasks import Runner
from shardwin.plan.locate import KnownClasses, Locator
from shardwin.plan.orders.base import Order
from shardwin.plan.orders.choice import make_order, segment_for
from shardwin.plan.orders.epoch import Epoch
from shardwin.plan.planner import Planner
from shardwin.util.arithmetic import Ints, offsets

_LEAST_TASK_DRAWS = 256
_TASK_MEMORY = 2**24

BATCHES = (1, 32, 1024)

_SAMPLED_WINDOWS = 2048
_STRETCHES = 4
_SLAB_WINDOWS = 2**18

Choice = Callable[[Ints, Ints], NDArray[np.bool_]]
"""Chooses windows, given their positions and their groups."""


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


def distinct_shares(sample: FirstEpoch) -> NDArray[np.float64]:
    """Return the distinct neighbourhoods in each number of BATCHES, as a share of their windows."""
    size = sample.planner.settings.batch_size
    length = min(size * BATCHES[-1], sample.windows)
    if not length:
        return np.ones(len(BATCHES))
    # Each stretch costs a pass over all groups, and one over its own windows.
    groups = len(sample.epoch.first_draws)
    count = max(min(sample.windows // length, _STRETCHES, 2**22 // max(length, groups)), 1)
    middles = (np.arange(count) + 0.5) * sample.windows / count
    starts = np.maximum(middles - length / 2, 0).astype(np.int64) // size * size
    few = groups <= 2 * _SAMPLED_WINDOWS and length <= 4 * _SLAB_WINDOWS
    step = 1 if few else max(count * length // _SAMPLED_WINDOWS, 1)
    return np.asarray(
        np.mean([_in_stretch(sample, start, length, step) for start in starts.tolist()], axis=0)
    )


def _in_stretch(sample: FirstEpoch, start: int, length: int, step: int) -> list[float]:
    """Every `step`-th window is sampled. Those that may share its neighbourhood are in its own group or a near one."""
    planner = sample.planner
    snapshot = planner.view.snapshot
    span = planner.rule.geometry.x.last + 1
    near = -(-span // sample.census.groups.rows)

    def is_sampled(positions: Ints) -> NDArray[np.bool_]:
        return np.asarray((positions - start) % step == 0)

    sampled_draws = _chosen(sample.order, start, length, lambda positions, _: is_sampled(positions))[1]
    own = np.unique(np.searchsorted(sample.epoch.first_draws, sampled_draws, "right") - 1)
    around = np.unique(own[:, None] + np.arange(-near, near + 1))
    positions, draws = _chosen(sample.order, start, length, lambda _, groups: np.isin(groups, around))

    rows = sample.starts(draws)[0]
    first_rows = (
        rows - (rows - snapshot.series_starts[snapshot.series_at(rows + planner.rule.geometry.anchor)]) % span
    )
    neighbourhoods = np.unique(first_rows, return_inverse=True)[1]
    shares = []
    for batches in BATCHES:
        run = min(batches * planner.settings.batch_size, length)
        runs = (positions - start) // run
        _, which, repeats = np.unique(
            neighbourhoods * BATCHES[-1] + runs, return_inverse=True, return_counts=True
        )
        in_whole_run = runs < length // run
        shares.append(float(np.mean(1 / repeats[which[is_sampled(positions) & in_whole_run]])))
    return shares


def _chosen(order: Order, start: int, length: int, choose: Choice) -> tuple[Ints, Ints]:
    """Return the positions and the draws of the chosen windows of a stretch."""
    found = []
    for positions, numbers, turns in _slabs(order, start, start + length):
        first = int(numbers.min())
        visits = order.visits(first, int(numbers.max()) + 1 - first)
        chosen = choose(positions, visits.groups[numbers - first])
        needed, which = np.unique(numbers[chosen] - first, return_inverse=True)
        draws = visits.draws_of(needed)[offsets(visits.sizes[needed])[which] + turns[chosen]]
        found.append(np.stack([positions[chosen], draws]))
    positions, draws = np.hstack(found)
    return positions, draws


def _slabs(order: Order, start: int, stop: int) -> Iterator[tuple[Ints, Ints, Ints]]:
    """Positions, with the visit and the turn of the window at each."""
    while start < stop:
        numbers, turns = (
            some[: stop - start] for some in order.windows(start, min(stop - start, _SLAB_WINDOWS))
        )
        yield start + np.arange(len(numbers)), numbers, turns
        start += len(numbers)
