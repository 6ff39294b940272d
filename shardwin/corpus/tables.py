"""A view's label runs and the time ranges of its series, as data frames."""

from typing import Any

import numpy as np

from shardwin.corpus.frames import times_at
from shardwin.corpus.runs import label_runs
from shardwin.corpus.spans import Ints, Spans
from shardwin.corpus.times import time_axis
from shardwin.errors import ShardwinError, listing
from shardwin.extras import require
from shardwin.parts.snapshot import Snapshot


def runs_table(snapshot: Snapshot, spans: Spans, label: Any, name: str | None) -> Any:
    require("runs", "pandas", "pandas")
    import pandas

    labels = snapshot.label_set(name)
    if label is not None and label not in labels.classes:
        raise ShardwinError(f"There is no label {label!r}. The labels are {listing(labels.classes)}.")
    runs = label_runs(snapshot, spans, labels, None if label is None else labels.classes.index(label))
    origins = (spans.starts - spans.ranks_in_series()[0])[runs.spans]
    table = {
        "series": _names(snapshot, spans.series[runs.spans]),
        "label": pandas.Categorical.from_codes(runs.classes, list(labels.classes)),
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
