"""The rest of an epoch as one worker of one rank sees it, where a sampler names the windows."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from shardwin.errors import ShardwinError
from shardwin.plan.orders.base import EveryDraw, Order
from shardwin.plan.orders.epoch import Epoch, EpochSegment
from shardwin.plan.planner import Planner
from shardwin.plan.samplers.base import Request, SampledBatch
from shardwin.training.batches import Bundle, WorkerBatches, WorkerId
from shardwin.training.state import Position
from shardwin.util.arithmetic import key_of
from shardwin.util.units import format_bytes

_DIGESTS_KEPT = 4096
"""A Prefetcher that stops takes the position back by as many batches as it ran ahead."""


class SampledBatches(WorkerBatches):
    """The batches of one worker. The `planner` must be that of the position's epoch.

    The sampler is read as far as the look-ahead asks, in whichever thread does.
    """

    def __init__(self, planner: Planner, position: Position, worker: WorkerId) -> None:
        assert planner.sampling is not None
        self._sampling = planner.sampling
        super().__init__(planner, position, worker)
        self._coming = self._sampling.batches(self._request)
        self._lock = threading.Lock()
        self._read = self._handed = self.segment.done
        self._sizes_and_digests: dict[int, tuple[int, int]] = {}
        self._waiting: dict[int, SampledBatch] = {}

    def verify(self) -> None:
        if self.segment.done >= max(self.total, 1):
            raise ShardwinError(
                "The state counts more batches than the sampler has. Pass it unchanged, with the same sampler."
            )
        self._sampling.verify(self._request)

    def facts(self) -> dict[str, Any]:
        facts = super().facts()
        if self.planner.settings.shuffle and self.total > self.segment.done:
            self._read_to(self.segment.done)
            facts |= {
                "the sampler's count of batches": self.total,
                "the digest of the sampler": self._sizes_and_digests[self.segment.done][1],
            }
        return facts

    def after(self, number: int) -> Position:
        position = super().after(number)
        if not position.segments:
            return position
        self._read_to(number)
        return replace(position, digest=self._sizes_and_digests[number][1])

    def size(self, number: int) -> int:
        """Return the windows of a batch that is being handed over, and let go of those before it."""
        self._read_to(number)
        for earlier in range(self._handed, number):
            self._waiting.pop(earlier, None)
            self._sizes_and_digests.pop(earlier - _DIGESTS_KEPT, None)
        self._handed = number
        return self._sizes_and_digests[number][0]

    def order(self, epoch: Epoch, first: int) -> Order:
        return EveryDraw(epoch)

    def bundles(self, first: int, sizes: Iterable[int]) -> Iterator[Bundle]:
        """Yield its batches from number `first` on. A bundle has room for as many usual batches as `sizes` say."""
        number = first
        for size in sizes:
            batches: list[SampledBatch] = []
            room = size * self.planner.sizes.batch_size
            # A size of 1 means one batch, however small: the rows route cannot cut a bundle apart.
            while number < self.total and not (batches and size == 1):
                self._read_to(number)
                room -= len(self._waiting[number].draws)
                if room < 0 and batches:
                    break
                batches.append(self._waiting[number])
                number += self.numbers.step
            if not batches:
                return
            draws, resets, _ = zip(*batches, strict=True)
            cuts = [0, *accumulate(map(len, draws))]
            yield Bundle(
                [], cuts, np.concatenate(draws), None if resets[0] is None else np.concatenate(resets)
            )

    def _count(self, earlier: Sequence[EpochSegment]) -> int:
        settings = self.planner.settings
        epoch = self.position.epoch
        self._request = Request(
            epoch,
            key_of("sampler", settings.seed, epoch if settings.shuffle else 0),
            bool(settings.shuffle),
            self.segments,
            self.worker.rank,
            self.position.digest,
            get_worker_info() is not None,
        )
        return self._sampling.count(self._request)

    def _read_to(self, number: int) -> None:
        if number < self._read:
            return
        with self._lock:
            while self._read <= number:
                batch = next(self._coming, None)
                if batch is None:
                    raise ShardwinError("The sampler has failed in this pass. Start a new one.")
                if len(batch.draws) > self.planner.sizes.batch_size:
                    self._require_room(len(batch.draws))
                if self._read in self.numbers:
                    self._waiting[self._read] = batch
                self._sizes_and_digests[self._read] = len(batch.draws), batch.digest
                self._read += 1  # Last, since other threads look at it without the lock.

    def _require_room(self, windows: int) -> None:
        size = windows * self.planner.window_bytes
        memory = self.planner.settings.memory
        if 2 * size * self.worker.workers > memory:
            raise ShardwinError(
                f"The sampler gave a batch of {windows:,} windows, which takes {format_bytes(size)}. "
                f"memory={format_bytes(memory)} must hold two such batches for each worker. Raise it, or make the "
                "batches smaller."
            )
