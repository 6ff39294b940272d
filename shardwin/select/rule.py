"""A `Window` applied to a view: which stored values make up `x`, `y` and the mask."""

from dataclasses import dataclass, replace

import numpy as np

from shardwin.corpus.corpus import View
from shardwin.corpus.times import duration, time_axis
from shardwin.errors import ShardwinError, listing
from shardwin.parts.array_part import ArrayPart
from shardwin.select.window import Default, Geometry, Label, Rows, Values, Window
from shardwin.store.schema import FEATURES, MASK, TARGETS, LabelSet, Schema, label_field


@dataclass(frozen=True)
class ColumnMap:
    """`columns` of a stored field, which go to `places` among an output's columns."""

    field: str
    columns: tuple[int, ...]
    places: tuple[int, ...]


@dataclass(frozen=True)
class Output:
    """A tensor that is cut from rows. `flat` says that it has one value per row and no axis for columns."""

    rows: Rows
    column_maps: tuple[ColumnMap, ...]
    flat: bool = False

    @property
    def width(self) -> int:
        return sum(len(column_map.columns) for column_map in self.column_maps)


@dataclass(frozen=True)
class Fetch:
    """What a window needs of a stored field: these columns, from `first` to `last` rows after its start."""

    field: str
    first: int
    last: int
    columns: tuple[int, ...]


@dataclass(frozen=True)
class FiniteCheck:
    """Rows of a window that must be finite, in the columns that `bits` marks as the NONFINITE array does."""

    rows: Rows
    columns: tuple[int, ...]
    bits: bytes


@dataclass(frozen=True)
class WindowRule:
    """`window.target` is never the default here. `max_gap` is in the units of the times."""

    schema: Schema
    window: Window
    geometry: Geometry
    labels: LabelSet | None
    outputs: dict[str, Output]
    checks: tuple[FiniteCheck, ...]
    max_gap: float | None

    @property
    def at(self) -> str | None:
        """The label rule, if the target is a label."""
        return self.window.target.at if isinstance(self.window.target, Label) else None

    @property
    def classes(self) -> int:
        """Windows without a label all count as class 0."""
        return max(len(self.labels.classes), 1) if self.labels else 1

    def fetches(self, with_mask: bool) -> list[Fetch]:
        fetches: dict[str, Fetch] = {}
        for name, output in self.outputs.items():
            for column_map in output.column_maps if with_mask or name != "mask" else ():
                rows = output.rows
                old = fetches.get(column_map.field, Fetch(column_map.field, rows.first, rows.last, ()))
                columns = tuple(sorted({*old.columns, *column_map.columns}))
                first = min(old.first, rows.first)
                last = max(old.last, rows.last)
                fetches[column_map.field] = Fetch(column_map.field, first, last, columns)
        return list(fetches.values())


def make_rule(view: View, window: Window) -> WindowRule:
    snapshot = view.snapshot
    schema = view.snapshot.schema
    if window.target is Default.TARGET:
        if schema.targets and not schema.label_sets:
            raise ShardwinError(
                "The corpus has targets, but the window does not say from which row to take them. Pass "
                "Window(length, target=Values(ahead=0)) for its last row, or target=None for no y."
            )
        window = replace(window, target=Label() if schema.label_sets else None)
    geometry = Geometry.of(window)
    target = window.target
    labels = None
    outputs = {"x": Output(geometry.x, (ColumnMap(FEATURES, view.columns, tuple(range(len(view.columns)))),))}
    if isinstance(target, Label):
        labels = snapshot.label_set(target.name)
        if target.at == "max" and not labels.ranked:
            raise ShardwinError(
                f'Label(at="max") takes the highest class, but {listing(labels.classes)} were numbered by '
                "sorting. Give their order with --classes at ingest, or classes= in from_arrays."
            )
        echo = _echoes_in_x(view).get((label_field(labels.name), 0))
        if echo is not None and geometry.y and geometry.y.meets(geometry.x):
            raise ShardwinError(
                f"The labels are column {echo!r} of x itself, where the model can read them. Leave that column "
                "out of x, or with select(columns=). If it is meant to be there, pass a copy as labels."
            )
        if target.at == "each" and geometry.y:
            outputs["y"] = Output(geometry.y, (ColumnMap(label_field(labels.name), (0,), (0,)),), flat=True)
    elif isinstance(target, Values) and geometry.y:
        outputs["y"] = Output(geometry.y, _value_maps(view, target, geometry.y.meets(geometry.x)))
    if schema.mask_shape is not None:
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
        outputs["mask"] = Output(
            geometry.x, (ColumnMap(MASK, flags, tuple(range(len(flags)))),), not schema.mask_shape
        )
    max_gap = None
    if window.max_gap is not None:
        max_gap = duration("max_gap", window.max_gap, time_axis(snapshot, "max_gap"))
    # A mask covers x only, so a window whose target is not finite is dropped.
    checked = {"keep": "", "mask": "y"}.get(window.nan, "xy")
    checks = [_check(schema, outputs[name]) for name in checked if name in outputs and not outputs[name].flat]
    return WindowRule(schema, window, geometry, labels, outputs, tuple(checks), max_gap)


