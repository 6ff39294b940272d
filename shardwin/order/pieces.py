"""Groups laid end to end on a *line*, each as long as it has draws, and cut into pieces."""

import itertools
from dataclasses import dataclass

import numpy as np

from shardwin.arithmetic import Ints, offsets, ranges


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
