"""The list of a dataset's windows, which is made only when the caller asks for it."""

import os
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwin.errors import ShardwinError
from shardwin.io.storage import ReadCost
from shardwin.io.tasks import Runner
from shardwin.plan.census import Census
from shardwin.plan.classify import Scan, classify
from shardwin.plan.groups import MIXED
from shardwin.plan.naming import end_times, series_positions
from shardwin.plan.row_classes import LabelClasses, label_classes
from shardwin.plan.window import Label
from shardwin.store.schema import TIME
from shardwin.util.arithmetic import Ints, ranges
from shardwin.util.threads import core_count
from shardwin.util.units import format_bytes

_NO_LABEL = -100
_SLAB_BYTES = 2**21


class WindowList(NamedTuple):
    """Windows in corpus order, as NumPy arrays with one item for each.

    `series`, `start` and `time` are as in a batch's info. `label` is the class id by the window's first `Label`, or
    else that of its last row, and -100 where there is none. A corpus without labels or times has None for them.
    """

    series: Ints
    start: Ints
    label: Ints | None
    time: NDArray[Any] | None


def list_windows(census: Census, series: Any, runner: Runner) -> WindowList:
    """Return the usable windows of some series, or with None of all."""
    snapshot = census.view.snapshot
    is_wanted = np.full(len(snapshot.series_names), series is None)
    if series is not None:
        is_wanted[series_positions(snapshot, series)] = True
    wanted = np.flatnonzero(is_wanted)
    firsts = census.groups.holding(snapshot.series_starts[wanted])
    lasts = census.groups.holding(snapshot.series_starts[wanted + 1] - 1)
    cells = census.cells.take(np.isin(census.cells.groups, ranges(firsts, np.maximum(lasts + 1 - firsts, 0))))
    labels = _labels(census)
    columns = _allocate(census, int(cells.counts.sum()), labels is not None)

    def scan(groups: Ints) -> list[Any]:
        return _columns(census, census.scan(groups), labels, is_wanted)

    filled = 0
    for found in runner.spawn_each(scan, census.slabs(np.unique(cells.groups), _SLAB_BYTES), core_count()):
        stop = filled + len(found[0])
        for column, values in zip(columns, found, strict=True):
            if column is not None:
                column[filled:stop] = values
        filled = stop
    # The groups of a few short series may hold many windows of others.
    return WindowList(
        *(each if each is None or len(each) == filled else each[:filled].copy() for each in columns)
    )


def _allocate(census: Census, windows: int, has_labels: bool) -> list[Any]:
    schema = census.rule.schema
    dtypes = ["int64", "int64", "int64" if has_labels else None, schema.time and schema.spec(TIME).dtype]
    size = 8 * windows * sum(dtype is not None for dtype in dtypes)
    if size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise ShardwinError(
            f"A list of {windows:,} windows takes {format_bytes(size)}, which is more than this machine has. List "
            "a few series at a time with windows(series=)."
        )
    return [dtype and np.empty(windows, dtype) for dtype in dtypes]


def _labels(census: Census) -> LabelClasses | None:
    rule = census.rule
    if not rule.schema.label_sets:
        return None
    label = next((each for each in rule.targets.values() if isinstance(each, Label)), Label())
    return replace(label_classes(census.view, replace(label, missing="drop"), rule.geometry.x), weight=1)


def _columns(
    census: Census, scan: Scan, labels: LabelClasses | None, is_wanted: NDArray[np.bool_]
) -> list[NDArray[Any] | None]:
    """Return the columns of the list for the wanted and usable windows of one scan."""
    snapshot = census.view.snapshot
    anchors = scan.anchors
    classes = classify(scan, ReadCost())
    run_series = snapshot.series_at(anchors.firsts)
    kept = (classes >= 0) & is_wanted[run_series].repeat(anchors.counts)
    first_starts = anchors.firsts - census.rule.geometry.anchor - snapshot.series_starts[run_series]
    if labels and (
        census.rule.row_classes != (labels,) or scan.of_series is not None or not census.strata.predicted
    ):
        rule = replace(census.rule, row_classes=(labels,))
        only = np.full_like(scan.only, MIXED)
        classes = classify(
            Scan(rule, scan.reader, anchors, scan.sizes, only, np.zeros_like(scan.suspect)), ReadCost()
        )
    return [
        snapshot.series_numbers[run_series].repeat(anchors.counts)[kept],
        ranges(first_starts, anchors.counts, anchors.stride)[kept],
        np.where(classes < 0, _NO_LABEL, classes)[kept] if labels else None,
        end_times(census, anchors)[kept] if census.rule.schema.time else None,
    ]
