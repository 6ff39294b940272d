"""The rows route: the buffer lives on the GPU, and windows are gathered there.

Rows are read and converted into pinned staging, and go from there into the buffer on a side stream. Gathers run on
the caller's current stream, so a batch is an ordinary tensor of that stream.

Who waits for whom:

- a staging block is written again only after its copy has run (a read thread sleeps on the event);
- the side stream overwrites a slot only after the gathers queued before the slot was given up;
- the caller's stream gathers only after the uploads of the rows that it needs;
- a stream that the caller changes to first waits for the one before, which so passes these duties on;
- the buffer is freed only after both streams are done with it.
"""

import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardwin.engine.cuda import Gpu
from shardwin.engine.feed import ReadInto
from shardwin.engine.host import as_array
from shardwin.engine.outputs import OutputSpec, torch_dtype
from shardwin.errors import ShardwinError
from shardwin.plan.geometry import Rows
from shardwin.store.read.copying import Blocks, Ranges
from shardwin.util.arithmetic import Ints, offsets
from shardwin.util.units import format_bytes


def table_bytes(spec: OutputSpec, rows: int) -> int:
    return rows * sum(spec.width(name) * spec.dtypes[name].itemsize for name in spec.outputs)


class DeviceBuffer:
    """A buffer on the GPU, which also allocates its batches.

    Each of its `stages` staging blocks holds `stage_rows` rows of each output.
    """

    def __init__(self, gpu: Gpu, spec: OutputSpec, rows: int, stage_rows: int, stages: int) -> None:
        self._gpu = gpu
        self.device = gpu.device
        self._stage_rows = stage_rows
        self._side = gpu.side_stream("rows")
        self._stream = gpu.current_stream()
        self._lead = spec.rule.lead_rows
        self._tables = self._allocate(spec, self._lead + rows)
        self._windows = {
            name: _overlapping(table, spec.outputs[name].rows, spec.transposed(name))
            for name, table in self._tables.items()
        }
        # One allocation, since torch rounds each pinned one up to a power of two.
        sizes = [-(-table[:1].nbytes * stage_rows // 64) * 64 for table in self._tables.values()]
        self._stages: queue.SimpleQueue[tuple[dict[str, torch.Tensor], Any]] = queue.SimpleQueue()
        for block in gpu.pinned((stages, sum(sizes)), torch.uint8):
            staged = {
                name: own[: table[:1].nbytes * stage_rows].view(table.dtype).view(stage_rows, -1)
                for (name, table), own in zip(self._tables.items(), block.split(sizes), strict=True)
            }
            self._stages.put((staged, None))
        self._counting = threading.Lock()
        self.bytes_transferred = 0

    def follow(self) -> None:
        """Call before each batch: take up the caller's current stream."""
        if (current := self._gpu.current_stream()) != self._stream:
            self._hand_over(current)
            self._stream = current

    def destination(self) -> "_Upload":
        return _Upload(self, self._gpu.mark(self._stream))

    def arrive(self, destination: "_Upload") -> None:
        if destination.uploaded is not None:
            self._stream.wait_event(destination.uploaded)

    def gather(self, starts: Ints, outs: dict[str, torch.Tensor]) -> None:
        on_device = self.upload(starts + self._lead if self._lead else starts)
        for name, out in outs.items():
            self._gpu.launch(_select, self._windows[name], on_device, out)

    def empty(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return self._gpu.empty(shape, dtype)

    def apply(self, function: Callable[..., object], *tensors: torch.Tensor) -> None:
        self._gpu.launch(function, *tensors)

    def upload(self, array: NDArray[Any]) -> torch.Tensor:
        """Copy a small array on the current stream, through pinned memory.

        From pageable memory the copy would block.
        """
        dtype = torch_dtype(array.dtype)
        staged = self._gpu.pinned(array.shape, dtype)
        out = self._gpu.empty(array.shape, dtype)
        staged.numpy()[...] = array
        self._gpu.copy(staged, out)
        self._count(array.nbytes)
        return out

    def settle(self) -> None:
        """Wait for all uploads, and let go of their events. Call this after the read threads of a pass have stopped."""
        self._gpu.mark(self._side).synchronize()
        for _ in range(self._stages.qsize()):
            self._stages.put((self._stages.get()[0], None))

    def stage(self, upload: "_Upload", outputs: Sequence[str], wanted: Ranges, read: ReadInto) -> None:
        """Do `Destination.fill` in a read thread. The ranges are laid end to end, and cut into staging blocks."""
        self._gpu.adopt()
        bounds = offsets(wanted.stops)
        for first in range(0, bounds[-1], self._stage_rows):
            stop = first + self._stage_rows
            own = np.flatnonzero((bounds[:-1] < stop) & (bounds[1:] > first))
            begins = np.maximum(bounds[own], first)
            skipped = begins - bounds[own]
            staged = Ranges.of(
                wanted.starts[own] + skipped, begins - first, 0, np.minimum(bounds[own + 1], stop) - begins
            )
            self._upload_stage(upload, outputs, staged, self._lead + wanted.slots[own] + skipped, read)

    def _upload_stage(
        self, upload: "_Upload", outputs: Sequence[str], staged: Ranges, rows: Ints, read: ReadInto
    ) -> None:
        gpu = self._gpu
        block, copied = self._stages.get()
        try:
            if copied is not None:
                self._await_stage(copied)
            read(staged, {name: Blocks([as_array(block[name])], streaming=True) for name in outputs})
            with gpu.on(self._side):
                self._await_gathers(upload.released)
                for slot, row, count in np.stack([staged.slots, rows, staged.stops]).T.tolist():
                    for name in outputs:
                        gpu.copy(block[name][slot : slot + count], self._tables[name][row : row + count])
                copied = upload.uploaded = gpu.mark(self._side)
            self._count(int(staged.stops.sum()) * sum(block[name][0].nbytes for name in outputs))
        finally:
            self._stages.put((block, copied))

    def _await_stage(self, copied: Any) -> None:
        copied.synchronize()

    def _await_gathers(self, released: Any) -> None:
        self._side.wait_event(released)

    def _hand_over(self, stream: Any) -> None:
        stream.wait_event(self._gpu.mark(self._stream))
        for table in self._tables.values():
            self._gpu.share(table, stream)

    def _count(self, size: int) -> None:
        with self._counting:
            self.bytes_transferred += size

    def _allocate(self, spec: OutputSpec, rows: int) -> dict[str, torch.Tensor]:
        gpu = self._gpu
        try:
            return {name: gpu.empty((rows, spec.width(name)), spec.dtypes[name]) for name in spec.outputs}
        except torch.OutOfMemoryError as error:
            raise ShardwinError(
                f"The buffer needs {format_bytes(table_bytes(spec, rows))} on {gpu.device}, where "
                f'{format_bytes(gpu.memory()[0])} is free. Lower memory, or keep the rows in RAM with buffer="host".'
            ) from error


class _Upload:
    """The destination of one read task."""

    def __init__(self, buffer: DeviceBuffer, released: Any) -> None:
        self._buffer = buffer
        self.released = released
        self.uploaded: Any = None

    def fill(self, outputs: Sequence[str], wanted: Ranges, read: ReadInto) -> None:
        self._buffer.stage(self, outputs, wanted, read)


def _overlapping(table: torch.Tensor, rows: Rows, transposed: bool) -> torch.Tensor:
    """Return a view of (rows, columns) whose item i is the window that starts at row i."""
    width = table.shape[1]
    shape = (len(table) - rows.last, rows.count, width)
    strides = (width, rows.step * width, 1)
    windows = table.as_strided(shape, strides, table.storage_offset() + rows.first * width)
    if transposed:
        return windows.transpose(1, 2)
    return windows.flatten(1) if rows.step == 1 else windows


def _select(windows: torch.Tensor, starts: torch.Tensor, out: torch.Tensor) -> None:
    torch.index_select(windows, 0, starts, out=out.view(len(out), *windows.shape[1:]))
