"""The figures of a dataset's latest pass: collected from its workers, and given to loggers and the dashboard."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from time import perf_counter
from typing import Any

from shardwin.engine.counters import Counters, Figures, shortened, state_of
from shardwin.io.client import Cluster
from shardwin.monitor.broadcast import Broadcast, Sample
from shardwin.monitor.info import CheaperOrder, DatasetInfo, PassInfo, PlanOutline, SafeDtypes
from shardwin.monitor.verdict import judge
from shardwin.store.schema import ClassName
from shardwin.util.processes import SharedDocument, rank_pid

_POST_SECONDS = 0.2
_PASSES_KEPT = 3
_NO_PASS = PassInfo(0, 0, 0, 0, 0, False, None, None)


@dataclass(frozen=True)
class PassRecord:
    """One pass of a rank, as `judge` takes it. `classes` are the labels by id, and none without a Label."""

    info: PassInfo
    classes: Sequence[ClassName]
    caller: Figures | None
    producers: Sequence[Figures]
    cheaper_orders: Callable[[PassInfo], list[CheaperOrder]] = lambda _: []
    safe_dtypes: Callable[[], SafeDtypes] = SafeDtypes

    @property
    def began(self) -> float:
        return min(figures.began for figures in self.timed)

    @property
    def timed(self) -> Sequence[Figures]:
        """The figures that are nearest to the training loop."""
        return [self.caller] if self.caller else self.producers


def make_report(record: PassRecord) -> dict[str, Any]:
    """Every value is a number, except those of "bound" and "verdict"."""
    return report_without_classes(record) | _class_mix(record)


def report_without_classes(record: PassRecord) -> dict[str, Any]:
    info = record.info
    timed = record.timed
    producers = record.producers
    seconds = max(max(figures.seen for figures in timed) - record.began, 0.0)
    batches = sum(figures.batches for figures in timed)
    windows = sum(figures.windows for figures in timed)
    bytes_read = sum(figures.bytes_read for figures in producers)
    verdict = judge(info, record.caller, producers, record.cheaper_orders, record.safe_dtypes)
    return {
        "epoch": info.epoch,
        "rank": info.rank,
        "workers": info.workers,
        "batches": batches,
        "total_batches": info.total_batches,
        "progress": (info.done + batches) / max(info.total_batches, 1),
        "windows": windows,
        "bytes_read": bytes_read,
        "requests": sum(figures.requests for figures in producers),
        "bytes_transferred": sum(figures.bytes_transferred for figures in producers),
        "seconds": seconds,
        "windows_per_second": windows / seconds if seconds else 0.0,
        "read_mb_per_second": bytes_read / 1e6 / seconds if seconds else 0.0,
        "buffer_fill": sum(figures.buffer_fill for figures in producers) / max(len(producers), 1),
        "wait_share": verdict.wait_share,
        "wait_seconds": sum(figures.wait_seconds for figures in timed) / len(timed),
        "startup_seconds": max(figures.startup_seconds for figures in timed),
        **_stage_seconds(info, producers),
        "bound": verdict.bound,
        "verdict": verdict.text,
    }


def _stage_seconds(info: PassInfo, producers: Sequence[Figures]) -> dict[str, float]:
    seconds = dict.fromkeys(("read", "decode", "gather", "transfer", "transform"), 0.0)
    for figures in producers:
        seconds["read"] += figures.read_seconds
        seconds["decode"] += figures.decode_seconds
        placing = "transfer" if figures.route == "rows" else "gather" if info.direct else "decode"
        seconds[placing] += figures.placing_seconds
        for stage in ("gather", "transfer", "transform"):
            seconds[stage] += figures.stage_seconds[stage]
    return {f"{stage}_seconds": value for stage, value in seconds.items()}


def class_counts(record: PassRecord) -> Counter[int]:
    """Return the windows that have been handed over, by class id."""
    counts: Counter[int] = Counter()
    for figures in record.producers if record.classes else ():
        counts.update(dict(figures.class_windows))
    return counts


def label_text(label: object) -> str:
    return "/".join(map(str, label)) if isinstance(label, tuple) else str(label)


def _class_mix(record: PassRecord) -> dict[str, float]:
    """Return the count and the share of each class that has come so far."""
    counts = class_counts(record)
    named = {label_text(record.classes[number]): counts[number] for number in sorted(counts)}
    total = counts.total()
    return {f"class_windows/{label}": count for label, count in named.items()} | {
        f"class_share/{label}": count / total for label, count in named.items()
    }


def make_sample(name: str, record: PassRecord, outline: PlanOutline | None) -> Sample:
    """Return what the dashboard is told of a pass. There is no `outline` before the first batch."""
    info = record.info
    report = report_without_classes(record)
    error = next((figures.error for figures in [*record.producers, *record.timed] if figures.error), "")
    ended = all(figures.ended for figures in record.timed)
    sample = report | {
        "kind": "dataset",
        "name": shortened(name),
        "began": record.began,
        "state": state_of(error, info.done + report["batches"] >= info.total_batches, ended),
        "error": error,
        "windows_in_step": sum(figures.windows_in_step for figures in record.timed),
        "ranks": info.ranks,
        "resident": info.resident,
        "memory": info.memory,
        "store_bytes": info.store_bytes,
    }
    if outline is None:
        return sample
    counts = class_counts(record)
    return sample | {
        "shuffle": outline.shuffle,
        "sampler": outline.sampler,
        "variety": outline.variety,
        "classes": outline.classes,
        "class_windows": [
            (shortened(label_text(record.classes[i])), counts[i]) for i in outline.shown_classes
        ],
        "classified_windows": counts.total(),
    }


class PassMetrics:
    """Keeps the figures of a dataset's latest pass.

    Each rank's workers post their figures in a shared document, by pass.
    """

    def __init__(self, cluster: Cluster, classes: Sequence[ClassName], dataset: DatasetInfo) -> None:
        self._dataset = dataset
        self._outlines: dict[tuple[int, int], PlanOutline] = {}
        self._cheaper: dict[int, list[CheaperOrder]] = {}
        self._safe: SafeDtypes | None = None
        self._origin: tuple[str, str] | None = None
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
        folder, digest = self._origin = self._origin or self._dataset.origin()
        return make_sample(self._dataset.name, record, self._outlines.get(key)) | {
            "folder": folder,
            "digest": digest,
        }

    def _safe_dtypes(self) -> SafeDtypes:
        self._safe = self._safe or self._dataset.safe_dtypes()
        return self._safe

    def _cheaper_orders(self, info: PassInfo) -> list[CheaperOrder]:
        if info.ranks not in self._cheaper:
            self._cheaper[info.ranks] = self._dataset.cheaper_orders(info)
        return self._cheaper[info.ranks]

    def _latest(self) -> PassRecord | None:
        record = self._latest_figures()
        return record and replace(record, cheaper_orders=self._cheaper_orders, safe_dtypes=self._safe_dtypes)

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
