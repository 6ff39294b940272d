"""From stored rows to those of `x`, `y` and the mask: columns, scaling and dtype, alike on every device."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from shardwin.corpus.corpus import View
from shardwin.corpus.spans import Spans
from shardwin.corpus.stats import Stats
from shardwin.corpus.totals import view_moments
from shardwin.errors import ShardwinError, listing
from shardwin.read.tasks import ReadSpec
from shardwin.select.rule import ColumnMap, WindowRule, value_columns
from shardwin.store.schema import UNLABELED

IGNORE_INDEX = -100
"""The per-step label of an unlabelled row: the one that torch's losses skip."""

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def torch_dtype(dtype: Any) -> torch.dtype:
    """A torch dtype for one that may be NumPy's, or a name."""
    if isinstance(dtype, torch.dtype):
        return dtype
    try:
        found = getattr(torch, dtype if isinstance(dtype, str) else np.dtype(dtype).name, None)
    except TypeError:
        found = None
    if dtype is None or not isinstance(found, torch.dtype):
        raise ShardwinError(f"dtype must be a torch dtype, such as torch.float32, not {dtype!r}.")
    return found


@dataclass(frozen=True)
class Conversion:
    """Puts some stored columns into the rows of its output.

    `columns` and `places` are None where they are all, in order. `scale` is the mean in two terms, so that
    float32 keeps the digits of a large one, and the std. Each step is rounded exactly on CPUs and GPUs alike.
    """

    output: str
    field: str
    columns: torch.Tensor | None
    places: torch.Tensor | None
    scale: torch.Tensor | None
    labels: bool
    identity: bool

    def __call__(self, raw: torch.Tensor, out: torch.Tensor) -> None:
        """The last axis of both is columns."""
        if self.columns is not None:
            raw = raw.view(_SIGNED.get(raw.dtype, raw.dtype)).index_select(-1, self.columns).view(raw.dtype)
        if self.scale is not None:
            high, low, std = self.scale
            raw = torch.sub(raw.to(high.dtype), high, out=out if out.dtype == high.dtype else None)
            raw.sub_(low).div_(std)
        if raw.dtype == torch.float64 and out.dtype in _FLOATS[:2]:
            raw = raw.float()  # Some devices round twice here, so all must.
        if self.places is not None:
            out.index_copy_(-1, self.places, raw.to(out.dtype))
        elif raw is not out:
            out.copy_(raw)
        if self.labels:
            out.masked_fill_(out == UNLABELED, IGNORE_INDEX)

    def to(self, device: torch.device) -> "Conversion":
        columns, places, scale = (
            t if t is None else t.to(device) for t in (self.columns, self.places, self.scale)
        )
        return Conversion(self.output, self.field, columns, places, scale, self.labels, self.identity)


