"""Stratified dealing of an epoch's groups to ranks and workers, so that each gets the same mix of classes.

If 90 draws lie in groups of class 0 and 30 in groups of class 1, each of three ranks gets 30 and 10.
"""

import numpy as np

from shardwin.arithmetic import Ints, hashed, key_of, offsets, scaled, shuffled_within, sums_by
from shardwin.order.pieces import Pieces

_DECKS = 12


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
