"""The rows that windows are gathered from, in host memory."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardwin.arithmetic import Ints
from shardwin.batch.gather import RowSource
from shardwin.batch.memory import as_array, pages, typed
from shardwin.batch.openmp import single_threaded
from shardwin.batch.outputs import OutputSpec
from shardwin.native.gather import overlapping, select, with_kernel
from shardwin.parts.array_part import ArrayPart
from shardwin.parts.snapshot import Snapshot
from shardwin.read.destination import Destination, ReadInto, RowRange
from shardwin.select.geometry import Rows

_SLAB_BYTES = 2**21
_SLICE_FROM_BYTES = 2**11


class HostBuffer(RowSource):
    def __init__(self, spec: OutputSpec, rows: int) -> None:
        self._schema = spec.rule.schema
        self._conversions = spec.conversions()
        self._spec = spec
        self._tables = {}
        self._with_lead = {}
        self._windows = {}
        lead = spec.rule.lead_rows
        for name, output in spec.outputs.items():
            dtype = spec.dtypes[name]
            block = pages((lead + rows) * output.width * dtype.itemsize, inherited=False)
            table = typed(block, (lead + rows, output.width), dtype)
            self._tables[name] = table[lead:]
            self._with_lead[name] = as_array(table)
            self._windows[name] = overlapping(table, output.rows, spec.transposed(name))
        self._arrays = {c.field: (c, self._tables[c.output].numpy()) for c in self._conversions if c.identity}
        fields = [conversion.field for conversion in self._conversions]
        self._straight = {
            field: table for field, (_, table) in self._arrays.items() if fields.count(field) == 1
        }
        self._local = threading.local()

    def destination(self) -> Destination:
        return self

    def arrive(self, destination: Any) -> None:
        """Host memory is ready as soon as it is written."""

    def fill(self, ranges: Sequence[RowRange], read: ReadInto) -> Sequence[RowRange]:
        """Those that need no conversion."""
        tables = self._straight
        straight = [rows for rows in ranges if rows.fetch.field in tables]
        outs = [tables[rows.fetch.field][rows.row : rows.row + rows.stop - rows.start] for rows in straight]
        read(straight, outs)
        return [rows for rows in ranges if rows.fetch.field not in tables]

    @contextmanager
    def place(self, field: str, row: int, count: int) -> Iterator[NDArray[Any]]:
        """Rows that need no conversion are read straight into the buffer."""
        stored = self._schema.spec(field)
        direct, table = self._arrays.get(field, (None, None))
        raw = (
            self._scratch(count * stored.row_bytes).view(stored.dtype)
            if table is None
            else table[row : row + count]
        )
        yield raw.reshape(count, *stored.row_shape)
        for conversion in self._conversions:
            if conversion.field == field and conversion is not direct:
                single_threaded()
                conversion(
                    torch.from_numpy(raw.reshape(count, -1)),
                    self._tables[conversion.output][row : row + count],
                )

    def gather(self, starts: Ints, outs: dict[str, torch.Tensor]) -> None:
        spec = self._spec
        if lead := spec.rule.lead_rows:
            starts = starts + lead
        for name, out in outs.items():
            if not with_kernel(
                self._with_lead[name], spec.outputs[name].rows, spec.transposed(name), starts, as_array(out)
            ):
                select(self._windows[name], torch.from_numpy(starts), out)

    def _scratch(self, size: int) -> NDArray[np.uint8]:
        if len(getattr(self._local, "block", ())) < size:
            self._local.block = pages(size)
        block: NDArray[np.uint8] = self._local.block
        return block[:size]


class BorrowedRows(RowSource):
    """The caller's own arrays as the buffer, whose rows are corpus rows. They are converted after the gather."""

    def __init__(self, spec: OutputSpec, snapshot: Snapshot) -> None:
        self._spec = spec
        self._snapshot = snapshot
        self._conversions = spec.conversions()
        self._fields = [part.fields for part in snapshot.parts if isinstance(part, ArrayPart)]

    def gather(self, starts: Ints, outs: dict[str, torch.Tensor]) -> None:
        for conversion in self._conversions:
            out = outs[conversion.output]
            rows = self._spec.outputs[conversion.output].rows
            transposed = self._spec.transposed(conversion.output)
            if conversion.identity and self._take_fast(
                conversion.field, rows, transposed, starts, out.numpy()
            ):
                continue
            stored = self._spec.rule.schema.spec(conversion.field)
            slab = max(_SLAB_BYTES // (rows.count * max(stored.row_bytes, 8)), 1)
            for first in range(0, len(starts), slab):
                some = starts[first : first + slab]
                place = out[first : first + slab]
                raw = np.empty((len(some), rows.count, *stored.row_shape), stored.dtype)
                if not self._take_fast(conversion.field, rows, False, some, raw):
                    self._take(conversion.field, rows, some, raw)
                place = place.transpose(1, 2) if transposed else place
                conversion(torch.from_numpy(raw.reshape(len(some), rows.count, -1)), place)

    def _take_fast(self, field: str, rows: Rows, transposed: bool, starts: Ints, out: NDArray[Any]) -> bool:
        source = self._fields[0][field]
        plain = len(self._fields) == 1 and source.flags.c_contiguous and source.dtype == out.dtype
        return (
            plain and not self._begins_outside(starts) and with_kernel(source, rows, transposed, starts, out)
        )

    def _begins_outside(self, starts: Ints) -> bool:
        """Whether the padding of any window lies before its array."""
        return bool(self._spec.rule.geometry.padding and starts.min() < 0)

    def _take(self, field: str, rows: Rows, starts: Ints, out: NDArray[Any]) -> None:
        """From any number of arrays, of any strides and byte order."""
        parts = self._snapshot.part_at(starts + rows.last)
        starts = starts - self._snapshot.part_starts[parts]
        if out[0].nbytes >= _SLICE_FROM_BYTES and not self._begins_outside(starts):
            for window, part, start in zip(out, parts.tolist(), starts.tolist(), strict=True):
                window[...] = self._fields[part][field][
                    start + rows.first : start + rows.last + 1 : rows.step
                ]
            return
        every = np.maximum(starts[:, None] + np.arange(rows.first, rows.last + 1, rows.step), 0)
        for part in np.unique(parts).tolist():
            out[parts == part] = self._fields[part][field][every[parts == part]]
