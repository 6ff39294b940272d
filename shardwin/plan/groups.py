"""Chunk groups, and how many windows of each class they own."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shardwin.util.arithmetic import Ints, offsets, ranges, sums_by, sums_by_pair

NO_LABEL = -1
"""In place of a class: the window has no label."""
NONFINITE = -(2**20)
"""Added to a class: the window holds a value that is not finite."""
MIXED = -2
"""In place of a group's one class: its windows may differ."""


@dataclass(frozen=True)
class Groups:
    """The groups of a corpus: each part is cut into runs of `chunks` chunks.

    A group owns the windows whose anchors lie in it.
    """

    part_starts: Ints
    chunk_rows: int
    chunks: int

    @property
    def rows(self) -> int:
        return self.chunks * self.chunk_rows

    @cached_property
    def firsts(self) -> Ints:
        """Each part's first group, and then the number of groups."""
        return offsets(-(-np.diff(self.part_starts) // self.rows))

    @cached_property
    def bounds(self) -> Ints:
        """Each group's first corpus row, and then the number of rows."""
        starts = ranges(self.part_starts[:-1], np.diff(self.firsts), self.rows)
        return np.append(starts, self.part_starts[-1])

    def __len__(self) -> int:
        return int(self.firsts[-1])

    def part_of(self, groups: Ints) -> Ints:
        return np.searchsorted(self.firsts, groups, "right") - 1

    def holding(self, rows: Ints) -> Ints:
        return np.searchsorted(self.bounds, rows, "right") - 1


@dataclass(frozen=True)
class Cells:
    """A sparse table of counts, sorted by group and then by class, with no zero in it."""

    groups: Ints
    classes: Ints
    counts: Ints

    @classmethod
    def tally(cls, groups: Ints, classes: Ints, counts: Ints) -> "Cells":
        """Add up entries that come in any order."""
        return cls(*sums_by_pair(groups, classes, counts))

    @classmethod
    def merge(cls, tables: list["Cells"]) -> "Cells":
        """Add up several tables. The list `tables` is emptied, so that their memory is free for the work."""
        groups = np.concatenate([table.groups for table in tables])
        classes = np.concatenate([table.classes for table in tables])
        counts = np.concatenate([table.counts for table in tables])
        tables.clear()
        return cls.tally(groups, classes, counts)

    def take(self, which: Ints | np.ndarray[tuple[int, ...], np.dtype[np.bool_]]) -> "Cells":
        return Cells(self.groups[which], self.classes[which], self.counts[which])

    def by_class(self, classes: int) -> Ints:
        return sums_by(self.classes, self.counts, classes)
