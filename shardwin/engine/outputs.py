"""The tensors of a batch: their dtypes and shapes, and how each is made."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardwin.corpus.keys import metadata_values
from shardwin.corpus.stats import Stats, in_terms, scale_of
from shardwin.corpus.totals import series_moments, view_moments
from shardwin.corpus.view import Spans, View
from shardwin.engine.calendar import Calendar
from shardwin.errors import ShardwinError, listing
from shardwin.plan.rule import WindowRule, value_columns
from shardwin.plan.values import ColumnMap
from shardwin.plan.window import Label, Static, Times, Values
from shardwin.store.moments import Moments
from shardwin.store.read.copying import Cut
from shardwin.store.schema import TIME

IGNORE_INDEX = -100
"""The per-step label of an unlabelled row: the one that torch's losses skip."""

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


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


def torch_dtype(dtype: Any) -> torch.dtype:
    """Return a torch dtype for one that may be NumPy's, or a name."""
    if isinstance(dtype, torch.dtype):
        return dtype
    try:
        found = getattr(torch, dtype if isinstance(dtype, str) else np.dtype(dtype).name, None)
    except TypeError:
        found = None
    if dtype is None or not isinstance(found, torch.dtype):
        raise ShardwinError(f"dtype must be a torch dtype, such as torch.float32, not {dtype!r}.")
    return found


def gathered_dtype(dtype: torch.dtype, stored: Iterable[str], normalize: Any) -> torch.dtype:
    """Values that are scaled by series keep all their digits until the gather, which tells their series."""
    if getattr(normalize, "series", None) is None:
        return dtype
    return torch_dtype(_scaled_in(dtype, stored))


