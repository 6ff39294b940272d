"""Which rows a model's output belongs to, as its shape and the window's target say."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardwin.errors import ShardwinError, listing
from shardwin.plan.geometry import Rows, rows_of
from shardwin.plan.window import Label, Values

COMBINES = ("mean", "max", "center", "lead")

_LONG_WINDOW = 16
"""An output with as many values as such a window has rows is more likely one for each row than a list of classes."""


@dataclass(frozen=True)
class Placement:
    """How each window's output, of (rows.count, outputs), becomes the `columns` of the result.

    `rows` and `middle` count from the window's start. "center" prefers the value whose row is nearest to `middle`.
    """

    rows: Rows
    middle: float
    combine: str
    columns: tuple[str, ...]
    dtype: str

    @property
    def outputs(self) -> int:
        return len(self.columns) // (self.rows.count if self.combine == "lead" else 1)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Placement":
        return cls(**{**fields, "rows": Rows(**fields["rows"]), "columns": tuple(fields["columns"])})


def predicted_targets(window_target: Any, choice: Any) -> list[Label | Values]:
    """Return the targets that the output may be a prediction of. `choice` is the `target` of `Predictions`."""
    named = window_target if isinstance(window_target, Mapping) else {"": window_target}
    predicted = {key: each for key, each in named.items() if isinstance(each, Label | Values)}
    if choice is None or choice is Ellipsis:
        return list(predicted.values()) if choice else []
    if not isinstance(choice, str) or not choice or choice not in predicted:
        keys = listing(key for key in predicted if key) or "it has none"
        raise ShardwinError(
            f"target must be None, or a key of the window's Label and Values ({keys}), not {choice!r}."
        )
    return [predicted[choice]]


def place(
    shape: tuple[int, ...],
    x: Rows,
    targets: Sequence[Label | Values],
    combine: str,
    names: Sequence[str] | None,
    dtype: str,
) -> Placement:
    """Return the placement of outputs of this `shape`, which has the batch axis."""
    if not 1 <= len(shape) <= 3 or 0 in shape[1:]:
        raise ShardwinError(
            f"The output has the shape {shape}. It must be (windows,), (windows, columns) or (windows, rows, columns)."
        )
    steps = {rows: each for each in targets for rows in _step_rows(each, x) if shape[1:2] == (rows.count,)}
    found: Mapping[Rows, Label | Values | None]
    if len(shape) == 3:
        found = steps if steps or shape[1] != x.count else {x: None}
        if not found:
            raise _wrong_rows(shape, x, targets)
    else:
        # (B, T) is one value for each step, as the `y` of such a target is.
        steps = {rows: each for rows, each in steps.items() if rows.count > 1}
        single = {rows: each for each in targets if (rows := _single_row(each, x))}
        found = steps | single if steps or single else {Rows(x.last): None}
        if not steps and names is None and shape[1:] == (x.count,) and x.count >= _LONG_WINDOW:
            raise ShardwinError(
                f"The output has the shape {shape}, and the window {x.count} rows. If that is a value for each row, "
                f"pass output[..., None]. If these are columns of one row, pass columns=range({x.count})."
            )
    if len(found) > 1:
        raise ShardwinError(
            f"An output of the shape {shape} fits several of the window's targets, which lie in different rows. "
            "Pass the key of its own as target=."
        )
    ((rows, target),) = found.items()
    outputs = shape[2] if len(shape) == 3 else shape[1] if len(shape) == 2 and not steps else 1
    names = tuple(map(str, range(outputs))) if names is None else tuple(names)
    if len(names) != outputs:
        raise ShardwinError(
            f"columns has {len(names):,} names, but an output of the shape {shape} has {outputs:,}."
        )
    is_forecast = isinstance(target, Values) and target.steps != "each"
    if combine == "lead":
        if not is_forecast:
            raise ShardwinError(
                f'combine="lead" keeps a column for each step of a forecast, and an output of the shape {shape} is '
                'none of the window\'s Values(steps=). Use "mean", "max" or "center".'
            )
        leads = range(rows.first - x.last, rows.last - x.last + 1)
        names = tuple(f"{name}{lead:+d}" for lead in leads for name in names)
    around = x if is_forecast else rows
    return Placement(rows, (around.first + around.last) / 2, combine, names, dtype)


def _step_rows(target: Label | Values, x: Rows) -> list[Rows]:
    """Return the rows that a target has steps for. Of a decoder's values, a model may give only those after `x`."""
    if isinstance(target, Label):
        return [rows_of(target, x)] * (target.at == "each")
    rows = rows_of(target, x)
    is_for_decoder = target.steps != "each" and rows.first <= x.last < rows.last
    return [rows, Rows(x.last + 1, rows.last - x.last)] if is_for_decoder else [rows]


def _single_row(target: Label | Values, x: Rows) -> Rows | None:
    """Return the one row that a target belongs to. That of a label of all rows is the last of them."""
    rows = rows_of(target, x)
    is_single = rows.count == 1 or (isinstance(target, Label) and target.at != "each")
    return Rows(rows.last) if is_single else None


def _wrong_rows(shape: tuple[int, ...], x: Rows, targets: Sequence[Label | Values]) -> ShardwinError:
    counts = sorted({x.count, *(rows.count for each in targets for rows in _step_rows(each, x))})
    remedy = "Pass output.transpose(1, 2)" if shape[2] in counts else "Pad or resample it to that many"
    return ShardwinError(
        f"The output has the shape {shape}, which is (windows, rows, columns), but a window has "
        f"{' or '.join(map(str, counts))} rows to predict. {remedy}."
    )
