"""Counting each group's windows by class: from the index where that tells, and by a scan where not."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from shardwin.arithmetic import Ints, offsets, sums_by
from shardwin.corpus.corpus import View
from shardwin.errors import ShardwinError
from shardwin.select.anchors import Anchors
from shardwin.select.classify import TaskGroups, classify, count_windows, first_nonfinite
from shardwin.select.groups import MIXED, NO_LABEL, NONFINITE, Cells, Groups
from shardwin.select.rule import WindowRule
from shardwin.store.shards import ReadCost
from shardwin.tasks.runner import Runner

_ANCHORS_PER_SCAN = (2**13, 2**16)
_SCAN_BYTES_PER_ROW = 192


class Census:
    """`cells` counts the usable windows; `nonfinite` and `unlabeled` are the whole windows that are not.

    Its scans keep within `memory`.
    """

    def __init__(
        self, view: View, rule: WindowRule, anchors: Anchors, group_chunks: int, runner: Runner, memory: int
    ) -> None:
        self._memory = memory
        self.view = view
        self.rule = rule
        self.anchors = anchors
        self.groups = Groups(view.snapshot.part_starts, rule.schema.chunk_rows, group_chunks)
        found = self._count(anchors, runner, at_anchor=False)
        spoilt = found.take(found.classes < NO_LABEL)
        self.cells = found if found.classes.min(initial=0) >= 0 else found.take(found.classes >= 0)
        self.nonfinite = sums_by(spoilt.classes - NONFINITE, spoilt.counts, rule.classes)
        self.unlabeled = int(found.counts[found.classes == NO_LABEL].sum())
        # From here on a group whose windows all have one class needs no labels read.
        labelled = found
        if len(spoilt.groups):
            labelled = Cells.tally(
                found.groups, found.classes - NONFINITE * (found.classes < NO_LABEL), found.counts
            )
        self._only = _only_class(labelled, len(self.groups))
        self._suspect = np.zeros(len(self.groups), bool)
        self._suspect[spoilt.groups] = True
        if rule.window.nan == "error" and len(spoilt.groups):
            raise self._nonfinite_error(spoilt.groups[:1])

    def task_groups(self, groups: Ints) -> TaskGroups:
        return self._task_groups(groups, self.anchors, self._only, self._suspect)

    def end_anchors(self, groups: Ints) -> tuple[Ints, Ints]:
        """The corpus rows of the first and the last anchor of each group."""
        before = self.anchors.before(self.groups.bounds[groups])
        after = self.anchors.before(self.groups.bounds[groups + 1])
        return self.anchors.rows(before), self.anchors.rows(after - 1)

    def anchor_runs(self, groups: Ints) -> Ints:
        """How many runs of anchors begin in each group, after an edge or a gap."""
        bounds = self.groups.bounds
        firsts = self.anchors.firsts
        return np.searchsorted(firsts, bounds[groups + 1]) - np.searchsorted(firsts, bounds[groups])

    def lost(self, anchors: Anchors, runner: Runner) -> Ints:
        """Windows that would be at `anchors`, by the class of that row."""
        if not anchors.total:
            return np.zeros(self.rule.classes, np.int64)
        cells = self._count(anchors, runner, at_anchor=True)
        return cells.take(cells.classes >= 0).by_class(self.rule.classes)

    def slabs(self, groups: Ints, anchors: int) -> Iterator[Ints]:
        """`groups` in runs that have about `anchors` anchors, and a bounded number of rows."""
        weight = max(self.groups.rows // self.anchors.stride, 64)
        step = max(anchors // weight, 1)
        return (groups[first : first + step] for first in range(0, len(groups), step))

    def _count(self, anchors: Anchors, runner: Runner, at_anchor: bool) -> Cells:
        bounds = self.groups.bounds
        rows = self._rows_by_class()
        sizes = np.diff(anchors.before(bounds))
        only = _only_class(rows, len(self.groups))
        suspect = np.zeros(len(sizes), bool) if at_anchor else self._near_nonfinite()
        indexed = (sizes == np.diff(bounds)) & ~suspect
        if self.rule.at in ("max", "majority") and not at_anchor:
            stretch = offsets(only[1:] != only[:-1])
            earliest = self.groups.holding(np.maximum(bounds[:-1] - self.rule.geometry.x.last, 0))
            only[stretch[earliest] != stretch] = MIXED
            indexed[:] = False
        plain = (only != MIXED) & ~suspect & ~indexed
        tables = [rows.take(indexed[rows.groups]), Cells(np.flatnonzero(plain), only[plain], sizes[plain])]
        del rows

        def scan(groups: Ints) -> Cells:
            task_groups = self._task_groups(groups, anchors, only, suspect)
            return runner.run("shardwin-scan", count_windows, self.rule, task_groups, groups, at_anchor)

        unknown = np.flatnonzero(~indexed & ~plain & (sizes > 0))
        rows_at_once = self._memory // _SCAN_BYTES_PER_ROW
        reach = self.rule.geometry.reach
        # Each scan reads a window's reach beyond its anchors, so with long windows it takes more of them.
        size = max(int(np.clip(rows_at_once // runner.threads, *_ANCHORS_PER_SCAN)), reach // anchors.stride)
        at_once = max(min(rows_at_once // (size + reach), 2 * runner.threads), 1)
        tables += runner.spawn_each(scan, self.slabs(unknown, size), at_once)
        return Cells.merge(tables)

    def _rows_by_class(self) -> Cells:
        """The label index, summed by group."""
        groups = self.groups
        labels = self.rule.labels
        everyone = np.arange(len(groups))
        rest = np.diff(groups.bounds)
        if labels is None:
            return Cells(everyone, np.zeros_like(everyone), rest)
        tables = []
        backgrounds = []
        for first, summary in zip(groups.firsts.tolist(), self.view.snapshot.summaries, strict=False):
            index = summary.labels[labels.name]
            backgrounds.append(index.background)
            if len(index.entries):
                chunks, classes, counts = index.entries.T
                tables.append(Cells.tally(np.int64(first) + chunks // groups.chunks, classes, counts))
                np.subtract.at(rest, tables[-1].groups, tables[-1].counts)
        tables.append(Cells(everyone, np.repeat(backgrounds, np.diff(groups.firsts)), rest))
        return Cells.merge(tables)

    def _near_nonfinite(self) -> NDArray[np.bool_]:
        """The groups whose windows may meet a chunk with a value that is not finite."""
        groups = self.groups
        snapshot = self.view.snapshot
        geometry = self.rule.geometry
        columns = [column for check in self.rule.checks for column in check.columns]
        marks = np.zeros(len(groups) + 1, np.int64)
        for part, _, _ in self.view.spans.by_part(snapshot) if columns else ():
            summary = snapshot.summaries[part]
            rows = snapshot.parts[part].rows
            if len(summary.nonfinite_chunks) and not summary.finite_columns[columns].all():
                starts = summary.nonfinite_chunks * groups.chunk_rows
                first = np.maximum(starts - geometry.after, 0)
                last = np.minimum(starts + groups.chunk_rows + geometry.anchor, rows) - 1
                np.add.at(marks, groups.firsts[part] + first // groups.rows, 1)
                np.add.at(marks, groups.firsts[part] + last // groups.rows + 1, -1)
        return marks.cumsum()[:-1] > 0

    def _task_groups(
        self, groups: Ints, anchors: Anchors, only: Ints, suspect: NDArray[np.bool_]
    ) -> TaskGroups:
        snapshot = self.view.snapshot
        bounds = self.groups.bounds
        numbers = self.groups.part_of(groups)
        parts = [snapshot.parts[part] for part in numbers.tolist()]
        inside = anchors.within(bounds[groups], bounds[groups + 1], self.groups.rows)
        origins = snapshot.part_starts[numbers]
        return TaskGroups(parts, origins, bounds[groups], only[groups], suspect[groups], inside)

    def _nonfinite_error(self, group: Ints) -> ShardwinError:
        rule = self.rule
        snapshot = self.view.snapshot
        task_groups = self.task_groups(group)
        class_runs = classify(rule, task_groups, ReadCost())
        origin = int(task_groups.origins[0])
        start = (
            int(task_groups.anchors.rows(class_runs.begins[class_runs.classes < NO_LABEL])[0])
            - rule.geometry.anchor
        )
        row, column = first_nonfinite(rule, task_groups.parts[0], start - origin)
        series = int(snapshot.series_at(start))
        name = (*rule.schema.columns, *rule.schema.targets)[column]
        return ShardwinError(
            f"{self.nonfinite.sum():,} windows hold a NaN or an infinity. One is in series "
            f"{snapshot.series_names[series]!r}, row {origin + row - snapshot.series_starts[series]}, column "
            f"{name!r}.{snapshot.advice_on(name)} Choose what should happen: "
            'Window(length, nan="drop"), nan="mask" or nan="keep".'
        )


def _only_class(cells: Cells, groups: int) -> Ints:
    only = np.full(groups, MIXED)
    only[cells.groups] = cells.classes
    only[cells.groups[1:][cells.groups[1:] == cells.groups[:-1]]] = MIXED
    return only
