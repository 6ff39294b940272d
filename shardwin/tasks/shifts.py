"""Running calls on a Dask cluster that lives inside this process, at little cost.

A task of `distributed` takes milliseconds of CPU under the GIL, a good part of what a read takes. So one task,
a *shift*, serves calls for as long as they keep coming, up to a second. Nothing needs pickling either:
calls and results pass through memory.
"""

import threading
import time
import uuid
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, wait
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from shardwin.errors import ShardwinError

_SHIFT_SECONDS = 1.0
_LINGER_SECONDS = 0.05
_POLL_SECONDS = 0.25

_open: "WeakValueDictionary[str, Shifts]" = WeakValueDictionary()


class Shifts:
    """Of tasks with one `name`. Every waiting call has a *free* shift: one that is submitted, or between calls."""

    def __init__(self, client: Any, name: str) -> None:
        self._client, self._name, self._key = client, name, uuid.uuid4().hex
        self._changed = threading.Condition()
        self._waiting: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._tasks: list[Any] = []
        self._free, self._closed = 0, False
        _open[self._key] = self

    def run(self, call: Callable[[], Any]) -> Any:
        outcome: Future[Any] = Future()
        with self._changed:
            if self._closed:
                raise CancelledError
            if self._free <= len(self._waiting):
                self._submit()
            self._waiting.append((outcome, call))
            self._changed.notify()
        while not wait([outcome], _POLL_SECONDS).done:
            if self._broken() and outcome.cancel():
                raise self._gone()
        return outcome.result()

    def close(self) -> None:
        """Drop the calls that have not begun. Shifts end by themselves, since Dask would not show cancelled ones."""
        from distributed import fire_and_forget

        forget: Any = fire_and_forget
        with self._changed:
            self._closed = True
            for outcome, _ in self._waiting:
                outcome.cancel()
                outcome.set_running_or_notify_cancel()
            self._waiting.clear()
            self._changed.notify_all()
            tasks, self._tasks = self._tasks, []
        if self._client.status == "running":
            forget([task for task in tasks if not task.done()])

    def work(self) -> None:
        end, going = time.perf_counter() + _SHIFT_SECONDS, True
        while going:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closed, _LINGER_SECONDS)
                self._free -= 1
                if not self._waiting:
                    return
                outcome, call = self._waiting.popleft()
                if not outcome.set_running_or_notify_cancel():
                    return
            try:
                settle = partial(outcome.set_result, call())
            except BaseException as error:
                settle = partial(outcome.set_exception, error)
            # Free before the caller hears of it, or its next call would start another shift.
            with self._changed:
                going = time.perf_counter() < end
                self._free += going
            settle()

    def _submit(self) -> None:
        if self._client.status != "running":
            raise self._gone()
        self._tasks = [task for task in self._tasks if task.status != "finished"]
        key = f"{self._name}-{uuid.uuid4().hex}"
        self._tasks.append(self._client.submit(_work, self._key, key=key, pure=False))
        self._free += 1

    def _broken(self) -> bool:
        return self._client.status != "running" or any(
            t.status in ("error", "cancelled") for t in self._tasks
        )

    def _gone(self) -> ShardwinError:
        return ShardwinError(
            "The Dask cluster of client= has been closed or has dropped a task. "
            "With sw.dashboard(), use the dataset only inside the `with` block."
        )


def _work(key: str) -> None:
    if shifts := _open.get(key):
        shifts.work()
