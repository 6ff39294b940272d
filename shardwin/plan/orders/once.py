"""`shuffle="once"` for a corpus that does not fit in memory: each group is read once, and interleaved with others.

A worker's groups are laid end to end on a *line*, which is cut into *lanes* of equal length. Each *round* takes the
next window of every lane, in a new random order. With groups A, B and C of 5, 1 and 2 draws, and two lanes:

    lane 0   A A A A        rounds: AA, then BA, AC and CA, each pair in random order
    lane 1   A B C C

The buffer holds one *piece* of a group for each lane. A group stays in proportion to its draws, which makes two
windows of one group in a batch as rare as the memory allows. The first and the last round are like any other.

Stratified dealing of an epoch's groups to ranks and workers, so that each gets the same mix of classes.

If 90 draws lie in groups of class 0 and 30 in groups of class 1, each of three ranks gets 30 and 10.
"""

from collections.abc import Iterator

import numpy as np

from shardwin.plan.orders.base import Order, SingleDraws, Visits
from shardwin.plan.orders.epoch import Epoch, EpochSegment
from shardwin.plan.orders.remainder import Pieces, Remainder, Taken
from shardwin.util.arithmetic import (
    Hashes,
    Ints,
    hashed,
    key_of,
    offsets,
    owners,
    scaled,
    shuffled_within,
    sums_by,
    unhashed,
)

_DECKS = 12

_LANES_FOR_A_CLASS = 4

_SLAB_DRAWS = 2**16


def dealt(line: Pieces, kinds: Ints, bounds: Ints, key: int) -> Pieces:
    """Return a random order in which the stretches between `bounds` hold equal shares of each kind of group.

    The groups of a kind make a *deck*, which is cut to the window. Each deck costs a stretch one more piece to
    read, so the rarest kinds share the last deck, in which they are only interleaved.
    """
    line = _interleaved(line, kinds, key)
    kinds = kinds[line.groups]
    places = (-sums_by(kinds, line.sizes, int(kinds.max()) + 1)).argsort(kind="stable").argsort()
    decks = np.minimum(places[kinds], _DECKS - 1)
    edges = offsets(sums_by(decks, line.sizes, _DECKS))[:, None]
    # Rounding the running totals, and not each deck's share, makes the shares add up to the bounds.
    shares = np.diff(scaled(edges, bounds, np.zeros_like(bounds), edges[-1]), axis=0)
    cuts = (edges[:-1] + np.maximum.accumulate(shares, axis=1)).ravel()
    line = line.take(decks.argsort(kind="stable")).cut(cuts)
    stretches = (np.searchsorted(cuts, offsets(line.sizes)[:-1], "right") - 1) % len(bounds)
    return line.take(stretches.argsort(kind="stable"))


def _interleaved(line: Pieces, kinds: Ints, key: int) -> Pieces:
    """Return a random order of whole groups in which any stretch of the line has the same mix of kinds."""
    kinds = kinds[line.groups]
    order = shuffled_within(key, line.groups, kinds)
    line = line.take(order)
    kinds = kinds[order]
    totals = sums_by(kinds, line.sizes, int(kinds[-1]) + 1)
    jitter = hashed(key_of(key, "jitter"), line.groups) / 2.0**64
    progress = (offsets(line.sizes)[:-1] - offsets(totals)[kinds] + jitter * line.sizes) / totals[kinds]
    return line.take(progress.argsort(kind="stable"))


