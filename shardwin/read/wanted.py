"""From the numbers of some draws to their windows, through the labels of their groups."""

from dataclasses import dataclass

import numpy as np

from shardwin.arithmetic import Ints, offsets
from shardwin.order.epoch import Epoch
from shardwin.select.census import Census
from shardwin.select.classify import TaskGroups, classify_in_turns
from shardwin.select.finder import DrawFinder
from shardwin.select.known_runs import KnownRuns
from shardwin.select.rule import WindowRule
from shardwin.store.shards import ReadCost

BYTES_PER_ITEM = 96
"""What a task needs for each draw that it works out, and each chunk and run of its groups."""

_BYTES_PER_GROUP = 2**12
_SHARE_FOR_CLASS_RUNS = 0.25


@dataclass(frozen=True)
class WantedDraws:
    """`sizes` draws of each of `groups`, at `places` among all the draws of those. It travels with a task.

    The draws of group i begin at place `firsts[i]`. The task may hold about `most_runs` runs of one class.
    """

    groups: TaskGroups
    sizes: Ints
    finder: DrawFinder
    places: Ints
    firsts: Ints
    most_runs: float

    def find(self, rule: WindowRule, cost: ReadCost, known: KnownRuns) -> tuple[Ints, Ints]:
        """Each draw's anchor, as a corpus row, and its class."""
        anchors = np.empty_like(self.places)
        classes = np.empty_like(self.places)
        bounds = offsets(self.sizes)
        for groups, class_runs in classify_in_turns(rule, self.groups, cost, self.most_runs, known):
            own = slice(bounds[groups.start], bounds[groups.stop])
            finder = self.finder if len(groups) == len(self.sizes) else self.finder.among(groups)
            places = self.places[own] - self.firsts[groups.start]
            anchors[own] = finder.find(self.groups.anchors, class_runs, rule.schema.chunk_rows, places)
            classes[own] = class_runs.at(anchors[own])
        return self.groups.anchors.rows(anchors), classes


def wanted_draws(
    census: Census, epoch: Epoch, draws: Ints, memory: int, visits: tuple[Ints, Ints] | None = None
) -> WantedDraws:
    """For a task that may use `memory`. `visits` has the group of each run of `draws`, and its length.

    Without `visits` the draws must rise.
    """
    in_epoch = epoch.first_draws
    groups, sizes = visits or np.unique(np.searchsorted(in_epoch, draws, "right") - 1, return_counts=True)
    firsts = offsets(in_epoch[groups + 1] - in_epoch[groups])[:-1]
    places = draws + np.repeat(firsts - in_epoch[groups], sizes)
    most_runs = max(memory * _SHARE_FOR_CLASS_RUNS / BYTES_PER_ITEM, 1)
    return WantedDraws(
        census.task_groups(groups), sizes, epoch.thinning.finder(groups), places, firsts, most_runs
    )


def task_memory(census: Census, epoch: Epoch, groups: Ints, sizes: Ints) -> Ints:
    """The bytes that a task needs to find `sizes` draws in each of `groups`, with the share of the class runs."""
    items = sizes
    if epoch.thinning.in_time_order:  # It lists the draws of each chunk that holds one.
        draws = epoch.first_draws[groups + 1] - epoch.first_draws[groups]
        listed = np.minimum(draws, np.minimum(sizes, census.groups.chunks) * census.groups.chunk_rows)
        items = np.maximum(listed, sizes)
    needed = (items + census.groups.chunks + census.anchor_runs(groups)) * BYTES_PER_ITEM + _BYTES_PER_GROUP
    return np.asarray(needed / (1 - _SHARE_FOR_CLASS_RUNS), np.int64)
