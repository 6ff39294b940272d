"""The figures of a dataset's latest pass, collected from its DataLoader workers too."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from time import perf_counter
from typing import Any

from shardwin.metrics.broadcast import Broadcast, Sample
from shardwin.metrics.counters import Counters, Figures
from shardwin.metrics.info import CheaperOrder, DatasetInfo, PassInfo, PlanOutline
from shardwin.metrics.report import PassRecord, make_report
from shardwin.metrics.sample import make_sample
from shardwin.processes import SharedDocument, rank_pid
from shardwin.store.schema import ClassName
from shardwin.tasks.cluster import Cluster

_POST_SECONDS = 0.2
_PASSES_KEPT = 3
_NO_PASS = PassInfo(0, 0, 0, 0, 0, False, None, None)


class PassMetrics:
    """Keeps the figures of a dataset's latest pass.

    Each rank's workers post their figures in a shared document, by pass.
    """

    def __init__(self, cluster: Cluster, classes: Sequence[ClassName], dataset: DatasetInfo) -> None:
        self._dataset = dataset
        self._outlines: dict[tuple[int, int], PlanOutline] = {}
        self._cheaper: dict[int, list[CheaperOrder]] = {}
        self._cluster = cluster
        self._classes = classes
        self._document = SharedDocument({})
        self._own: dict[int, tuple[PassInfo, Counters]] = {}
        self._broadcast = Broadcast(cluster, self._sample)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_own": {}, "_broadcast": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._broadcast = Broadcast(self._cluster, self._sample)

    @contextmanager
    def record(self, info: PassInfo) -> Iterator[Counters]:
        """Record a pass in the rank's own process, whether or not workers make its batches."""
        counters = Counters(min(info.startup_batches * max(info.workers, 1), info.total_batches - info.done))
        self._own[os.getpid()] = info, counters
        with self._broadcast.during_pass(), counters:
            yield counters

    def record_in_worker(self, info: PassInfo, pass_id: str, batches: int) -> Counters:
        def post(figures: Figures) -> None:
            with self._document.edit() as ranks:
                passes = ranks.setdefault(str(rank_pid()), {})
                entry = passes.setdefault(
                    pass_id, {"began": figures.began, "info": asdict(info), "workers": {}}
                )
                entry["workers"][str(os.getpid())] = asdict(figures)
                for name in sorted(passes, key=lambda name: passes[name]["began"])[:-_PASSES_KEPT]:
                    del passes[name]

        return _PostingCounters(post, info.startup_batches, batches)

    def report(self) -> dict[str, Any]:
        return make_report(self._latest() or PassRecord(_NO_PASS, (), Figures(), []))

    def _sample(self) -> Sample | None:
        if (record := self._latest()) is None:
            return None
        key = record.info.lanes, record.info.ranks
        # Only once there is a batch, so that the first is not held up.
        if key not in self._outlines and any(figures.batches for figures in record.timed):
            self._outlines[key] = self._dataset.outline(record.info)
        return make_sample(self._dataset.name, record, self._outlines.get(key))

    def _cheaper_orders(self, info: PassInfo) -> list[CheaperOrder]:
        if info.ranks not in self._cheaper:
            self._cheaper[info.ranks] = self._dataset.cheaper_orders(info)
        return self._cheaper[info.ranks]

    def _latest(self) -> PassRecord | None:
        record = self._latest_figures()
        return record and replace(record, cheaper_orders=self._cheaper_orders)

    def _latest_figures(self) -> PassRecord | None:
        posted = self._latest_of_workers()
        if os.getpid() not in self._own:
            return posted
        info, counters = self._own[os.getpid()]
        own = counters.figures()
        if posted is None or posted.began <= own.began:
            return PassRecord(info, self._classes, own, [] if info.workers else [own])
        if not info.workers or (own.ended and posted.began > own.seen):
            return posted  # A later pass, through a plain DataLoader.
        return PassRecord(info, self._classes, own, posted.producers)

    def _latest_of_workers(self) -> PassRecord | None:
        with self._document.edit() as ranks:
            passes = list(ranks.get(str(rank_pid()), {}).values())
        if not passes:
            return None
        latest = max(passes, key=lambda entry: entry["began"])
        producers = [Figures(**figures) for figures in latest["workers"].values()]
        return PassRecord(PassInfo(**latest["info"]), self._classes, None, producers)


class _PostingCounters(Counters):
    """A worker's counters. The last of its `batches` is posted before it leaves, so the report is whole by then."""

    def __init__(self, post: Callable[[Figures], None], startup_batches: int, batches: int) -> None:
        super().__init__(min(startup_batches, batches))
        self._post = post
        self._left = batches
        self._due = 0.0

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._post(self.figures())

    def end_wait(self, windows: int) -> None:
        super().end_wait(windows)
        self._left -= 1
        if not self._left or perf_counter() > self._due:
            self._post(self.figures())
            self._due = perf_counter() + _POST_SECONDS
