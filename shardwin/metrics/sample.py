"""A pass as the dashboard is told of it: the report's figures, its state, its order and a bounded class mix."""

from shardwin.metrics.broadcast import Sample
from shardwin.metrics.ending import shortened, state_of
from shardwin.metrics.info import PlanOutline
from shardwin.metrics.report import PassRecord, class_counts, label_text, report_without_classes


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
        "variety": outline.variety,
        "classes": outline.classes,
        "class_windows": [
            (shortened(label_text(record.classes[i])), counts[i]) for i in outline.shown_classes
        ],
        "classified_windows": counts.total(),
    }
