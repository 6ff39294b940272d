"""Columns whose variation a batch's dtype would plainly wipe out.

A float keeps a fixed number of binary digits, so its steps grow with its size. Near 1.7e9, float32 has steps of 128,
and 64 readings of a counter of seconds become one or two values. Scaling takes the offset away before the rounding.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.corpus.stats import Stats, scale_of
from shardwin.corpus.totals import view_moments
from shardwin.corpus.view import Spans, View
from shardwin.errors import ShardwinError, listing
from shardwin.plan.planner import Planner
from shardwin.plan.rule import value_columns
from shardwin.plan.window import Values
from shardwin.store.schema import FEATURES, TARGETS

Floats = NDArray[np.float64]

_FORMATS = {"float16": (11, -24), "bfloat16": (8, -133), "float32": (24, -149)}
"""The binary digits of each dtype, and the exponent of its smallest step."""

_SAMPLES = 8
_SAMPLE_ROWS = 64
_FEW_STEPS = 8
_LARGE_OFFSET_STDS = 8


def refuse_flattening(planner: Planner, dtype: str, normalize: Stats | None) -> None:
    """Raise if `x` in this dtype, or a `Values` target in float32, would plainly lose a column's variation."""
    for name, output in planner.rule.outputs.items():
        if name == "x":
            own, stats, argument = dtype, normalize, "normalize=train.stats()"
        elif isinstance(output.target, Values) and dtype != "float64":
            own, stats = "float32", output.target.normalize
            argument = "Values(..., normalize=train.stats(columns=...))"
        else:
            continue
        if flattened := flattened_columns(planner, own, stats, name):
            scaling = f"Pass {argument}," if stats is None else 'Give normalize statistics with by="series",'
            wider = "float64" if own == "float32" else "float32"
            raise ShardwinError(
                f"{own} would flatten the column {listing(flattened)} of {name}: its values differ by less than the "
                f"steps that {own} has at their size. {scaling} which takes the offset away before the values "
                f"are rounded; or pass dtype=torch.{wider}; or leave the column out."
            )


def flattened_columns(
    planner: Planner,
    dtype: Any,
    normalize: Stats | None = None,
    output: str = "x",
    *,
    cautious: bool = False,
) -> list[str]:
    """Return the names of the output's columns that would be plainly flattened in a torch dtype, or one so named.

    The store's moments show a column that is flattened as a whole. One that drifts far but is flat within each window
    shows only in its rows, of which a few are read if its offset is large. Advice is `cautious`: it reads them
    in any case, and counts a column as flattened that keeps only a quarter of its distinct values.
    """
    dtype = str(dtype).removeprefix("torch.")
    view = planner.view
    schema = planner.rule.schema
    columns = np.array(value_columns(schema, planner.rule.outputs[output]))
    stored = [schema.spec(FEATURES if column < len(schema.columns) else TARGETS).dtype for column in columns]
    if dtype not in _FORMATS or (dtype != "bfloat16" and all(np.can_cast(each, dtype) for each in stored)):
        return []
    if normalize is not None and normalize.series is not None:
        return []  # Each series is centred, so it has no offset left.
    names = np.array([*schema.columns, *schema.targets], object)[columns]
    shift, unit = (np.zeros(len(names)), np.ones(len(names)))
    if normalize is not None:
        shift, unit = scale_of(normalize, names.tolist(), [])
    count, mean, squares, low, high = view_moments(view.snapshot, Spans.whole(view.snapshot))[:, columns]
    noise = np.array([_rounding_noise(each) for each in stored]) * np.abs(mean)
    varies = (count > 1) & ((high - low > noise) | (noise == 0))
    std = np.sqrt(squares / np.maximum(count, 1)) / unit
    mean, low, high = np.where(varies, (np.array([mean, low, high]) - shift) / unit, 0)
    step = _step(mean, dtype)
    ends_are_kept = (_rounded(low, dtype) == low) & (_rounded(high, dtype) == high)
    flattened = (high > low) & (2 * std <= step) & (high - low <= _FEW_STEPS * step) & ~ends_are_kept
    may_drift = cautious | (np.abs(mean) > _LARGE_OFFSET_STDS * std)
    # Whoever chooses 16 bits expects noise, but nobody expects the default to merge whole numbers. Scaling does not
    # prevent that where each series has an offset of its own, as meters do.
    merges_whole_numbers = (dtype == "float32") & (_step(np.maximum(-low, high), dtype) * unit > 1)
    if len(doubtful := np.flatnonzero(varies & (may_drift | merges_whole_numbers) & ~flattened)):
        rows = max(planner.rule.outputs[output].rows.count, _SAMPLE_ROWS)
        samples = _samples(view, columns[doubtful], rows)
        for number, index in enumerate(doubtful):
            own = [sample[number] for sample in samples]
            flat = sum(
                _is_flattened(each, shift[index], unit[index], noise[index], dtype, cautious) for each in own
            )
            flattened[index] = flat >= (1 if merges_whole_numbers[index] else max(len(own), 1) / 4)
    return list(names[flattened])


def _is_flattened(
    values: NDArray[Any], shift: float, unit: float, noise: float, dtype: str, cautious: bool
) -> bool:
    """Whether neighbouring rows drift, as a counter or a price does, and rounding leaves next to nothing of it.

    Noise around a level does not count, since the column may have its meaning in other levels or in rare spikes.
    """
    values = values[np.isfinite(values)]
    distinct = len(np.unique(values))
    if distinct < _FEW_STEPS:
        return False
    changes = (values - values.min()).astype(np.float64)  # In this order, so that 64-bit integers stay exact.
    drifts = changes.max() > max(_FEW_STEPS * np.abs(np.diff(changes)).mean(), noise)
    left = len(np.unique(_rounded((values - shift) / unit, dtype)))
    return bool(drifts and left <= max(distinct // (4 if cautious else 32), 2))


def _samples(view: View, columns: NDArray[Any], rows: int) -> list[list[NDArray[Any]]]:
    """Return some value columns in a few stretches of up to `rows` rows, spread evenly over the view."""
    snapshot = view.snapshot
    spans = view.spans
    width = len(snapshot.schema.columns)
    ends = np.cumsum(spans.lengths)
    samples = []
    for position in np.unique((2 * np.arange(_SAMPLES) + 1) * ends[-1] // (2 * _SAMPLES)):
        span = np.searchsorted(ends, position, "right")
        stop = min(spans.stops[span] - ends[span] + position + rows, spans.stops[span])
        bounds = int(max(stop - rows, spans.starts[span])), int(stop)
        features = snapshot.read(FEATURES, *bounds) if columns.min() < width else None
        targets = snapshot.read(TARGETS, *bounds) if columns.max() >= width else None
        every = [
            *([None] * width if features is None else features.T),
            *(() if targets is None else targets.T),
        ]
        samples.append([every[column] for column in columns])
    return samples


def _rounding_noise(stored: str) -> float:
    """Return the share of its size by which a constant may vary from the arithmetic that made it."""
    return float(np.finfo(stored).eps) ** 0.75 if np.dtype(stored).kind == "f" else 0.0


def _step(values: Floats, dtype: str) -> Floats:
    """Return the distance between neighbouring numbers of the dtype at each value."""
    digits, smallest = _FORMATS[dtype]
    return np.ldexp(1.0, np.where(values == 0, smallest, np.maximum(np.frexp(values)[1] - digits, smallest)))


def _rounded(values: Floats, dtype: str) -> Floats:
    step = _step(values, dtype)
    return np.round(values / step) * step
