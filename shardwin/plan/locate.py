"""From the numbers of an epoch's draws to the rows and the classes of their windows.

Draws are numbered group after group, and within a group chunk after chunk. The census says which group holds a draw,
but only the group's labels say which window that is. So they are read once and kept as runs, and finding a draw is
then a search.

If three groups have 4, 0 and 3 draws, draw 5 is the second of the third group. Without thinning, that is its second
usable window. With thinning, plan/thinning.py says which window of which class it is. native/locate.h does this for
many draws in one call, and `_locate_in_group` does the same in NumPy.
"""

import mmap
import threading
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardwin.errors import ShardwinError
from shardwin.io.storage import ReadCost
from shardwin.native import kernels
from shardwin.plan.census import Census
from shardwin.plan.classify import Scan, classify
from shardwin.plan.thinning import Thinning
from shardwin.util.arithmetic import SLOPES, Ints, hashed, offsets, permuted, ranges

Classify = Callable[[Scan, ReadCost], NDArray[np.int32]]

_NO_GROUPS = np.empty(0, np.int64)


class KnownClasses:
    """The classes of a census's groups that have been read, packed as native/locate.h describes.

    It keeps the first that come, up to `room` bytes. Groups with many draws tend to come first. Any thread may use it.
    """

    def __init__(self, census: Census, room: int) -> None:
        self.census = census
        self.offsets = np.zeros(len(census.groups), np.int64)
        words = min(room, census.most_packed_bytes) // 4 + 1
        self.packed = np.frombuffer(mmap.mmap(-1, 4 * words, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS), np.int32)
        self._used = 1  # An offset of 0 stands for a group that is not known.
        self._lock = threading.Lock()

    def offer(self, groups: Ints, starts: Ints, packed: NDArray[np.int32]) -> None:
        """Keep those of the groups that are new and that there is room for. Each begins in `packed` at its start."""
        with self._lock:
            sizes = np.diff(starts, append=len(packed)) * (self.offsets[groups] == 0)
            bounds = self._used + offsets(sizes)
            kept = np.flatnonzero((sizes > 0) & (bounds[1:] <= len(self.packed)))
            if len(kept):
                stop = int(bounds[kept[-1] + 1])
                self.packed[self._used : stop] = packed[ranges(starts[kept], sizes[kept])]
                self._used = stop
                # Last, since other threads search without the lock.
                self.offsets[groups[kept]] = bounds[kept]


