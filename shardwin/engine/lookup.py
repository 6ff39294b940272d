"""One window by series and start, read on its own."""

import math
from typing import Any

import numpy as np

from shardwin.corpus.corpus import Series
from shardwin.corpus.keys import find_names
from shardwin.engine.buffer import UnbufferedRows
from shardwin.engine.counters import Counters
from shardwin.engine.feed import Windows
from shardwin.engine.gather import Gatherer
from shardwin.engine.host import HostAllocator, separate
from shardwin.engine.info import assemble
from shardwin.engine.outputs import OutputSpec
from shardwin.engine.tasks import OutputReader
from shardwin.errors import ShardwinError, whole_number
from shardwin.io.storage import ReadCost
from shardwin.plan.classify import classify
from shardwin.plan.groups import NO_LABEL
from shardwin.plan.planner import Planner
from shardwin.store.schema import TIME


def look_up(planner: Planner, spec: OutputSpec, reader: OutputReader, series: Any, start: Any) -> Any:
    snapshot = planner.view.snapshot
    geometry = planner.rule.geometry
    if any(math.prod(getattr(each, "shape", ())) != 1 or isinstance(each, list) for each in (series, start)):
        raise ShardwinError(
            "lookup gives one window. For a batch's i-th, pass info.series[i] and info.start[i]."
        )
    series = series.item() if hasattr(series, "item") else series
    (index,) = find_names(
        "series", [series.index if isinstance(series, Series) else series], snapshot.series_names
    )
    start = whole_number("start", start, -geometry.padding)
    row = int(snapshot.series_starts[index]) + start
    inside = row + geometry.anchor < snapshot.series_starts[index + 1]
    anchor = planner.grid.alone(row + geometry.anchor) if inside else None
    absent = f"No window starts at row {start} of series {snapshot.series_names[index]!r}"
    if anchor is None:
        raise ShardwinError(
            f"{absent}: it would leave the series or the view, cross a gap, or lie between strides. "
            "Take series and start from a batch's info."
        )
    classes = classify(planner.census.scan_of_one(anchor), ReadCost())
    if (label := classes[0]) < 0:
        raise ShardwinError(f"{absent}: it {'has no label' if label == NO_LABEL else 'holds a NaN'}.")
    rows = np.array([row])
    times = None
    if spec.with_times:
        times = reader.rows.read(TIME, rows + geometry.x.last, np.ones_like(rows), ReadCost())[:, 0]
    windows = Windows(rows, rows, classes, times)
    gatherer = Gatherer(planner, spec, UnbufferedRows(reader), HostAllocator(1, 0), Counters())
    tensors = gatherer.allocate(1)
    gatherer.gather(windows, tensors, 0)
    bundle = gatherer.finish(tensors, [windows])
    if spec.info and not planner.quotas[label]:
        bundle["weight"] = np.full(1, np.inf, np.float32)  # Its class is never drawn.
    return assemble(planner.rule, {name: separate(whole, None)[0] for name, whole in bundle.items()})
