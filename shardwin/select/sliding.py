"""A figure of every window over some rows, in a time that does not grow with the window or the classes.

Each function takes a value for each row, and returns one for each row at which all of `rows` fit.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.arithmetic import Ints
from shardwin.select.geometry import Rows
from shardwin.select.groups import NO_LABEL

_FEW_CLASSES = 12


def counts(flags: NDArray[np.bool_], rows: Rows) -> NDArray[np.int32]:
    """Return how many of a window's rows are flagged."""
    running = np.zeros((len(flags) // rows.step + 2, rows.step), np.int32)
    running.ravel()[rows.step : rows.step + len(flags)] = flags
    totals = np.cumsum(running, axis=0, out=running).ravel()
    windows = _windows(flags, rows)
    return totals[rows.count * rows.step :][:windows] - totals[:windows]


def highest(labels: NDArray[Any], rows: Rows) -> NDArray[Any]:
    """Return the highest label in each window, by doubling.

    Each pass doubles the number of rows that a value is the maximum of, and the last lets two such runs overlap.
    """
    covered = 1
    while covered < rows.count:
        more = min(covered, rows.count - covered)
        labels = np.maximum(labels[: -more * rows.step], labels[more * rows.step :])
        covered += more
    return labels


def commonest(labels: NDArray[Any], rows: Rows) -> NDArray[Any]:
    """Return the commonest label among each window's labelled rows. A tie goes to the higher class."""
    classes = np.flatnonzero(np.bincount(labels[labels >= 0]))
    if len(classes) > _FEW_CLASSES:
        return _commonest_of_many(labels, rows)
    best = np.full(_windows(labels, rows), NO_LABEL, np.int32)
    most = np.ones_like(best)
    for label in classes.tolist():
        found = counts(labels == label, rows)
        best[found >= most] = label
        np.maximum(most, found, out=most)
    return best


def _commonest_of_many(labels: NDArray[Any], rows: Rows) -> Ints:
    """Return what `commonest` does, by a sweep over events, which is quicker for many classes.

    A class's count changes only where one of its rows enters or leaves the window.
    """
    # With the rows of each phase of the dilation laid end to end, every window is a plain range.
    padded = np.append(labels, np.full(-len(labels) % rows.step, NO_LABEL))
    line = padded.reshape(-1, rows.step).T.ravel()
    indexes = np.flatnonzero(line >= 0)
    enters = np.maximum(indexes - rows.count + 1, 0)
    # An event is a class, the first window that it holds for, and in the last bit whether a row enters.
    events = np.concatenate([enters << 1 | 1, indexes + 1 << 1]) | np.tile(line[indexes] << 40, 2)
    events.sort()
    held = np.cumsum((events & 1) * 2 - 1)
    windows = events >> 1 & 2**39 - 1
    lasting = np.flatnonzero((held[:-1] > 0) & (windows[1:] > windows[:-1]))
    scores = held[lasting] << 20 | events[lasting] >> 40
    best = _highest_over(windows[lasting], windows[lasting + 1], scores, len(line))
    classes = np.where(best > 0, best & 2**20 - 1, NO_LABEL)
    return classes.reshape(rows.step, -1).T.ravel()[: _windows(labels, rows)]


def _highest_over(starts: Ints, stops: Ints, scores: Ints, size: int) -> Ints:
    """Return the highest score among the ranges that cover each of `size` indexes.

    This is a sparse table in reverse.

    Two runs of a power of two cover a range. Scores are noted for the longest runs, and handed down to their halves.
    """
    levels = np.frexp(stops - starts)[1] - 1
    best = np.zeros(size, np.int64)
    for level in range(int(levels.max()), -1, -1):
        length = 1 << level
        best[length:] = np.maximum(best[length:], best[:-length])
        own = np.flatnonzero(levels == level)
        np.maximum.at(best, starts[own], scores[own])
        np.maximum.at(best, stops[own] - length, scores[own])
    return best


def _windows(values: NDArray[Any], rows: Rows) -> int:
    return len(values) - (rows.last - rows.first)
