"""What a recipe holds, and its JSON document."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from shardwin.corpus.stats import Stats, from_document, to_document
from shardwin.engine.outputs import torch_dtype
from shardwin.errors import ShardwinError, listing
from shardwin.ingest.options import Options
from shardwin.ingest.upkeep.staleness import inputs_of
from shardwin.plan.planner import Planner
from shardwin.plan.window import Label, Static, Target, Times, Values, Window
from shardwin.store.label_sets import LABEL_WAYS, label_records
from shardwin.store.manifest import Manifest
from shardwin.store.schema import DEFAULT_LABELS, AddedColumn, LabelSet, Schema, TimeAxis, column_field
from shardwin.training.logits import logit_shifts

FORMAT_VERSION = 1

LABEL_SETTINGS = (*LABEL_WAYS, "label_every", "unlabeled", "background", "map_labels", "annotations")

_TARGETS: dict[str, Any] = {kind.__name__: kind for kind in (Label, Values, Times, Static)}
_OF_SCHEMA = (
    "columns",
    "dtype",
    "targets",
    "target_dtype",
    "mask_shape",
    "time",
    "label_sets",
    "joined",
    "added",
)


@dataclass(frozen=True)
class Preparation:
    """The way from raw data to `x`.

    `schema` is the training store's, and `settings` are those of its ingest. `inputs` has, for each added column, the
    other added columns that its function reads. `columns` are those of `x` by their stored names, and `renamed` gives
    the name in view of any column that has another there. The window and the statistics use the names in view.
    """

    schema: Schema
    settings: Mapping[str, Any]
    inputs: Mapping[str, list[str]]
    columns: tuple[str, ...]
    renamed: Mapping[str, str]
    window: Window
    dtype: str
    normalize: Stats | None
    shifts: list[float] | None

    @classmethod
    def of(cls, planner: Planner, dtype: str, normalize: Stats | None) -> "Preparation":
        view = planner.view
        snapshot = view.snapshot
        schema = (snapshot.original or snapshot).schema
        stored = (*schema.columns, *schema.targets)
        shown = (*snapshot.schema.columns, *snapshot.schema.targets)
        manifests = [source.manifest for source in view.sources]
        settings = [_settings_of(each) if each else {} for each in manifests]
        inputs: dict[str, list[str]] = {}
        # The members of a concat may have been made in different ways, and then nothing says how new data is.
        if (manifest := manifests[0]) and _has_same_columns(manifest.schema.as_read(), schema):
            schema = replace(
                manifest.schema, label_sets=schema.label_sets, dtype=_source_dtype(manifest.schema, schema)
            )
            for column in schema.added:
                reads = inputs_of(manifest, column)
                inputs[column.name] = [each.name for each in schema.added if column_field(each.name) in reads]
        window = planner.rule.window
        if window.max_gap is not None and schema.time and schema.time.kind == "datetime":
            window = replace(window, max_gap=np.timedelta64(int(planner.rule.max_gap or 0), "ns"))
        return cls(
            schema=schema,
            settings=settings[0] if all(each == settings[0] for each in settings) else {},
            inputs=inputs,
            columns=tuple(stored[column] for column in view.columns),
            renamed={old: new for old, new in zip(stored, shown, strict=True) if old != new},
            window=replace(window, offset=None) if window.offset == "random" else window,
            dtype=dtype,
            normalize=normalize,
            shifts=logit_shifts(planner),
        )

    @cached_property
    def options(self) -> Options:
        return Options().inheriting(self.settings)

    def shown(self, name: str) -> str:
        """Return the name in view of a stored column."""
        return self.renamed.get(name, name)

    def stored(self, name: str) -> str:
        return next((old for old, new in self.renamed.items() if new == name), name)

    def functions_for(self, wanted: Any) -> list[str]:
        """Return the added columns that must be worked out to get the `wanted` ones, in the order of their adding."""
        needed = set(wanted)
        for column in reversed(self.schema.added):
            if column.name in needed:
                needed.update(self.inputs[column.name])
        return [column.name for column in self.schema.added if column.name in needed]

    def require_functions(self, names: list[str], functions: Any) -> None:
        if not isinstance(functions, Mapping | None):
            raise ShardwinError(
                f"functions is a dict from each added column's name to its function, not {functions!r}."
            )
        if lacking := [name for name in names if not callable((functions or {}).get(name))]:
            raise ShardwinError(
                f"The columns {listing(lacking)} came from functions that add_columns was given, and a recipe holds no "
                f"code. Pass them again, as in functions={{{lacking[0]!r}: function}}."
            )

    def to_document(self) -> dict[str, Any]:
        schema = asdict(self.schema)
        document = {
            "shardwin_recipe": FORMAT_VERSION,
            **{each.name: getattr(self, each.name) for each in fields(self)},
            "schema": {name: schema[name] for name in _OF_SCHEMA},
            "window": _window_document(self.window),
            "normalize": self.normalize and to_document(self.normalize),
        }
        plain: dict[str, Any] = json.loads(json.dumps(document))
        return plain

    @classmethod
    def from_document(cls, document: Mapping[str, Any]) -> "Preparation":
        """Undo `to_document`. What is no such document raises a KeyError, a TypeError or the like."""
        if document["shardwin_recipe"] > FORMAT_VERSION:
            raise ShardwinError(
                f"The recipe has format version {document['shardwin_recipe']}, and this shardwin reads up to "
                f"{FORMAT_VERSION}. Upgrade shardwin."
            )
        schema = _schema_from(document["schema"])
        columns = tuple(document["columns"])
        if not columns or not set(columns) <= set(schema.as_read().columns):
            raise ValueError("its columns are not among those of its schema")
        torch_dtype(document["dtype"])
        return cls(
            schema=schema,
            settings=dict(document["settings"]),
            inputs={column.name: list(document["inputs"][column.name]) for column in schema.added},
            columns=columns,
            renamed=dict(document["renamed"]),
            window=_window_from(document["window"], schema.time),
            dtype=document["dtype"],
            normalize=document["normalize"] and from_document(document["normalize"]),
            shifts=None if document["shifts"] is None else list(map(float, document["shifts"])),
        )


def _settings_of(manifest: Manifest) -> dict[str, Any]:
    """Return ingest's settings. Once `relabel` has replaced the default labels, a source's are not the model's."""
    settings = dict(manifest.ingest.get("settings", {}))
    if DEFAULT_LABELS in label_records(manifest):
        if "label" in settings:
            settings["drop"] = [*settings.get("drop", ()), settings["label"]]
        settings = {name: value for name, value in settings.items() if name not in LABEL_SETTINGS}
    return settings


