"""The rows route: the buffer lives on the GPU, and windows are gathered there.

Rows go from pinned staging into the buffer on a side stream. Gathers run on the caller's current stream, so
a batch is an ordinary tensor of that stream. Who waits for whom:

- a staging block is written again only after its copy has run (a read thread sleeps on the event);
- the side stream overwrites a slot only after the gathers queued before the slot was given up;
- the caller's stream gathers only after the uploads of the rows that it needs;
- a stream that the caller changes to first waits for the one before, which so passes these duties on;
- the buffer is freed only after both streams are done with it.
"""

import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from numpy.typing import NDArray

from shardwin.arithmetic import Ints
from shardwin.batch.gather import RowSource
from shardwin.batch.outputs import OutputSpec, torch_dtype
from shardwin.device.cuda import Gpu
from shardwin.errors import ShardwinError
from shardwin.native.gather import overlapping, select
from shardwin.read.destination import ReadInto, RowRange
from shardwin.units import format_bytes


def table_bytes(spec: OutputSpec, rows: int) -> int:
    return rows * sum(output.width * spec.dtypes[name].itemsize for name, output in spec.outputs.items())


class DeviceBuffer(RowSource):
    """It is also the allocator of its batches. Each of `stages` staging blocks holds `stage_bytes`."""

    def __init__(self, gpu: Gpu, spec: OutputSpec, rows: int, stage_bytes: int, stages: int) -> None:
        self._gpu = gpu
        self._schema = spec.rule.schema
        self._side = gpu.side_stream("rows")
        self._stream = gpu.current_stream()
        self._conversions = [conversion.to(gpu.device) for conversion in spec.conversions()]
        self._lead = spec.rule.lead_rows
        self._tables = self._allocate(spec, self._lead + rows)
        self._windows = {
            name: overlapping(table, spec.outputs[name].rows, spec.transposed(name))
            for name, table in self._tables.items()
        }
        # One allocation, since torch rounds each pinned one up to a power of two.
        blocks = gpu.pinned((stages, stage_bytes + -stage_bytes % 4096), torch.uint8)
        self._stages: queue.SimpleQueue[tuple[torch.Tensor, Any]] = queue.SimpleQueue()
        for block in blocks:
            self._stages.put((block, None))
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
            self._gpu.launch(select, self._windows[name], on_device, out)

    def empty(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return self._gpu.empty(shape, dtype)

    def apply(self, function: Callable[..., object], *tensors: torch.Tensor) -> None:
        self._gpu.launch(function, *tensors)

    def upload(self, array: NDArray[Any]) -> torch.Tensor:
        """A small array, on the current stream. From pageable memory the copy would wait for the stream."""
        dtype = torch_dtype(array.dtype)
        staged = self._gpu.pinned(array.shape, dtype)
        out = self._gpu.empty(array.shape, dtype)
        staged.numpy()[...] = array
        self._gpu.copy(staged, out)
        self._count(array.nbytes)
        return out

    def settle(self) -> None:
        """After the read threads of a pass have stopped: let no upload outlast it."""
        self._gpu.mark(self._side).synchronize()

    @contextmanager
    def stage(self, upload: "_Upload", field: str, row: int, count: int) -> Iterator[NDArray[Any]]:
        """In a read thread: `Destination.place`."""
        gpu = self._gpu
        stored = self._schema.spec(field)
        gpu.adopt()
        block, copied = self._stages.get()
        try:
            if copied is not None:
                self._await_stage(copied)
            staged = block[: count * stored.row_bytes].view(torch_dtype(stored.dtype)).view(count, -1)
            yield staged.numpy().reshape(count, *stored.row_shape)
            with gpu.on(self._side):
                self._await_gathers(upload.released)
                self._convert(field, staged, slice(self._lead + row, self._lead + row + count))
                copied = upload.uploaded = gpu.mark(self._side)
            self._count(staged.nbytes)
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

    def _convert(self, field: str, staged: torch.Tensor, rows: slice) -> None:
        conversions = [conversion for conversion in self._conversions if conversion.field == field]
        direct = next((conversion for conversion in conversions if conversion.identity), None)
        raw = (
            self._tables[direct.output][rows]
            if direct
            else self._gpu.empty(tuple(staged.shape), staged.dtype)
        )
        self._gpu.copy(staged, raw)
        for conversion in conversions:
            if conversion is not direct:
                self._gpu.launch(conversion, raw, self._tables[conversion.output][rows])

    def _count(self, size: int) -> None:
        with self._counting:
            self.bytes_transferred += size

    def _allocate(self, spec: OutputSpec, rows: int) -> dict[str, torch.Tensor]:
        gpu = self._gpu
        try:
            return {
                name: gpu.empty((rows, out.width), spec.dtypes[name]) for name, out in spec.outputs.items()
            }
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

    def fill(self, ranges: Sequence[RowRange], read: ReadInto) -> Sequence[RowRange]:
        """Each range needs a staging block of its own."""
        return ranges

    def place(self, field: str, row: int, count: int) -> Any:
        return self._buffer.stage(self, field, row, count)
