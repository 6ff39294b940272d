"""The facts of a store as plain data, from its manifest and index alone."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from shardwin.io.storage import Storage
from shardwin.store.index import PartIndex
from shardwin.store.manifest import Manifest, read_version, warn_if_overtaken
from shardwin.store.roster import Roster
from shardwin.store.schema import AddedColumn, LabelSet, TimeAxis, column_field
from shardwin.store.series import metadata_of, rows_by_series


def overview(storage: Storage, version: int | None = None) -> dict[str, Any]:
    """Return the facts of a store. `classes` and `class_counts` are those of the default label set."""
    manifest, parts = read_version(storage, version)
    if version is None:
        warn_if_overtaken(storage, manifest.version)
    schema = manifest.schema.as_read()
    label_sets = [_labels(labels, parts) for labels in schema.label_sets]
    sources = [source for part in parts for source in part.sources]
    return {
        "store": storage.url,
        "format": schema.format,
        "version": manifest.version,
        "complete": manifest.complete,
        "rows": sum(part.rows for part in parts),
        "columns": list(schema.columns),
        "dtype": schema.dtype,
        "classes": label_sets[0]["classes"] if label_sets else [],
        "class_counts": label_sets[0]["class_counts"] if label_sets else [],
        "label_sets": label_sets,
        "targets": list(schema.targets),
        "units": _units(sources),
        "rates": sorted({source["rate"] for source in sources if "rate" in source}),
        "mask_columns": 0 if schema.mask_shape is None else int(np.prod(schema.mask_shape)),
        "time": schema.time and _time(schema.time, parts),
        "added_columns": [_added(column, parts) for column in manifest.schema.added],
        "joined": manifest.schema.joined,
        "bytes": sum(part.bytes - part.bytes_in_place for part in parts),
        "bytes_in_place": sum(part.bytes_in_place for part in parts),
        "sources_in_place": sum(len(part.links) for part in parts),
        "parts": len(parts),
        "chunk_rows": schema.chunk_rows,
        "codec": schema.codec,
        "series": list(_series(storage, manifest, parts)),
    }


def _series(storage: Storage, manifest: Manifest, parts: Sequence[PartIndex]) -> Iterator[dict[str, Any]]:
    """Yield each series' facts. Its `index` is given where that is not its position."""
    rows = rows_by_series(manifest.schema, parts)
    numbers = (manifest.roster or Roster()).numbers(len(rows)).tolist()
    for position, (name, known) in enumerate(zip(rows, metadata_of(storage, manifest, parts), strict=True)):
        index = {"index": numbers[position]} if numbers[position] != position else {}
        yield {"name": name, "rows": rows[name]} | index | ({"metadata": known} if known else {})


def _added(column: AddedColumn, parts: Sequence[PartIndex]) -> dict[str, Any]:
    unfilled = sum(part.rows for part in parts if column_field(column.name) not in part.arrays)
    return {"name": column.name, "role": column.field, "unfilled_rows": unfilled}


def _units(sources: Sequence[Mapping[str, Any]]) -> dict[str, list[str]]:
    """Return, by column, each unit that some source states."""
    units: dict[str, list[str]] = {}
    for column, unit in dict.fromkeys(pair for source in sources for pair in source.get("units", {}).items()):
        units.setdefault(column, []).append(unit)
    return units


def _labels(labels: LabelSet, parts: Sequence[PartIndex]) -> dict[str, Any]:
    totals = np.zeros(len(labels.classes) + 1, np.int64)
    for part in parts:
        totals += part.labels[labels.name].totals(part.rows, len(labels.classes))
    *counts, unlabeled = totals.tolist()
    return {
        "name": labels.name,
        "classes": list(labels.classes),
        "class_counts": counts,
        "unlabeled": unlabeled,
    }


def _time(axis: TimeAxis, parts: Sequence[PartIndex]) -> dict[str, Any]:
    times = np.concatenate([np.empty((0, 3), axis.dtype), *(part.times for part in parts)])
    if not len(times):
        return asdict(axis) | {"first": None, "last": None}
    first, last = times[:, 0].min(), times[:, 1].max()
    return asdict(axis) | {"first": plain_time(first, axis), "last": plain_time(last, axis)}


def plain_time(value: Any, axis: TimeAxis) -> Any:
    """A number, or a date as text with no more digits than it needs."""
    if axis.kind != "datetime":
        return value.item()
    return np.datetime_as_string(np.datetime64(int(value), "ns")).rstrip("0").rstrip(".").replace("T", " ")
