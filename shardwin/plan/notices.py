"""What a dataset says of itself when it is made: what works, but may not be what its user expects."""

import logging
from collections.abc import Iterator

import numpy as np

from shardwin.errors import listing
from shardwin.plan.anchors import earliest_starts
from shardwin.plan.memory import Layout
from shardwin.plan.orders.variety import variety_of_lanes
from shardwin.plan.planner import Planner
from shardwin.plan.window import Label

log = logging.getLogger("shardwin")

_FEW_LANES = 24
_POOR_VARIETY = 0.5


def surprises(planner: Planner) -> Iterator[str]:
    """Rows that give no window, and windows that lie otherwise than in the whole corpus."""
    spans = planner.view.spans
    snapshot = planner.view.snapshot
    geometry = planner.rule.geometry
    series = spans.distinct_series
    if len(short := np.setdiff1d(series, spans.series[planner.room() >= geometry.reach])):
        yield (
            f"{len(short):,} of {len(series):,} series give no window, since they have fewer than the "
            f"{geometry.reach - geometry.padding:,} rows that one takes: "
            f"{listing((snapshot.series_names[i] for i in short), 3)}. Use a shorter window, pad them with "
            "Window(min_length=), or leave them out with select(series=)."
        )
    # Windows that do not overlap are often meant to be the stages or trials that the labels follow.
    labelled = any(isinstance(each, Label) for each in planner.rule.targets.values())
    if (
        labelled
        and geometry.stride > geometry.x.last
        and not (planner.rule.window.offset or geometry.padding)
    ):
        starts = earliest_starts(spans.starts, spans.floors, geometry)
        if shifted := len(
            np.unique(spans.series[(starts - snapshot.series_starts[spans.series]) % geometry.stride > 0])
        ):
            yield (
                f"In {shifted:,} series, this view begins between two strides of {geometry.stride:,} rows, so its "
                "windows straddle those of the whole series. If the labels follow those, pass "
                'Window(..., offset="series").'
            )


def notice_on_making(planner: Planner) -> None:
    for surprise in surprises(planner):
        log.warning(surprise)
    _notice_poor_variety(planner)


def _notice_poor_variety(planner: Planner) -> None:
    """Warn of shuffle="once" where it mixes poorly. With few lanes, `notice_few_lanes` speaks instead."""
    layout = planner.layout()
    if planner.settings.shuffle != "once" or layout.resident or _has_few_lanes(planner, layout):
        return
    geometry = planner.rule.geometry
    per_place = max((geometry.x.last + 1) / geometry.stride, 1)
    variety, batches = min(
        (
            variety_of_lanes(
                planner.census.cells, planner.quotas, per_place, layout.lanes, n * planner.settings.batch_size
            ),
            n,
        )
        for n in (32, 1024)
    )
    if variety < _POOR_VARIETY:
        log.warning(
            f'shuffle="once" has a poor variety here: {batches:,} batches in a row see about {variety:.0%} as many '
            "neighbourhoods as a true shuffle, which can harm training. shuffle=True or sw.Shuffle(per_visit=16) "
            "shuffle better and read more; `shardwin plan` compares them."
        )


def notice_few_lanes(planner: Planner, layout: Layout) -> None:
    """Warn if the layout of a pass, which depends on its workers, mixes too few groups."""
    if _has_few_lanes(planner, layout):
        smaller = ", or ingest with a smaller --chunk-rows" if planner.view.snapshot.storage else ""
        log.warning(
            f"With this memory, batches of {planner.settings.batch_size} are drawn from only {layout.lanes} groups "
            "of the corpus at a time. That is a poor variety, which can harm training. Raise memory, or use "
            f"shuffle=True{smaller}."
        )


def _has_few_lanes(planner: Planner, layout: Layout) -> bool:
    """Whether `shuffle="once"` mixes too few groups. The visits of a `Shuffle` shrink instead."""
    settings = planner.settings
    return settings.shuffle == "once" and 0 < layout.lanes < min(_FEW_LANES, settings.batch_size)