class OutputSpec:
    """The outputs that a dataset gathers: their dtypes, and how each is made."""

    def __init__(self, view: View, rule: WindowRule, dtype: torch.dtype, normalize: Any, info: bool) -> None:
        self.rule = rule
        self.info = info
        self.reads = ReadSpec(rule, rule.fetches(info), info and rule.schema.time is not None)
        self.outputs = {name: out for name, out in rule.outputs.items() if info or name != "mask"}
        values = torch.float64 if dtype == torch.float64 else torch.float32
        self.dtypes = {"x": dtype, "y": torch.int64 if rule.at else values, "mask": torch.bool}
        if rule.window.nan == "mask" and not info:
            raise ShardwinError(
                'nan="mask" puts 0 for each NaN and says where in info.mask, so it needs info=True.'
            )
        self._scale = None if normalize is None else _scale(normalize, view.column_names)
        stored = rule.schema.dtype
        exact = dtype in _INTEGERS and np.can_cast(stored, str(dtype).removeprefix("torch."))
        if dtype not in (*_FLOATS, *_INTEGERS):
            raise ShardwinError(f"dtype must be one of {listing((*_FLOATS, *_INTEGERS))}, not {dtype}.")
        if dtype not in _FLOATS and not (exact and normalize is None):
            raise ShardwinError(
                f"dtype={dtype} cannot hold the {'scaled ' * (normalize is not None)}{stored} features. "
                "Use torch.float16, bfloat16, float32 or float64."
            )
        for name in self.outputs:
            self._refuse_overflow(view, name)

    def conversions(self) -> list[Conversion]:
        return [
            self._conversion(name, column_map)
            for name, output in self.outputs.items()
            for column_map in output.column_maps
        ]

    def transposed(self, name: str) -> bool:
        return self.rule.window.layout == "channels" and name != "y" and not self.outputs[name].flat

    def gathered_shape(self, name: str) -> tuple[int, int]:
        """Of one window as it is gathered. Its final shape holds the same values in the same order."""
        shape = self.outputs[name].rows.count, self.outputs[name].width
        return shape[::-1] if self.transposed(name) else shape

    def final_shape(self, name: str) -> tuple[int, ...]:
        window = self.rule.window
        (rows, width) = self.gathered_shape(name)
        if self.outputs[name].flat:
            return (rows,)
        if name == "y":
            return (rows, width) if getattr(window.target, "steps", None) else (width,)
        return {"flat": (rows * width,), "image": (rows, width, 1)}.get(window.layout, (rows, width))

    def _conversion(self, name: str, column_map: ColumnMap) -> Conversion:
        spec = self.rule.schema.spec(column_map.field)
        output = self.outputs[name]
        every = tuple(range(spec.row_shape[0] if spec.row_shape else 1))
        columns = None if column_map.columns == every else torch.tensor(column_map.columns, device="cpu")
        places = None if len(output.column_maps) == 1 else torch.tensor(column_map.places, device="cpu")
        scale = None
        if name == "x" and self._scale is not None:
            narrow = np.can_cast(spec.dtype, "float32") and self.dtypes[name] != torch.float64
            mean, std = self._scale
            high = mean.astype("float32" if narrow else "float64")
            scale = torch.from_numpy(np.stack([high, mean - high, std]).astype(high.dtype))
        same = columns is None and places is None and scale is None
        identity = same and torch_dtype(spec.dtype) == self.dtypes[name]
        return Conversion(
            name, column_map.field, columns, places, scale, name == "y" and output.flat, identity
        )

    def _refuse_overflow(self, view: View, name: str) -> None:
        """A finite value must not turn into an infinity."""
        schema = self.rule.schema
        output = self.outputs[name]
        dtype = self.dtypes[name]
        if not dtype.is_floating_point:
            return
        mean, std = self._scale if name == "x" and self._scale is not None else (0.0, 1.0)
        widest = max(_largest(schema.spec(column_map.field).dtype) for column_map in output.column_maps)
        if (widest + float(np.abs(mean).max())) / float(np.min(std)) <= torch.finfo(dtype).max:
            return
        columns = value_columns(schema, output)
        # The whole store's range is in its index. Only if that is too wide is the view's worked out.
        for spans in (Spans.whole(view.snapshot), view.spans):
            count, _, _, low, high = view_moments(view.snapshot, spans)[:, columns]
            with np.errstate(over="ignore"):
                extremes = np.where(count > 0, np.maximum(high - mean, mean - low) / std, 0)
            if extremes.max() <= torch.finfo(dtype).max:
                return
        column = (*schema.columns, *schema.targets)[columns[extremes.argmax()]]
        scaled = name == "x" and self._scale is not None
        remedy = "Use dtype=torch.float64" if name == "y" else "Use a wider dtype"
        if name == "x" and not scaled:
            remedy += ", or scale the features with normalize=corpus.stats()"
        raise ShardwinError(
            f"Column {column!r} reaches {extremes.max():g} in size{' once scaled' * scaled}, which is more than "
            f"{dtype} holds. {remedy}. If the value stands for a missing one, make it NaN."
        )


def _largest(dtype: str) -> float:
    kind = np.dtype(dtype).kind
    return 1.0 if kind == "b" else float(np.finfo(dtype).max if kind == "f" else np.iinfo(dtype).max)


def _scale(stats: Any, names: tuple[str, ...]) -> np.ndarray[Any, np.dtype[np.float64]]:
    """The mean and the std of each of `names`."""
    if not isinstance(stats, Stats):
        raise ShardwinError(
            f"normalize takes statistics, not {stats!r}. Pass train.stats() to the training and the "
            "validation data alike."
        )
    places = {name: place for place, name in enumerate(stats.columns)}
    usable = np.isfinite(stats.mean) & np.isfinite(stats.std) & np.greater_equal(stats.std, 0)
    if missing := [name for name in names if name not in places or not usable[places[name]]]:
        raise ShardwinError(
            f"normalize has no figures for {listing(missing)}. Take stats() of a view that has values in "
            "these columns, or leave them out with select(columns=)."
        )
    mean, std = np.stack([stats.mean, stats.std])[:, [places[name] for name in names]]
    return np.stack([mean, np.where(std == 0, 1.0, std)])
