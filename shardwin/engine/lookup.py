"""Windows that are read on their own, in the caller's thread and outside a pass."""

from concurrent.futures import Future
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from shardwin.engine.counters import Counters
from shardwin.engine.feed import Windows
from shardwin.engine.gather import Gatherer
from shardwin.engine.host import HostAllocator, as_array, separate
from shardwin.engine.info import assemble
from shardwin.engine.lookahead import LEAST_TASK_BYTES, lone_read_options
from shardwin.engine.outputs import OutputSpec
from shardwin.engine.tasks import OutputReader
from shardwin.errors import ShardwinError, whole_number
from shardwin.io.storage import ReadCost
from shardwin.plan.naming import anchor_rows, as_numbers, classes_of
from shardwin.plan.planner import Planner
from shardwin.store.read.copying import Blocks
from shardwin.store.schema import TIME
from shardwin.util.arithmetic import Ints
from shardwin.util.threads import ThreadPool, core_count

_THREAD_BYTES = 8 * LEAST_TASK_BYTES
_UNCACHED_THREADS = 16


class WindowReader:
    """Reads any windows of a dataset into a batch on the CPU. It keeps the checksums that it learns."""

    def __init__(self, planner: Planner, spec: OutputSpec, is_cached: bool) -> None:
        self._planner = planner
        self._spec = spec
        self._is_cached = is_cached
        self._outputs = OutputReader(planner.reader, spec.fetches, spec.cuts(), lone_read_options(planner))
        self._allocator = 0, HostAllocator(0, 0)

    def look_up(self, series: Any, start: Any) -> Any:
        """Return the named window, or with arrays the batch of them."""
        planner = self._planner
        geometry = planner.rule.geometry
        is_single = not (_is_array(series) or _is_array(start))
        if is_single:
            start = min(whole_number("start", start, -geometry.padding), 2**62)
        rows = anchor_rows(planner.census, planner.grid, *as_numbers(planner.view.snapshot, series, start))
        if not len(rows):
            raise ShardwinError("lookup needs at least one window, and series and start are empty.")
        classes = classes_of(planner.census, planner.grid, rows)
        tensors = self.read(rows - geometry.anchor, classes)
        if self._spec.info:
            tensors["weight"][torch.from_numpy(planner.quotas[classes] == 0)] = (
                np.inf
            )  # Those are never drawn.
        if is_single:
            tensors = {name: separate(batch, None)[0] for name, batch in tensors.items()}
        return assemble(planner.rule, tensors)

    def read(self, starts: Ints, classes: Ints) -> dict[str, torch.Tensor]:
        """Return the tensors of the batch of windows that start at these corpus rows."""
        spec = self._spec
        size, allocator = self._allocator
        if size != len(starts):
            self._allocator = _, allocator = len(starts), HostAllocator(len(starts), 2)
        gatherer = Gatherer(self._planner, spec, None, allocator, Counters())
        tensors = gatherer.allocate(len(starts))
        times = np.empty(len(starts), spec.rule.schema.spec(TIME).dtype) if spec.with_times else None
        windows = Windows(starts, starts, classes, times)
        size = len(starts) * self._planner.sizes.window_bytes
        outs = {name: Blocks([as_array(tensors[name])], size >= _THREAD_BYTES) for name in spec.outputs}
        threads = _UNCACHED_THREADS
        if self._is_cached:  # torch has one thread in a DataLoader worker.
            threads = min(size // _THREAD_BYTES, core_count(), torch.get_num_threads())
        threads = max(min(threads, len(starts)), 1)
        order = starts.argsort()
        shares = [
            order[a:b] for a, b in pairwise(len(order) * share // threads for share in range(threads + 1))
        ]
        if threads == 1:
            self._read(windows, order, outs)
        else:
            with ThreadPool(threads, "shardwin-lookup") as pool:
                jobs: list[Future[None]] = [pool.submit(self._read, windows, each, outs) for each in shares]
                for job in jobs:
                    job.result()
        gatherer.gather(windows, tensors, 0)
        return {
            name: torch.as_tensor(each, device="cpu")
            for name, each in gatherer.finish(tensors, [windows]).items()
        }

    def _read(self, windows: Windows, slots: Ints, outs: dict[str, Blocks]) -> None:
        starts = windows.starts[slots]
        self._outputs.read_windows(starts, slots, outs, ReadCost())
        if windows.times is not None:
            rows = starts + self._spec.rule.geometry.x.last
            windows.times[slots] = self._outputs.rows.read(TIME, rows, np.ones_like(rows), ReadCost())[:, 0]


def _is_array(value: Any) -> bool:
    return bool(getattr(value, "ndim", 0)) or isinstance(value, list | tuple | range)
