"""Taking a batch's outputs off the caller's hands: a copy into a slab, which another thread takes when it is full.

On CUDA the slab is pinned and the copy is only queued on the caller's stream. The other thread waits for an event after
a slab's last copy, so the caller never waits for the GPU. The source's memory needs no care, since whatever reuses it
is queued on the same stream, after the copy.
"""

import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from shardwin.engine import cuda
from shardwin.inference.placement import Placement
from shardwin.util.threads import starting_threads

T = TypeVar("T")

SLAB_BYTES = 2**20
_SLABS_AHEAD = 2


class Slab:
    """The series, the starts and the outputs of at least `windows` windows, of which `filled` are there."""

    def __init__(
        self, placement: Placement, shape: tuple[int, ...], windows: int, gpu: cuda.Gpu | None
    ) -> None:
        window_bytes = 16 + placement.rows.count * placement.outputs * np.dtype(placement.dtype).itemsize
        self.size = max(SLAB_BYTES // window_bytes, windows)
        self.filled = 0
        self._placement = placement
        self._gpu = gpu
        self._streams: set[Any] = set()
        self._events: list[Any] = []
        kinds = [((self.size,), "int64"), ((self.size,), "int64"), ((self.size, *shape), placement.dtype)]
        with torch.inference_mode(False):
            self._pinned = [gpu.pinned(size, getattr(torch, dtype)) for size, dtype in kinds] if gpu else []
        self._arrays = [each.numpy() for each in self._pinned] or [np.empty(*kind) for kind in kinds]

    def put(self, items: tuple[Any, Any, Any]) -> None:
        """Copy a batch's series, starts and outputs. Each is an array, or a tensor on the slab's GPU."""
        first = self.filled
        stop = first + len(items[0])
        for position, item in enumerate(items):
            if isinstance(item, np.ndarray):
                self._arrays[position][first:stop] = item
            else:
                assert self._gpu is not None
                self._gpu.copy(item, self._pinned[position][first:stop])
        if self._gpu:
            self._streams.add(self._gpu.current_stream())
        self.filled = stop

    def seal(self) -> "Slab":
        """Note that no more is put in. The caller's thread calls this."""
        self._events = [self._gpu.mark(stream) for stream in self._streams] if self._gpu else []
        return self

    def contents(self) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        """Wait for the copies, and return the series, the starts, and the outputs as (windows, rows, outputs)."""
        for event in self._events:
            event.synchronize()
        series, starts, values = (each[: self.filled] for each in self._arrays)
        return series, starts, values.reshape(self.filled, self._placement.rows.count, -1)


def ready_to_copy(values: Any, gpu: cuda.Gpu | None) -> Any:
    """Return a tensor on `gpu` without its graph, and anything else as an array."""
    if not isinstance(values, torch.Tensor):
        return np.asarray(values)
    if gpu and gpu.holds(values):
        return values.detach()
    try:
        return values.numpy()
    except (TypeError, RuntimeError):  # It has a graph, a dtype that NumPy lacks, or another device.
        return (values.float() if values.dtype is torch.bfloat16 else values).numpy(force=True)


class SlabConsumer(Generic[T]):
    """A thread that runs `consume` over the slabs that are `put`. Its error is raised by the next call."""

    def __init__(self, consume: Callable[[Iterator[Slab]], T], gpu: cuda.Gpu | None) -> None:
        self._slabs: queue.Queue[Slab | None] = queue.Queue(_SLABS_AHEAD)
        self._is_cancelled = False
        self._error: BaseException | None = None
        self._result: T
        self._thread = threading.Thread(
            target=self._run, args=(consume, gpu), name="shardwin-stitch", daemon=True
        )
        with starting_threads():
            self._thread.start()

    def put(self, slab: Slab) -> None:
        if self._error:
            raise self._error
        self._slabs.put(slab.seal())

    def finish(self) -> T:
        """Say that no more slabs come, and return the result."""
        self._slabs.put(None)
        self._thread.join()
        if self._error:
            raise self._error
        return self._result

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._thread.is_alive():
            self._slabs.put(None)
            self._thread.join()

    def _run(self, consume: Callable[[Iterator[Slab]], T], gpu: cuda.Gpu | None) -> None:
        arriving = iter(self._slabs.get, None)

        def until_cancelled() -> Iterator[Slab]:
            for slab in arriving:
                if self._is_cancelled:
                    break
                yield slab
            if self._is_cancelled:
                raise CancelledError

        try:
            if gpu:
                gpu.adopt()
            self._result = consume(until_cancelled())
        except BaseException as error:
            self._error = error
        for _ in arriving:  # So that the caller never waits for room in the queue.
            pass
