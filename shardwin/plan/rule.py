"""A `Window` applied to a view: which stored values make up `x`, `y` and the mask."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from shardwin.corpus.times import duration, time_axis
from shardwin.corpus.view import View
from shardwin.errors import ShardwinError
from shardwin.plan.balance import By
from shardwin.plan.geometry import Geometry, Rows, rows_of, rows_of_x
from shardwin.plan.row_classes import (
    BinClasses,
    LabelClasses,
    RowClasses,
    choose_row_classes,
    label_classes,
)
from shardwin.plan.values import ColumnMap, refuse_labels_in_x, value_maps
from shardwin.plan.window import Default, Label, Static, Target, Times, Values, Window
from shardwin.store.schema import FEATURES, MASK, TARGETS, TIME, Schema, label_field


@dataclass(frozen=True)
class Output:
    """A tensor that is cut from rows. `flat` says that it has one value per row and no axis for columns.

    Only `x` and the stored mask have no `target`.
    """

    rows: Rows
    column_maps: tuple[ColumnMap, ...]
    flat: bool = False
    target: Label | Values | Times | None = None

    @property
    def width(self) -> int:
        if isinstance(self.target, Times) and self.target.calendar:
            return len(self.target.calendar)
        return sum(len(column_map.columns) for column_map in self.column_maps)


@dataclass(frozen=True)
class Fetch:
    """One read for each window: the rows of some `fields` from `first` to `last` after its start, for `outputs`."""

    first: int
    last: int
    fields: frozenset[str]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class FiniteCheck:
    """Rows of a window that must be finite, in the columns that `bits` marks as the NONFINITE array does."""

    rows: Rows
    columns: tuple[int, ...]
    bits: bytes


@dataclass(frozen=True)
class WindowRule:
    """A `Window` as it applies to one view.

    `window.target` is never the default here. `max_gap` is in the units of the times.

    `outputs` are cut from rows. The labels `from_class` are not, since they follow from a window's class.
    """

    schema: Schema
    window: Window
    geometry: Geometry
    row_classes: tuple[LabelClasses | BinClasses, ...]
    from_class: Mapping[str, RowClasses]
    outputs: dict[str, Output]
    checks: tuple[FiniteCheck, ...]
    max_gap: float | None

    @cached_property
    def targets(self) -> dict[str, Target]:
        return named_targets(self.window)

    @property
    def lead_rows(self) -> int:
        """Spare rows before a buffer's first, where the padding of a window may lie. They are whole chunks."""
        return self.geometry.padding + -self.geometry.padding % self.schema.chunk_rows

    @cached_property
    def masked(self) -> list[str]:
        """The outputs in which a value that is not finite becomes 0, and is flagged."""
        values = [name for name, each in self.targets.items() if isinstance(each, Values) and each.nan]
        return ["x"] * (self.window.nan == "mask") + values

    @property
    def fields(self) -> set[str]:
        return {column_map.field for output in self.outputs.values() for column_map in output.column_maps}

    def fetches(self, with_mask: bool) -> list[Fetch]:
        """Outputs share a read if they have a field in common and their rows lie within a chunk of each other."""
        fetches: list[Fetch] = []
        for name, output in sorted(self.outputs.items(), key=lambda item: item[1].rows.first):
            if name == "mask" and not with_mask:
                continue
            fields = frozenset(column_map.field for column_map in output.column_maps)
            new = Fetch(output.rows.first, output.rows.last, fields, (name,))
            for old in [each for each in fetches if each.fields & fields]:
                if output.rows.first - old.last <= self.schema.chunk_rows:
                    fetches.remove(old)
                    first, last = min(old.first, new.first), max(old.last, new.last)
                    new = Fetch(first, last, old.fields | new.fields, old.outputs + new.outputs)
            fetches.append(new)
        return fetches


