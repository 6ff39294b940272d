"""Windows as the caller names them, by series and start: finding them, and saying why one does not exist."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.corpus.corpus import Series
from shardwin.corpus.keys import find_names
from shardwin.errors import ShardwinError, listing
from shardwin.io.storage import ReadCost
from shardwin.io.tasks import Runner
from shardwin.plan.anchors import Anchors, earliest_starts
from shardwin.plan.census import Census
from shardwin.plan.classify import classify
from shardwin.plan.groups import NO_LABEL
from shardwin.store.read.snapshot import Snapshot
from shardwin.store.schema import TIME
from shardwin.util.arithmetic import Ints, joined, sums_by
from shardwin.util.units import format_bytes

_BYTES_PER_RUN = 64
_SCAN_BYTES = 2**23
_FAR = 2**60
"""No series is as long. A later start is cut to this, so that sums do not overflow."""


def series_positions(snapshot: Snapshot, series: Any) -> Ints:
    """Return the position in the snapshot of one series or of several, each a number, a name or a `Series`."""
    numbers = _series_numbers(snapshot, series).ravel()
    positions = snapshot.series_positions(numbers)
    if (positions < 0).any():
        raise ShardwinError(
            f"There is no series {numbers[positions < 0][0]}. The {len(snapshot.series_names):,} here have the "
            f"numbers {listing(snapshot.series_numbers.tolist())}."
        )
    return positions


def _series_numbers(snapshot: Snapshot, series: Any) -> Ints:
    given = _as_array(series)
    if given.dtype.kind in "iu" and not isinstance(series, list | tuple):
        return given.astype(np.int64)
    # Not from `given`, which has made text of the numbers if there are names too.
    items = np.asarray(series if isinstance(series, list | tuple) else given, object).ravel().tolist()
    numbers = [each.index if isinstance(each, Series) else _plain(each) for each in items]
    if names := list({each: None for each in numbers if isinstance(each, str)}):
        named = snapshot.series_numbers[find_names("series", names, snapshot.series_names)].tolist()
        by_name: dict[Any, Any] = dict(zip(names, named, strict=True))
        numbers = [by_name.get(each, each) for each in numbers]
    if odd := [each for each in numbers if type(each) is not int or abs(each) >= 2**63]:
        raise ShardwinError(
            f"A series is given by its name, or by its number as in info.series, not {odd[0]!r}."
        )
    return np.array(numbers, np.int64).reshape(given.shape)


def _plain(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else value


def _as_array(values: Any) -> NDArray[Any]:
    return np.asarray(values.cpu().numpy() if hasattr(values, "cpu") else values)


def as_numbers(snapshot: Snapshot, series: Any, starts: Any) -> tuple[Ints, Ints]:
    """Return the caller's series and starts as two new flat arrays. Either may be one value for all windows."""
    numbers = _series_numbers(snapshot, series)
    starts = _as_array(starts)
    if starts.size and starts.dtype.kind not in "iu":
        shown = listing(starts.flat[:4].tolist(), 3)
        raise ShardwinError(f"Each start must be a whole number, and these are {starts.dtype}: {shown}.")
    starts = (np.minimum(starts, _FAR) if starts.dtype == np.uint64 else starts).astype(np.int64)
    if numbers.ndim == 1 and numbers.shape == starts.shape:
        return numbers, starts
    if numbers.ndim + starts.ndim > 1:
        raise ShardwinError(
            f"series and start must be flat and equally long, but their shapes are {numbers.shape} and {starts.shape}."
        )
    numbers, starts = np.broadcast_arrays(numbers.ravel(), starts.ravel())
    return numbers, starts


def anchor_rows(census: Census, grid: Anchors, series: Ints, starts: Ints) -> Ints:
    """Return the corpus row of the anchor of each named window, or raise unless all are on the `grid`."""
    snapshot = census.view.snapshot
    positions = series_positions(snapshot, series)
    rows: Ints = np.minimum(starts, _FAR) + census.rule.geometry.anchor
    is_inside = rows >= 0
    rows += snapshot.series_starts[positions]
    is_inside &= rows < snapshot.series_starts[positions + 1]
    if len(absent := np.flatnonzero(~(is_inside & grid.has(rows)))):
        position, start = int(positions[absent[0]]), int(starts[absent[0]])
        raise _no_window(snapshot, position, start, _why_off_grid(census, grid, position, start))
    return rows


