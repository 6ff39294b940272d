"""The *census*: how many usable windows of each class each group has.

The label index counts rows by chunk and class, which answers for most groups without a read. The labels of the others
are scanned: groups at the edge of a series, near a NaN, or with a label rule that looks at several rows.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from shardwin.corpus.view import View
from shardwin.errors import ShardwinError
from shardwin.io.storage import ReadCost
from shardwin.io.tasks import Runner
from shardwin.plan.anchors import Anchors
from shardwin.plan.classify import Scan, classify, combined, count_windows, first_nonfinite
from shardwin.plan.geometry import Rows
from shardwin.plan.groups import MIXED, NO_LABEL, NONFINITE, Cells, Groups
from shardwin.plan.row_classes import BinClasses, LabelClasses
from shardwin.plan.rule import WindowRule
from shardwin.plan.strata import Strata
from shardwin.store.index import PartIndex
from shardwin.store.read.reading import RowReader
from shardwin.store.read.snapshot import Snapshot
from shardwin.store.schema import MOMENTS, TARGETS
from shardwin.util.arithmetic import Ints, offsets, sums_by

_BLOCKS_PER_READ = 64

_SCAN_ROWS = (2**13, 2**22)
_SCAN_BYTES_PER_ROW = 192
_PLAIN_SCAN_BYTES_PER_ROW = 6


def rows_by_label(snapshot: Snapshot, groups: Groups, labels: LabelClasses) -> Cells:
    """Return the label index, summed by group. Labels with a weight of 0 count as one class."""
    rest = np.diff(groups.bounds)
    tables = []
    backgrounds = []
    for first, summary in zip(groups.firsts.tolist(), snapshot.summaries, strict=False):
        index = summary.labels[labels.name]
        backgrounds.append(index.background)
        if len(index.entries):
            chunks, classes, counts = index.entries.T
            tables.append(Cells.tally(np.int64(first) + chunks // groups.chunks, classes, counts))
            np.subtract.at(rest, tables[-1].groups, tables[-1].counts)
    tables.append(Cells(np.arange(len(groups)), np.repeat(backgrounds, np.diff(groups.firsts)), rest))
    rows = Cells.merge(tables)
    if labels.keeps_unlabeled:
        rows = Cells.tally(rows.groups, labels.of(rows.classes), rows.counts)
    return rows if labels.weight else Cells.tally(rows.groups, np.minimum(rows.classes, 0), rows.counts)


def only_bin(view: View, groups: Groups, bins: BinClasses) -> Ints:
    """Return the bin of all rows of each group, or MIXED.

    A store knows the least and the greatest value of each block.
    """
    snapshot = view.snapshot
    schema = snapshot.schema
    column = bins.column + len(schema.columns) * (bins.field == TARGETS)
    only = np.full(len(groups), MIXED)
    for number, _, _ in view.spans.by_part(snapshot):
        part = snapshot.parts[number]
        if not isinstance(snapshot.summaries[number], PartIndex):
            continue
        rows = np.diff(np.arange(0, part.rows, schema.block_rows), append=part.rows)
        moments = [
            part.read(MOMENTS, first, min(first + _BLOCKS_PER_READ, len(rows)))[:, :, column].copy()
            for first in range(0, len(rows), _BLOCKS_PER_READ)
        ]
        count, _, _, low, high = np.concatenate(moments).T
        by_block = np.where((count == rows) & (bins.of(low) == bins.of(high)), bins.of(low), MIXED)
        starts = np.arange(0, part.rows, groups.rows)
        lasts = np.minimum(starts + groups.rows, part.rows) - 1
        own = slice(groups.firsts[number], groups.firsts[number + 1])
        only[own] = common(by_block, starts // schema.block_rows, lasts // schema.block_rows)
    return only


def only_class(cells: Cells, groups: int) -> Ints:
    """Return the one class of each group, or MIXED."""
    only = np.full(groups, MIXED)
    only[cells.groups] = cells.classes
    only[cells.groups[1:][cells.groups[1:] == cells.groups[:-1]]] = MIXED
    return only


def common(classes: Ints, firsts: Ints, lasts: Ints) -> Ints:
    """Return the one class that all from each first to its last have, or MIXED."""
    stretch = offsets(classes[1:] != classes[:-1])
    return np.where(stretch[firsts] == stretch[lasts], classes[firsts], MIXED)


class Census:
    """The number of windows in each group and class.

    `cells` counts the usable windows; `nonfinite` and `unlabeled` are the whole windows that are not.

    Its scans keep within `memory`.
    """

    def __init__(
        self,
        view: View,
        reader: RowReader,
        rule: WindowRule,
        strata: Strata,
        anchors: Anchors,
        group_chunks: int,
        runner: Runner,
        memory: int,
    ) -> None:
        self._memory = memory
        self.view = view
        self.reader = reader
        self.rule = rule
        self.strata = strata
        self.anchors = anchors
        self.groups = Groups(view.snapshot.part_starts, rule.schema.chunk_rows, group_chunks)
        self._near = self._near_nonfinite()
        found = self._count(anchors, runner, at_anchor=False)
        spoilt = found.take(found.classes < NO_LABEL)
        self.cells = found if found.classes.min(initial=0) >= 0 else found.take(found.classes >= 0)
        self.nonfinite = sums_by(spoilt.classes - NONFINITE, spoilt.counts, len(strata))
        self.unlabeled = int(found.counts[found.classes == NO_LABEL].sum())
        # From here on a group whose windows all have one class needs no labels read.
        by_rows = found
        if len(spoilt.groups) or strata.of_series is not None:
            classes = found.classes - NONFINITE * (found.classes < NO_LABEL)
            classes = np.where(classes < 0, classes, classes % strata.row_classes)
            by_rows = Cells.tally(found.groups, classes, found.counts)
        self._only = only_class(by_rows, len(self.groups))
        self._suspect = np.zeros(len(self.groups), bool)
        self._suspect[spoilt.groups] = True
        if rule.window.nan == "error" and len(spoilt.groups):
            raise self._nonfinite_error(spoilt.groups[:1])

    def scan(self, groups: Ints) -> Scan:
        """Return what classifies the windows of some rising groups."""
        return self._scan(groups, self.anchors, self._only, self._suspect)

    def scan_of(self, anchors: Anchors) -> Scan:
        """Return what classifies the windows at single anchors, which need not be among those that were counted."""
        only = np.broadcast_to(MIXED if self.rule.row_classes else 0, len(self.groups))
        return self._scan(np.unique(self.groups.holding(anchors.firsts)), anchors, only, self._near)

    @cached_property
    def most_packed_bytes(self) -> int:
        """A bound on the memory that the classes of all groups take as runs, or as a byte for each anchor."""
        anchors = np.diff(self.anchors.before(self.groups.bounds))
        largest = np.zeros_like(anchors)
        np.maximum.at(largest, self.cells.groups, self.cells.counts)
        mixed = (largest > 0) & (largest < anchors)
        # Each window outside its group's largest class begins at most two runs.
        as_runs = 16 * (anchors - largest)[mixed]
        return int(
            np.minimum(as_runs, anchors[mixed] * (1 if len(self.strata) < 255 else 8)).sum()
            + 12 * mixed.sum()
        )

    def end_anchors(self, groups: Ints) -> tuple[Ints, Ints]:
        """Return the corpus rows of the first and the last anchor of each group."""
        before = self.anchors.before(self.groups.bounds[groups])
        after = self.anchors.before(self.groups.bounds[groups + 1])
        return self.anchors.rows(before), self.anchors.rows(after - 1)

    def lost(self, anchors: Anchors, runner: Runner) -> Ints:
        """Windows that would be at `anchors`, by the class of that row."""
        if not anchors.total:
            return np.zeros(len(self.strata), np.int64)
        cells = self._count(anchors, runner, at_anchor=True)
        return cells.take(cells.classes >= 0).by_class(len(self.strata))

    def slabs(self, groups: Ints, memory: int) -> Iterator[Ints]:
        """Yield rising `groups` in runs whose scan takes about `memory`."""
        rule = self.rule
        is_plain = self._needs_only_anchor_labels and len(self.strata) < 255
        rows = int(
            np.clip(memory // (_PLAIN_SCAN_BYTES_PER_ROW if is_plain else _SCAN_BYTES_PER_ROW), *_SCAN_ROWS)
        )
        # A scan reads a window's reach beyond its groups, which neighbours share. Long windows make it take more.
        reach = 0 if is_plain else rule.geometry.reach
        size = self.groups.rows
        costs = np.minimum(np.diff(groups, prepend=groups[:1] - 1) * size, size + reach)
        slabs = (np.cumsum(costs) - costs) // max(rows - size, reach, 1)
        return iter(np.split(groups, np.flatnonzero(np.diff(slabs)) + 1) if len(groups) else ())

    @cached_property
    def _needs_only_anchor_labels(self) -> bool:
        """Whether a window's class is the label of one row, which takes a scan far less memory."""
        kinds = self.rule.row_classes
        if len(kinds) > 1 or self.strata.of_series is not None or self._near.any():
            return False
        return all(each.rows.count == 1 and isinstance(each, LabelClasses) for each in kinds)

    def _count(self, anchors: Anchors, runner: Runner, at_anchor: bool) -> Cells:
        bounds = self.groups.bounds
        sizes = np.diff(anchors.before(bounds))
        only, rows = self._from_index(at_anchor)
        of_series = self._of_series()
        suspect = np.zeros(len(sizes), bool) if at_anchor else self._near
        clear = ~suspect & (of_series != MIXED)
        indexed = clear & (sizes == np.diff(bounds)) & (rows is not None)
        plain = clear & (only != MIXED) & ~indexed
        tables = [Cells(np.flatnonzero(plain), only[plain], sizes[plain])]
        if rows is not None:
            tables.append(rows.take(indexed[rows.groups]))
        del rows
        if self.strata.of_series is not None:
            tables = [replace(t, classes=t.classes + of_series[t.groups] * (t.classes >= 0)) for t in tables]

        def count(groups: Ints) -> Cells:
            scan = replace(self._scan(groups, anchors, only, suspect), at_anchor=at_anchor)
            return runner.run(
                "shardwin-scan", count_windows, scan.detached() if runner.remote else scan, groups
            )

        unknown = np.flatnonzero(~indexed & ~plain & (sizes > 0))
        least = (self.groups.rows + self.rule.geometry.reach) * _SCAN_BYTES_PER_ROW
        at_once = max(min(self._memory // max(least, 2**20), runner.threads), 1)
        tables += runner.spawn_each(count, self.slabs(unknown, min(self._memory // at_once, 2**24)), at_once)
        return Cells.merge(tables)

    def _from_index(self, at_anchor: bool) -> tuple[Ints, Cells | None]:
        """Return the one class that the rows of each group's windows give, or MIXED.

        Where the anchor's own label is all that counts, it also returns the rows of each group by class.
        """
        groups = self.groups
        bounds = groups.bounds
        row_classes = self.rule.row_classes
        if not row_classes:
            only = np.zeros(len(groups), np.int64)
            return only, Cells(np.arange(len(groups)), only, np.diff(bounds))
        anchor = self.rule.geometry.anchor
        found = []
        for each in row_classes:
            if isinstance(each, LabelClasses):
                cells = rows_by_label(self.view.snapshot, groups, each)
                only = only_class(cells, len(groups))
            else:
                cells = None
                only = only_bin(self.view, groups, each)
            if not at_anchor and each.rows != Rows(anchor):
                cells = None
                earliest = bounds[:-1] + each.rows.first - anchor
                latest = bounds[1:] - 1 + each.rows.last - anchor
                only = common(only, *groups.holding(np.clip([earliest, latest], 0, bounds[-1] - 1)))
            found.append(only)
        return combined(found, [each.weight for each in row_classes]), cells if len(found) == 1 else None

    def _of_series(self) -> Ints:
        """Return the number that each group's series adds to its classes, or MIXED if the group has several."""
        bounds = self.groups.bounds
        if self.strata.of_series is None:
            return np.zeros(len(self.groups), np.int64)
        return common(self.strata.of_series, *self.view.snapshot.series_at([bounds[:-1], bounds[1:] - 1]))

    def _near_nonfinite(self) -> NDArray[np.bool_]:
        """Return the groups whose windows may meet a chunk with a value that is not finite."""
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

    def _scan(self, groups: Ints, anchors: Anchors, only: Ints, suspect: NDArray[np.bool_]) -> Scan:
        bounds = self.groups.bounds
        inside, sizes, own = anchors.within(bounds[groups], bounds[groups + 1])
        of_series = self.strata.of_series
        if of_series is not None:
            of_series = of_series[self.view.snapshot.series_at(inside.firsts)]
        return Scan(self.rule, self.reader, inside, sizes, only[groups[own]], suspect[groups[own]], of_series)

    def _nonfinite_error(self, group: Ints) -> ShardwinError:
        rule = self.rule
        snapshot = self.view.snapshot
        scan = self.scan(group)
        anchors = scan.anchors.rows(np.flatnonzero(classify(scan, ReadCost()) < NO_LABEL)[:1])
        part, origin = self.reader.table.part_at(int(anchors[0]))
        start = int(anchors[0]) - rule.geometry.anchor
        floor = (
            start
            if self.anchors.floors is None
            else int(self.anchors.floors[self.anchors.run_at(anchors)[0]])
        )
        row, column = first_nonfinite(rule, part, start - origin, floor - origin)
        series = int(snapshot.series_at(anchors[0]))
        name = (*rule.schema.columns, *rule.schema.targets)[column]
        return ShardwinError(
            f"{self.nonfinite.sum():,} windows hold a NaN or an infinity. One is in series "
            f"{snapshot.series_names[series]!r}, row {origin + row - snapshot.series_starts[series]}, column "
            f"{name!r}.{snapshot.advice_on(name)} Choose what should happen: "
            'Window(length, nan="drop"), nan="mask" or nan="keep".'
        )
