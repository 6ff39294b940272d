"""Column moments that merge without losing digits: count, mean, squared deviations, minimum, maximum."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.native import kernels

Moments = NDArray[np.float64]
"""(5, columns), over the finite values. A column without one has 0, 0, 0, +inf, -inf."""

_SLAB_VALUES = 2**18  # With smaller slabs, threads spend their time handing the GIL over.


def no_moments(columns: int) -> Moments:
    return np.repeat([[0.0], [0.0], [0.0], [np.inf], [-np.inf]], columns, axis=1)


def moments_of(rows: NDArray[Any]) -> Moments:
    """Return the moments of (rows, columns), computed in slabs that stay in the processor's cache."""
    step = max(_SLAB_VALUES // max(rows.shape[1], 1), 64)
    of_slab = _with_kernel if kernels.moments else _with_numpy
    slabs = [of_slab(rows[start : start + step]) for start in range(0, len(rows), step)]
    return merged(np.stack(slabs)) if slabs else no_moments(rows.shape[1])


def merged(stack: NDArray[np.float64]) -> Moments:
    """Merge n sets of moments, of the shape (n, 5, columns), into one."""
    count, mean, squares, low, high = stack.transpose(1, 0, 2)
    total = count.sum(0)
    with np.errstate(over="ignore", invalid="ignore"):
        # Measured from one of the means, a constant column keeps its exact value and no spread.
        origin = np.take_along_axis(mean, count.argmax(0)[None], 0)[0]
        centre = origin + (count * (mean - origin)).sum(0) / np.maximum(total, 1)
        spread = (squares + count * (mean - centre) ** 2).sum(0)
    return np.stack([total, centre, spread, low.min(0), high.max(0)])


def _with_kernel(rows: NDArray[Any]) -> Moments:
    dtype = np.dtype(np.float32 if np.can_cast(rows.dtype, np.float32) else np.float64)
    if rows.dtype != dtype or rows.strides[1] != dtype.itemsize or not rows.flags.aligned:
        rows = rows.astype(dtype, order="C")
    moments = np.empty((5, rows.shape[1]))
    kernels.moments.moments(
        moments, rows.view(dtype)
    )  # NumPy names a dtype otherwise if its byte order is spelled out.
    return moments


def _with_numpy(rows: NDArray[Any]) -> Moments:
    if rows.shape[1] < 16:
        rows = np.asfortranarray(rows)  # NumPy reduces short rows one call at a time.
    low, high = rows.min(0).astype(np.float64), rows.max(0).astype(np.float64)
    values = rows.astype(np.float64)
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
        total = values.sum(0)
        shift = total / np.maximum(count, 1)
        squares = np.maximum(np.einsum("ij,ij->j", values, values) - total * shift, 0.0)
    return np.stack([count, origin + shift, squares, low, high])
