"""A pass's figures as one flat dict, which any logger takes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shardwin.metrics.counters import Tally
from shardwin.metrics.verdict import Outline, judge
from shardwin.store.schema import ClassName


@dataclass(frozen=True)
class Record:
    """One pass of a rank, as `judge` takes it. `classes` are the labels by id, and none without a Label."""

    outline: Outline
    classes: Sequence[ClassName]
    caller: Tally | None
    makers: Sequence[Tally]

    @property
    def began(self) -> float:
        return min(tally.began for tally in self.timed)

    @property
    def timed(self) -> Sequence[Tally]:
        """The tallies that are nearest to the training loop."""
        return [self.caller] if self.caller else self.makers


def figures(record: Record) -> dict[str, Any]:
    """Every value is a number, except those of "bound" and "verdict"."""
    outline, timed, makers = record.outline, record.timed, record.makers
    seconds = max(max(tally.seen for tally in timed) - record.began, 0.0)
    batches, windows = sum(tally.batches for tally in timed), sum(tally.windows for tally in timed)
    bytes_read, verdict = sum(tally.bytes_read for tally in makers), judge(outline, record.caller, makers)
    return {
        "epoch": outline.epoch,
        "rank": outline.rank,
        "workers": outline.workers,
        "batches": batches,
        "total_batches": outline.total_batches,
        "progress": (outline.done + batches) / max(outline.total_batches, 1),
        "windows": windows,
        "bytes_read": bytes_read,
        "bytes_transferred": sum(tally.bytes_transferred for tally in makers),
        "seconds": seconds,
        "windows_per_second": windows / seconds if seconds else 0.0,
        "read_mb_per_second": bytes_read / 1e6 / seconds if seconds else 0.0,
        "buffer_fill": sum(tally.buffer_fill for tally in makers) / max(len(makers), 1),
        "wait_share": verdict.wait_share,
        "wait_seconds": sum(tally.wait_seconds for tally in timed) / len(timed),
        "startup_seconds": max(tally.startup_seconds for tally in timed),
        **_stage_seconds(makers),
        **_class_mix(record),
        "bound": verdict.bound,
        "verdict": verdict.text,
    }


def _stage_seconds(makers: Sequence[Tally]) -> dict[str, float]:
    seconds = dict.fromkeys(("read", "decode", "gather", "transfer", "transform"), 0.0)
    for tally in makers:
        seconds["read"] += tally.read_seconds
        seconds["decode"] += tally.decode_seconds
        seconds["transfer" if tally.route == "rows" else "decode"] += tally.landing_seconds
        for stage in ("gather", "transfer", "transform"):
            seconds[stage] += tally.stage_seconds[stage]
    return {f"{stage}_seconds": value for stage, value in seconds.items()}


def _class_mix(record: Record) -> dict[str, float]:
    """Of the classes that have come so far."""
    counts: Counter[int] = Counter()
    for tally in record.makers if record.classes else ():
        counts.update(dict(tally.class_windows))
    named, total = {record.classes[number]: counts[number] for number in sorted(counts)}, counts.total()
    return {f"class_windows/{label}": count for label, count in named.items()} | {
        f"class_share/{label}": count / total for label, count in named.items()
    }
