"""The figures of a dataset's latest pass, gathered from its DataLoader workers too."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from time import perf_counter
from typing import Any

from shardwin.metrics.broadcast import Broadcast
from shardwin.metrics.counters import Counters, Tally
from shardwin.metrics.report import Record, figures
from shardwin.metrics.verdict import Outline
from shardwin.order.batches import Course
from shardwin.planner import Planner
from shardwin.resume.ranks import rank_pid
from shardwin.shared import SharedDocument
from shardwin.tasks.cluster import Cluster

_POST_SECONDS = 0.2
_CREWS_KEPT = 3
_NO_PASS = Outline(0, 0, 0, 0, 0, False, None, None)


class Journal:
    """Each rank's workers post their tallies in a shared document, by crew (see `Ledger`)."""

    def __init__(self, cluster: Cluster, planner: Planner) -> None:
        self._cluster, labels = cluster, planner.rule.labels
        self._classes = labels.classes if labels else ()
        self._document = SharedDocument({})
        self._own: tuple[int, Outline, Counters] | None = None
        self._broadcast = Broadcast(cluster, self._sample)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_own": None, "_broadcast": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._broadcast = Broadcast(self._cluster, self._sample)

    @contextmanager
    def keep(self, course: Course, *, led: bool = False) -> Iterator[Counters]:
        """For a pass in the rank's own process. If it is `led`, workers make the batches that it counts."""
        counters = Counters(
            min(_startup_batches(course) * course.seat.workers, course.total - course.leg.done)
        )
        self._own = os.getpid(), self._outline(course, led), counters
        with self._broadcast.during_pass(), _ending(counters):
            yield counters

    @contextmanager
    def keep_in_worker(self, course: Course, crew: str) -> Iterator[Counters]:
        outline = asdict(self._outline(course, True))

        def post(tally: Tally) -> None:
            with self._document.edit() as pages:
                crews = pages.setdefault(str(rank_pid()), {})
                entry = crews.setdefault(crew, {"began": tally.began, "outline": outline, "tallies": {}})
                entry["tallies"][str(course.seat.worker)] = asdict(tally)
                for name in sorted(crews, key=lambda name: crews[name]["began"])[:-_CREWS_KEPT]:
                    del crews[name]

        counters = _Posting(post, _startup_batches(course), len(course.batches))
        with _ending(counters):
            yield counters

    def report(self) -> dict[str, Any]:
        return figures(self._record() or Record(_NO_PASS, (), Tally(), []))

    def _sample(self) -> dict[str, Any] | None:
        record = self._record()
        return None if record is None else figures(record) | {"began": record.began}

    def _record(self) -> Record | None:
        own, crew = self._own if self._own and self._own[0] == os.getpid() else None, self._crew_record()
        if own is None:
            return crew
        outline, tally = own[1], own[2].tally()
        if crew and crew.began > tally.began:
            if not outline.workers or (tally.ended and crew.began > tally.seen):
                return crew
            return Record(outline, self._classes, tally, crew.makers)
        return Record(outline, self._classes, tally, [] if outline.workers else [tally])

    def _crew_record(self) -> Record | None:
        with self._document.edit() as pages:
            crews = list(pages.get(str(rank_pid()), {}).values())
        if not crews:
            return None
        crew = max(crews, key=lambda entry: entry["began"])
        makers = [Tally(**tally) for tally in crew["tallies"].values()]
        return Record(Outline(**crew["outline"]), self._classes, None, makers)

    def _outline(self, course: Course, workers: bool) -> Outline:
        snapshot, seat, cluster = course.planner.view.snapshot, course.seat, self._cluster
        return Outline(
            epoch=course.cursor.epoch,
            rank=seat.rank,
            workers=seat.workers if workers else 0,
            done=course.leg.done,
            total_batches=course.total,
            resident=course.budget.resident,
            cluster=cluster.address and ("remote" if cluster.remote else "in process"),
            codec=snapshot.schema.codec if snapshot.storage else None,
        )


class _Posting(Counters):
    """A worker's counters. The last of its `batches` is posted before it leaves, so the report is whole by then."""

    def __init__(self, post: Callable[[Tally], None], startup_batches: int, batches: int) -> None:
        super().__init__(min(startup_batches, batches))
        self._post, self._left, self._due = post, batches, 0.0

    def end_wait(self, windows: int) -> None:
        super().end_wait(windows)
        self._left -= 1
        if not self._left or perf_counter() > self._due:
            self._post(self.tally())
            self._due = perf_counter() + _POST_SECONDS

    def end(self, *, finished: bool) -> None:
        super().end(finished=finished)
        self._post(self.tally())


def _startup_batches(course: Course) -> int:
    """The buffer is full once a window has been taken from each of its lanes."""
    return -(-course.leg.lanes // course.leg.batch_size)


@contextmanager
def _ending(counters: Counters) -> Iterator[None]:
    finished = False
    try:
        yield
        finished = True
    finally:
        counters.end(finished=finished)