def _has_same_columns(one: Schema, other: Schema) -> bool:
    return (one.columns, one.targets) == (other.columns, other.targets)


def _source_dtype(stored: Schema, as_read: Schema) -> str:
    """A concat is read in a dtype that holds those of all its members."""
    return stored.dtype if stored.as_read().dtype == as_read.dtype else as_read.dtype


def _schema_from(raw: Mapping[str, Any]) -> Schema:
    return Schema(
        columns=tuple(raw["columns"]),
        dtype=np.dtype(raw["dtype"]).name,
        chunk_rows=1,
        block_rows=1,
        label_sets=tuple(
            LabelSet(each["name"], tuple(each["classes"]), each["ranked"]) for each in raw["label_sets"]
        ),
        targets=tuple(raw["targets"]),
        target_dtype=np.dtype(raw["target_dtype"]).name,
        mask_shape=None if raw["mask_shape"] is None else tuple(raw["mask_shape"]),
        time=raw["time"] and TimeAxis(**raw["time"]),
        joined=raw["joined"],
        added=tuple(AddedColumn(**each) for each in raw["added"]),
    )


def _window_document(window: Window) -> dict[str, Any]:
    """A `max_gap` between dates is in nanoseconds. Several targets are a list of pairs, which keeps their order."""
    document = {each.name: getattr(window, each.name) for each in fields(window)}
    if isinstance(window.max_gap, np.generic):
        document["max_gap"] = window.max_gap.item()
    if isinstance(window.target, Mapping):
        document["target"] = [[key, _target_document(each)] for key, each in window.target.items()]
    elif isinstance(window.target, Target):
        document["target"] = _target_document(window.target)
    return document


def _target_document(target: Target) -> dict[str, Any]:
    document = {"kind": type(target).__name__} | {
        each.name: getattr(target, each.name) for each in fields(target)
    }
    if isinstance(target, Values) and target.normalize:
        document["normalize"] = to_document(target.normalize)
    return document


def _window_from(document: Mapping[str, Any], axis: TimeAxis | None) -> Window:
    target = document["target"]
    if isinstance(target, list):
        target = {key: _target_from(each) for key, each in target}
    elif target is not None:
        target = _target_from(target)
    gap = document["max_gap"]
    if gap is not None and axis and axis.kind == "datetime":
        gap = np.timedelta64(gap, "ns")
    return Window(**{**document, "target": target, "max_gap": gap})


def _target_from(document: Mapping[str, Any]) -> Target:
    arguments = dict(document)
    if arguments.get("normalize"):
        arguments["normalize"] = from_document(arguments["normalize"])
    target: Target = _TARGETS[arguments.pop("kind")](**arguments)
    return target
