"""Running an iterator ahead of its consumer, in a thread."""

import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Generic, TypeVar

from shardwin.threads import adopt_thread, starting_threads

T = TypeVar("T")


class Background(Generic[T]):
    """The items of `items`, at most `depth` ahead. An error comes to the consumer in its turn."""

    def __init__(self, items: Iterator[T], depth: int, name: str, setup: Callable[[], object] = bool) -> None:
        self._ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self._credits: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._closed = False
        self._asking = False
        for _ in range(depth):
            self._credits.put(True)
        self._thread = threading.Thread(target=self._run, args=(items, setup), name=name, daemon=True)

    def start(self) -> "Background[T]":
        with starting_threads():
            self._thread.start()
        return self

    def empty(self) -> bool:
        """Whether no item is ahead of the consumer. One that it has asked for, but not yet woken up to, is not."""
        return self._ready.qsize() <= self._asking

    def __iter__(self) -> "Background[T]":
        return self

    def __next__(self) -> T:
        self._asking = True
        try:
            item, error = self._ready.get()
        finally:
            self._asking = False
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
        except BaseException as error:
            self._ready.put((None, error))
        finally:
            if hasattr(items, "close"):
                items.close()
