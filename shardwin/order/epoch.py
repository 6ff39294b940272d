"""The plan of one epoch, and of what is left of it after a restart with other settings.

An epoch's *draws* are numbered in corpus order. A *leg* is a stretch of the epoch under one set of ranks,
workers, batch size and memory. Every leg hands out the draws of a piece in the order of their hashes, so
what it took is a count per piece, and the next leg plans on the counts that remain.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from shardwin.arithmetic import (
    Hashes,
    Ints,
    hashed,
    key_of,
    offsets,
    owners,
    ranges,
    shuffled_within,
    sums_by,
)
from shardwin.order.dealing import dealt
from shardwin.order.lanes import Pieces, Schedule, stratified
from shardwin.order.shares import Shares
from shardwin.select.thinning import Sieve, Thinning

GLOBAL = 0
"""In place of a number of lanes: the leg is one permutation of all its draws."""

_SLAB_DRAWS = 2**16
_SLAB_GROUPS = 2**12


@dataclass(frozen=True)
class Leg:
    """All that the order depends on beside the data, the seed and the epoch; and the batches `done` so far."""

    ranks: int
    workers: int
    batch_size: int
    drop_last: bool
    lanes: int
    done: int = 0

    def continues(self, other: "Leg") -> bool:
        return replace(self, done=other.done) == other


@dataclass(frozen=True)
class Taken:
    """What a finished leg handed out: `counts` draws of each of `pieces`, which are sorted by group."""

    pieces: Pieces
    counts: Ints
    key: int | None

    def of(self, groups: Ints) -> "Taken":
        """For some groups, which are then named by their place in `groups`."""
        first = np.searchsorted(self.pieces.groups, groups)
        sizes = np.searchsorted(self.pieces.groups, groups, "right") - first
        which = ranges(first, sizes)
        return Taken(replace(self.pieces.take(which), groups=owners(sizes)), self.counts[which], self.key)


@dataclass(frozen=True)
class Remainder:
    """The draws of some groups that no earlier leg took. Group i's draws are numbered from `firsts[i]`."""

    firsts: Ints
    sizes: Ints
    earlier: tuple[Taken, ...]

    def draws(self) -> tuple[Ints, Ints, Ints]:
        """Their places among all the groups' draws, their numbers, and how many each group has."""
        numbers, sizes = ranges(self.firsts, self.sizes), self.sizes
        places = np.arange(len(numbers))
        for taken in self.earlier:
            pieces = taken.pieces
            gone = _in_turn(pieces, numbers, sizes, taken.key)[
                ranges(offsets(pieces.sizes)[:-1], taken.counts)
            ]
            numbers, places = np.delete(numbers, gone), np.delete(places, gone)
            sizes = sizes - sums_by(pieces.groups, taken.counts, len(sizes))
        return places, numbers, sizes


@dataclass(frozen=True)
class Order:
    """What a read task needs to find the windows of some pieces, in the order in which they are handed out."""

    sieve: Sieve
    remainder: Remainder
    pieces: Pieces
    key: int | None

    def among(self, drawn: Ints) -> Ints:
        """Given what the sieve drew, the windows of each piece in turn."""
        places, numbers, sizes = self.remainder.draws()
        return drawn[places[_in_turn(self.pieces, numbers, sizes, self.key)]]