class Lanes(Order):
    """The order of `shuffle="once"` beyond memory. Each piece of a lane is one visit."""

    def __init__(self, left: Remainder, segment: EpochSegment, rank: int, worker: int, position: int) -> None:
        sequence = rank * segment.workers + worker
        (self._schedule,) = schedules(left, segment, range(sequence, sequence + 1))
        self._left = left
        pieces = self._schedule.pieces
        self._piece_of_visit = self._schedule.pending(position)
        self._visit_of_piece = np.full(len(pieces), -1)
        self._visit_of_piece[self._piece_of_visit] = np.arange(len(self._piece_of_visit))
        self.groups = np.flatnonzero(np.bincount(pieces.groups))
        self.open_visits = self._schedule.lanes
        self.largest_visit = int(pieces.sizes.max(initial=0))

    def visits(self, first: int, count: int) -> Visits:
        schedule = self._schedule
        numbers = self._piece_of_visit[first : first + count]
        pieces = schedule.pieces.take(numbers)
        ends = (schedule.first_rounds[numbers] + pieces.sizes) * schedule.lanes
        return Visits(
            pieces.groups, pieces.sizes, lambda: ends, lambda which: self._left.draws_of(pieces.take(which))
        )

    def windows(self, start: int, count: int) -> tuple[Ints, Ints]:
        first, skipped = divmod(start, self.open_visits)
        pieces, turns = self._schedule.rounds(first, first + max(count // self.open_visits, 1))
        return self._visit_of_piece[pieces[skipped:]], turns[skipped:]

    @staticmethod
    def left_after(left: Remainder, segment: EpochSegment) -> Remainder:
        shares = segment.shares(left.total)
        columns = []
        for sequence, schedule in enumerate(schedules(left, segment, range(segment.ranks * segment.workers))):
            rank, worker = divmod(sequence, segment.workers)
            counts = schedule.taken(shares.worker_start(rank, segment.workers, worker, segment.done))
            pieces = schedule.pieces
            columns.append(np.stack([pieces.groups, pieces.lows, pieces.sizes, counts])[:, counts > 0])
        table = np.hstack(columns)
        groups, lows, sizes, counts = table[:, table[0].argsort(kind="stable")]
        return left.without(Taken(Pieces(groups, lows, sizes), counts))


def schedules(left: Remainder, segment: EpochSegment, sequences: range) -> Iterator["Schedule"]:
    """Yield the schedules of the workers in `sequences`. Workers are numbered rank after rank."""
    assert left.key is not None
    main_classes, mixed = _main_classes(left.epoch)
    bounds = offsets(segment.shares(left.total).worker_windows(segment.workers))
    whole = left.line()
    if len(bounds) > 2 or segment.drop_last:
        whole = dealt(whole, main_classes << 1 | mixed, bounds, key_of("deal", left.key))
    for sequence, line in zip(
        sequences, whole.split(bounds[sequences.start : sequences.stop + 1]), strict=True
    ):
        # More lanes than groups would only read the same rows again.
        lanes = max(min(segment.lanes, int(line.sizes.sum()), max(len(line), segment.batch_size)), 1)
        if len(line):
            line = _by_class(line, main_classes, lanes, key_of("line", left.key))
        yield Schedule(line.at_most(left.epoch.group_rows), lanes, key_of("rounds", left.key, sequence))


def _main_classes(epoch: Epoch) -> tuple[Ints, Ints]:
    """Return each group's commonest class among its draws, and whether over a fifth of them are of other classes."""
    cells = epoch.thinning.cells
    sizes = np.diff(epoch.first_draws)
    best = np.zeros_like(sizes)
    np.maximum.at(best, cells.groups, epoch.thinning.draws << 16 | cells.classes)
    return best & 2**16 - 1, (5 * (best >> 16) < 4 * sizes).astype(np.int64)


def _by_class(line: Pieces, main_classes: Ints, lanes: int, key: int) -> Pieces:
    """Return a random order, except that each large class lies together, and so has its own lanes all the time.

    A small class would fill only part of a lane, which is part of the epoch. It is strewn in the largest.
    """
    classes = main_classes[line.groups]
    totals = np.bincount(classes, line.sizes)
    large = totals * lanes >= totals.sum() * _LANES_FOR_A_CLASS
    return line.take(shuffled_within(key, line.groups, np.where(large[classes], classes, totals.argmax())))


class Schedule:
    """A line in lanes. The window at position p comes in round p // lanes."""

    def __init__(self, line: Pieces, lanes: int, key: int) -> None:
        self.lanes = lanes
        self._key = key
        self._windows = int(line.sizes.sum())
        length, longer = divmod(self._windows, lanes)
        self._lane_starts = offsets(length + (np.arange(lanes) < longer))
        self.pieces = line.cut(self._lane_starts)
        bounds = offsets(self.pieces.sizes)
        self._starts = bounds[:-1]
        self._lane_of = owners(np.diff(np.searchsorted(bounds, self._lane_starts)))
        self.first_rounds = self._starts - self._lane_starts[self._lane_of]

    def rounds(self, first: int, stop: int) -> tuple[Ints, Ints]:
        """Return the piece of each window in these rounds, and how many windows that piece gave before it."""
        count = min(stop * self.lanes, self._windows) - first * self.lanes
        # Lane by lane the indexes rise, which makes the search quick.
        indexes = self._lane_starts[:-1, None] + np.arange(first, stop)
        pieces = np.searchsorted(self._starts, indexes, "right") - 1
        lanes = self._lane_orders(first, stop).ravel()[:count]
        cells = lanes * (stop - first) + np.arange(count) // self.lanes
        pieces = pieces.ravel()[cells]
        return pieces, indexes.ravel()[cells] - self._starts[pieces]

    def pending(self, position: int) -> Ints:
        """Return the pieces that have windows at `position` or later, in the order in which they are needed."""
        first = position // self.lanes
        pending = np.flatnonzero(self.taken(position) < self.pieces.sizes)
        needed = np.maximum(self.first_rounds[pending], first) * self.lanes
        order: Ints = (needed + self._turns(first)[self._lane_of[pending]]).argsort()
        return pending[order]

    def taken(self, position: int) -> Ints:
        """Return how many windows each piece has given before `position`."""
        whole, rest = divmod(position, self.lanes)
        given = whole + (self._turns(whole) < rest)
        taken: Ints = np.clip(given[self._lane_of] - self.first_rounds, 0, self.pieces.sizes)
        return taken

    def _turns(self, round_: int) -> Ints:
        return self._lane_orders(round_, round_ + 1).ravel().argsort()

    def _lane_orders(self, first: int, stop: int) -> Ints:
        """Return the order of the lanes in each round, as (rounds, lanes). Lanes that have run out come last."""
        positions = np.arange(first * self.lanes, stop * self.lanes)
        keys = (hashed(self._key, positions) >> np.uint64(22)).view(np.int64)
        keys[max(self._windows - first * self.lanes, 0) :] = 2**42
        # With the lane in the low bits, a plain sort does the work of the slower argsort.
        keys = keys.reshape(-1, self.lanes) << 20 | np.arange(self.lanes)
        keys.sort(axis=1)
        return keys & 2**20 - 1


class Permutation(SingleDraws):
    """Rank r of n takes every n-th draw from number r on."""

    def __init__(self, left: Remainder, segment: EpochSegment, rank: int, worker: int, position: int) -> None:
        assert left.key is not None
        self._key = left.key
        count = segment.shares(left.total).rank_windows(rank)
        super().__init__(left.epoch, position, count)
        self._hashes = _sorted_hashes(left, left.key)[rank :: segment.ranks][:count]
        self.groups = np.flatnonzero(left.sizes)

    def draws(self, start: int, count: int) -> Ints:
        return unhashed(self._key, self._hashes[start : start + count])

    @staticmethod
    def left_after(left: Remainder, segment: EpochSegment) -> Remainder:
        """Ranks take turns window by window, so together they have taken the lowest hashes."""
        assert left.key is not None
        highest = _sorted_hashes(left, left.key)[segment.shares(left.total).taken(segment.done) - 1]
        counts = np.zeros_like(left.sizes)
        for groups, draws in _slabs(left):
            np.add.at(counts, groups[hashed(left.key, draws) <= highest], 1)
        return left.without(Taken(left.line(), counts[left.sizes > 0]))


def _sorted_hashes(left: Remainder, key: int) -> Hashes:
    """Return the sorted hashes of all remaining draws.

    The hash is invertible, so no list of draws is needed beside it.
    """
    hashes = np.empty(left.total, np.uint64)
    done = 0
    for _, draws in _slabs(left):
        hashes[done : done + len(draws)] = hashed(key, draws)
        done += len(draws)
    hashes.sort()
    return hashes


def _slabs(left: Remainder) -> Iterator[tuple[Ints, Ints]]:
    """Yield the draws that are left, with their groups, a few at a time so that temporary arrays stay small."""
    for pieces in left.line().split(np.append(np.arange(0, left.total, _SLAB_DRAWS), left.total)):
        yield np.repeat(pieces.groups, pieces.sizes), left.draws_of(pieces, shuffled=False)
