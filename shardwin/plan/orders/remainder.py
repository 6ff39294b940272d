"""What is left of an epoch after a restart with other ranks, workers, batch size or memory.

Every segment hands out the draws of a piece in the order of their hashes. So what it took is one count for each piece.
If a piece has the draws 10 to 14, whose hashes order them 12, 10, 14, 11, 13, then a count of 2 leaves 11, 13 and 14.
The next segment plans on the counts that remain.

Groups laid end to end on a *line*, each as long as it has draws, and cut into pieces.
"""

import itertools
from dataclasses import dataclass, replace

import numpy as np

from shardwin.plan.orders.epoch import Epoch
from shardwin.util.arithmetic import Ints, key_of, offsets, owners, ranges, shuffled_within, sums_by


@dataclass(frozen=True)
class Pieces:
    """Piece i is draws `lows[i]` to `lows[i] + sizes[i]` of its group, counted in time order among those left.

    Cutting by time means that a piece needs only its own stretch of the group's rows.
    """

    groups: Ints
    lows: Ints
    sizes: Ints

    def __len__(self) -> int:
        return len(self.groups)

    def take(self, which: Ints | slice) -> "Pieces":
        return Pieces(self.groups[which], self.lows[which], self.sizes[which])

    def cut(self, positions: Ints) -> "Pieces":
        """Return the same line, with a new piece beginning at each of `positions` on it."""
        bounds = offsets(self.sizes)
        positions = np.unique(positions)
        after = np.searchsorted(bounds, positions)
        inside = bounds[after] != positions
        cuts = np.insert(bounds, after[inside], positions[inside])
        old = np.insert(np.arange(len(self)), after[inside], after[inside] - 1)
        return Pieces(self.groups[old], self.lows[old] + cuts[:-1] - bounds[old], np.diff(cuts))

    def at_most(self, size: int) -> "Pieces":
        """Return the same line in pieces that a slot's index can hold. Only repeated windows make longer ones."""
        extra = (self.sizes - 1) // size
        return self.cut(ranges(offsets(self.sizes)[:-1] + size, extra, size)) if extra.any() else self

    def split(self, positions: Ints) -> list["Pieces"]:
        """Return the stretches of the line between rising `positions`."""
        line = self.cut(positions)
        cuts = np.searchsorted(offsets(line.sizes), positions).tolist()
        return [line.take(slice(begin, end)) for begin, end in itertools.pairwise(cuts)]


@dataclass(frozen=True)
class Taken:
    """What a finished segment handed out: `counts` draws of each of `pieces`, which are sorted by group."""

    pieces: Pieces
    counts: Ints

    def of(self, groups: Ints) -> "Taken":
        """Return the entries of some groups, which are renumbered by their index in `groups`."""
        first = np.searchsorted(self.pieces.groups, groups)
        sizes = np.searchsorted(self.pieces.groups, groups, "right") - first
        which = ranges(first, sizes)
        return Taken(replace(self.pieces.take(which), groups=owners(sizes)), self.counts[which])


class Remainder:
    """The draws of `epoch` that the `earlier` segments have not taken: `sizes` of them in each group."""

    def __init__(self, epoch: Epoch, earlier: tuple[Taken, ...] = ()) -> None:
        self.epoch = epoch
        self._earlier = earlier
        self.sizes = np.diff(epoch.first_draws)
        for taken in earlier:
            self.sizes -= sums_by(taken.pieces.groups, taken.counts, len(self.sizes))
        self.total = int(self.sizes.sum())
        self.key = self._key(len(earlier))

    def without(self, taken: Taken) -> "Remainder":
        return Remainder(self.epoch, (*self._earlier, taken))

    def line(self) -> Pieces:
        """Return the groups that have draws left, whole and in corpus order."""
        groups = np.flatnonzero(self.sizes)
        return Pieces(groups, np.zeros_like(groups), self.sizes[groups])

    def draws_of(self, pieces: Pieces, *, shuffled: bool = True) -> Ints:
        """Return the numbers of each piece's draws: in the order in which this segment hands them out, or in time
        order.
        """
        firsts = self.epoch.first_draws
        key = self.key if shuffled else None
        draws = firsts[pieces.groups].repeat(pieces.sizes) + self._indexes(pieces)
        return draws if key is None else draws[shuffled_within(key, draws, owners(pieces.sizes))]

    def _indexes(self, pieces: Pieces) -> Ints:
        """Return where the pieces' draws are among all of their groups', in time order."""
        if not self._earlier:
            return ranges(pieces.lows, pieces.sizes)
        firsts = self.epoch.first_draws[pieces.groups]
        sizes = self.epoch.first_draws[pieces.groups + 1] - firsts
        draws = ranges(firsts, sizes)
        for segment, whole in enumerate(self._earlier):
            taken = whole.of(pieces.groups)
            in_turn = _in_turn(taken.pieces, draws, sizes, self._key(segment))
            draws = np.delete(draws, in_turn[ranges(offsets(taken.pieces.sizes)[:-1], taken.counts)])
            sizes = sizes - sums_by(taken.pieces.groups, taken.counts, len(sizes))
        return draws[ranges(offsets(sizes)[:-1] + pieces.lows, pieces.sizes)] - firsts.repeat(pieces.sizes)

    def _key(self, segment: int) -> int | None:
        """Return the key of the hashes by which a segment orders its draws, or None in corpus order."""
        return None if self.epoch.key is None else key_of("draws", self.epoch.key, segment)


def _in_turn(pieces: Pieces, draws: Ints, sizes: Ints, key: int | None) -> Ints:
    """indexes in `draws`, which holds `sizes` of them for each group, of each piece's draws in their order."""
    indexes = ranges(offsets(sizes)[pieces.groups] + pieces.lows, pieces.sizes)
    return indexes if key is None else indexes[shuffled_within(key, draws[indexes], owners(pieces.sizes))]
