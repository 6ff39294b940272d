"""When in an epoch each group is visited, for `Shuffle(per_visit=k)`.

A group's draws are dealt at random into as few visits as `per_visit` allows, and these are timed by jittered sampling:
visit j of m comes at a random moment within the j-th m-th of the epoch. With k = 16, a group of 40 draws has visits of
13, 13 and 14 draws, one in each third. A group with over a million draws is first cut into several *sites*, and every
other group is one site.

The visits of all sites, in the order of their moments and laid end to end, make the epoch's *line*. There may be too
many to list. But a formula gives how many a site has before any moment, so any slab of the line can be worked out.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shardwin.plan.orders.epoch import Epoch
from shardwin.plan.orders.remainder import Remainder
from shardwin.util.arithmetic import Ints, hashed, key_of, offsets, owners, permuted, ranges

MOMENTS = 2**32
"""A stretch of time is counted in so many steps."""

_LARGEST_SITE = 2**20
_SLABS_KEPT = 2


def moments(key: int, firsts: Ints, items: Ints, counts: Ints) -> Ints:
    """Return the moment at which each item comes, by jittered sampling.

    Item i of `counts` comes at a random moment within the i-th share of the time, which the hash of first + i picks.
    """
    return (items * MOMENTS + _jitter(key, firsts + items)) // counts


def items_before(key: int, firsts: Ints, moment: Ints | int, counts: Ints) -> Ints:
    """Return how many of `counts` items have their `moments` before `moment`, which is from 0 to MOMENTS."""
    share = counts * moment
    whole = share >> 32
    return np.asarray(whole + (_jitter(key, firsts + whole) < share & MOMENTS - 1))


def _jitter(key: int, numbers: Ints) -> Ints:
    return (hashed(key, numbers) >> np.uint64(32)).view(np.int64)


@dataclass(frozen=True)
class LineVisits:
    """Visit i lies on the line from `starts[i]`. It has `sizes[i]` of its site's shuffled draws, from `lows[i]`."""

    sites: Ints
    lows: Ints
    sizes: Ints
    starts: Ints