class OutputSpec:
    """The outputs that a dataset gathers: their dtypes, and how each is made.

    `dtypes` are those of the buffer and the gather, and `final_dtypes` those of a batch. The `series_scales` of an
    output have a row for each series in view, at its `series_indexes`. So have the tables of `statics`.
    `scales` has the mean and the std of each output that is scaled.
    """

    def __init__(self, view: View, rule: WindowRule, dtype: torch.dtype, normalize: Any, info: bool) -> None:
        _check_dtype(dtype, rule.schema.dtype, normalize is not None)
        if rule.window.nan == "mask" and not info:
            raise ShardwinError(
                'nan="mask" puts 0 for each NaN and says where in info.mask, so it needs info=True.'
            )
        if rule.window.min_length and not info:
            raise ShardwinError(
                "min_length pads with zeros and says where in info.mask, so it needs info=True."
            )
        self.rule = rule
        self.info = info
        self.fetches = rule.fetches(info)
        self.with_times = info and rule.schema.time is not None
        self.outputs = {name: out for name, out in rule.outputs.items() if info or name != "mask"}
        series = view.spans.distinct_series
        self.series_indexes = np.zeros(len(view.snapshot.series_names), np.int64)
        self.series_indexes[series] = np.arange(len(series))
        values = torch.float64 if dtype == torch.float64 else torch.float32
        self.statics = {
            name: _static_table(view, target).astype(_scaled_in(values, ()))
            for name, target in rule.targets.items()
            if isinstance(target, Static)
        }
        self.dtypes = {}
        self.final_dtypes = {}
        self.series_scales: dict[str, NDArray[Any]] = {}
        self.scales: dict[str, NDArray[np.float64]] = {}
        self.calendars = {}
        for name, output in self.outputs.items():
            target = output.target
            self.dtypes[name] = self.final_dtypes[name] = torch.bool if name == "mask" else torch.int64
            if name == "x":
                self._add_numbers(view, name, dtype, normalize)
            elif isinstance(target, Values):
                self._add_numbers(view, name, values, target.normalize)
            elif isinstance(target, Times) and target.calendar:
                self.calendars[name] = Calendar.of(view.snapshot, target.calendar)
            elif isinstance(target, Times):
                self.dtypes[name] = self.final_dtypes[name] = torch_dtype(rule.schema.spec(TIME).dtype)

    @property
    def needs_finishing(self) -> bool:
        """Whether anything is left to do with a window once its rows have been copied into a batch."""
        rule = self.rule
        targets = [output.target for output in self.outputs.values()]
        if any(isinstance(target, Label) and target.at in ("max", "majority") for target in targets):
            return True
        return bool(rule.masked or self.calendars or self.series_scales or rule.geometry.padding)

    def cuts(self) -> dict[str, dict[str, Cut]]:
        """Return how each output of a window is cut from each of its fields."""
        return {
            name: {column_map.field: self._cut(name, column_map) for column_map in output.column_maps}
            for name, output in self.outputs.items()
        }

    def width(self, name: str) -> int:
        """Return the output's columns as it is gathered. A calendar is gathered as times."""
        return 1 if name in self.calendars else self.outputs[name].width

    def transposed(self, name: str) -> bool:
        output = self.outputs[name]
        return self.rule.window.layout == "channels" and output.target is None and not output.flat

    def gathered_shape(self, name: str) -> tuple[int, int]:
        """Return the shape of one window of an output as it is gathered."""
        shape = self.outputs[name].rows.count, self.width(name)
        return shape[::-1] if self.transposed(name) else shape

    def final_shape(self, name: str) -> tuple[int, ...]:
        """Return the shape of one window of an output in a batch.

        The values stay in the gathered order, unless they are labels that are reduced to one class.
        """
        output = self.outputs[name]
        target = output.target
        (rows, width) = self.gathered_shape(name)
        if isinstance(target, Label):
            return (rows,) if target.at == "each" else ()
        if target is not None:
            return (rows,) * bool(target.steps) + (output.width,) * (not output.flat)
        if output.flat:
            return (rows,)
        return {"flat": (rows * width,), "image": (rows, width, 1)}.get(
            self.rule.window.layout, (rows, width)
        )

    def _add_numbers(self, view: View, name: str, dtype: torch.dtype, normalize: Any) -> None:
        """Features or targets, which may be scaled."""
        schema = self.rule.schema
        output = self.outputs[name]
        stored = [schema.spec(column_map.field).dtype for column_map in output.column_maps]
        self.final_dtypes[name] = dtype
        self.dtypes[name] = gathered_dtype(dtype, stored, normalize)
        scale = None
        if normalize is not None:
            if not isinstance(normalize, Stats):
                raise ShardwinError(
                    f"normalize takes statistics, not {normalize!r}. Pass train.stats() to the training and the "
                    "validation data alike."
                )
            known = (*schema.columns, *schema.targets)
            series = [view.snapshot.series_names[index] for index in view.spans.distinct_series.tolist()]
            scale = scale_of(normalize, [known[column] for column in value_columns(schema, output)], series)
            self.scales[name] = scale
            if normalize.series is not None:
                terms = in_terms(scale, _scaled_in(dtype, stored)).swapaxes(0, 1)
                self.series_scales[name] = np.expand_dims(terms, 3 if self.transposed(name) else 2).copy()
        if dtype.is_floating_point:
            refuse_overflow(view, self.rule, name, dtype, scale)

    def _cut(self, name: str, column_map: ColumnMap) -> Cut:
        output = self.outputs[name]
        scale = None
        if name in self.scales and name not in self.series_scales:
            stored = self.rule.schema.spec(column_map.field).dtype
            scale = in_terms(
                self.scales[name][:, list(column_map.output_columns)],
                _scaled_in(self.dtypes[name], [stored]),
            )
        return Cut(
            column_map.columns,
            column_map.output_columns,
            self.width(name),
            str(self.dtypes[name]).removeprefix("torch."),
            **vars(output.rows),
            transposed=self.transposed(name),
            scale=scale,
            unlabeled=IGNORE_INDEX if isinstance(output.target, Label) else 0,
        )


def _check_dtype(dtype: torch.dtype, stored: str, scaled: bool) -> None:
    if dtype not in (*_FLOATS, *_INTEGERS):
        raise ShardwinError(f"dtype must be one of {listing((*_FLOATS, *_INTEGERS))}, not {dtype}.")
    if dtype in _INTEGERS and (scaled or not np.can_cast(stored, str(dtype).removeprefix("torch."))):
        raise ShardwinError(
            f"dtype={dtype} cannot hold the {'scaled ' * scaled}{stored} features. "
            "Use torch.float16, bfloat16, float32 or float64."
        )


def _scaled_in(dtype: torch.dtype, stored: Iterable[str]) -> str:
    """Return the dtype in which stored values are scaled for a batch of `dtype`."""
    narrow = dtype != torch.float64 and all(np.can_cast(each, "float32") for each in stored)
    return "float32" if narrow else "float64"


def _static_table(view: View, target: Static) -> NDArray[np.float64]:
    series = view.spans.distinct_series.tolist()
    rows = metadata_values(view.snapshot, series, target.columns, "Static")
    for index, row in zip(series, rows, strict=True):
        for column, value in zip(target.columns, row, strict=True):
            fits = not isinstance(value, str) and abs(value) <= np.finfo(np.float32).max.item()
            if not fits or (isinstance(value, int) and np.float32(value).item() != value):
                raise ShardwinError(
                    f"Static takes numbers that float32 holds, but {column!r} is {value!r} in the series "
                    f"{view.snapshot.series_names[index]!r}. Give a column of numbers, or look it up by info.series."
                )
    return np.array(rows, np.float64)
