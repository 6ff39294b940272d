"""When in an epoch each place is visited.

A *place* is a group. Its draws are dealt at random into as few visits as `per_visit` allows, and visit j of m comes
at a random moment of the j-th m-th of the epoch. So every place is come back to evenly, from start to end.

The visits of all places, in that order and laid end to end, make the epoch's *line*. There may be too many to
list. But how many a place has before any moment follows from a formula, so any slab of the line can be worked out.
"""

from dataclasses import dataclass

import numpy as np

from shardwin.arithmetic import Ints, hashed, key_of, offsets, owners, permuted, ranges
from shardwin.order.epoch import Epoch
from shardwin.order.remainder import Remainder

MOMENTS = 2**32
"""A stretch of time is counted in so many steps."""

_LARGEST_PLACE = 2**20
_SLABS_KEPT = 2


def moments(key: int, firsts: Ints, items: Ints, counts: Ints) -> Ints:
    """When each item comes: number i of `counts` at random in the i-th share of the time. It is hashed as first + i."""
    return (items * MOMENTS + _jitter(key, firsts + items)) // counts


def items_before(key: int, firsts: Ints, moment: Ints | int, counts: Ints) -> Ints:
    """How many of `counts` items have their `moments` before `moment`, which is from 0 to MOMENTS."""
    share = counts * moment
    whole = share >> 32
    return np.asarray(whole + (_jitter(key, firsts + whole) < share & MOMENTS - 1))


def _jitter(key: int, numbers: Ints) -> Ints:
    return (hashed(key, numbers) >> np.uint64(32)).view(np.int64)


@dataclass(frozen=True)
class LineVisits:
    """Visit i lies on the line from `starts[i]`. It has `sizes[i]` of its place's shuffled draws, from `lows[i]`."""

    places: Ints
    lows: Ints
    sizes: Ints
    starts: Ints


class Timetable:
    def __init__(self, epoch: Epoch, per_visit: int) -> None:
        assert epoch.key is not None
        self.key = epoch.key
        self._when = key_of("visits", epoch.key)
        self._deal = key_of("places", epoch.key)
        # Only a group whose windows are repeated very often is more than one place.
        places = Remainder(epoch).line().at_most(_LARGEST_PLACE)
        self.groups = places.groups
        self._first_draws = epoch.first_draws[places.groups] + places.lows
        self._draws = places.sizes
        self._visits = -(-places.sizes // min(per_visit, _LARGEST_PLACE))
        self.length = int(epoch.first_draws[-1])
        self.count = int(self._visits.sum())
        self.largest_visit = min(per_visit, int(places.sizes.max()))
        # Each slab takes a pass over all places, so it holds a good part as many visits. This changes no order.
        self._slab_count = -(-self.count // max(len(places) // 4, 256))
        self._slab_starts = {0: (0, 0), self._slab_count: (self.count, self.length)}
        self._slabs: dict[int, Ints] = {}

    def visit_at(self, position: int) -> int:
        """The number of the visit that holds a position of the line."""
        slab = self._find_slab(position, 1)
        return self._slab_start(slab)[0] + int(np.searchsorted(self._slab(slab)[3], position, "right")) - 1

    def take(self, numbers: Ints) -> LineVisits:
        """The visits with these rising numbers."""
        tables = [np.empty((4, 0), np.int64)]
        while len(numbers):
            slab = self._find_slab(int(numbers[0]), 0)
            inside, numbers = np.split(numbers, [np.searchsorted(numbers, self._slab_start(slab + 1)[0])])
            tables.append(self._slab(slab)[:, inside - self._slab_start(slab)[0]])
        return LineVisits(*np.hstack(tables))

    def draws(self, places: Ints, shuffled: Ints) -> Ints:
        """The numbers of some draws, each given by its place and its turn among that place's."""
        firsts = self._first_draws[places]
        return firsts + permuted(hashed(self._deal, firsts), shuffled, self._draws[places])

    def _find_slab(self, value: int, axis: int) -> int:
        """The slab that holds a visit (axis 0) or a position (1). Slabs are nearly equal, so a guess is close."""
        slab = value * self._slab_count // (self.count, self.length)[axis]
        while self._slab_start(slab)[axis] > value:
            slab -= 1
        while self._slab_start(slab + 1)[axis] <= value:
            slab += 1
        return slab

    def _slab_start(self, slab: int) -> tuple[int, int]:
        """The visits and the draws before it."""
        if slab not in self._slab_starts:
            if len(self._slab_starts) > 256:
                self._slab_starts = {each: self._slab_starts[each] for each in (0, self._slab_count)}
            before = self._visits_before(slab)
            self._slab_starts[slab] = int(before.sum()), int((before * self._draws // self._visits).sum())
        return self._slab_starts[slab]

    def _visits_before(self, slab: int) -> Ints:
        return items_before(self._when, self._first_draws, slab * MOMENTS // self._slab_count, self._visits)

    def _slab(self, slab: int) -> Ints:
        """The fields of `LineVisits`, as rows."""
        table = self._slabs.pop(slab, None)
        if table is None:
            first = self._visits_before(slab)
            counts = self._visits_before(slab + 1) - first
            places = owners(counts)
            items = ranges(first, counts)
            order = moments(self._when, self._first_draws[places], items, self._visits[places]).argsort(
                kind="stable"
            )
            places = places[order]
            lows, highs = (items[order] + np.array([[0], [1]])) * self._draws[places] // self._visits[places]
            starts = self._slab_start(slab)[1] + offsets(highs - lows)[:-1]
            table = np.stack([places, lows, highs - lows, starts])
        self._slabs = dict([*self._slabs.items(), (slab, table)][-_SLABS_KEPT:])
        return table
