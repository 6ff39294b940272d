"""The rows that windows are cut from, in host memory."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from shardwin.arithmetic import Ints
from shardwin.background import single_threaded
from shardwin.batch.memory import as_array, pages, typed
from shardwin.batch.outputs import Recipe
from shardwin.native.gather import overlapping, select, with_kernel
from shardwin.parts.array_part import ArrayPart
from shardwin.parts.snapshot import Snapshot
from shardwin.read.destination import Landing
from shardwin.select.window import Rows

_SLAB_BYTES = 2**21
_SLICE_FROM_BYTES = 2**11


class Gatherer(Protocol):
    def gather(self, name: str, starts: Ints, out: torch.Tensor) -> None:
        """Cut one output of the windows that start at these buffer rows into `out`, in its cut shape."""


class Buffer(Gatherer, Protocol):
    """Only the thread that cuts batches calls `landing` and `arrive`."""

    def landing(self) -> Landing:
        """For one read task. The rows that it overwrites are those that all gathers so far may have used."""

    def arrive(self, landing: Any) -> None:
        """The task has ended, and later gathers may use its rows."""


class HostBuffer:
    def __init__(self, recipe: Recipe, rows: int) -> None:
        self._schema, self._conversions = recipe.rule.schema, recipe.conversions()
        self._recipe, self._tables, self._windows = recipe, {}, {}
        for name, output in recipe.outputs.items():
            dtype = recipe.dtypes[name]
            self._tables[name] = typed(
                pages(rows * output.width * dtype.itemsize), (rows, output.width), dtype
            )
            self._windows[name] = overlapping(self._tables[name], output.rows, recipe.transposed(name))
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
        rows, transposed = self._recipe.outputs[name].rows, self._recipe.transposed(name)
        if not with_kernel(as_array(self._tables[name]), rows, transposed, starts, as_array(out)):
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
        rows, transposed = self._recipe.outputs[name].rows, self._recipe.transposed(name)
        for conversion in (c for c in self._conversions if c.output == name):
            if conversion.identity and self._take_fast(
                conversion.field, rows, transposed, starts, out.numpy()
            ):
                continue
            spec = self._recipe.rule.schema.spec(conversion.field)
            slab = max(_SLAB_BYTES // (rows.count * max(spec.row_bytes, 8)), 1)
            for first in range(0, len(starts), slab):
                some, place = starts[first : first + slab], out[first : first + slab]
                raw = np.empty((len(some), rows.count, *spec.row_shape), spec.dtype)
                if not self._take_fast(conversion.field, rows, False, some, raw):
                    self._take(conversion.field, rows, some, raw)
                place = place.transpose(1, 2) if transposed else place
                conversion(torch.from_numpy(raw.reshape(len(some), rows.count, -1)), place)

    def _take_fast(self, field: str, rows: Rows, transposed: bool, starts: Ints, out: NDArray[Any]) -> bool:
        source = self._fields[0][field]
        plain = len(self._fields) == 1 and source.flags.c_contiguous and source.dtype == out.dtype
        return plain and with_kernel(source, rows, transposed, starts, out)

    def _take(self, field: str, rows: Rows, starts: Ints, out: NDArray[Any]) -> None:
        """From any number of arrays, of any strides and byte order."""
        parts = self._snapshot.part_at(starts)
        starts = starts - self._snapshot.part_starts[parts]
        if out[0].nbytes >= _SLICE_FROM_BYTES:
            for window, part, start in zip(out, parts.tolist(), starts.tolist(), strict=True):
                window[...] = self._fields[part][field][
                    start + rows.first : start + rows.last + 1 : rows.step
                ]
            return
        every = starts[:, None] + np.arange(rows.first, rows.last + 1, rows.step)
        for part in np.unique(parts).tolist():
            out[parts == part] = self._fields[part][field][every[parts == part]]
