"""The gather: from a table of rows and the rows at which windows start, to a batch."""

from typing import Any

import torch
from numpy.typing import NDArray

from shardwin import kernels
from shardwin.arithmetic import Ints
from shardwin.select.geometry import Rows


def overlapping(table: torch.Tensor, rows: Rows, transposed: bool) -> torch.Tensor:
    """A view of (rows, columns) whose item i is the window that starts at row i."""
    width = table.shape[1]
    shape = (len(table) - rows.last, rows.count, width)
    strides = (width, rows.step * width, 1)
    windows = table.as_strided(shape, strides, table.storage_offset() + rows.first * width)
    if transposed:
        return windows.transpose(1, 2)
    return windows.flatten(1) if rows.step == 1 else windows


def select(windows: torch.Tensor, starts: torch.Tensor, out: torch.Tensor) -> None:
    """On any device, from an `overlapping` view."""
    torch.index_select(windows, 0, starts, out=out.view(len(out), *windows.shape[1:]))


def with_kernel(table: NDArray[Any], rows: Rows, transposed: bool, starts: Ints, out: NDArray[Any]) -> bool:
    """Cut windows from the C-contiguous host `table`; False, with nothing done, if the kernel is not built."""
    if kernels.gather:
        item_bytes = table.itemsize if transposed else 0
        kernels.gather.gather(
            out, table, starts, table.nbytes // len(table), rows.first, rows.count, rows.step, item_bytes
        )
    return bool(kernels.gather)
