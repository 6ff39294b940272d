"""The figures of a dataset's passes."""

from typing import Any

from shardwin.read.cluster import Cluster
from shardwin.read.counters import Counters
from shardwin.stream.course import Course


class Journal:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._counters = Counters()

    def open(self, course: Course) -> Counters:
        """A pass begins in this process."""
        self._counters = Counters(course.cursor.epoch, len(course.batches))
        return self._counters

    def report(self) -> dict[str, Any]:
        return vars(self._counters) | {"seconds": self._counters.seconds}
