"""A pass's figures as one flat dict, which any logger takes."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from shardwin.metrics.counters import Figures
from shardwin.metrics.info import CheaperOrder, PassInfo
from shardwin.metrics.verdict import judge
from shardwin.store.schema import ClassName


@dataclass(frozen=True)
class PassRecord:
    """One pass of a rank, as `judge` takes it. `classes` are the labels by id, and none without a Label."""

    info: PassInfo
    classes: Sequence[ClassName]
    caller: Figures | None
    producers: Sequence[Figures]
    cheaper_orders: Callable[[PassInfo], list[CheaperOrder]] = lambda _: []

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
    verdict = judge(info, record.caller, producers, record.cheaper_orders)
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