def classes_of(census: Census, grid: Anchors, rows: Ints) -> Ints:
    """Return the class of the window at each anchor of the `grid`, or raise unless all of them are usable."""
    distinct, inverse = np.unique(rows, return_inverse=True)
    step = max(_SCAN_BYTES // (16 * census.rule.geometry.reach), 1)
    scans = (census.scan_of(grid.only(distinct[first:][:step])) for first in range(0, len(distinct), step))
    classes = np.concatenate([classify(scan, ReadCost()) for scan in scans], dtype=np.int64)[inverse]
    if len(unusable := np.flatnonzero(classes < 0)):
        snapshot = census.view.snapshot
        row = int(rows[unusable[0]])
        position = int(snapshot.series_at(row))
        start = row - census.rule.geometry.anchor - int(snapshot.series_starts[position])
        why = 'it has no label. Label(missing="keep") serves such windows'
        if classes[unusable[0]] != NO_LABEL:
            why = 'it holds a NaN or an infinity. nan="mask" or "keep" serves such windows'
        raise _no_window(snapshot, position, start, why)
    return classes


def draws_of(census: Census, usable: Anchors, series: Ints, starts: Ints) -> Ints:
    """Return the number of each named window among the `usable` ones, or raise unless all are among them."""
    rows = anchor_rows(census, census.anchors, series, starts)
    if usable is not census.anchors and not (is_usable := usable.has(rows)).all():
        classes_of(census, census.anchors, rows[~is_usable][:1])
    return usable.before(rows)


def end_times(census: Census, anchors: Anchors) -> NDArray[Any]:
    """Return the time of the last row of each window."""
    geometry = census.rule.geometry
    firsts, counts = anchors.firsts, anchors.counts
    if anchors.stride > 1:
        firsts, counts = anchors.rows(np.arange(anchors.total)), np.ones(anchors.total, np.int64)
    return census.reader.read(TIME, firsts + (geometry.x.last - geometry.anchor), counts, ReadCost())[:, 0]


def usable_anchors(census: Census, runner: Runner, memory: int) -> Anchors:
    """Return the census's anchors without those of windows that lack a label or hold a NaN.

    Labels are read only in the groups that have windows of both kinds.
    """
    anchors = census.anchors
    bounds = anchors.before(census.groups.bounds)
    usable = sums_by(census.cells.groups, census.cells.counts, len(census.groups))
    if usable.sum() == anchors.total:
        return anchors
    is_whole = usable == np.diff(bounds)
    whole = np.flatnonzero(is_whole & (usable > 0))
    found = [np.stack(joined(bounds[whole], bounds[whole + 1]))]
    runs = 0
    for some in _usable_ranges(census, np.flatnonzero(~is_whole & (usable > 0)), runner, memory):
        found.append(some)
        if (runs := runs + some.shape[1]) * _BYTES_PER_RUN > memory:
            raise ShardwinError(
                f"Windows without a label or with a NaN cut the others into over {runs:,} runs, and the sampler's "
                f"list of those outgrows its share of memory, {format_bytes(memory)}. Raise memory, or keep those "
                'windows with Label(missing="keep") or nan="mask".'
            )
    table = np.hstack(found)
    lows, highs = joined(*table[:, table[0].argsort()])
    return anchors.within(anchors.rows(lows), anchors.rows(highs - 1) + 1)[0]


def _usable_ranges(census: Census, groups: Ints, runner: Runner, memory: int) -> Iterator[Ints]:
    """Yield the first and the stop of each range of usable windows in some groups, as numbers of anchors."""

    def scan(some: Ints) -> Ints:
        found = census.scan(some)
        indexes = np.flatnonzero(classify(found, ReadCost()) >= 0)
        numbers = census.anchors.before(found.anchors.rows(indexes))
        return np.stack(joined(numbers, numbers + 1))

    at_once = max(min(memory // _SCAN_BYTES, runner.threads), 1)
    # A quarter, because the numbers take more than the scan itself does.
    return runner.spawn_each(scan, census.slabs(groups, min(memory, _SCAN_BYTES) // 4), at_once)


def _no_window(snapshot: Snapshot, position: int, start: int, why: str) -> ShardwinError:
    return ShardwinError(
        f"No window starts at row {start} of series {snapshot.series_names[position]!r}: {why}. data.windows() lists "
        "those that there are."
    )


def _why_off_grid(census: Census, grid: Anchors, position: int, start: int) -> str:
    view = census.view
    rule = census.rule
    geometry = rule.geometry
    origin, end = view.snapshot.series_starts[position : position + 2].tolist()
    spans = view.spans.take((view.spans.series == position) & (view.spans.lengths > 0))
    if not len(spans):
        return "that series is not in this view, which a split or a selection has made"
    first, stop = origin + start, origin + start + geometry.reach
    leaves = f"it would leave the series or the view, since it takes the rows up to {stop - origin - 1}"
    if first + geometry.padding < origin:
        return "it would begin before the start of the series"
    if stop > end:
        return f"{leaves}, and the end of the series is at row {end - origin - 1}"
    fits = (earliest_starts(spans.starts, spans.floors, geometry) <= first) & (stop <= spans.stops)
    if not fits.any():
        near = spans.take(np.argsort(np.maximum(spans.starts - stop, first - spans.stops))[:1])
        low, high = near.starts[0] - origin, near.stops[0] - origin - 1
        return f"{leaves}, and a split or a cut has left the view only the rows {low} to {high} there"
    if rule.max_gap is not None:
        real = first + geometry.padding
        times = view.snapshot.read(TIME, real, stop)
        if len(gaps := np.flatnonzero(np.diff(times) > rule.max_gap)):
            return f"it would cross a gap, which lies before row {real + gaps[0] + 1 - origin}"
    moves = ', which offset="random" has moved' * (rule.window.offset == "random")
    numbers = grid.before(np.array([first + geometry.anchor])) + np.array([-1, 0])
    rows = grid.rows(np.unique(np.clip(numbers, 0, grid.total - 1)))
    nearest = rows[(rows >= origin) & (rows < end)] - geometry.anchor - origin
    others = f" (the nearest starts: {listing(nearest.tolist())})" * bool(len(nearest))
    return f"it lies between strides of {geometry.stride} rows{moves}{others}. With stride=1 any start can be named"
