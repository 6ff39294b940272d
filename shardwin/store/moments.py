"""Column moments that merge without losing digits: count, mean, squared deviations, minimum, maximum.

NumPy and the C code add in the same order, so that a store has the same bytes with either.
"""

from array import array
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.native import kernels
from shardwin.store.checksum import unit_checksums

Moments = NDArray[np.float64]
"""(5, columns), over the finite values. A column without one has 0, 0, 0, +inf, -inf."""

_SLAB_VALUES = 2**18  # Such a slab stays in the processor's cache. Another size would give other last digits.
_FEW_SETS = 7  # Of more, NumPy may add up pairs first.
_NO_BYTES = memoryview(b"")


def no_moments(columns: int) -> Moments:
    return np.repeat([[0.0], [0.0], [0.0], [np.inf], [-np.inf]], columns, axis=1)


def moments_of(rows: NDArray[Any]) -> Moments:
    """Return the moments of (rows, columns)."""
    return summarize(rows, [0, len(rows)])[0][0] if len(rows) else no_moments(rows.shape[1])


def summarize(
    rows: NDArray[Any], edges: Sequence[int], data: memoryview = _NO_BYTES, unit: int = 1
) -> tuple[list[Moments], Sequence[int]]:
    """Return the moments of the rows between each two `edges`, and the checksum of each `unit` bytes of `data`.

    Where `data` is the memory of the rows, it is fetched into the processor's cache only once for both.
    """
    step = max(_SLAB_VALUES // max(rows.shape[1], 1), 64)
    slab_starts = [range(start, stop, step) for start, stop in pairwise(edges)]
    slab_edges = [start for starts in slab_starts for start in starts] + [edges[-1]]
    checksums: Sequence[int] = ()
    if kernels.moments and _suits_kernel(rows):
        slabs, checksums = _with_kernel(rows, slab_edges, data, unit)
    else:
        slabs = np.stack([_of_slab(rows[start:stop]) for start, stop in pairwise(slab_edges)])
    moments = []
    for starts in slab_starts:
        moments.append(merged(slabs[: len(starts)]))
        slabs = slabs[len(starts) :]
    return moments, checksums or unit_checksums(data, unit)


def merged(stack: NDArray[np.float64]) -> Moments:
    """Merge n sets of moments, of the shape (n, 5, columns), into one."""
    if kernels.moments and len(stack) <= _FEW_SETS and stack.size:
        moments = np.empty(stack.shape[1:])
        kernels.moments.merge(moments, np.require(stack, np.float64, ["C", "A"]))
        return moments
    count, mean, squares, low, high = stack.transpose(1, 0, 2)
    total = count.sum(0)
    with np.errstate(over="ignore", invalid="ignore"):
        # Measured from one of the means, a constant column keeps its exact value and no spread.
        origin = np.take_along_axis(mean, count.argmax(0)[None], 0)[0]
        centre = origin + (count * (mean - origin)).sum(0) / np.maximum(total, 1)
        spread = (squares + count * (mean - centre) ** 2).sum(0)
    return np.stack([total, centre, spread, low.min(0), high.max(0)])


def _suits_kernel(rows: NDArray[Any]) -> bool:
    return rows.dtype in (np.float32, np.float64) and rows.strides[1] == rows.itemsize and rows.flags.aligned


def _of_slab(rows: NDArray[Any]) -> Moments:
    if not kernels.moments:
        return _with_numpy(rows)
    floats = rows.astype(np.float32 if np.can_cast(rows.dtype, np.float32) else np.float64, order="C")
    moments: Moments = _with_kernel(floats, [0, len(rows)], _NO_BYTES, 1)[0][0]
    return moments


def _with_kernel(
    rows: NDArray[Any], edges: Sequence[int], data: memoryview, unit: int
) -> tuple[NDArray[np.float64], Sequence[int]]:
    slabs = np.empty((len(edges) - 1, 5, rows.shape[1]))
    floats = rows.view(rows.dtype.char)  # The kernel does not know a dtype whose byte order is spelled out.
    return slabs, array("I", kernels.moments.summarize(slabs, floats, array("q", edges), data, unit))


def _with_numpy(rows: NDArray[Any]) -> Moments:
    # NumPy goes through short rows one call at a time, so those are laid out by column.
    values = rows.astype(np.float64, order="F" if rows.shape[1] < 16 else "C")
    low, high = values.min(0), values.max(0)
    count = np.full(rows.shape[1], float(len(rows)))
    with np.errstate(over="ignore", invalid="ignore"):
        if np.isfinite(low).all() and np.isfinite(high).all():
            origin = low
            values -= origin
        else:
            finite = np.isfinite(values)
            count = finite.sum(0).astype(np.float64)
            low = values.min(0, where=finite, initial=np.inf)
            high = values.max(0, where=finite, initial=-np.inf)
            origin = np.where(count > 0, low, 0.0)
            values = np.where(finite, values - origin, 0.0)
        total = _sum_in_order(values)
        shift = total / np.maximum(count, 1)
        squares = np.maximum(_sum_in_order(values * values) - total * shift, 0.0)
    return np.stack([count, origin + shift, squares, low, high])


def _sum_in_order(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Add up each column from its first row to its last. Along contiguous memory, `sum` would add pairs first."""
    return np.asarray(values.cumsum(0)[-1] if values.flags.f_contiguous else values.sum(0))
