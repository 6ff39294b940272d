"""A view's rows, its runs of labels and the time ranges of its series, as arrays and data frames."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwin.corpus.times import time_axis, zone_named
from shardwin.corpus.view import Ints, Spans
from shardwin.errors import ShardwinError, listing
from shardwin.io.storage import ReadCost
from shardwin.store.index import LabelIndex
from shardwin.store.read.extents import ExtentTable
from shardwin.store.read.parts import Part, StoredPart, WidePart
from shardwin.store.read.reading import RowReader
from shardwin.store.read.snapshot import Snapshot
from shardwin.store.schema import (
    DEFAULT_LABELS,
    FEATURES,
    MASK,
    MOMENTS,
    TARGETS,
    TIME,
    UNLABELED,
    LabelSet,
    Schema,
    TimeAxis,
    label_field,
)
from shardwin.util.arithmetic import ranges
from shardwin.util.display import require

_MIXED = UNLABELED - 1
_BLOCKS_PER_READ = 128
_SCAN_BYTES = 2**23


def read_spans(snapshot: Snapshot, field: str, spans: Spans) -> NDArray[Any]:
    """End to end. The caller must not change them."""
    bounds = zip(spans.starts.tolist(), spans.stops.tolist(), strict=True)
    pieces = [snapshot.read(field, start, stop) for start, stop in bounds]
    return pieces[0] if len(pieces) == 1 else np.concatenate([snapshot.read(field, 0, 0), *pieces])


def data_frame(snapshot: Snapshot, spans: Spans, columns: Sequence[int]) -> Any:
    """Return spans of one series as a data frame. A column whose name is already taken gets a trailing underscore."""
    require("to_pandas", "pandas", "pandas")
    import pandas

    schema = snapshot.schema
    index = pandas.Index(
        ranges(spans.starts - snapshot.series_starts[spans.series], spans.lengths), name="row"
    )
    features = read_spans(snapshot, FEATURES, spans).take(columns, axis=1)
    frame = pandas.DataFrame(features, index, [schema.columns[column] for column in columns])

    def add(name: str, values: Any, position: int | None = None) -> None:
        while name in frame.columns:
            name += "_"
        frame.insert(len(frame.columns) if position is None else position, name, values.copy())

    if axis := schema.time:
        add(axis.name, _as_shown(read_spans(snapshot, TIME, spans), axis), 0)
    if schema.targets:
        for name, values in zip(schema.targets, read_spans(snapshot, TARGETS, spans).T, strict=True):
            add(name, values)
    for labels in schema.label_sets:
        codes = read_spans(snapshot, label_field(labels.name), spans)
        name = "label" if labels.name == DEFAULT_LABELS else labels.name
        add(name, pandas.Categorical.from_codes(codes, list(labels.classes), ordered=labels.ranked))
    if schema.mask_shape:
        for number, flags in enumerate(read_spans(snapshot, MASK, spans).T):
            add(f"mask{number}", flags)
    elif schema.mask_shape is not None:
        add("mask", read_spans(snapshot, MASK, spans))
    return frame


def stored_times(snapshot: Snapshot, rows: Ints) -> NDArray[Any]:
    """Return the times of some corpus rows. Each block that holds any is read once."""
    return RowReader(ExtentTable.of(snapshot)).read(TIME, rows, np.ones_like(rows), ReadCost())[:, 0]


def times_at(snapshot: Snapshot, rows: Ints) -> Any:
    """Return the times of some corpus rows as a data frame shows them."""
    assert snapshot.schema.time is not None
    return _as_shown(stored_times(snapshot, rows), snapshot.schema.time)


def _as_shown(times: NDArray[Any], axis: TimeAxis) -> Any:
    """Numbers stay as they are, and dates come in the corpus's zone."""
    import pandas

    if axis.kind != "datetime":
        return times
    dates = pandas.DatetimeIndex(times.view("M8[ns]"))
    return dates.tz_localize("UTC").tz_convert(zone_named(axis.zone)) if axis.zone else dates


class LabelRuns(NamedTuple):
    """Runs of rows with one label, in corpus rows and corpus order.

    `spans` numbers the span that each run lies in, and `stops` are exclusive.
    """

    spans: Ints
    starts: Ints
    stops: Ints
    classes: Ints


