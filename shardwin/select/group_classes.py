"""What the index tells of the classes of each group's rows, without a read of them."""

import numpy as np

from shardwin.arithmetic import Ints, offsets
from shardwin.corpus.view import View
from shardwin.parts.snapshot import Snapshot
from shardwin.select.groups import MIXED, Cells, Groups
from shardwin.select.row_classes import BinClasses, LabelClasses
from shardwin.store.index import PartIndex
from shardwin.store.schema import MOMENTS, TARGETS

_BLOCKS_PER_READ = 64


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
