"""Host memory: large blocks, and batches whose memory is used again once the caller is done with them."""

import itertools
import math
import mmap
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from shardwin.errors import ShardwinError
from shardwin.util.units import format_bytes

_RECYCLE_FROM_BYTES = 2**17
_WAITS_FOR_A_BLOCK = 4
_SLAB_BYTES = 2**21
_MADV_WIPEONFORK = 18  # Python's mmap has no name for it.

# Found here and once: searching the loaded libraries from another thread can deadlock with an import.
_openmp = ThreadpoolController().select(user_api="openmp")
_local = threading.local()


def pages(size: int, inherited: bool = True) -> NDArray[np.uint8]:
    """Page-aligned bytes, as direct I/O needs them, in huge pages where the system has those.

    Unless they are `inherited`, a forked child finds zeros there. It then does not keep the old contents alive
    while the parent writes new ones.
    """
    try:
        block = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise ShardwinError(f"The system refuses {format_bytes(size)} ({error}). Lower memory.") from error
    with suppress(AttributeError, OSError):
        block.madvise(mmap.MADV_HUGEPAGE)
    if not inherited and sys.platform == "linux":
        with suppress(OSError):
            block.madvise(_MADV_WIPEONFORK)
    return np.frombuffer(block, np.uint8, size)


def typed(block: NDArray[np.uint8], shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Shaped by NumPy, because each of torch's views gives the GIL away."""
    array = block[: math.prod(shape) * dtype.itemsize].view(_numpy_type(dtype)).reshape(shape)
    tensor = torch.from_numpy(array)
    return tensor if tensor.dtype is dtype else tensor.view(dtype)


@cache
def _numpy_type(dtype: torch.dtype) -> np.dtype[Any]:
    return as_array(torch.empty(0, dtype=dtype, device="cpu")).dtype


def as_array(tensor: torch.Tensor) -> NDArray[Any]:
    """Return a NumPy view. NumPy has no bfloat16, so that comes as int16."""
    return (tensor.view(torch.int16) if tensor.dtype is torch.bfloat16 else tensor).numpy()


class _BlockOwner:
    """Stands between a block and its arrays and tensors, so it dies only when the last view of it has.

    A weak reference to the tensor or to a NumPy slice, and the storage's use count, all fire too early.
    """

    def __init__(self, block: NDArray[np.uint8]) -> None:
        self.__array_interface__ = block.__array_interface__
        self._block = block


class Recycler:
    """A pool of memory for tensors of at most `size` bytes.

    New memory costs more to touch than a batch does to fill.
    """

    def __init__(self, size: int, spares: int) -> None:
        self._size = size
        self._spares = spares
        self._made = 0
        # Finalizers run in any thread at any moment, so they take no lock. Surplus blocks fall off the end.
        self._free: deque[NDArray[np.uint8]] = deque(maxlen=spares)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        # A sampler's batch can be larger than `batch_size`, and so than a block.
        if self._size < _RECYCLE_FROM_BYTES or math.prod(shape) * dtype.itemsize > self._size:
            return torch.empty(shape, dtype=dtype, device="cpu")
        # A loop lets go of a batch just after it has taken the next, which is also when this is called.
        for _ in range(_WAITS_FOR_A_BLOCK):
            if self._free or self._made <= self._spares:
                break
            time.sleep(0.0005)
        try:
            block = self._free.pop()
        except IndexError:
            block = pages(self._size)
            self._made += 1
        owner = _BlockOwner(block)
        weakref.finalize(owner, _give_back, weakref.ref(self), block).atexit = False
        return typed(np.asarray(owner), shape, dtype)


class HostAllocator:
    """Memory for bundles of up to `windows`: `pinned` if they go on to a GPU, and else recycled."""

    device = torch.device("cpu")

    def __init__(self, windows: int, spares: int, pinned: Callable[..., torch.Tensor] | None = None) -> None:
        self._windows = windows
        self._spares = spares
        self._pinned = pinned
        self._recyclers: dict[str, Recycler] = {}

    def empty(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if self._pinned:
            return self._pinned(shape, dtype)
        if name not in self._recyclers:
            self._recyclers[name] = Recycler(
                self._windows * math.prod(shape[1:]) * dtype.itemsize, self._spares
            )
        return self._recyclers[name].empty(shape, dtype)

    def upload(self, array: NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(array)

    def apply(self, function: Callable[..., object], *tensors: torch.Tensor) -> None:
        """Run the function on a slab of windows at a time, so that its temporaries stay small and in the cache."""
        step = max(_SLAB_BYTES // tensors[0][0].nbytes, 1)
        for first in range(0, len(tensors[0]), step):
            function(*(tensor[first : first + step] for tensor in tensors))


def _give_back(recycler: "weakref.ref[Recycler]", block: NDArray[np.uint8]) -> None:
    if alive := recycler():
        alive._free.append(block)


def separate(whole: Any, cuts: list[int] | None) -> list[torch.Tensor]:
    """Split a host tensor or array at `cuts`, or row by row, into tensors that each have a storage of their own.

    A torch view would carry the whole storage along when it is saved or sent from a worker.
    """
    odd = whole.dtype is torch.bfloat16
    array = whole if isinstance(whole, np.ndarray) else as_array(whole)
    if cuts is None:
        parts = [torch.from_numpy(array[row, ...]) for row in range(len(array))]
    else:
        parts = [torch.from_numpy(array[begin:end]) for begin, end in itertools.pairwise(cuts)]
    return [part.view(torch.bfloat16) for part in parts] if odd else parts


# Keeping torch's operations in the loader's own threads from fanning out.
#
# Each thread that did would get a team of OpenMP threads, spinning against those of the training step.
# `torch.set_num_threads` would change the default for the caller's threads too; OpenMP's own limit is by thread.


def single_threaded() -> None:
    """Limit OpenMP to one thread for the rest of this thread's life. The main thread is left alone."""
    if not getattr(_local, "done", False) and threading.current_thread() is not threading.main_thread():
        _local.done = True
        torch.get_num_threads()  # The first call in a thread sets its count, and must not come after ours.
        _openmp.limit(limits=1)
