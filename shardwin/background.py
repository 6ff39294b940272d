"""Running an iterator ahead of its consumer, in a thread."""

import ctypes
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any, Generic, TypeVar

import torch

from shardwin.threads import adopt_thread

T = TypeVar("T")

_local = threading.local()


def single_threaded() -> None:
    """Keep torch's operations in this thread, which must be one of the loader's, from fanning out.

    Each thread that did would get a team of OpenMP threads, spinning against those of the training step.
    torch.set_num_threads would change the default for the caller's threads too.
    """
    if not getattr(_local, "done", False) and threading.current_thread() is not threading.main_thread():
        _local.done = True
        torch.get_num_threads()  # The first call in a thread sets its count, and must not come after ours.
        with suppress(OSError, AttributeError):
            _openmp().omp_set_num_threads(1)


@cache
def _openmp() -> ctypes.CDLL:
    return ctypes.CDLL(torch._C.__file__)


class Background(Generic[T]):
    """The items of `items`, at most `depth` ahead. An error comes to the consumer in its turn."""

    def __init__(self, items: Iterator[T], depth: int, name: str, setup: Callable[[], object] = bool) -> None:
        self._ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self._credits: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._closed = False
        self.made = 0
        for _ in range(depth):
            self._credits.put(True)
        self._thread = threading.Thread(target=self._run, args=(items, setup), name=name, daemon=True)

    def start(self) -> "Background[T]":
        self._thread.start()
        return self

    def empty(self) -> bool:
        """Whether the consumer would have to wait."""
        return self._ready.empty()

    def __iter__(self) -> "Background[T]":
        return self

    def __next__(self) -> T:
        item, error = self._ready.get()
        if error is not None:
            self._ready.put((None, StopIteration()))
            raise error
        self._credits.put(True)
        result: T = item
        return result

    def close(self, timeout: float | None = None) -> None:
        """Stop after the item in hand, and let go of those that wait."""
        self._closed = True
        self._credits.put(False)
        self._thread.join(timeout)
        with suppress(queue.Empty):
            while True:
                self._ready.get_nowait()
        self._ready.put((None, StopIteration()))

    def _run(self, items: Iterator[T], setup: Callable[[], object]) -> None:
        adopt_thread()
        try:
            setup()
            while self._credits.get() and not self._closed:
                self._ready.put((next(items), None))
                self.made += 1
        except BaseException as error:
            self._ready.put((None, error))
        finally:
            if hasattr(items, "close"):
                items.close()
