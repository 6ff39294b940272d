"""The ways from the buffer to the caller: where the rows lie, where batches are made, and what moves."""

import logging
from collections.abc import Iterator
from itertools import pairwise
from time import perf_counter
from typing import Any

import numpy as np
import torch

from shardwin.engine import cuda
from shardwin.engine.buffer import HostBuffer
from shardwin.engine.counters import Counters
from shardwin.engine.cuda import StreamClock
from shardwin.engine.gather import Allocator
from shardwin.engine.gpu_buffer import DeviceBuffer, table_bytes
from shardwin.engine.host import HostAllocator, separate
from shardwin.engine.info import assemble
from shardwin.engine.outputs import OutputSpec
from shardwin.engine.transfer import CudaTransfer, Transfer
from shardwin.errors import ShardwinError
from shardwin.plan.memory import Layout
from shardwin.plan.planner import Planner
from shardwin.plan.rule import WindowRule
from shardwin.plan.settings import BatchOptions
from shardwin.util.units import format_bytes

log = logging.getLogger("shardwin")


class Route:
    """The host route, on which batches are gathered in RAM and stay there. The others change parts of it.

    It has no `buffer` where windows are read straight from the corpus. With `single`, batches have no batch axis.
    """

    name = "host"
    in_background = True
    device = torch.device("cpu")
    clock: StreamClock | None = None

    def __init__(
        self, rule: WindowRule, buffer: HostBuffer | DeviceBuffer | None, allocator: Allocator, single: bool
    ) -> None:
        self.rule = rule
        self.buffer = buffer
        self.allocator = allocator
        self.single = single

    @property
    def bytes_transferred(self) -> int:
        return 0

    def prepare(self) -> None:
        """Prepare for a bundle and its reads. The thread that gathers calls this."""

    def send(self, bundle: dict[str, Any], cuts: list[int]) -> Any:
        """Send a bundle whose batches lie between `cuts` on its way. The thread that gathers calls this."""
        columns = [separate(whole, None if self.single else cuts) for whole in bundle.values()]
        return [
            assemble(self.rule, dict(zip(bundle, tensors, strict=True)))
            for tensors in zip(*columns, strict=True)
        ]

    def receive(self, sent: Any, counters: Counters) -> Iterator[Any]:
        """Yield the batches of a sent bundle in the caller's thread. None is held once it has been handed over."""
        sent.reverse()
        while sent:
            yield sent.pop()

    def settle(self) -> None:
        """Wait for what is under way. Call this when the threads of a pass have stopped."""


class CopiesRoute(Route):
    """Batches are gathered in RAM, and the caller's thread copies each to a device other than CUDA as it takes it."""

    name = "copies"

    def __init__(self, host: Route, device: torch.device) -> None:
        super().__init__(host.rule, host.buffer, host.allocator, host.single)
        self.device = device
        self._transfer = Transfer(device)

    @property
    def bytes_transferred(self) -> int:
        return self._transfer.bytes_transferred

    def receive(self, sent: Any, counters: Counters) -> Iterator[Any]:
        def move(batch: Any) -> Any:
            began = perf_counter()
            moved = self._transfer.receive(batch)
            counters.spent("transfer", began)
            return moved

        return map(move, super().receive(sent, counters))


class BatchesRoute(Route):
    """Batches are gathered in RAM, and copied to a GPU ahead of their use."""

    name = "batches"

    def __init__(self, host: Route, gpu: cuda.Gpu) -> None:
        super().__init__(host.rule, host.buffer, host.allocator, host.single)
        self.device = gpu.device
        self.clock = StreamClock(gpu)
        self._transfer = CudaTransfer(gpu)

    @property
    def bytes_transferred(self) -> int:
        return self._transfer.bytes_transferred

    def prepare(self) -> None:
        self._transfer.adopt()

    def send(self, bundle: dict[str, Any], cuts: list[int]) -> Any:
        tensors = {name: torch.as_tensor(whole, device="cpu") for name, whole in bundle.items()}
        return self._transfer.send(tensors, ours=True), cuts

    def receive(self, sent: Any, counters: Counters) -> Iterator[Any]:
        """Yield the batches, each received on the stream that is current when it is taken."""
        bundle, cuts = sent
        for begin, end in pairwise(cuts):
            which = begin if self.single else slice(begin, end)
            # `data` has a version counter of its own. Views share one, so that autograd would take a change of one
            # batch in place for a change of all in its bundle.
            yield assemble(
                self.rule, {name: whole[which].data for name, whole in self._transfer.receive(bundle).items()}
            )

    def settle(self) -> None:
        self._transfer.release()


