"""The rows that windows are cut from, in host memory."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from shardwin.plan.arithmetic import Ints
from shardwin.read.landing import Landing
from shardwin.store.array_part import ArrayPart
from shardwin.store.snapshot import Snapshot
from shardwin.stream.background import single_threaded
from shardwin.stream.convert import Recipe
from shardwin.stream.memory import pages, typed

_SLAB_BYTES = 2**21


class Gatherer(Protocol):
    def gather(self, name: str, starts: Ints, out: torch.Tensor) -> None:
        """Cut one output of the windows that start at these buffer rows into `out`, in its cut shape."""


class Buffer(Gatherer, Protocol):
    """Only the thread that cuts batches calls `landing` and `arrive`."""

    def landing(self) -> Landing:
        """For one read task. The rows that it overwrites are those that all gathers so far may have used."""

    def arrive(self, landing: Any) -> None:
        """The task has ended, and later gathers may use its rows."""


def overlapping(recipe: Recipe, name: str, table: torch.Tensor) -> torch.Tensor:
    """A view of (rows, columns) whose item i is the window that starts at row i."""
    rows, width = recipe.outputs[name].rows, table.shape[1]
    shape, strides = (len(table) - rows.last, rows.count, width), (width, rows.step * width, 1)
    windows = table.as_strided(shape, strides, table.storage_offset() + rows.first * width)
    if recipe.transposed(name):
        return windows.transpose(1, 2)
    return windows.flatten(1) if rows.step == 1 else windows


def select(windows: torch.Tensor, starts: torch.Tensor, out: torch.Tensor) -> None:
    """The gather, on any device."""
    torch.index_select(windows, 0, starts, out=out.view(len(out), *windows.shape[1:]))


class HostBuffer:
    def __init__(self, recipe: Recipe, rows: int) -> None:
        self._schema, self._conversions = recipe.rule.schema, recipe.conversions()
        self._tables, self._windows = {}, {}
        for name, output in recipe.outputs.items():
            dtype = recipe.dtypes[name]
            self._tables[name] = typed(
                pages(rows * output.width * dtype.itemsize), (rows, output.width), dtype
            )
            self._windows[name] = overlapping(recipe, name, self._tables[name])
        self._arrays = {c.field: (c, self._tables[c.output].numpy()) for c in self._conversions if c.identity}
        self._local = threading.local()

    def landing(self) -> Landing:
        return self

    def arrive(self, landing: Any) -> None:
        """Host memory is ready as soon as it is written."""

    @contextmanager
    def place(self, field: str, row: int, count: int) -> Iterator[NDArray[Any]]:
        """Rows that need no conversion are read straight into the buffer."""
        spec = self._schema.spec(field)
        direct, table = self._arrays.get(field, (None, None))
        raw = (
            self._scratch(count * spec.row_bytes).view(spec.dtype)
            if table is None
            else table[row : row + count]
        )
        yield raw.reshape(count, *spec.row_shape)
        for conversion in self._conversions:
            if conversion.field == field and conversion is not direct:
                single_threaded()
                conversion(
                    torch.from_numpy(raw.reshape(count, -1)),
                    self._tables[conversion.output][row : row + count],
                )

    def gather(self, name: str, starts: Ints, out: torch.Tensor) -> None:
        select(self._windows[name], torch.from_numpy(starts), out)

    def _scratch(self, size: int) -> NDArray[np.uint8]:
        if len(getattr(self._local, "block", ())) < size:
            self._local.block = pages(size)
        block: NDArray[np.uint8] = self._local.block
        return block[:size]


class BorrowedRows:
    """The caller's own arrays as the buffer, whose rows are corpus rows. They are converted after the cut."""

    def __init__(self, recipe: Recipe, snapshot: Snapshot) -> None:
        self._recipe, self._snapshot, self._conversions = recipe, snapshot, recipe.conversions()
        self._fields = [part.fields for part in snapshot.parts if isinstance(part, ArrayPart)]

    def gather(self, name: str, starts: Ints, out: torch.Tensor) -> None:
        rows = self._recipe.outputs[name].rows
        steps = np.arange(rows.first, rows.last + 1, rows.step)
        out = out.transpose(1, 2) if self._recipe.transposed(name) else out
        for conversion in (c for c in self._conversions if c.output == name):
            spec = self._recipe.rule.schema.spec(conversion.field)
            slab = max(_SLAB_BYTES // (rows.count * max(spec.row_bytes, 8)), 1)
            direct = conversion.identity and out.is_contiguous()
            for first in range(0, len(starts), slab):
                some, place = starts[first : first + slab], out[first : first + slab]
                raw = place.numpy() if direct else spec.empty(len(some) * rows.count)
                self._take(conversion.field, some, steps, raw.reshape(len(some), rows.count, *spec.row_shape))
                if not direct:
                    conversion(torch.from_numpy(raw.reshape(len(some), rows.count, -1)), place)

    def _take(self, field: str, starts: Ints, steps: Ints, out: NDArray[Any]) -> None:
        parts = self._snapshot.part_at(starts)
        rows = (starts - self._snapshot.part_starts[parts])[:, None] + steps
        distinct = np.unique(parts).tolist()
        for part in distinct:
            source = self._fields[part][field]
            # np.take is the fastest, but first copies the whole of a source that is not contiguous.
            if (
                len(distinct) == 1
                and source.flags.c_contiguous
                and source.flags.aligned
                and source.dtype == out.dtype
            ):
                np.take(source, rows, axis=0, out=out, mode="clip")
            else:
                out[parts == part] = source[rows[parts == part]]
