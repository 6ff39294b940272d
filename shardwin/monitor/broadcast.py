"""Telling a cluster's scheduler how a dataset or a long command is doing, as Dask events for the dashboard."""

import os
import sys
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from copy import copy
from time import perf_counter
from typing import Any, NamedTuple

import dask

from shardwin.engine.counters import failure_text, shortened, state_of
from shardwin.errors import ShardwinError
from shardwin.io.client import Cluster
from shardwin.util.threads import closing_at_exit

TOPIC = "shardwin"
EVERY_SECONDS = 0.5

_PATIENCE_SECONDS = 5

Sample = dict[str, Any]

_FAILURES_SHOWN = 5
_RECONNECT_SECONDS = 2

_INTERPRETER = uuid.uuid4().hex
_shared_clusters: dict[str | None, Cluster] = {}
"""The clusters in other processes that have been told of this one's work, by address and without their clients."""


def send_failure(client: Any, error: BaseException | None) -> None:
    """Tell the scheduler that an exception has ended this process's work, unless that is a clean exit.

    A pass cannot tell by itself: an exception in the training loop closes it just as `break` does.
    """
    if text := failure_text(error):
        event = {"kind": "failure", "process": _process_name(), "instant": perf_counter(), "error": text}
        with suppress(OSError, RuntimeError):
            client.sync(
                client.scheduler.log_event, topic=TOPIC, msg=event, callback_timeout=_PATIENCE_SECONDS
            )


def _process_name() -> str:
    return f"{_INTERPRETER}-{os.getpid()}"


def _send_uncaught_errors_to(cluster: Cluster) -> None:
    """Have `send_failure` called if the process dies of an exception, after its traceback has been printed."""
    previous = sys.excepthook

    def excepthook(kind: Any, error: BaseException, traceback: Any) -> None:
        previous(kind, error, traceback)
        if hasattr(sys, "ps1"):  # An interactive session goes on.
            return
        # A `with` block may have closed the client on the way here, and perhaps its cluster too.
        with dask.config.set({"distributed.comm.timeouts.connect": _RECONNECT_SECONDS}):
            for each in list(_shared_clusters.values()):
                with suppress(ShardwinError), each.connected() as client:
                    send_failure(client, error)

    if not _shared_clusters:
        sys.excepthook = excepthook
    _shared_clusters[cluster.address] = copy(cluster)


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
        if self._cluster.remote:
            _send_uncaught_errors_to(self._cluster)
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
        return sample | {
            "source": f"{self._name}-{os.getpid()}",
            "client": client.id,
            "process": _process_name(),
        }


class TaskNews(NamedTuple):
    """What one task of a command has done: its bytes, its files, its failures, and a line for the first few."""

    bytes: float = 0.0
    files: int = 0
    failed: int = 0
    failures: Sequence[str] = ()


def news_of(failures: Iterable[str], size: float = 0.0, files: int = 0) -> TaskNews:
    lines = list(failures)
    return TaskNews(size, files, len(lines), [shortened(line) for line in lines[:_FAILURES_SHOWN]])


def _summed(some: Sequence[TaskNews]) -> TaskNews:
    return TaskNews(
        sum(news.bytes for news in some),
        sum(news.files for news in some),
        sum(news.failed for news in some),
        [line for news in some for line in news.failures][:_FAILURES_SHOWN],
    )


class CommandMetrics:
    """Task i covers `sizes[i]` bytes and `files[i]` source files. Without `files`, the tasks are counted.

    One thread writes the figures, and the client's thread reads them.
    """

    def __init__(self, name: str, sizes: Sequence[int], files: Sequence[int] | None) -> None:
        self._name = name
        self._sizes = sizes
        # A store that was saved from arrays has no source files.
        self._unit, self._counts = ("file", files) if files and all(files) else ("task", [1] * len(sizes))
        self._totals = {"total": sum(self._counts), "total_bytes": sum(sizes)}
        self._tasks_left = len(sizes)
        self._of_ended_tasks = self._of_all_tasks = TaskNews()
        self._error = ""
        self._began = perf_counter()
        self._ended: float | None = None

    @property
    def bytes(self) -> int:
        """The bytes of the tasks that have ended, and those that the running ones have done."""
        return int(self._of_all_tasks.bytes)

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

    def task_ended(self, index: int, news: TaskNews) -> None:
        self._tasks_left -= 1
        whole = news._replace(bytes=self._sizes[index], files=self._counts[index])
        self._of_ended_tasks = _summed([self._of_ended_tasks, whole])

    def tasks_running(self, running: Iterable[tuple[int, TaskNews]]) -> None:
        """Add up the figures, given the index and the news of each task that is still running."""
        some = [self._of_ended_tasks]
        for index, news in running:
            files = min(news.files, self._counts[index]) if self._unit == "file" else 0
            some.append(news._replace(bytes=min(int(news.bytes), self._sizes[index]), files=files))
        self._of_all_tasks = _summed(some)

    def _sample(self) -> Sample:
        ended = self._ended
        news = self._of_all_tasks
        return {
            "kind": "command",
            "name": self._name,
            "began": self._began,
            "seconds": (ended or perf_counter()) - self._began,
            "state": state_of(self._error, bool(ended) and not self._tasks_left, bool(ended)),
            "error": self._error,
            "unit": self._unit,
            "done": news.files,
            "bytes": int(news.bytes),
            **self._totals,
            "failed": news.failed,
            "failures": list(news.failures),
        }
