"""One task on Dask's local scheduler, in the calling thread, where Dask's callbacks see it."""

import os
import threading
from collections.abc import Callable
from typing import Any

import dask.local
from dask.callbacks import Callback

_lock = threading.RLock()
_watched: dict[tuple[Any, ...], set["LocalScheduler"]] = {}
"""Each callback that has been started, with the schedulers that have shown it a task and are still open."""


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _watched.clear()


os.register_at_fork(after_in_child=_after_fork)


class LocalScheduler:
    """A read can only be planned once the buffer has room for it, so tasks come one by one and not as a graph.

    Callbacks such as Dask's `Profiler` and `ProgressBar` expect one computation at a time. So they are shown one:
    it starts with the first task, and finishes when every scheduler that took part has been closed.
    """

    def __init__(self) -> None:
        self._state: dict[str, Any] = {}

    def run(self, key: str, call: Callable[[], Any]) -> Any:
        graph = {key: (call,)}
        hooks = [self._join(callback) for callback in tuple(Callback.active)]
        return dask.local.get_sync(graph, key, callbacks=hooks)

    def close(self) -> None:
        with _lock:
            for callback, schedulers in list(_watched.items()):
                schedulers.discard(self)
                if not schedulers:
                    del _watched[callback]
                    if finish := callback[-1]:
                        finish({}, self._state, False)

    def _join(self, callback: tuple[Any, ...]) -> tuple[Any, ...]:
        """Return the hooks for one task."""
        start, start_state, pretask, posttask, _ = callback

        def begin(graph: Any, state: dict[str, Any]) -> None:
            self._state = state
            if callback not in _watched:
                if start:
                    start(graph)
                if start_state:
                    start_state(graph, state)
            _watched.setdefault(callback, set()).add(self)

        return None, _locked(begin), pretask and _locked(pretask), posttask and _locked(posttask), None


def _locked(hook: Callable[..., object]) -> Callable[..., None]:
    def call(*args: Any) -> None:
        with _lock:
            hook(*args)

    return call
