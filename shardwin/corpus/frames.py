"""The rows of some spans, as an array or a data frame."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.arithmetic import ranges
from shardwin.corpus.spans import Ints, Spans
from shardwin.corpus.times import zone_named
from shardwin.engine.extents import ExtentTable
from shardwin.engine.reading import RowReader
from shardwin.extras import require
from shardwin.parts.snapshot import Snapshot
from shardwin.store.schema import DEFAULT_LABELS, FEATURES, MASK, TARGETS, TIME, TimeAxis, label_field
from shardwin.store.shards import ReadCost


def read_spans(snapshot: Snapshot, field: str, spans: Spans) -> NDArray[Any]:
    """End to end. The caller must not change them."""
    bounds = zip(spans.starts.tolist(), spans.stops.tolist(), strict=True)
    pieces = [snapshot.read(field, start, stop) for start, stop in bounds]
    return pieces[0] if len(pieces) == 1 else np.concatenate([snapshot.read(field, 0, 0), *pieces])


def data_frame(snapshot: Snapshot, spans: Spans, columns: Sequence[int]) -> Any:
    """Of spans of one series. A name that a feature or an earlier column has taken gets an underscore more."""
    require("to_pandas", "pandas", "pandas")
    import pandas

    schema = snapshot.schema
    index = pandas.Index(
        ranges(spans.starts - snapshot.series_starts[spans.series], spans.lengths), name="row"
    )
    features = read_spans(snapshot, FEATURES, spans).take(columns, axis=1)
    frame = pandas.DataFrame(features, index, [schema.columns[column] for column in columns])

    def add(name: str, values: Any, place: int | None = None) -> None:
        while name in frame.columns:
            name += "_"
        frame.insert(len(frame.columns) if place is None else place, name, values.copy())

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


def times_at(snapshot: Snapshot, rows: Ints) -> Any:
    """The times of some corpus rows, as a data frame shows them. Each block that holds any is read once."""
    assert snapshot.schema.time is not None
    times = RowReader(ExtentTable.of(snapshot)).read(TIME, rows, np.ones_like(rows), ReadCost())[:, 0]
    return _as_shown(times, snapshot.schema.time)


def _as_shown(times: NDArray[Any], axis: TimeAxis) -> Any:
    """Numbers stay as they are, and dates come in the corpus's zone."""
    import pandas

    if axis.kind != "datetime":
        return times
    dates = pandas.DatetimeIndex(times.view("M8[ns]"))
    return dates.tz_localize("UTC").tz_convert(zone_named(axis.zone)) if axis.zone else dates