@dataclass(frozen=True)
class Locator:
    """Finds the draws of one epoch. Each call may use `memory` bytes to read labels, which `classify` does for it."""

    known: KnownClasses
    thinning: Thinning
    first_draws: Ints
    memory: int
    classify: Classify = classify

    def find(self, draws: Ints, cost: ReadCost) -> tuple[Ints, Ints]:
        """Return the corpus row at which the window of each draw starts, and its class."""
        order = draws.argsort()
        starts, classes = np.empty((2, len(draws)), np.int64)
        starts[order], classes[order] = self.find_rising(draws[order], cost)
        return starts, classes

    def find_rising(self, draws: Ints, cost: ReadCost) -> tuple[Ints, Ints]:
        """Return the start row and the class of each draw, as `find` does, for draws that are sorted."""
        census = self.known.census
        rows, classes = np.full((2, len(draws)), -1)
        if not kernels.engine or self._search(
            draws, rows, classes, _NO_GROUPS, self.known.offsets, self.known.packed
        ):
            groups = np.unique(np.searchsorted(self.first_draws, draws[rows < 0], "right") - 1)
            for some in census.slabs(groups, self.memory):
                own = slice(*np.searchsorted(draws, self.first_draws[[some[0], some[-1] + 1]]))
                self._read_and_search(some, draws[own], rows[own], classes[own], cost)
        return rows - census.rule.geometry.anchor, classes

    def _read_and_search(self, groups: Ints, draws: Ints, rows: Ints, classes: Ints, cost: ReadCost) -> None:
        scan = self.known.census.scan(groups)
        found = self.classify(scan, cost)
        if kernels.engine:
            has_byte_classes = len(self.known.census.strata) < 255
            words = len(found) // 4 if has_byte_classes else 2 * len(found)
            packed = np.empty(1 + 3 * len(groups) + words, np.int32)
            starts = np.empty_like(groups)
            packed = packed[: kernels.engine.pack((packed, starts, found, scan.sizes))]
            if not len(packed):
                raise _miscounted()
            self._search(draws, rows, classes, groups, starts, packed)
            self.known.offer(groups, starts, packed)
            return
        bounds = offsets(scan.sizes)
        for index, group in enumerate(groups.tolist()):
            own = slice(*np.searchsorted(draws, self.first_draws[group : group + 2]))
            numbers = np.arange(bounds[index], bounds[index + 1])
            anchor_rows = scan.anchors.rows(numbers)
            drawn = self._locate_in_group(
                group, anchor_rows, found[numbers], draws[own] - self.first_draws[group]
            )
            rows[own] = anchor_rows[drawn]
            classes[own] = found[numbers[drawn]]

    def _search(
        self, draws: Ints, rows: Ints, classes: Ints, groups: Ints, starts: Ints, packed: NDArray[np.int32]
    ) -> int:
        """Fill in the draws of the groups whose classes are in `packed` or in the census. Return how many are left."""
        census = self.known.census
        thinning = self.thinning
        cells = thinning.cells
        arrays = (
            *(rows, classes, draws, groups, starts, packed, self.first_draws, census.groups.bounds),
            *(
                census.anchors.firsts,
                census.anchors.numbers,
                SLOPES,
                cells.groups,
                cells.classes,
                cells.counts,
            ),
            *thinning.circle_tables,
        )
        left: int = kernels.engine.locate(
            arrays,
            census.anchors.stride,
            census.groups.chunk_rows,
            min(len(census.strata), census.groups.rows),
            thinning.key,
            thinning.in_time_order,
        )
        if left < 0:
            raise _miscounted()
        return left

    def _locate_in_group(self, group: int, rows: Ints, classes: NDArray[np.int32], draws: Ints) -> Ints:
        """Given the rows and classes of all the group's anchors, return the indexes of those of its `draws`."""
        thinning = self.thinning
        groups = self.known.census.groups
        cells = np.arange(*np.searchsorted(thinning.cells.groups, [group, group + 1]))
        usable = np.flatnonzero(classes >= 0)
        counted = thinning.cells.classes[cells], thinning.cells.counts[cells]
        if not np.array_equal(np.unique(classes[usable], return_counts=True), counted):
            raise _miscounted()
        if thinning.keeps_all:
            return usable[draws]
        # A *set* is the windows of one class in one chunk. The sets of a class lie end to end on its circle, and the
        # windows of each in an order that the seed has shuffled.
        by_class = usable[classes[usable].argsort(kind="stable")]
        chunks = rows[by_class] - (rows[by_class] - groups.bounds[group]) % groups.chunk_rows
        sets = chunks << 16 | classes[by_class]
        heads = np.flatnonzero(np.diff(sets, prepend=-1))
        sizes = np.diff(heads, append=len(sets))
        firsts = np.repeat(heads, sizes)
        ranks = np.arange(len(sets)) - firsts
        on_circle = by_class[firsts + permuted(hashed(thinning.key, sets), ranks, np.repeat(sizes, sizes))]
        circles = thinning.circles_of(np.repeat(cells, counted[1]))
        indexes = circles.first + ranges(np.zeros_like(cells), counted[1])
        repeats = circles.draws_before(indexes + 1) - circles.draws_before(indexes)
        order = (on_circle if thinning.in_time_order else chunks).argsort(kind="stable")
        drawn: Ints = on_circle[order[np.searchsorted(offsets(repeats[order]), draws, "right") - 1]]
        return drawn


def _miscounted() -> ShardwinError:
    return ShardwinError(
        "The labels or the missing values that were read differ from those that were counted. If the corpus is "
        "of arrays that have changed, call from_arrays again; if it is a store, run `shardwin verify` on it."
    )
