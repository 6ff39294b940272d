"""All that touches CUDA itself. The logic above it runs unchanged on the tests' model of streams."""

import gc
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch.utils.data import get_worker_info

from shardwin.errors import ShardwinError


class Gpu:
    """One CUDA device. Streams and events are torch's; "current" is per thread, as in torch."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._side_streams: dict[str, Any] = {}

    def current_stream(self) -> Any:
        return torch.cuda.current_stream(self.device)

    def new_stream(self) -> Any:
        """Return a stream that the caller's own calls of `torch.cuda.Stream()` do not give.

        torch makes no new streams. It has 32 for each priority and deals them out in turn, so at the default priority
        a graph's capture could get ours. Those of the highest priority go only to whoever asks for that.
        """
        stream: Any = torch.cuda.Stream
        with torch.cuda.device(self.device):
            return stream(self.device, priority=min(stream.priority_range()))

    def side_stream(self, purpose: str) -> Any:
        """Return the side stream for a purpose, which is always the same one.

        torch keeps freed memory by stream, so each new stream would strand the memory of the last.
        """
        if purpose not in self._side_streams:
            self._side_streams.setdefault(purpose, self.new_stream())
        return self._side_streams[purpose]

    def on(self, stream: Any) -> AbstractContextManager[Any]:
        """Make `stream` current. Never yield a batch from inside: the caller's work would land on it."""
        return torch.cuda.stream(stream)

    def adopt(self) -> None:
        """Make this the device of a new thread, which would else open a context on GPU 0."""
        torch.cuda.set_device(self.device)

    def mark(self, stream: Any) -> Any:
        """Record an event after all that is queued on `stream`. A thread that waits for the event sleeps."""
        event: Any = torch.cuda.Event
        return stream.record_event(event(blocking=True))

    def stamp(self, stream: Any) -> Any:
        """Record an event that notes when `stream` has come that far."""
        event: Any = torch.cuda.Event
        return stream.record_event(event(enable_timing=True))

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Allocate device memory.

        Once freed, the memory is reused at once on the current stream, unless `share` says to wait.
        """
        return torch.empty(shape, dtype=dtype, device=self.device)

    def share(self, tensor: torch.Tensor, stream: Any) -> None:
        """Keep the memory of `tensor`, once freed, until what `stream` has queued by then has run."""
        tensor.record_stream(stream)

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.device == self.device

    def pinned(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Allocate pinned host memory.

        Once freed, the memory is not reused before the copies from it have run: torch sees to that.
        """
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        return tensor.is_pinned()

    def copy(self, source: torch.Tensor, out: torch.Tensor) -> None:
        """Queue a copy on the current stream."""
        out.copy_(source, non_blocking=True)

    def launch(self, function: Callable[..., object], *tensors: torch.Tensor) -> None:
        """Queue, on the current stream, operations that touch only `tensors` and their own temporaries."""
        function(*tensors)

    def memory(self) -> tuple[int, int]:
        """Bytes that can still be had, counting those that torch holds unused; and the total."""
        free, total = torch.cuda.mem_get_info(self.device)
        unused = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return free + unused, total


def parse_device(device: Any, dtype: torch.dtype | None = None) -> torch.device:
    """Return the device that the caller has named. Raise if this machine lacks it, or it cannot hold `dtype`."""
    try:
        parsed = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ShardwinError(
            f'device must be one such as "cpu", "cuda" or "cuda:1", not {device!r}: {error}'
        ) from None
    if (count := _device_count(parsed)) is not None and (parsed.index or 0) >= count:
        kind = "GPU" if parsed.type == "cuda" else f"{parsed.type} device"
        found = f"only {count}" if count else f"no {kind} (this is torch {torch.__version__})"
        remedy = "a lower index" if count else 'device="cpu", or a machine and a build of torch that have one'
        raise ShardwinError(f'device="{parsed}" was asked for, but torch finds {found}. Use {remedy}.')
    if dtype is not None and not can_hold(parsed, dtype):
        raise ShardwinError(
            f'device="{parsed}" has no {dtype}. Use dtype=torch.float32, with normalize= if the columns have large '
            'offsets; or device="cpu".'
        )
    return parsed


def can_hold(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type != "mps" or dtype not in (torch.float64, torch.complex128)


def _device_count(device: torch.device) -> int | None:
    """Return how many devices of this type there are, or None if this one is there and the others are not counted."""
    if device.type == "cuda":
        return gpu_count()
    # Counting does not start the device's runtime, which a process that is yet to fork must not do.
    if device.type != "cpu" and (count := getattr(getattr(torch, device.type, None), "device_count", None)):
        return int(count())
    try:
        torch.empty(0, device=device)
    except (RuntimeError, ImportError, AssertionError):
        return 0
    return None


def gpu_count() -> int:
    return torch.cuda.device_count()


def refuse_worker(device: torch.device) -> None:
    if device.type != "cpu" and get_worker_info() is not None:
        raise ShardwinError(
            f'device="{device}" cannot be used inside a DataLoader worker. Use num_workers=0, which is the '
            f'fastest; or leave device out and wrap the loader in sw.Prefetcher(loader, "{device}").'
        )


def open_gpu(device: torch.device) -> Gpu:
    """Plain "cuda" is the calling thread's current device."""
    return _gpu(torch.cuda.current_device() if device.index is None else device.index)


@cache
def _gpu(index: int) -> Gpu:
    # A forked worker aborts if it destroys a CUDA object. The traceback of an error can leave one in a reference
    # cycle, so a child must not collect its parent's garbage.
    os.register_at_fork(after_in_child=gc.freeze)
    return Gpu(torch.device("cuda", index))


class StreamClock:
    """The `DeviceClock` of a GPU. It asks, and never waits."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    def busy(self) -> bool:
        return not self._gpu.current_stream().query()

    def stamp(self) -> Any:
        return self._gpu.stamp(self._gpu.current_stream())

    def seconds_between(self, first: Any, second: Any) -> float | None:
        if not (second.query() and first.query()):
            return None
        return max(float(first.elapsed_time(second)) / 1000, 0.0)
