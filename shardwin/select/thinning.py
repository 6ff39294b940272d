"""Which windows an epoch draws: exact counts by class, from counts alone.

The windows of a class are numbered through the corpus, shuffled inside each chunk by the seed. To draw n
times from N, window r is drawn Q(r + 1) - Q(r) times, with Q(r) = (r * n + phase) // N. A range of windows
then gets Q(b) - Q(a) draws without being listed. Each epoch moves the numbering on by one, so ceil(N / n)
epochs in a row cover the class.
"""

from dataclasses import dataclass, fields, replace

import numpy as np

from shardwin.arithmetic import Ints, hashed, key_of, offsets, owners, permuted, ranges, scaled, sums_by
from shardwin.errors import ShardwinError
from shardwin.select.anchors import ClassRuns, GroupAnchors
from shardwin.select.groups import Cells


@dataclass(frozen=True)
class Circles:
    """For each of some cells, the circle of `size` windows that it lies on, from place `first`.

    The `draws` fall evenly on the first `arc` places of the circle.
    """

    first: Ints
    size: Ints
    arc: Ints
    draws: Ints
    phase: Ints

    def take(self, which: Ints) -> "Circles":
        return Circles(*(getattr(self, field.name)[which] for field in fields(self)))

    def draws_before(self, places: Ints) -> Ints:
        laps, places = np.divmod(places, self.size)
        return laps * self.draws + scaled(np.minimum(places, self.arc), self.draws, self.phase, self.arc)

    def place_of(self, draws: Ints) -> Ints:
        laps, draws = np.divmod(draws, self.draws)
        return laps * self.size + scaled(draws + 1, self.arc, -self.phase - 1, self.draws)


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
        self._seed = seed
        available = cells.by_class(len(quotas))
        self.keeps_all = bool((quotas == available).all())
        if self.keeps_all:
            self.draws = cells.counts
            return
        sizes = np.maximum(available, 1)
        phases = _below(key_of("phase", seed), sizes)
        # Each class has two circles, at 2 * class and the next place. The second is for skipping groups.
        self._circles = Circles(*np.repeat([-(epoch + 1) % sizes, sizes, sizes, quotas, phases], 2, axis=1))
        self._circle_of = cells.classes * 2
        order = np.arange(len(cells.counts))
        if read_fraction < 1:
            order = self._skip_groups(available, quotas, read_fraction, epoch)
        self._places = _places(self._circle_of, cells.counts, order)
        self.draws = np.empty_like(cells.counts)
        for start in range(0, len(order), 2**16):
            some = np.arange(start, min(start + 2**16, len(order)))
            circles = self._circles_of(some)
            self.draws[some] = circles.draws_before(
                circles.first + cells.counts[some]
            ) - circles.draws_before(circles.first)

    def finder(self, groups: Ints) -> "DrawFinder":
        which, entries = self.cells.of(groups)
        order = self.cells.classes[which].argsort(kind="stable")
        which = which[order]
        cells = Cells(entries[order], self.cells.classes[which], self.cells.counts[which])
        circles = None if self.keeps_all else self._circles_of(which)
        return DrawFinder(cells, circles, self._seed, self.in_time_order)

    def _circles_of(self, which: Ints) -> Circles:
        circles = self._circles.take(self._circle_of[which])
        return replace(circles, first=(circles.first + self._places[which]) % circles.size)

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


