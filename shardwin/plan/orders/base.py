"""The interface of every order.

An epoch's *draws* are its kept windows, with a repeated window counted once for each time. They are numbered in corpus
order. An order gives one worker a sequence of those numbers, and a *position* is an index into that sequence. If the
sequence is [7, 2, 9], then position 1 has draw 2, and plan/locate.py finds the row at which its window starts.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from shardwin.plan.orders.epoch import Epoch
from shardwin.util.arithmetic import Ints, offsets


@dataclass(frozen=True)
class Visits:
    """A *visit* is one read of a group, for some of its draws.

    Visit i is to `groups[i]`. It gives `sizes[i]` draws, all of them before the position `ends()[i]`.
    `draws_of(which)` works out the numbers of some visits' draws, each visit's in their turn. Any thread may call it.
    """

    groups: Ints
    sizes: Ints
    ends: Callable[[], Ints]
    draws_of: Callable[[Ints | slice], Ints]

    def __len__(self) -> int:
        return len(self.groups)

    def draws(self) -> Ints:
        return self.draws_of(slice(None))


class Order(ABC):
    """One worker's draws from some position on. Its visits are numbered from 0, as they are first needed.

    Saved states rely on every order: what one gives must never change.
    """

    groups: Ints
    """Every group that it may visit, rising."""

    open_visits: int = 1
    """The most visits that have begun and not ended, at any position."""

    largest_visit: int = 1
    """No visit has more draws."""

    @abstractmethod
    def visits(self, first: int, count: int) -> Visits:
        """Return `count` visits from number `first` on, or as many as there are."""

    @abstractmethod
    def windows(self, start: int, count: int) -> tuple[Ints, Ints]:
        """Return the visit of each window from position `start` on, and the window's index within that visit.

        It covers about `count` positions, and at least one.
        """

    def draws(self, start: int, count: int) -> Ints:
        """Return the numbers of the draws at the positions that `windows` covers."""
        numbers, turns = self.windows(start, count)
        first = int(numbers.min())
        visits = self.visits(first, int(numbers.max()) + 1 - first)
        return visits.draws().take(offsets(visits.sizes)[numbers - first] + turns)


class SingleDraws(Order):
    """An order of `length` draws, from `position` on, in which each draw is a visit of its own."""

    def __init__(self, epoch: Epoch, position: int, length: int) -> None:
        self.length = length
        self._first_draws = epoch.first_draws
        self._position = position

    @abstractmethod
    def draws(self, start: int, count: int) -> Ints:
        """Return exactly `count` draws from position `start` on, or as many as there are."""

    def visits(self, first: int, count: int) -> Visits:
        start = self._position + first
        draws = self.draws(start, count)
        groups = np.searchsorted(self._first_draws, draws, "right") - 1
        return Visits(
            groups, np.ones_like(draws), lambda: start + 1 + np.arange(len(draws)), draws.__getitem__
        )

    def windows(self, start: int, count: int) -> tuple[Ints, Ints]:
        visits = np.arange(start, min(start + count, self.length)) - self._position
        return visits, np.zeros_like(visits)


class EveryDraw(SingleDraws):
    """All draws in turn. It stands for the order where a sampler, which may name any of them, makes the batches."""

    def __init__(self, epoch: Epoch) -> None:
        super().__init__(epoch, 0, int(epoch.first_draws[-1]))
        self.groups = np.flatnonzero(np.diff(epoch.first_draws))

    def draws(self, start: int, count: int) -> Ints:
        return np.arange(start, min(start + count, self.length))
