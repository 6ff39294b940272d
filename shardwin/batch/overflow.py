"""A finite value must not turn into an infinity in a batch."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from shardwin.corpus.spans import Spans
from shardwin.corpus.totals import series_moments, view_moments
from shardwin.corpus.view import View
from shardwin.errors import ShardwinError
from shardwin.select.rule import WindowRule, value_columns
from shardwin.store.moments import Moments


def refuse_overflow(
    view: View, rule: WindowRule, name: str, dtype: torch.dtype, scale: NDArray[np.float64] | None
) -> None:
    """Raise if a finite value of an output would become infinite in `dtype`.

    `scale` is the mean and the std of the output's columns, for all series in view or for each.
    """
    schema = rule.schema
    output = rule.outputs[name]
    mean, std = (0.0, 1.0) if scale is None else scale
    widest = max(_largest(schema.spec(column_map.field).dtype) for column_map in output.column_maps)
    if (widest + float(np.abs(mean).max())) / float(np.min(std)) <= torch.finfo(dtype).max:
        return
    columns = value_columns(schema, output)
    for moments in _closer_moments(view, rule, by_series=np.ndim(mean) == 2):
        count, _, _, low, high = moments[..., columns]
        with np.errstate(over="ignore"):
            extremes = np.where(count > 0, np.maximum(high - mean, mean - low) / std, 0)
        if extremes.max() <= torch.finfo(dtype).max:
            return
    column = (*schema.columns, *schema.targets)[columns[extremes.argmax() % len(columns)]]
    remedy = "Use a wider dtype" if name == "x" else "Use dtype=torch.float64"
    if name == "x" and scale is None:
        remedy += ", or scale the features with normalize=corpus.stats()"
    raise ShardwinError(
        f"Column {column!r} reaches {extremes.max():g} in size{' once scaled' * (scale is not None)}, which is more "
        f"than {dtype} holds. {remedy}. If the value stands for a missing one, make it NaN."
    )


def _closer_moments(view: View, rule: WindowRule, by_series: bool) -> Iterator[Moments]:
    """Yield the moments of the whole store, which are in its index, and then the view's own, which take reading."""
    yield view_moments(view.snapshot, Spans.whole(view.snapshot))
    spans = view.spans.with_context(rule.geometry.reach)
    yield (series_moments if by_series else view_moments)(view.snapshot, spans)


def _largest(dtype: str) -> float:
    kind = np.dtype(dtype).kind
    return 1.0 if kind == "b" else float(np.finfo(dtype).max if kind == "f" else np.iinfo(dtype).max)