@dataclass(frozen=True)
class DrawFinder:
    """Picks the drawn windows of some groups. `cells` are by class, and name groups by their place here."""

    cells: Cells
    circles: Circles | None
    seed: int
    in_time_order: bool

    def among(self, groups: range) -> "DrawFinder":
        """For some of its groups alone, which keep their places."""
        which = np.flatnonzero((self.cells.groups >= groups.start) & (self.cells.groups < groups.stop))
        return replace(self, cells=self.cells.take(which), circles=self.circles and self.circles.take(which))

    def find(self, anchors: GroupAnchors, class_runs: ClassRuns, chunk_rows: int, places: Ints) -> Ints:
        """The numbers of the anchors of some draws, given their `places` among the groups' draws.

        It works on *stretches*, the anchors in a row that share a chunk and a class, and works out only the chunks
        that hold one of `places`. So the cost follows those, and not the rows.
        """
        chunk_starts = np.arange(0, len(anchors.sizes) * anchors.pitch, chunk_rows)
        chunk_begins = anchors.moved.before(chunk_starts)
        total = anchors.moved.total
        begins = np.union1d(class_runs.begins, chunk_begins[chunk_begins < total])
        lengths = np.diff(begins, append=total)
        classes = class_runs.at(begins)
        usable = np.flatnonzero(classes >= 0)
        order = usable[classes[usable].astype(np.uint16).argsort(kind="stable")]
        chunks = np.searchsorted(chunk_begins, begins[order], "right") - 1
        classes = classes[order]
        self._verify(classes, chunk_starts[chunks] // anchors.pitch, lengths[order])
        if self.circles is None:
            return _at(begins[usable], lengths[usable], places)

        # A *set* is the windows of one class in one chunk. They are shuffled among themselves.
        heads = np.flatnonzero(np.diff(chunks, prepend=-1) | np.diff(classes, prepend=-1))
        bounds = offsets(np.add.reduceat(lengths[order], heads))
        all_sets = self._sets(bounds, chunks[heads])
        rows = anchors.corpus_rows(chunk_starts[chunks[heads]])
        keys = hashed(key_of("number", self.seed), rows << 16 | classes[heads])

        def shuffled(sets: Ints, inside: Ints) -> Ints:
            return bounds[sets] + permuted(keys[sets], inside, all_sets.sizes[sets])

        if not self.in_time_order:
            return _at(begins[order], lengths[order], shuffled(*all_sets.drawn_at(places)))
        sets, inside, repeats, places = all_sets.drawn_around(places)
        if repeats is None:
            return np.sort(_at(begins[order], lengths[order], np.sort(shuffled(sets, inside))))[places]
        drawn = _at(begins[order], lengths[order], shuffled(sets, inside))
        by_time = drawn.argsort()
        return drawn[by_time[np.searchsorted(offsets(repeats[by_time]), places, "right") - 1]]

    def _sets(self, bounds: Ints, chunks: Ints) -> "_Sets":
        """Those that lie end to end between `bounds`."""
        assert self.circles is not None
        cell_bounds = offsets(self.cells.counts)
        cells = np.searchsorted(cell_bounds, bounds[:-1], "right") - 1
        circles = self.circles.take(cells)
        circles = replace(circles, first=circles.first + bounds[:-1] - cell_bounds[cells])
        sizes = np.diff(bounds)
        before = circles.draws_before(circles.first)
        return _Sets(chunks, sizes, circles, before, circles.draws_before(circles.first + sizes) - before)

    def _verify(self, classes: Ints, groups: Ints, lengths: Ints) -> None:
        heads = np.flatnonzero(np.diff(groups, prepend=-1) | np.diff(classes, prepend=-1))
        found = (groups[heads], classes[heads], np.add.reduceat(lengths, heads))
        cells = self.cells
        if not np.array_equal(found, (cells.groups, cells.classes, cells.counts)):
            raise ShardwinError(
                "The labels or the missing values that were read differ from those that were counted. If the "
                "corpus is of arrays that have changed, call from_arrays again; if it is a store, run "
                "`shardwin verify` on it."
            )


@dataclass(frozen=True)
class _Sets:
    """Each set's chunk, its windows, where they lie on their circle, and the draws `before` them and from them."""

    chunks: Ints
    sizes: Ints
    circles: Circles
    before: Ints
    counts: Ints

    def drawn_at(self, places: Ints) -> tuple[Ints, Ints]:
        """The set of the draw at each of `places`, and its window's place in that before the shuffle."""
        by_chunk = self.chunks.argsort(kind="stable")
        bounds = offsets(self.counts[by_chunk])
        holding = np.searchsorted(bounds, places, "right") - 1
        sets = by_chunk[holding]
        circles = self.circles.take(sets)
        return sets, circles.place_of(self.before[sets] + places - bounds[holding]) - circles.first

    def drawn_around(self, places: Ints) -> tuple[Ints, Ints, Ints | None, Ints]:
        """The same for all drawn windows of the chunks that hold one of `places`.

        It also returns how often each is drawn unless all are drawn once, and `places` among these chunks alone.
        """
        by_chunk = sums_by(self.chunks, self.counts, int(self.chunks.max()) + 1)
        holding = np.searchsorted(offsets(by_chunk), places, "right") - 1
        needed = np.zeros(len(by_chunk), bool)
        needed[holding] = True
        places = places - offsets(by_chunk * ~needed)[holding]

        # A repeated class is listed by its windows and a thinned one by its draws, whichever are fewer.
        repeated = self.circles.draws > self.circles.arc
        listed = np.where(repeated, self.sizes, self.counts) * needed[self.chunks]
        sets = owners(listed)
        circles = self.circles.take(sets)
        on_circle = circles.place_of(ranges(self.before, listed))
        if not repeated.any():
            return sets, on_circle - circles.first, None, places
        on_circle = np.where(repeated[sets], ranges(self.circles.first, listed), on_circle)
        repeats = circles.draws_before(on_circle + 1) - circles.draws_before(on_circle)
        return sets, on_circle - circles.first, repeats, places


def _at(begins: Ints, lengths: Ints, places: Ints) -> Ints:
    """The anchors at `places` of some stretches that are laid end to end."""
    bounds = offsets(lengths)
    stretches = np.searchsorted(bounds, places, "right") - 1
    return begins[stretches] + places - bounds[stretches]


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