def value_columns(schema: Schema, output: Output) -> list[int]:
    """For each column of `output`, its place among the features and then the targets."""
    places = {
        place: column + len(schema.columns) * (column_map.field == TARGETS)
        for column_map in output.column_maps
        for column, place in zip(column_map.columns, column_map.places, strict=True)
    }
    return [places[place] for place in range(output.width)]


def _value_maps(view: View, target: Values, rows_meet: bool) -> tuple[ColumnMap, ...]:
    schema = view.snapshot.schema
    names = schema.targets if target.columns is None else target.columns
    if not names:
        raise ShardwinError(
            "Values has no column to predict. Name features, as in Values(['load'], ahead=1), or store "
            "targets with --targets at ingest or targets= in from_arrays."
        )
    known = {name: (FEATURES, i) for i, name in enumerate(schema.columns)}
    known |= {name: (TARGETS, i) for i, name in enumerate(schema.targets)}
    if unknown := [name for name in names if name not in known]:
        raise ShardwinError(f"Values names {listing(unknown)}, but the columns are {listing(known)}.")
    if twice := sorted(set(target.columns or ()) & set(schema.columns) & set(schema.targets)):
        raise ShardwinError(
            f"Values names {listing(twice)}, which is both a feature and a stored target. Rename the feature, "
            "or leave columns out to get all the stored targets."
        )
    seen = set(view.column_names)
    leaked = [name for name in names if known[name][0] == FEATURES and name in seen]
    echoes = _echoes_in_x(view)
    leaked += [echoes[known[name]] for name in names if known[name] in echoes]
    if leaked and rows_meet and not target.allow_overlap:
        raise ShardwinError(
            f"The target {listing(leaked)} would be taken from rows that are also in x, where the model can "
            "read it. Raise ahead, leave the column out with select(columns=), or pass allow_overlap=True."
        )
    column_maps = []
    for field in (TARGETS, FEATURES):
        if places := tuple(place for place, name in enumerate(names) if known[name][0] == field):
            column_maps.append(ColumnMap(field, tuple(known[names[place]][1] for place in places), places))
    return tuple(column_maps)


def _echoes_in_x(view: View) -> dict[tuple[str, int], str]:
    """The labels and targets of arrays that are views of a feature in `x`, and that feature's name."""
    names = dict(zip(view.columns, view.column_names, strict=True))
    parts = (part for part in view.snapshot.parts if isinstance(part, ArrayPart))
    return {key: names[column] for part in parts for key, column in part.echoes.items() if column in names}


def _check(schema: Schema, output: Output) -> FiniteCheck:
    columns = value_columns(schema, output)
    bits = np.packbits(np.isin(np.arange(schema.value_count), columns), bitorder="little")
    return FiniteCheck(output.rows, tuple(columns), bits.tobytes())