class EpochPlan:
    """The current leg of an epoch, after the `earlier` ones. It is the same on every rank."""

    def __init__(
        self, thinning: Thinning, groups: int, group_rows: int, key: int | None, earlier: tuple[Leg, ...] = ()
    ) -> None:
        """`key` comes from the seed and the epoch; without one, the windows stay in corpus order."""
        self.thinning, self._group_rows, self._epoch_key = thinning, group_rows, key
        cells = thinning.cells
        self.left = sums_by(cells.groups, thinning.draws, groups)
        self.numbers = offsets(self.left)
        # A group's stratum is the class that it gives most windows of.
        self._strata = np.zeros(groups, np.int64)
        np.maximum.at(self._strata, cells.groups, thinning.draws << 16 | cells.classes)
        # For dealing, groups with much of other classes as well are a kind apart.
        mixed = 5 * (self._strata >> 16) < 4 * self.left
        self._strata &= 2**16 - 1
        self._kinds = self._strata << 1 | mixed
        self._earlier: tuple[Taken, ...] = ()
        for leg in earlier:
            taken = self._taken_globally(leg) if leg.lanes == GLOBAL else self._taken_in_lanes(leg)
            self.left = self.left - sums_by(taken.pieces.groups, taken.counts, groups)
            self._earlier += (taken,)

    @property
    def key(self) -> int | None:
        """Of the hashes by which this leg orders draws."""
        return None if self._epoch_key is None else key_of("draws", self._epoch_key, len(self._earlier))

    def shares(self, leg: Leg) -> Shares:
        return Shares(int(self.left.sum()), leg.ranks, leg.batch_size, leg.drop_last)

    def schedule(self, leg: Leg, rank: int, worker: int) -> Schedule:
        stream = rank * leg.workers + worker
        return self._schedule(leg, self._lines(leg, stream, stream + 1)[0], stream)

    def remainder(self, groups: Ints) -> Remainder:
        firsts = self.numbers[groups]
        return Remainder(
            firsts, self.numbers[groups + 1] - firsts, tuple(t.of(groups) for t in self._earlier)
        )

    def order(self, pieces: Pieces) -> Order:
        local = replace(pieces, groups=np.arange(len(pieces)))
        return Order(self.thinning.sieve(pieces.groups), self.remainder(pieces.groups), local, self.key)

    def permutation(self) -> Hashes:
        """The hashes of all draws that are left, rising; or without a key their numbers."""
        key, done = self.key, 0
        hashes = np.empty(int(self.left.sum()), np.uint64)
        for groups in self._slabs():
            numbers = self.remainder(groups).draws()[1]
            hashes[done : done + len(numbers)] = numbers if key is None else hashed(key, numbers)
            done += len(numbers)
        if key is not None:
            hashes.sort()
        return hashes

    def _slabs(self) -> Iterator[Ints]:
        groups = np.flatnonzero(self.left)
        slabs = self.numbers[groups] // _SLAB_DRAWS + np.arange(len(groups)) // _SLAB_GROUPS
        return iter(np.split(groups, np.flatnonzero(np.diff(slabs)) + 1))

    def _whole_groups(self) -> Pieces:
        groups = np.flatnonzero(self.left)
        return Pieces(groups, np.zeros_like(groups), self.left[groups])

    def _lines(self, leg: Leg, first: int, stop: int) -> list[Pieces]:
        """The lines of some streams. A stream is one worker of one rank."""
        line, shares = self._whole_groups(), self.shares(leg)

        def start(stream: int) -> int:
            rank, worker = divmod(stream, leg.workers)
            before = (shares.worker_start(rank, leg.workers, w, shares.batches(rank)) for w in range(worker))
            return shares.rank_start(rank) + sum(before)

        bounds = np.array([start(stream) for stream in range(leg.ranks * leg.workers + 1)])
        if self.key is not None and (leg.ranks * leg.workers > 1 or leg.drop_last):
            line = dealt(line, self._kinds, bounds, key_of("deal", self.key))
        return line.split(bounds[first : stop + 1])

    def _schedule(self, leg: Leg, line: Pieces, stream: int) -> Schedule:
        # More lanes than groups would only read the same rows again.
        lanes = max(min(leg.lanes, int(line.sizes.sum()), max(len(line), leg.batch_size)), 1)
        if self.key is None or not len(line):
            return Schedule(line.at_most(self._group_rows), lanes, None)
        line = stratified(line, self._strata, lanes, key_of("line", self.key))
        return Schedule(line.at_most(self._group_rows), lanes, key_of("rounds", self.key, stream))

    def _taken_in_lanes(self, leg: Leg) -> Taken:
        shares, columns = self.shares(leg), []
        for stream, line in enumerate(self._lines(leg, 0, leg.ranks * leg.workers)):
            rank, worker = divmod(stream, leg.workers)
            schedule = self._schedule(leg, line, stream)
            counts, pieces = (
                schedule.taken(shares.worker_start(rank, leg.workers, worker, leg.done)),
                schedule.pieces,
            )
            columns.append(np.stack([pieces.groups, pieces.lows, pieces.sizes, counts])[:, counts > 0])
        table = np.hstack(columns)
        groups, lows, sizes, counts = table[:, table[0].argsort(kind="stable")]
        return Taken(Pieces(groups, lows, sizes), counts, self.key)

    def _taken_globally(self, leg: Leg) -> Taken:
        """Ranks take turns window by window, so together they have taken the lowest hashes."""
        shares, key = self.shares(leg), self.key
        assert key is not None
        taken = sum(shares.batch_start(rank, leg.done) for rank in range(leg.ranks))
        highest, counts = self.permutation()[taken - 1], []
        for groups in self._slabs():
            _, numbers, sizes = self.remainder(groups).draws()
            counts.append(sums_by(owners(sizes), hashed(key, numbers) <= highest, len(groups)))
        return Taken(self._whole_groups(), np.concatenate(counts), key)


def _in_turn(pieces: Pieces, numbers: Ints, sizes: Ints, key: int | None) -> Ints:
    """Places in `numbers`, which holds `sizes` draws of each group, of each piece's draws in their order."""
    places = ranges(offsets(sizes)[pieces.groups] + pieces.lows, pieces.sizes)
    return places if key is None else places[shuffled_within(key, numbers[places], owners(pieces.sizes))]
