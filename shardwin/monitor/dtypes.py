"""Whether advice to use a smaller dtype would keep a dataset's values. Rows that cannot be read get no such advice."""

from typing import Any

import numpy as np

from shardwin.corpus.stats import Stats
from shardwin.corpus.totals import view_moments
from shardwin.corpus.view import Spans
from shardwin.errors import ShardwinError
from shardwin.monitor.info import SafeDtypes
from shardwin.plan.planner import Planner
from shardwin.plan.rounding import flattened_columns
from shardwin.plan.settings import BatchOptions

_LARGEST_FLOAT16 = float(np.finfo("float16").max)


def safe_dtypes(planner: Planner, options: BatchOptions) -> SafeDtypes:
    """Batches of whole numbers, such as ids, are never to be rounded."""
    if not options.dtype.is_floating_point:
        return SafeDtypes(bfloat16=False, float16=False)
    return SafeDtypes(
        bfloat16=_keeps_variation(planner, "bfloat16", options.normalize),
        float16=fits_float16(planner),
        unscaled=_keeps_variation(planner, options.dtype),
    )


def fits_float16(planner: Planner) -> bool:
    """Whether the features are floats that float16 would neither flatten nor make infinite, unscaled."""
    snapshot = planner.view.snapshot
    if np.dtype(snapshot.schema.dtype).kind != "f":
        return False
    try:
        extremes = view_moments(snapshot, Spans.whole(snapshot))[-2:, : len(snapshot.schema.columns)]
    except ShardwinError:
        return False
    largest = np.abs(extremes[np.isfinite(extremes)]).max(initial=0)
    return bool(largest <= _LARGEST_FLOAT16) and _keeps_variation(planner, "float16")


def _keeps_variation(planner: Planner, dtype: Any, normalize: Stats | None = None) -> bool:
    try:
        return not flattened_columns(planner, dtype, normalize, cautious=True)
    except ShardwinError:
        return False