class RowsRoute(Route):
    """The buffer is on the GPU. The caller's own thread queues each batch's gather, on the caller's stream."""

    name = "rows"
    in_background = False

    def __init__(self, rule: WindowRule, buffer: DeviceBuffer, gpu: cuda.Gpu, single: bool) -> None:
        super().__init__(rule, buffer, buffer, single)
        self.device = gpu.device
        self.clock = StreamClock(gpu)
        self._buffer = buffer

    @property
    def bytes_transferred(self) -> int:
        return self._buffer.bytes_transferred

    def prepare(self) -> None:
        self._buffer.follow()

    def send(self, bundle: dict[str, Any], cuts: list[int]) -> Any:
        upload = self._buffer.upload
        tensors = {name: upload(v) if isinstance(v, np.ndarray) else v for name, v in bundle.items()}
        return [
            assemble(
                self.rule, {name: tensor[0] for name, tensor in tensors.items()} if self.single else tensors
            )
        ]

    def settle(self) -> None:
        self._buffer.settle()


def open_route(
    planner: Planner,
    spec: OutputSpec,
    layout: Layout,
    options: BatchOptions,
    readers: int,
    bundles: tuple[int, int],
) -> Route:
    """Allocate the buffer where `options` want it, for that many threads that read.

    `bundles` are the batches in one, and how many of them can be in use at once.
    """
    sizes = planner.sizes
    slot_rows = sizes.slot_rows(layout.group_chunks)
    rows = sizes.view_chunks * sizes.chunk_rows if layout.resident else layout.slots * slot_rows
    size = table_bytes(spec, rows)
    gpu = cuda.open_gpu(options.device) if options.device.type == "cuda" else None
    if gpu and not layout.direct and _belongs_on_gpu(gpu, options.buffer, size, planner.settings.memory):
        stages = max(min(2 * readers, layout.reader_bytes // (2 * table_bytes(spec, slot_rows))), 1)
        route = RowsRoute(spec.rule, DeviceBuffer(gpu, spec, rows, slot_rows, stages), gpu, options.single)
        stays = "stays" if layout.resident else "rolls"
        log.info(f"Rows route: a buffer of {format_bytes(size)} is on {gpu.device}, and {stays}.")
        return route
    buffer = None if layout.direct or (layout.resident and sizes.borrowed) else HostBuffer(spec, rows)
    allocator = HostAllocator(bundles[0] * sizes.batch_size, bundles[1], gpu.pinned if gpu else None)
    host = Route(spec.rule, buffer, allocator, options.single)
    if options.device.type == "cpu":
        return host
    if gpu is None:
        return CopiesRoute(host, options.device)
    taken = format_bytes(layout.batch_bytes)
    log.info(f"Batches route: the buffer is in RAM, and about {taken} of batches are on {options.device}.")
    return BatchesRoute(host, gpu)


def _belongs_on_gpu(gpu: cuda.Gpu, where: str, size: int, memory: int) -> bool:
    if where == "device" and size > memory:
        raise ShardwinError(
            f'buffer="device" would copy {format_bytes(size)} of your arrays to the GPU, which is more than '
            f'memory={format_bytes(memory)}. Raise memory, or cut windows from the arrays with buffer="host".'
        )
    free, total = gpu.memory()
    return where == "device" or (where == "auto" and size <= min(total // 4, free, memory))
