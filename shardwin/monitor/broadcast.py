"""Telling a cluster's scheduler how a dataset or a long command is doing, as Dask events for the dashboard."""

import os
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from time import perf_counter
from typing import Any

from shardwin.engine.counters import failure_text, shortened, state_of
from shardwin.io.client import Cluster
from shardwin.util.threads import closing_at_exit

TOPIC = "shardwin"
EVERY_SECONDS = 0.5

_PATIENCE_SECONDS = 5

Sample = dict[str, Any]

_FAILURES_SHOWN = 5


class Broadcast:
    """Sends what `sample`, a bound method, gives, while that is running or has changed. It needs a cluster.

    It runs on the client's event loop, so it has no thread of its own and ends with the client or the dataset.
    It cannot wait for a pass to begin: the process of a plain DataLoader never learns that its workers have.
    """

    def __init__(self, cluster: Cluster, sample: Callable[[], Sample | None]) -> None:
        self._cluster = cluster
        self._sample = weakref.WeakMethod(sample)
        self._name = uuid.uuid4().hex
        self._sent: tuple[float, float, str] | None = None
        if client := cluster.own_client:
            client.loop.add_callback(self._tick, client)

    @contextmanager
    def during_pass(self) -> Iterator[None]:
        """Send a pass's last figures at once. A rank that was forked or spawned connects for the pass."""
        if self._cluster.address is None:
            yield
            return
        connection = ExitStack()
        client = connection.enter_context(self._cluster.connected())
        if client is not self._cluster.own_client:
            client.loop.add_callback(self._tick, client)
        connection.callback(self._send_last, client)
        with closing_at_exit(connection.close):
            yield

    async def _tick(self, client: Any) -> None:
        if self._sample() is not None and client.status == "running":
            client.loop.call_later(EVERY_SECONDS, self._tick, client)
            if sample := self._news(client):
                with suppress(OSError, RuntimeError):  # The cluster is closing; a read task will say so.
                    await client.scheduler.log_event(topic=TOPIC, msg=sample)

    def _send_last(self, client: Any) -> None:
        # On the loop's own thread, where the garbage collector may end a pass, nothing can be waited for.
        if client.status == "running" and not client.asynchronous and (sample := self._news(client)):
            with suppress(OSError, RuntimeError):
                client.sync(
                    client.scheduler.log_event, topic=TOPIC, msg=sample, callback_timeout=_PATIENCE_SECONDS
                )

    def _news(self, client: Any) -> Sample | None:
        method = self._sample()
        if method is None or (sample := method()) is None:
            return None
        mark = sample["began"], sample["seconds"], sample["state"]
        # A running pass is sent even if it stands still, which tells it from one whose process has gone.
        if mark == self._sent and sample["state"] != "running":
            return None
        self._sent = mark
        return sample | {"source": f"{self._name}-{os.getpid()}", "client": client.id}


class CommandMetrics:
    """Task i covers `sizes[i]` bytes and `files[i]` source files. Without `files`, the tasks are counted.

    One thread writes the figures, and the client's thread reads them.
    """

    def __init__(self, name: str, sizes: Sequence[int], files: Sequence[int] | None) -> None:
        self.bytes = 0
        """Those of the tasks that have ended, and what the running ones have done."""
        self._name = name
        self._sizes = sizes
        # A store that was saved from arrays has no source files.
        self._unit, self._counts = ("file", files) if files and all(files) else ("task", [1] * len(sizes))
        self._totals = {"total": sum(self._counts), "total_bytes": sum(sizes)}
        self._tasks_left = len(sizes)
        self._done = 0
        self._ended_bytes = 0
        self._failed = 0
        self._failures: list[str] = []
        self._error = ""
        self._began = perf_counter()
        self._ended: float | None = None

    @contextmanager
    def shown_on(self, client: Any) -> Iterator[None]:
        """Show the command on the client's dashboard during the block.

        A client that has closed is left for the tasks to complain of.
        """
        watched = self._sizes and client is not None and client.status == "running"
        with Broadcast(Cluster(client), self._sample).during_pass() if watched else nullcontext():
            try:
                yield
            except BaseException as error:
                self._error = failure_text(error)
                raise
            finally:
                self._ended = perf_counter()

    def task_ended(self, index: int, failures: Iterable[str]) -> None:
        self._tasks_left -= 1
        self._done += self._counts[index]
        self._ended_bytes += self._sizes[index]
        for failure in failures:
            self._failed += 1
            if len(self._failures) < _FAILURES_SHOWN:
                self._failures.append(shortened(failure))

    def tasks_running(self, done: Iterable[tuple[int, float]]) -> None:
        """Note the progress of the running tasks, given the index of each and the bytes that it has done."""
        self.bytes = self._ended_bytes + sum(min(int(size), self._sizes[index]) for index, size in done)

    def _sample(self) -> Sample:
        ended = self._ended
        return {
            "kind": "command",
            "name": self._name,
            "began": self._began,
            "seconds": (ended or perf_counter()) - self._began,
            "state": state_of(self._error, bool(ended) and not self._tasks_left, bool(ended)),
            "error": self._error,
            "unit": self._unit,
            "done": self._done,
            "bytes": self.bytes,
            **self._totals,
            "failed": self._failed,
            "failures": list(self._failures),
        }