def label_runs(snapshot: Snapshot, spans: Spans, labels: LabelSet, wanted: int | None = None) -> LabelRuns:
    """Return the runs of the class id `wanted`, or else those of every class and of the unlabelled rows.

    A run ends with its span.
    """
    reader = RowReader(ExtentTable.of(snapshot))

    def changes_in(number: int, own: Spans) -> tuple[Ints, Ints]:
        rows = snapshot.parts[number].rows
        classes = _chunk_classes(
            snapshot.summaries[number].labels[labels.name], rows, snapshot.schema, wanted
        )
        in_view = own.cover(rows, snapshot.schema.chunk_rows)[0] > 0
        return _changes(
            reader, snapshot.part_starts[number], rows, label_field(labels.name), classes, in_view
        )

    return _runs(snapshot, spans, changes_in, wanted)


def _runs(
    snapshot: Snapshot,
    spans: Spans,
    changes_in: Callable[[int, Spans], tuple[Ints, Ints]],
    wanted: int | None,
) -> LabelRuns:
    """Cut runs at the ends of the spans.

    `changes_in` takes a part's number and its spans. It returns the part rows where a class begins, and those classes.
    """
    found = [np.empty((4, 0), np.int64)]
    for number, which, own in spans.by_part(snapshot):
        origin = snapshot.part_starts[number]
        changes, ids = changes_in(number, own)
        cuts = np.unique(np.concatenate([changes, own.starts, own.stops]))
        starts = cuts[:-1]
        span = np.searchsorted(own.starts, starts, "right") - 1
        ids = ids[np.searchsorted(changes, starts, "right") - 1]
        kept = (span >= 0) & (starts < own.stops[span])
        if wanted is not None:
            kept &= ids == wanted
        found.append(np.stack([span + which.start, starts + origin, cuts[1:] + origin, ids])[:, kept])
    return LabelRuns(*np.hstack(found))


def _chunk_classes(index: LabelIndex, rows: int, schema: Schema, wanted: int | None) -> Ints:
    """The one class of each chunk, or _MIXED. A chunk without the wanted class counts as unlabelled."""
    lengths = np.diff(np.arange(0, rows, schema.chunk_rows), append=rows)
    chunks, ids, counts = index.entries.T.astype(np.int64)
    background_rows = lengths.copy()
    np.subtract.at(background_rows, chunks, counts)
    classes = np.where(background_rows == lengths, index.background, _MIXED)
    whole = counts == lengths[chunks]
    classes[chunks[whole]] = ids[whole]
    if wanted is not None:
        present = (background_rows > 0) & (index.background == wanted)
        present[chunks[ids == wanted]] = True
        classes[~present] = UNLABELED
    return classes