class Timetable:
    def __init__(self, epoch: Epoch, per_visit: int) -> None:
        assert epoch.key is not None
        self.key = epoch.key
        self._when = key_of("visits", epoch.key)
        self._deal = key_of("places", epoch.key)
        # Only a group whose windows are repeated very often is more than one site.
        sites = Remainder(epoch).line().at_most(_LARGEST_SITE)
        self.groups = sites.groups
        self._first_draws = epoch.first_draws[sites.groups] + sites.lows
        self._draws = sites.sizes
        self._visits = -(-sites.sizes // min(per_visit, _LARGEST_SITE))
        self.length = int(epoch.first_draws[-1])
        self.count = int(self._visits.sum())
        self.largest_visit = min(per_visit, int(sites.sizes.max()))
        # Each slab takes a pass over all sites, so it holds a good part as many visits. This changes no order.
        self._slab_count = -(-self.count // max(len(sites) // 4, 256))
        self._slab_starts = {0: (0, 0), self._slab_count: (self.count, self.length)}
        self._slabs: dict[int, Ints] = {}

    def visit_at(self, position: int) -> int:
        """Return the number of the visit that holds a position of the line."""
        slab = self._find_slab(position, 1)
        return self._slab_start(slab)[0] + int(np.searchsorted(self._slab(slab)[3], position, "right")) - 1

    def take(self, numbers: Ints) -> LineVisits:
        """Return the visits with these rising numbers."""
        tables = [np.empty((4, 0), np.int64)]
        while len(numbers):
            slab = self._find_slab(int(numbers[0]), 0)
            inside, numbers = np.split(numbers, [np.searchsorted(numbers, self._slab_start(slab + 1)[0])])
            tables.append(self._slab(slab)[:, inside - self._slab_start(slab)[0]])
        return LineVisits(*np.hstack(tables))

    def draws(self, sites: Ints, shuffled: Ints) -> Ints:
        """Return the numbers of some draws, each given by its site and its turn among that site's."""
        firsts = self._first_draws[sites]
        return firsts + permuted(hashed(self._deal, firsts), shuffled, self._draws[sites])

    def _find_slab(self, value: int, axis: int) -> int:
        """Return the slab that holds a visit (axis 0) or a position (1).

        Slabs are nearly equal, so a guess is close.
        """
        slab = value * self._slab_count // (self.count, self.length)[axis]
        while self._slab_start(slab)[axis] > value:
            slab -= 1
        while self._slab_start(slab + 1)[axis] <= value:
            slab += 1
        return slab

    def _slab_start(self, slab: int) -> tuple[int, int]:
        """Return the visits and the draws before it."""
        if slab not in self._slab_starts:
            if len(self._slab_starts) > 256:
                self._slab_starts = {each: self._slab_starts[each] for each in (0, self._slab_count)}
            before = self._visits_before(slab)
            self._slab_starts[slab] = int(before.sum()), int((before * self._draws // self._visits).sum())
        return self._slab_starts[slab]

    def _visits_before(self, slab: int) -> Ints:
        return items_before(self._when, self._first_draws, slab * MOMENTS // self._slab_count, self._visits)

    def _slab(self, slab: int) -> Ints:
        """Return the visits of one slab as a table with a row for each field of `LineVisits`."""
        table = self._slabs.pop(slab, None)
        if table is None:
            first = self._visits_before(slab)
            counts = self._visits_before(slab + 1) - first
            sites = owners(counts)
            items = ranges(first, counts)
            order = moments(self._when, self._first_draws[sites], items, self._visits[sites]).argsort(
                kind="stable"
            )
            sites = sites[order]
            lows, highs = (items[order] + np.array([[0], [1]])) * self._draws[sites] // self._visits[sites]
            starts = self._slab_start(slab)[1] + offsets(highs - lows)[:-1]
            table = np.stack([sites, lows, highs - lows, starts])
        self._slabs = dict([*self._slabs.items(), (slab, table)][-_SLABS_KEPT:])
        return table


class Stretches:
    """Some ranges of a timetable's line.

    `table` has a column for each: its start and stop on the line, and the numbers of its first and last visit.

    Laid end to end they have `total` draws, in `visit_count` visits. A visit at an edge counts with what is inside.
    """

    def __init__(self, timetable: Timetable, table: Ints | None = None, segments: int = 0) -> None:
        self.timetable = timetable
        self.segments = segments
        """How many segments of the epoch came before."""
        whole = [[0], [timetable.length], [0], [timetable.count - 1]]
        self.table = np.array(whole) if table is None else table[:, table[1] > table[0]]
        self._positions = offsets(self.table[1] - self.table[0])
        self.total = int(self._positions[-1])

    @cached_property
    def _visits(self) -> Ints:
        return offsets(self.table[3] + 1 - self.table[2])

    @property
    def visit_count(self) -> int:
        return int(self._visits[-1])

    def between(self, start: int, stop: int) -> "Stretches":
        """Return the ranges that hold this set's draws from number `start` to `stop`."""
        if start >= stop:
            return Stretches(self.timetable, self.table[:, :0], self.segments)
        first, begin = self._locate(start)
        last, end = self._locate(stop - 1)
        table = self.table[:, first : last + 1].copy()
        # Asked in this order, the timetable is left with the slab that will be needed first.
        if stop < self._positions[last + 1]:
            table[[1, 3], -1] = end + 1, self.timetable.visit_at(end)
        if start > self._positions[first]:
            table[[0, 2], 0] = begin, self.timetable.visit_at(begin)
        return Stretches(self.timetable, table, self.segments)

    def visit_at(self, position: int) -> int:
        """Return the number of the visit that holds the draw at `position`. Both count within these ranges."""
        stretch, on_line = self._locate(position)
        return int(self._visits[stretch] - self.table[2, stretch]) + self.timetable.visit_at(on_line)

    def visits(self, first: int, stop: int) -> tuple[LineVisits, Ints, Ints]:
        """Return the visits from `first` to `stop`, their numbers on the whole line, and the draws before each."""
        numbers = np.arange(max(first, 0), min(stop, self.visit_count))
        stretch = np.searchsorted(self._visits, numbers, "right") - 1
        begin, end, first_visit, _ = self.table[:, stretch]
        on_line = first_visit + numbers - self._visits[stretch]
        whole = self.timetable.take(on_line)
        starts = np.maximum(whole.starts, begin)
        sizes = np.minimum(whole.starts + whole.sizes, end) - starts
        inside = LineVisits(whole.sites, whole.lows + starts - whole.starts, sizes, starts)
        return inside, on_line, self._positions[stretch] + starts - begin

    def _locate(self, position: int) -> tuple[int, int]:
        """Return the range that holds the draw at `position`, and that draw's position on the whole line."""
        stretch = int(np.searchsorted(self._positions, position, "right")) - 1
        return stretch, int(self.table[0, stretch] + position - self._positions[stretch])
