"""Moving finished batches to a device, ahead of their use: `send` in a background thread, `receive` later."""

from collections.abc import Callable, Mapping, MutableMapping
from copy import copy
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from shardwin.engine import cuda


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], batch: Any) -> Any:
    """Return `batch` with `function` applied to the tensors in its tuples, named tuples, lists and dicts."""
    if isinstance(batch, torch.Tensor):
        return function(batch)
    if isinstance(batch, PackedSequence):  # Its batch_sizes must stay on the CPU.
        data, order, inverse = map_tensors(
            function, [batch.data, batch.sorted_indices, batch.unsorted_indices]
        )
        return type(batch)(data, batch.batch_sizes, order, inverse)
    if isinstance(batch, Mapping):
        mapped = {key: map_tensors(function, value) for key, value in batch.items()}
        if not isinstance(batch, MutableMapping):
            return mapped
        result = copy(batch)
        result.update(mapped)
        return result
    if isinstance(batch, tuple | list):
        items = [map_tensors(function, item) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return batch


class Transfer:
    """Plain copies, for any device but CUDA, and none at all of a tensor that is on the device already.

    The caller's own thread makes them in `receive`. MPS cannot be used from two threads, and "xpu" means the current
    device of the thread that copies. A tensor of a dtype that the device lacks, such as times in float64 on MPS,
    stays on the CPU, since a narrower dtype would merge its values.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.bytes_transferred = 0

    def adopt(self) -> None:
        """Call in the sending thread first."""

    def send(self, batch: Any, *, ours: bool = False) -> Any:
        """Start to move a batch to the device.

        `ours` promises that nothing will write to the batch's memory while a tensor still holds it.
        """
        if ours or self.device.type == "cpu":
            return batch
        return map_tensors(lambda tensor: tensor.clone() if tensor.is_cpu else tensor, batch)

    def receive(self, sent: Any) -> Any:
        """Return a sent batch, ready for the calling thread to use on the device."""
        return map_tensors(self._move, sent)

    def release(self) -> None:
        """Let go of the device's objects. Call this when the sending thread has stopped."""

    def _move(self, tensor: torch.Tensor) -> torch.Tensor:
        moved = tensor.to(self.device) if cuda.can_hold(self.device, tensor.dtype) else tensor
        self.bytes_transferred += 0 if moved is tensor else tensor.nbytes
        return moved


class CudaTransfer(Transfer):
    """Copies from pinned memory on a side stream. Who waits for whom:

    - the caller's stream waits for a batch's copy;
    - the batch's memory, which belongs to the side stream, is not reused before the caller's stream is done;
    - the side stream waits for the sending thread's own, where the source may have made tensors on the GPU;
    - the sending thread waits for the copy of someone else's pinned tensor, which they may write again;
    - and it waits for the copy before the last, so that pinned memory cannot pile up.
    """

    def __init__(self, gpu: cuda.Gpu) -> None:
        super().__init__(gpu.device)
        self.gpu = gpu
        self._side = gpu.side_stream("batches")
        self._previous: Any = None

    def adopt(self) -> None:
        self.gpu.adopt()

    def send(self, batch: Any, *, ours: bool = False) -> Any:
        gpu = self.gpu
        lent = False

        def move(tensor: torch.Tensor) -> torch.Tensor:
            nonlocal lent
            if gpu.holds(tensor):
                self._await_source(made)
                return tensor
            if tensor.device.type != "cpu" or tensor.layout != torch.strided or tensor.requires_grad:
                self._await_source(made)
                return self._move(tensor)
            out = _like(tensor, gpu.empty)
            if gpu.is_pinned(tensor) and tensor.stride() == out.stride():
                lent = not ours
            else:
                tensor = _like(tensor, gpu.pinned).copy_(tensor)
            gpu.copy(tensor, out)
            self.bytes_transferred += tensor.nbytes
            return out

        made = gpu.current_stream()
        with gpu.on(self._side):
            moved = map_tensors(move, batch)
            copied = gpu.mark(self._side)
        if lent:
            self._await_lent(copied)
        self._await_previous()
        self._previous = copied
        return moved, copied

    def receive(self, sent: Any) -> Any:
        batch, copied = sent
        stream = self.gpu.current_stream()
        self._await_copy(stream, copied)

        def share(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.layout == torch.strided:
                self.gpu.share(tensor, stream)
            return tensor

        return map_tensors(share, batch)

    def release(self) -> None:
        self._previous = None

    def _await_source(self, stream: Any) -> None:
        self._side.wait_event(self.gpu.mark(stream))

    def _await_lent(self, copied: Any) -> None:
        copied.synchronize()

    def _await_previous(self) -> None:
        if self._previous is not None:
            self._previous.synchronize()

    def _await_copy(self, stream: Any, copied: Any) -> None:
        stream.wait_event(copied)


def _like(
    tensor: torch.Tensor, allocate: Callable[[tuple[int, ...], torch.dtype], torch.Tensor]
) -> torch.Tensor:
    """New memory with the strides that `tensor.to` would give: the same order of axes, without gaps."""
    out = allocate(tuple(tensor.shape), tensor.dtype)
    if tensor.stride() == out.stride():
        return out
    return out.as_strided(tensor.shape, torch.empty_like(tensor, device="meta").stride())


def transfer_to(device: torch.device) -> Transfer:
    return CudaTransfer(cuda.open_gpu(device)) if device.type == "cuda" else Transfer(device)
