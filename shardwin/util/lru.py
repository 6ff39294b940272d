"""A cache in memory, bounded by bytes, for any thread and across forks."""

import os
import threading
from collections import OrderedDict
from typing import Generic, TypeVar

T = TypeVar("T")


class LruCache(Generic[T]):
    """The most recently used values, up to `limit` bytes in all. Make it once: it lasts as long as the process."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.clear()
        os.register_at_fork(after_in_child=self._after_fork)

    def clear(self) -> None:
        self._items: OrderedDict[object, tuple[T, int]] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, name: object) -> T | None:
        with self._lock:
            if (item := self._items.get(name)) is None:
                return None
            self._items.move_to_end(name)
            return item[0]

    def put(self, name: object, value: T, size: int) -> None:
        with self._lock:
            self._bytes += size - self._items.pop(name, (value, 0))[1]
            self._items[name] = value, size
            while self._bytes > self._limit:
                self._bytes -= self._items.popitem(last=False)[1][1]

    def discard(self, name: object) -> None:
        with self._lock:
            self._bytes -= self._items.pop(name, (None, 0))[1]

    def _after_fork(self) -> None:
        if self._lock.locked():  # By a thread that the child does not have.
            self.clear()