def make_rule(view: View, window: Window, by: Sequence[By] = ()) -> WindowRule:
    """Apply a window to a view. `by` is what is balanced, if that is not the first Label target."""
    snapshot = view.snapshot
    schema = view.snapshot.schema
    if window.target is Default.TARGET:
        if schema.targets and not schema.label_sets:
            raise ShardwinError(
                "The corpus has targets, but the window does not say from which row to take them. Pass "
                "Window(length, target=Values(ahead=0)) for its last row, or target=None for no y."
            )
        window = replace(window, target=Label() if schema.label_sets else None)
    x = rows_of_x(window)
    targets = named_targets(window)
    row_classes = choose_row_classes(view, x, targets.values(), by)
    geometry = Geometry.of(
        window, targets.values(), [(asker, each.rows) for each, asker in row_classes.items()]
    )
    outputs = {"x": Output(x, (ColumnMap(FEATURES, view.columns, tuple(range(len(view.columns)))),))}
    balanced = {each: each for each in row_classes if each.weight}
    from_class = {}
    for name, target in targets.items():
        if isinstance(target, Label):
            own = label_classes(view, target, x)
            if rows_of(target, x).meets(x):
                refuse_labels_in_x(view, own.name)
            if target.at != "each" and own in balanced and not own.keeps_unlabeled:
                from_class[name] = balanced[own]
        if name not in from_class and not isinstance(target, Static):
            outputs[name] = _output(view, target, x)
    if schema.mask_shape is not None:
        outputs["mask"] = _stored_mask(view, window, x)
    max_gap = None
    if window.max_gap is not None:
        max_gap = duration("max_gap", window.max_gap, time_axis(snapshot, "max_gap"))
    # The window's mask covers x only, so one whose target is not finite is dropped, unless that has its own.
    checked = [outputs["x"]] * (window.nan != "mask")
    checked += [each for each in outputs.values() if isinstance(each.target, Values) and not each.target.nan]
    checks = tuple(_check(schema, output) for output in checked if window.nan != "keep")
    return WindowRule(schema, window, geometry, tuple(row_classes), from_class, outputs, checks, max_gap)


def named_targets(window: Window) -> dict[str, Target]:
    """Return the window's targets by the names of their tensors. Its target must not be the default."""
    if isinstance(window.target, Mapping):
        return {f"y[{key!r}]": target for key, target in window.target.items()}
    return {"y": window.target} if isinstance(window.target, Target) else {}


def value_columns(schema: Schema, output: Output) -> list[int]:
    """Return the index of each column of `output`, counted through the features and then the stored targets."""
    indexes = {
        index: column + len(schema.columns) * (column_map.field == TARGETS)
        for column_map in output.column_maps
        for column, index in zip(column_map.columns, column_map.output_columns, strict=True)
    }
    return [indexes[index] for index in range(output.width)]


def _stored_mask(view: View, window: Window, rows: Rows) -> Output:
    schema = view.snapshot.schema
    flags = tuple(range(schema.mask_shape[0] if schema.mask_shape else 1))
    if window.nan == "mask" and len(flags) > 1:
        if len(flags) != len(schema.columns):
            raise ShardwinError(
                f'nan="mask" flags each feature, which cannot be joined with the stored mask of '
                f'{len(flags)} columns. Use nan="keep" or "drop".'
            )
        flags = view.columns
    elif len(flags) > 1 and len(flags) == len(schema.columns) != len(schema.targets):
        # One flag for each feature. With as many targets, they may as well be theirs, and stay whole.
        flags = view.columns
    return Output(rows, (ColumnMap(MASK, flags, tuple(range(len(flags)))),), not schema.mask_shape)


def _output(view: View, target: Label | Values | Times, x: Rows) -> Output:
    rows = rows_of(target, x)
    if isinstance(target, Values):
        return Output(rows, value_maps(view, target, rows.meets(x)), target=target)
    if isinstance(target, Label):
        field = label_field(view.snapshot.label_set(target.name).name)
        return Output(rows, (ColumnMap(field, (0,), (0,)),), True, target)
    axis = time_axis(view.snapshot, "Times")
    if target.calendar and axis.kind != "datetime":
        raise ShardwinError(
            f"The times in {axis.name!r} are plain numbers, which have no calendar. Leave it out."
        )
    return Output(rows, (ColumnMap(TIME, (0,), (0,)),), not target.calendar, target)


def _check(schema: Schema, output: Output) -> FiniteCheck:
    columns = value_columns(schema, output)
    bits = np.packbits(np.isin(np.arange(schema.value_count), columns), bitorder="little")
    return FiniteCheck(output.rows, tuple(columns), bits.tobytes())
