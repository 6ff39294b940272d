"""Which windows an epoch draws: an exact number of each class, by systematic sampling, from counts alone.

The N windows of a class are numbered through the corpus, and shuffled within each chunk by the seed. Think of them on
a *circle*. To draw n times, window r is drawn Q(r + 1) - Q(r) times, where Q(r) = (r * n + phase) // N. With N = 10,
n = 3 and a phase of 0, that picks windows 3, 6 and 9. Any range from a to b gets Q(b) - Q(a) draws, so nothing needs
to be listed. Each epoch turns the circle by one window, so ceil(N / n) epochs in a row cover the class.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from shardwin.plan.groups import Cells
from shardwin.util.arithmetic import Ints, hashed, key_of, offsets, scaled, sums_by


@dataclass(frozen=True)
class Circles:
    """The circle that each of some cells lies on.

    A circle has `size` windows, and the cell's begin at index `first`.

    This is systematic sampling: `draws` windows are picked, evenly spaced, among the first `arc` of the circle.
    """

    first: Ints
    size: Ints
    arc: Ints
    draws: Ints
    phase: Ints

    def take(self, which: Ints) -> "Circles":
        return Circles(*(values[which] for values in vars(self).values()))

    def draws_before(self, indexes: Ints) -> Ints:
        laps, indexes = np.divmod(indexes, self.size)
        return laps * self.draws + scaled(np.minimum(indexes, self.arc), self.draws, self.phase, self.arc)


class Thinning:
    """One epoch's draws from each cell of the census.

    Draws are numbered chunk after chunk. Within a chunk they go by time if `in_time_order`, and to find one all of
    the chunk's must then be listed. Otherwise they go by class and as they are drawn, and each is found alone.
    """

    def __init__(
        self,
        cells: Cells,
        quotas: Ints,
        read_fraction: float,
        seed: int,
        epoch: int,
        in_time_order: bool = True,
    ) -> None:
        self.cells = cells
        self.in_time_order = in_time_order
        self.key = key_of("number", seed)
        """Shuffles the windows of a class inside each chunk."""
        self._seed = seed
        available = cells.by_class(len(quotas))
        self.keeps_all = bool((quotas == available).all())
        if self.keeps_all:
            self.draws = cells.counts
            return
        sizes = np.maximum(available, 1)
        phases = _below(key_of("phase", seed), sizes)
        # Each class has two circles, at 2 * class and the next index. The second is for skipping groups.
        self._circles = Circles(*np.repeat([-(epoch + 1) % sizes, sizes, sizes, quotas, phases], 2, axis=1))
        self._circle_of = cells.classes * 2
        order = np.arange(len(cells.counts))
        if read_fraction < 1:
            order = self._skip_groups(available, quotas, read_fraction, epoch)
        self._indexes = _indexes(self._circle_of, cells.counts, order)
        self.draws = np.empty_like(cells.counts)
        for start in range(0, len(order), 2**16):
            some = np.arange(start, min(start + 2**16, len(order)))
            circles = self.circles_of(some)
            self.draws[some] = circles.draws_before(
                circles.first + cells.counts[some]
            ) - circles.draws_before(circles.first)

    @cached_property
    def circle_tables(self) -> tuple[Ints, Ints, Ints]:
        """Each cell's start on its circle, its circle's number, and the circles, as native/locate.h takes them."""
        if self.keeps_all:
            return (np.empty(0, np.int64),) * 3
        return self._indexes, self._circle_of, np.column_stack(list(vars(self._circles).values()))

    def circles_of(self, which: Ints) -> Circles:
        circles = self._circles.take(self._circle_of[which])
        return replace(circles, first=(circles.first + self._indexes[which]) % circles.size)

    def _skip_groups(self, available: Ints, quotas: Ints, fraction: float, epoch: int) -> Ints:
        """Put the groups that hold only thinned classes on the second circles, and return the cells' order.

        These groups take one random order, and each class draws from an arc that starts at the same point of
        it, so their arcs cover much the same groups. The point is uniform, so all windows are equally likely.
        """
        cells = self.cells
        circles = self._circles
        key = key_of("skip", self._seed, epoch)
        needed = np.unique(cells.groups[(quotas >= available)[cells.classes]])
        self._circle_of += ~np.isin(cells.groups, needed)
        sizes = sums_by(self._circle_of, cells.counts, len(circles.size))
        whole = np.maximum(available, 1)
        circles.draws[::2] = scaled(sizes[::2], quotas, _below(key_of(key, "share"), whole), whole)
        circles.draws[1::2] = quotas - circles.draws[::2]
        circles.size[:] = circles.arc[:] = np.maximum(sizes, 1)
        circles.arc[1::2] = np.maximum(np.ceil(circles.size[1::2] * fraction), circles.draws[1::2])
        circles.phase[:] = _below(key_of(key, "phase"), circles.arc)
        circles.first[:] = circles.size * (key_of(key, "point") / 2**64)
        return hashed(key, cells.groups).argsort(kind="stable")


def _indexes(circles: Ints, counts: Ints, order: Ints) -> Ints:
    """Return the index at which each cell begins on its circle, when the cells are laid down in `order`."""
    narrow = np.uint16 if circles.max() < 2**16 else np.int64  # NumPy sorts 16 bits in linear time.
    order = order[circles[order].astype(narrow).argsort(kind="stable")]
    begins = offsets(sums_by(circles, counts, int(circles.max()) + 1))
    indexes = np.empty_like(counts)
    indexes[order] = offsets(counts[order])[:-1]
    return indexes - begins[circles]


def _below(key: int, bounds: Ints) -> Ints:
    return (hashed(key, np.arange(len(bounds))) >> np.uint64(1)).view(np.int64) % bounds
