"""The least and the greatest value in each stretch of a series, which is all that a picture of it can show."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwin.corpus.spans import Ints, Spans
from shardwin.parts.snapshot import Snapshot
from shardwin.store.schema import FEATURES, MOMENTS

MOST_STRETCHES = 2000

_LEAST_BLOCKS = 128
"""From so many on, the blocks' stored figures are fine enough, and their rows are not read."""

_BYTES_PER_READ = 2**24


class Outline(NamedTuple):
    """`edges` bound the stretches, counted in the rows drawn. `lows` and `highs` are NaN where none is finite."""

    edges: Ints
    lows: NDArray[np.float64]
    highs: NDArray[np.float64]


def outline(snapshot: Snapshot, spans: Spans, columns: list[int]) -> Outline:
    """Of the spans of one series, laid end to end."""
    total = int(spans.lengths.sum())
    size = snapshot.schema.block_rows
    step = -(-total // MOST_STRETCHES)
    ((number, _, own),) = spans.by_part(snapshot)
    part = snapshot.parts[number]
    lengths = []
    bounds = []

    def from_rows(start: int, stop: int) -> None:
        most = max(_BYTES_PER_READ // (8 * len(snapshot.schema.columns) * step), 1) * step
        for first in range(start, stop, most):
            rows = part.read(FEATURES, first, min(first + most, stop))[:, columns].astype(np.float64)
            rows[~np.isfinite(rows)] = np.nan
            add(np.ones(len(rows), np.int64), rows, rows, step)

    def from_blocks(start: int, stop: int) -> None:
        together = -(-step // size)
        most = max(_BYTES_PER_READ // (40 * snapshot.schema.value_count * together), 1) * together
        for first in range(start, stop, most):
            moments = part.read(MOMENTS, first, min(first + most, stop))[:, :, columns]
            lows, highs = np.where(moments[:, 0] > 0, [moments[:, 3], moments[:, 4]], np.nan)
            add(np.full(len(moments), size), lows, highs, together)

    def add(rows: Ints, lows: NDArray[Any], highs: NDArray[Any], together: int) -> None:
        heads = np.arange(0, len(rows), together)
        lengths.append(np.add.reduceat(rows, heads))
        bounds.append(np.stack([np.fmin.reduceat(lows, heads), np.fmax.reduceat(highs, heads)]))

    for start, stop in zip(own.starts.tolist(), own.stops.tolist(), strict=True):
        first_block = -(-start // size)
        stop_block = stop // size
        if total < _LEAST_BLOCKS * size or first_block >= stop_block:
            from_rows(start, stop)
            continue
        from_rows(start, first_block * size)
        from_blocks(first_block, stop_block)
        from_rows(stop_block * size, stop)
    return Outline(np.append(0, np.cumsum(np.concatenate(lengths))), *np.concatenate(bounds, axis=1))
