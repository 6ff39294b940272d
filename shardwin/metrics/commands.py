"""How far a long command, such as ingest, has come with its tasks."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from time import perf_counter
from typing import Any

from shardwin.metrics.broadcast import Broadcast, Sample
from shardwin.metrics.ending import failure_text, shortened, state_of
from shardwin.tasks.cluster import Cluster

_FAILURES_SHOWN = 5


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
