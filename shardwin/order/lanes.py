"""The rolling shuffle: which group gives the next window, and how long each stays in the buffer.

A worker's groups are laid end to end on a *line*, each as long as it has draws, and the line is cut into
*lanes* of equal length. Each *round* takes the next window of every lane, in a new random order. So the
buffer holds one *piece* of a group per lane, and a group stays in proportion to its draws, which makes
repeats within a batch as rare as the memory allows. The first and the last round are like any other.
"""

import itertools
from dataclasses import dataclass

import numpy as np

from shardwin.arithmetic import Ints, hashed, key_of, offsets, owners, ranges, shuffled_within, sums_by

_LANES_FOR_A_STRATUM = 4


@dataclass(frozen=True)
class Pieces:
    """Piece i is draws `lows[i]` to `lows[i] + sizes[i]` of its group, counted in time order.

    Cutting by time means that a piece needs only its own stretch of the group's rows.
    """

    groups: Ints
    lows: Ints
    sizes: Ints

    def __len__(self) -> int:
        return len(self.groups)

    def take(self, which: Ints | slice) -> "Pieces":
        return Pieces(self.groups[which], self.lows[which], self.sizes[which])

    def cut(self, places: Ints) -> "Pieces":
        """The same line, with a new piece beginning at each of `places` on it."""
        bounds = offsets(self.sizes)
        places = np.unique(places)
        after = np.searchsorted(bounds, places)
        inside = bounds[after] != places
        cuts = np.insert(bounds, after[inside], places[inside])
        old = np.insert(np.arange(len(self)), after[inside], after[inside] - 1)
        return Pieces(self.groups[old], self.lows[old] + cuts[:-1] - bounds[old], np.diff(cuts))

    def at_most(self, size: int) -> "Pieces":
        """The same line in pieces that a slot's index can hold. Only repeated windows make longer ones."""
        extra = (self.sizes - 1) // size
        return self.cut(ranges(offsets(self.sizes)[:-1] + size, extra, size)) if extra.any() else self

    def split(self, places: Ints) -> list["Pieces"]:
        """The stretches of the line between rising `places`."""
        line = self.cut(places)
        cuts = np.searchsorted(offsets(line.sizes), places).tolist()
        return [line.take(slice(begin, end)) for begin, end in itertools.pairwise(cuts)]


def interleaved(line: Pieces, strata: Ints, key: int) -> Pieces:
    """A random order of whole groups in which any stretch of the line has the same mix of strata."""
    strata = strata[line.groups]
    order = shuffled_within(key, line.groups, strata)
    line, strata = line.take(order), strata[order]
    totals = sums_by(strata, line.sizes, int(strata[-1]) + 1)
    jitter = hashed(key_of(key, "jitter"), line.groups) / 2.0**64
    progress = (offsets(line.sizes)[:-1] - offsets(totals)[strata] + jitter * line.sizes) / totals[strata]
    return line.take(progress.argsort(kind="stable"))


def stratified(line: Pieces, strata: Ints, lanes: int, key: int) -> Pieces:
    """A random order, except that each large stratum lies together, and so has its own lanes all the time.

    A small stratum would fill only part of a lane, which is part of the epoch. It is strewn in the largest.
    """
    strata = strata[line.groups]
    totals = np.bincount(strata, line.sizes)
    large = totals * lanes >= totals.sum() * _LANES_FOR_A_STRATUM
    return line.take(shuffled_within(key, line.groups, np.where(large[strata], strata, totals.argmax())))


class Schedule:
    """A line in lanes. Window p of the worker comes in round p // lanes. Without a `key` nothing is shuffled."""

    def __init__(self, line: Pieces, lanes: int, key: int | None) -> None:
        self.windows, self.lanes, self._key = int(line.sizes.sum()), lanes, key
        length, longer = divmod(self.windows, lanes)
        self._lane_starts = offsets(length + (np.arange(lanes) < longer))
        self.pieces = line.cut(self._lane_starts)
        bounds = offsets(self.pieces.sizes)
        self._starts = bounds[:-1]
        self._lane_of = owners(np.diff(np.searchsorted(bounds, self._lane_starts)))
        self.first_rounds = self._starts - self._lane_starts[self._lane_of]

    @property
    def stop_rounds(self) -> Ints:
        return self.first_rounds + self.pieces.sizes

    def rounds(self, first: int, stop: int) -> tuple[Ints, Ints]:
        """For each window of these rounds in turn, its piece, and how many that piece gave before."""
        count = min(stop * self.lanes, self.windows) - first * self.lanes
        places = self._lane_starts[:-1, None] + np.arange(first, stop)
        pieces = np.searchsorted(self._starts, places, "right") - 1
        turns = (
            self._lane_orders(first, stop).ravel()[:count] * (stop - first) + np.arange(count) // self.lanes
        )
        pieces = pieces.ravel()[turns]
        return pieces, places.ravel()[turns] - self._starts[pieces]

    def load_order(self, position: int) -> Ints:
        """The pieces that have windows at `position` or later, in the order in which they are needed."""
        first = position // self.lanes
        pending = np.flatnonzero(self.taken(position) < self.pieces.sizes)
        needed = np.maximum(self.first_rounds[pending], first) * self.lanes
        order: Ints = (needed + self._turns(first)[self._lane_of[pending]]).argsort()
        return pending[order]

    def taken(self, position: int) -> Ints:
        """How many windows each piece has given before `position`."""
        whole, rest = divmod(position, self.lanes)
        given = whole + (self._turns(whole) < rest)
        taken: Ints = np.clip(given[self._lane_of] - self.first_rounds, 0, self.pieces.sizes)
        return taken

    def _turns(self, round_: int) -> Ints:
        return self._lane_orders(round_, round_ + 1).ravel().argsort()

    def _lane_orders(self, first: int, stop: int) -> Ints:
        """(rounds, lanes): the lanes of each round in their order. Those that have run out come last."""
        if self._key is None or self.lanes == 1:
            return np.broadcast_to(np.arange(self.lanes), (stop - first, self.lanes))
        numbers = np.arange(first * self.lanes, stop * self.lanes)
        keys = (hashed(self._key, numbers) >> np.uint64(22)).view(np.int64)
        keys[max(self.windows - first * self.lanes, 0) :] = 2**42
        keys = keys.reshape(-1, self.lanes) << 20 | np.arange(self.lanes)
        keys.sort(axis=1)
        return keys & 2**20 - 1
