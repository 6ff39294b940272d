"""The memory that a dataset keeps between passes, and the way from it to the caller's device."""

import logging
import math

import torch

from shardwin.batch.buffer import BorrowedRows, Buffer, Gatherer, HostBuffer
from shardwin.batch.gather import HostWorkshop, Workshop
from shardwin.batch.memory import Recycler
from shardwin.batch.outputs import Recipe
from shardwin.device import cuda
from shardwin.device.buffer import DeviceBuffer, table_bytes
from shardwin.device.transfer import Courier, CudaCourier
from shardwin.errors import ShardwinError
from shardwin.order.layout import Budget
from shardwin.planner import Planner
from shardwin.read.resident import Residence
from shardwin.units import format_bytes

_FEW_LANES = 24

log = logging.getLogger("shardwin")


class Route:
    """Batches are cut on the host and stay; or a `courier` moves them; or they are cut in a `gpu_buffer`."""

    def __init__(
        self, planner: Planner, recipe: Recipe, budget: Budget, device: torch.device, where: str
    ) -> None:
        demand, self.budget = planner.demand, budget
        if planner.settings.shuffle and 0 < budget.lanes < min(_FEW_LANES, demand.batch_size):
            log.warning(
                f"With this memory, batches of {demand.batch_size} are drawn from only {budget.lanes} places of the "
                "corpus at a time, which can harm training. Raise memory, or ingest with a smaller --chunk-rows."
            )
        per_thread = demand.reader_bytes(budget.group_chunks)
        self.threads = max(min(budget.reader_bytes // per_thread, planner.view.snapshot.concurrency), 1)
        # A cluster's tasks cost milliseconds each, so more of them in flight must not make them small.
        self.cluster_threads = budget.reader_bytes // max(per_thread, 2**24)
        slot_rows = demand.slot_rows(budget.group_chunks)
        rows = demand.view_chunks * demand.chunk_rows if budget.resident else budget.slots * slot_rows
        in_place = budget.resident and demand.borrowed
        self.gpu = cuda.open_gpu(device) if device.type == "cuda" else None
        self.gpu_buffer: DeviceBuffer | None = None
        self.buffer: Buffer | None = None
        self.courier: Courier | None = None
        memory = _BatchMemory(self.gpu, budget.bundle_batches * demand.batch_size, budget.ahead + 1)
        self.workshop: Workshop = HostWorkshop(memory)
        size = table_bytes(recipe, rows)
        if self.gpu and _on_gpu(self.gpu, where, size, planner.settings.memory):
            stage = slot_rows * max(
                recipe.rule.schema.spec(f.field).row_bytes for f in recipe.request.fetches
            )
            stages = max(min(2 * self.threads, budget.reader_bytes // (2 * stage)), 1)
            self.workshop = self.buffer = self.gpu_buffer = DeviceBuffer(
                self.gpu, recipe, rows, stage, stages
            )
            stays = "and stays" if budget.resident else "and rolls"
            log.info(f"Rows route: a buffer of {format_bytes(size)} is on {self.gpu.device}, {stays}.")
        else:
            self.buffer = None if in_place else HostBuffer(recipe, rows)
            if device.type != "cpu":
                self.courier = CudaCourier(self.gpu) if self.gpu else Courier(device)
                taken = format_bytes(budget.batch_bytes)
                log.info(
                    f"Batches route: the buffer is in RAM, and about {taken} of batches are on {device}."
                )
        self.rows: Gatherer = self.buffer or BorrowedRows(recipe, planner.view.snapshot)
        self.residence = Residence(planner, self.buffer, recipe.request.times) if budget.resident else None

    @property
    def bytes_transferred(self) -> int:
        mover = self.gpu_buffer or self.courier
        return mover.bytes_transferred if mover else 0


class _BatchMemory:
    """For bundles that are cut on the host: pinned if they go on to a GPU, and else recycled."""

    def __init__(self, gpu: cuda.Gpu | None, windows: int, spares: int) -> None:
        self._gpu, self._windows, self._spares = gpu, windows, spares
        self._recyclers: dict[str, Recycler] = {}

    def __call__(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if self._gpu:
            return self._gpu.pinned(shape, dtype)
        if name not in self._recyclers:
            self._recyclers[name] = Recycler(
                self._windows * math.prod(shape[1:]) * dtype.itemsize, self._spares
            )
        return self._recyclers[name].empty(shape, dtype)


def _on_gpu(gpu: cuda.Gpu, where: str, size: int, memory: int) -> bool:
    if where == "device" and size > memory:
        raise ShardwinError(
            f'buffer="device" would copy {format_bytes(size)} of your arrays to the GPU, which is more than '
            f'memory={format_bytes(memory)}. Raise memory, or cut windows from the arrays with buffer="host".'
        )
    free, total = gpu.memory()
    return where == "device" or (where == "auto" and size <= min(total // 4, free, memory))