def _changes(
    reader: RowReader, origin: int, part_rows: int, field: str, classes: Ints, in_view: np.ndarray
) -> tuple[Ints, Ints]:
    """The part rows at which the class changes, from row 0, and the class from each of them on."""
    schema = reader.table.schema
    size = schema.block_rows
    chunk_starts = np.arange(len(classes)) * schema.chunk_rows
    blocks = np.unique(chunk_starts[in_view & (classes == _MIXED)] // size)
    unread = ~np.isin(chunk_starts // size, blocks)
    found = [np.stack([chunk_starts[unread], classes[unread]])]
    for first in range(0, len(blocks), _BLOCKS_PER_READ):
        starts = blocks[first : first + _BLOCKS_PER_READ] * size
        ids = reader.read(field, origin + starts, np.minimum(part_rows - starts, size), ReadCost())[:, 0]
        heads = np.union1d(_heads(ids), np.arange(0, len(ids), size))
        found.append(np.stack([starts[heads // size] + heads % size, ids[heads]]))
    return _in_order(found)


def _in_order(found: Sequence[Ints]) -> tuple[Ints, Ints]:
    """Sort some (2, n) arrays of rows and classes by row, and keep the rows at which the class changes."""
    points = np.hstack(found)
    rows, ids = points[:, points[0].argsort()]
    heads = _heads(ids)
    return rows[heads], ids[heads]


def _heads(ids: NDArray[Any]) -> Ints:
    return np.append(0, np.flatnonzero(ids[1:] != ids[:-1]) + 1)


def _crossings(part: Part, schema: Schema, spans: Spans, value: int, above: float) -> tuple[Ints, Ints]:
    """Return the part rows at which a value crosses a threshold, from row 0, and 1 where it is above from there on.

    `value` counts through the features and then the targets. Blocks that are out of view are not read, nor are those
    whose stored minimum and maximum lie on one side.
    """
    width = len(schema.columns)
    field, column = (FEATURES, value) if value < width else (TARGETS, value - width)
    spec = schema.spec(field)
    size = schema.block_rows
    starts = np.arange(0, part.rows, size)
    states = np.where(spans.cover(part.rows, size)[0] > 0, _MIXED, 0)
    # Other parts read their rows to work out moments, and a float64 minimum is not exact for an int64.
    if isinstance(part, StoredPart | WidePart) and spec.dtype not in ("int64", "uint64"):
        for batch in np.unique(np.flatnonzero(states) // _BLOCKS_PER_READ).tolist():
            blocks = np.arange(batch * _BLOCKS_PER_READ, min((batch + 1) * _BLOCKS_PER_READ, len(starts)))
            moments = part.read(MOMENTS, int(blocks[0]), int(blocks[-1]) + 1)[:, :, value]
            are_finite = moments[:, 0] == np.minimum(part.rows - starts[blocks], size)
            all_above, any_above = (moments[are_finite, 3:].astype(spec.dtype) > above).T
            states[blocks[are_finite][all_above == any_above]] = all_above[all_above == any_above]
    mixed = states == _MIXED
    found = [np.stack([starts[~mixed], states[~mixed]])]
    step = max(_SCAN_BYTES // spec.row_bytes, 1)
    for first, last in np.flatnonzero(np.diff(mixed, prepend=False, append=False)).reshape(-1, 2).tolist():
        stop = min(last * size, part.rows)
        for start in range(first * size, stop, step):
            flags = part.read(field, start, min(start + step, stop))[:, column] > above
            heads = _heads(flags)
            found.append(np.stack([start + heads, flags[heads]]))
    return _in_order(found)


def label_runs_table(snapshot: Snapshot, spans: Spans, label: Any, name: str | None) -> Any:
    labels = snapshot.label_set(name)
    if label is not None and label not in labels.classes:
        raise ShardwinError(f"There is no label {label!r}. The labels are {listing(labels.classes)}.")
    runs = label_runs(snapshot, spans, labels, None if label is None else labels.classes.index(label))
    return _runs_table(snapshot, spans, runs, labels.classes)


def events_table(snapshot: Snapshot, spans: Spans, value: int, above: Any) -> Any:
    """Return the runs of rows whose `value`, which counts through the features and then the targets, is `above`."""
    above = above.item() if getattr(above, "ndim", None) == 0 else above
    if not isinstance(above, numbers.Real) or math.isnan(above):
        raise ShardwinError(
            f"runs(column=) needs a number as its threshold, such as above=0.9, not {above!r}."
        )
    schema = snapshot.schema
    threshold: Any = above

    def changes_in(number: int, own: Spans) -> tuple[Ints, Ints]:
        return _crossings(snapshot.parts[number], schema, own, value, threshold)

    with np.errstate(over="ignore"):  # The threshold may be too large for the column's dtype.
        runs = _runs(snapshot, spans, changes_in, 1)
    name = (*schema.columns, *schema.targets)[value]
    return _runs_table(snapshot, spans, runs._replace(classes=np.zeros_like(runs.classes)), [name])


def _runs_table(snapshot: Snapshot, spans: Spans, runs: LabelRuns, classes: Sequence[Any]) -> Any:
    require("runs", "pandas", "pandas")
    import pandas

    origins = (spans.starts - spans.ranks_in_series()[0])[runs.spans]
    table = {
        "series": _names(snapshot, spans.series[runs.spans]),
        "label": pandas.Categorical.from_codes(runs.classes, list(classes)),
        "start": runs.starts - origins,
        "stop": runs.stops - origins,
        "rows": runs.stops - runs.starts,
    }
    if snapshot.schema.time:
        table |= _times(snapshot, runs.starts, runs.stops)
    return pandas.DataFrame(table)


def time_ranges_table(snapshot: Snapshot, spans: Spans) -> Any:
    require("time_ranges", "pandas", "pandas")
    import pandas

    time_axis(snapshot, "time_ranges")
    spans = spans.take(spans.lengths > 0)
    firsts = spans.series_bounds[:-1]
    lasts = spans.series_bounds[1:] - 1
    table = {"series": _names(snapshot, spans.distinct_series), "rows": spans.ranks_in_series()[1][firsts]}
    return pandas.DataFrame(table | _times(snapshot, spans.starts[firsts], spans.stops[lasts]))


def _names(snapshot: Snapshot, series: Ints) -> Any:
    return np.array(snapshot.series_names, object)[series]


def _times(snapshot: Snapshot, starts: Ints, stops: Ints) -> dict[str, Any]:
    # In one go, since a run's first and last row mostly share a block.
    times = times_at(snapshot, np.stack([starts, stops - 1], axis=1).ravel())
    return {"first_time": times[0::2], "last_time": times[1::2]}
