"""From the places of some draws in their groups to their windows, given the classes of the groups' anchors."""

from dataclasses import dataclass, fields, replace

import numpy as np
from numpy.typing import NDArray

from shardwin import kernels
from shardwin.arithmetic import (
    SLOPES,
    Ints,
    hashed,
    key_of,
    offsets,
    owners,
    permuted,
    ranges,
    scaled,
    sums_by,
    sums_by_pair,
)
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


@dataclass(frozen=True)
class DrawFinder:
    """Picks the drawn windows of some groups. `cells` name groups by their place here."""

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

        `places` come group by group.
        """
        chunk_starts = np.arange(0, len(anchors.sizes) * anchors.pitch, chunk_rows)
        if not kernels.find:
            order = self.cells.classes.argsort(kind="stable")
            by_class = replace(
                self, cells=self.cells.take(order), circles=self.circles and self.circles.take(order)
            )
            return by_class._find(anchors, class_runs, chunk_starts, places)
        chunks = np.zeros((len(chunk_starts) + 1, 2), np.int64)
        chunks[:-1, 0] = anchors.moved.before(chunk_starts)
        chunks[:-1, 1] = anchors.corpus_rows(chunk_starts)
        chunks[-1, 0] = anchors.moved.total
        cells = np.zeros((len(self.cells.groups), 8), np.int64)
        for column, values in enumerate(
            [*vars(self.cells).values(), *(vars(self.circles).values() if self.circles else ())]
        ):
            cells[:, column] = values
        found = np.empty_like(places)
        tables = found, places, class_runs.begins, class_runs.classes, chunks, cells, SLOPES
        options = (
            anchors.pitch // chunk_rows,
            key_of("number", self.seed),
            bool(self.circles),
            self.in_time_order,
        )
        if not kernels.find.find(*tables, *options):
            raise _miscounted()
        return found

    def _find(self, anchors: GroupAnchors, class_runs: ClassRuns, chunk_starts: Ints, places: Ints) -> Ints:
        """The same without native/_find.c, for `cells` that are sorted by class.

        It works on *stretches*, the anchors in a row that share a chunk and a class. All are counted, but only the
        chunks that hold one of `places` are worked out.
        """
        stretches = _ChunkRuns.of(class_runs, anchors.moved.before(chunk_starts), anchors.moved.total)
        # A *set* is the windows of one class in one chunk. They are shuffled among themselves.
        classes, chunks, sizes = sums_by_pair(stretches.classes, stretches.chunks, stretches.lengths)
        self._verify(classes, chunk_starts[chunks] // anchors.pitch, sizes)
        if self.circles is None:
            return stretches.anchors_at(places)
        all_sets = self._sets(offsets(sizes), chunks)
        repeats = None
        if self.in_time_order:
            sets, inside, repeats, places = all_sets.drawn_around(places)
        else:
            sets, inside = all_sets.drawn_at(places)
        keys = hashed(key_of("number", self.seed), anchors.corpus_rows(chunk_starts[chunks]) << 16 | classes)
        needed = np.zeros(len(chunk_starts), bool)
        needed[chunks[sets]] = True
        shuffled = offsets(sizes * needed[chunks])[sets] + permuted(keys[sets], inside, sizes[sets])
        by_set = stretches.by_class(needed)
        if not self.in_time_order:
            return by_set.anchors_at(shuffled)
        if repeats is None:
            return np.sort(by_set.anchors_at(np.sort(shuffled)))[places]
        drawn = by_set.anchors_at(shuffled)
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
            raise _miscounted()


def _miscounted() -> ShardwinError:
    return ShardwinError(
        "The labels or the missing values that were read differ from those that were counted. If the corpus is "
        "of arrays that have changed, call from_arrays again; if it is a store, run `shardwin verify` on it."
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


@dataclass(frozen=True)
class _ChunkRuns:
    """The number of each one's first anchor, how many usable windows it has, their class and their chunk."""

    begins: Ints
    lengths: Ints
    classes: Ints
    chunks: Ints

    @classmethod
    def of(cls, class_runs: ClassRuns, chunk_begins: Ints, total: int) -> "_ChunkRuns":
        """A chunk that begins together with a run, or has no anchor, makes an empty one."""
        places = np.searchsorted(class_runs.begins, chunk_begins, "right")
        begins = np.insert(class_runs.begins, places, chunk_begins)
        classes = np.insert(class_runs.classes, places, class_runs.classes[places - 1])
        inserted = places + np.arange(len(places))
        chunks = np.repeat(np.arange(-1, len(places)), np.diff(inserted, prepend=0, append=len(begins)))
        lengths = np.diff(begins, append=total)
        return cls(begins, lengths * (classes >= 0), np.maximum(classes, 0), np.maximum(chunks, 0))

    def by_class(self, chunks: NDArray[np.bool_]) -> "_ChunkRuns":
        """Those in the flagged `chunks`."""
        which = np.flatnonzero(chunks[self.chunks])
        which = which[self.classes[which].astype(np.uint16).argsort(kind="stable")]
        return _ChunkRuns(self.begins[which], self.lengths[which], self.classes[which], self.chunks[which])

    def anchors_at(self, places: Ints) -> Ints:
        """When they are laid end to end."""
        bounds = offsets(self.lengths)
        stretches = np.searchsorted(bounds, places, "right") - 1
        return self.begins[stretches] + places - bounds[stretches]
