"""Which windows an epoch draws: exact counts by class, from counts alone.

The windows of a class are numbered through the corpus, shuffled inside each chunk by the seed. To draw n
times from N, window r is drawn Q(r + 1) - Q(r) times, with Q(r) = (r * n + phase) // N. A range of windows
then gets Q(b) - Q(a) draws without being listed. Each epoch moves the numbering on by one, so ceil(N / n)
epochs in a row cover the class.
"""

from dataclasses import dataclass, fields

import numpy as np

from shardwin.errors import ShardwinError
from shardwin.plan.arithmetic import Ints, hashed, key_of, offsets, ranges, scaled, sums_by
from shardwin.plan.groups import Cells


@dataclass(frozen=True)
class Comb:
    """For each of some cells, the circle of `size` windows that it lies on, from place `first`.

    The `draws` fall evenly on the first `arc` places of the circle.
    """

    first: Ints
    size: Ints
    arc: Ints
    draws: Ints
    phase: Ints

    def take(self, which: Ints) -> "Comb":
        return Comb(*(getattr(self, field.name)[which] for field in fields(self)))

    def draws_before(self, places: Ints) -> Ints:
        laps, places = np.divmod(places, self.size)
        return laps * self.draws + scaled(np.minimum(places, self.arc), self.draws, self.phase, self.arc)

    def place_of(self, draws: Ints) -> Ints:
        laps, draws = np.divmod(draws, self.draws)
        return laps * self.size + scaled(draws + 1, self.arc, -self.phase - 1, self.draws)


class Thinning:
    """One epoch's draws from each cell of the census."""

    def __init__(self, cells: Cells, quotas: Ints, read_fraction: float, seed: int, epoch: int) -> None:
        self.cells, self._seed = cells, seed
        available = cells.by_class(len(quotas))
        self.keeps_all = bool((quotas == available).all())
        if self.keeps_all:
            self.draws = cells.counts
            return
        sizes = np.maximum(available, 1)
        phases = _below(key_of("phase", seed), sizes)
        # Each class has two circles, at 2 * class and the next place. The second is for skipping groups.
        self._circles = Comb(*np.repeat([-(epoch + 1) % sizes, sizes, sizes, quotas, phases], 2, axis=1))
        self._circle_of = cells.classes * 2
        order = np.arange(len(cells.counts))
        if read_fraction < 1:
            order = self._skip_groups(available, quotas, read_fraction, epoch)
        self._places = _places(self._circle_of, cells.counts, order)
        self.draws = np.empty_like(cells.counts)
        for start in range(0, len(order), 2**16):
            some = np.arange(start, min(start + 2**16, len(order)))
            comb = self._comb(some)
            self.draws[some] = comb.draws_before(comb.first + cells.counts[some]) - comb.draws_before(
                comb.first
            )

    def sieve(self, groups: Ints) -> "Sieve":
        which, entries = self.cells.of(groups)
        order = self.cells.classes[which].argsort(kind="stable")
        which = which[order]
        cells = Cells(entries[order], self.cells.classes[which], self.cells.counts[which])
        return Sieve(cells, self.draws[which], None if self.keeps_all else self._comb(which), self._seed)

    def _comb(self, which: Ints) -> Comb:
        comb = self._circles.take(self._circle_of[which])
        return Comb(
            (comb.first + self._places[which]) % comb.size, comb.size, comb.arc, comb.draws, comb.phase
        )

    def _skip_groups(self, available: Ints, quotas: Ints, fraction: float, epoch: int) -> Ints:
        """Put the groups that hold only thinned classes on the second circles, and return the cells' order.

        These groups take one random order, and each class draws from an arc that starts at the same point of
        it, so their arcs cover much the same groups. The point is uniform, so all windows are equally likely.
        """
        cells, circles, key = self.cells, self._circles, key_of("skip", self._seed, epoch)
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


@dataclass(frozen=True)
class Sieve:
    """Picks the drawn windows of some groups. `cells` are by class, and name groups by their place here."""

    cells: Cells
    draws: Ints
    comb: Comb | None
    seed: int

    def drawn(self, rows: Ints, classes: Ints, sizes: Ints, starts: Ints, chunk_rows: int) -> Ints:
        """Places in `rows` of the drawn windows, rising, and repeated for a window that is drawn again.

        `rows` and `classes` are of the groups' anchors, `sizes` of them in each; the groups begin at `starts`.
        """
        usable = np.flatnonzero(classes >= 0)
        if not np.array_equal(np.diff(np.searchsorted(usable, offsets(sizes))), self._sizes(len(sizes))):
            raise _changed()
        if self.comb is None:
            return usable
        order = self._numbering(rows, classes, sizes, starts, chunk_rows)[: len(usable)]
        begins = offsets(self.cells.counts)
        if any((classes[order[ends]] != self.cells.classes).any() for ends in (begins[:-1], begins[1:] - 1)):
            raise _changed()
        cell = np.repeat(np.arange(len(self.draws)), self.draws)
        comb = self.comb.take(cell)
        places = comb.place_of(ranges(self.comb.draws_before(self.comb.first), self.draws))
        return np.sort(order[begins[cell] + places - comb.first])

    def _sizes(self, groups: int) -> Ints:
        return sums_by(self.cells.groups, self.cells.counts, groups)

    def _numbering(self, rows: Ints, classes: Ints, sizes: Ints, starts: Ints, chunk_rows: int) -> Ints:
        """The anchors by class, then by group and chunk, then at random; unusable ones last."""
        chunks = (rows - np.repeat(starts, sizes)) // chunk_rows
        begins = np.diff(chunks, prepend=-1) != 0
        begins[offsets(sizes)[:-1][sizes > 0]] = True
        chunks = np.cumsum(begins)
        # One sort of packed keys is several times faster than a lexsort, and the low bits settle any tie.
        bits = (chunk_rows - 1).bit_length()
        chunk_starts = np.append(0, np.flatnonzero(begins))
        keys = np.where(classes < 0, 2**16, classes) << 46
        keys |= chunks << 14 + bits
        keys |= (hashed(key_of("number", self.seed), rows) >> np.uint64(50)).view(np.int64) << bits
        keys |= np.arange(len(rows)) - chunk_starts[chunks]
        keys.sort()
        order: Ints = chunk_starts[(keys & 2**46 - 1) >> 14 + bits] + (keys & 2**bits - 1)
        return order


def _places(circles: Ints, counts: Ints, order: Ints) -> Ints:
    """Where each cell begins on its circle, when the cells are laid down in `order`."""
    narrow = np.uint16 if circles.max() < 2**16 else np.int64  # NumPy sorts 16 bits in linear time.
    order = order[circles[order].astype(narrow).argsort(kind="stable")]
    begins = offsets(sums_by(circles, counts, int(circles.max()) + 1))
    places = np.empty_like(counts)
    places[order] = offsets(counts[order])[:-1]
    return places - begins[circles]


def _below(key: int, bounds: Ints) -> Ints:
    return (hashed(key, np.arange(len(bounds))) >> np.uint64(1)).view(np.int64) % bounds


def _changed() -> ShardwinError:
    return ShardwinError(
        "The labels or the missing values that were read differ from those that were counted. If the corpus "
        "is of arrays that have changed, call from_arrays again; if it is a store, run `shardwin verify` on it."
    )
