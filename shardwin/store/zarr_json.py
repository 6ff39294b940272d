"""The zarr.json files of a store's groups and arrays."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from shardwin.store.checksum import json_checksum
from shardwin.store.codecs import COMPRESSIONS
from shardwin.store.index import PartIndex
from shardwin.store.manifest import Manifest, SegmentRecord, version_key
from shardwin.store.schema import FEATURES, TARGETS, TIME, ArraySpec, Schema, label_field

FOLDERS = ("parts", "index", "versions")


def array_metadata(
    spec: ArraySpec, rows: int, chunks_per_shard: int | None, attributes: Mapping[str, Any] | None = None
) -> bytes:
    """The zarr.json of an array, as zarr-python writes it. Without `chunks_per_shard` it is not sharded."""
    import zarr  # Slow to import, and only writers need it.

    compressors: list[Any] = [{"name": "crc32c"}]
    filters: list[Any] = []
    if how := COMPRESSIONS.get(spec.codec):
        if how.by_column:
            axes = list(reversed(range(len(spec.dimensions))))
            filters.append({"name": "transpose", "configuration": {"order": axes}})
        settings = {"cname": how.compressor, "clevel": how.level, "shuffle": how.shuffle, "blocksize": 0}
        itemsize = np.dtype(spec.dtype).itemsize
        compressors.insert(0, {"name": "blosc", "configuration": {**settings, "typesize": itemsize}})
    files: dict[str, Any] = {}
    zarr.create_array(
        zarr.storage.MemoryStore(files),
        shape=(rows, *spec.row_shape),
        dtype=spec.dtype,
        chunks=(spec.chunk_rows, *spec.row_shape),
        shards=(spec.chunk_rows * chunks_per_shard, *spec.row_shape) if chunks_per_shard else None,
        filters=filters,
        compressors=compressors,
        dimension_names=spec.dimensions,
        attributes=dict(attributes or {}),
    )
    return bytes(files["zarr.json"].to_bytes())


def array_attributes(schema: Schema, field: str) -> dict[str, Any]:
    """Return the attributes that tell other Zarr readers what an array holds."""
    if field == TIME and schema.time and schema.time.kind == "datetime":
        return {"units": "nanoseconds since 1970-01-01", "calendar": "proleptic_gregorian"}
    if field.startswith(label_field("")):
        return {"label_set": field.removeprefix(label_field(""))}
    if ":" in field:
        return {"column": field.partition(":")[2]}
    names = {FEATURES: schema.columns, TARGETS: schema.targets}
    return {"columns": list(names[field])} if field in names else {}


def segment_metadata(segment: SegmentRecord, size: int) -> bytes:
    """A segment is an array of `size` bytes, so that the store holds nothing but Zarr nodes."""
    return array_metadata(ArraySpec("uint8", (), size, "none", (f"byte_{segment.name}",)), size, None)


def group_metadata(attributes: Mapping[str, Any] | None = None) -> bytes:
    document = {"zarr_format": 3, "node_type": "group", "attributes": dict(attributes or {})}
    return json.dumps(document, allow_nan=False).encode()


def root_files(manifest: Manifest) -> dict[str, bytes]:
    """The files that follow from the current manifest."""
    folders = FOLDERS + ("metadata",) * bool(manifest.metadata)
    groups = {f"{folder}/zarr.json": group_metadata() for folder in folders}
    return groups | {version_key(manifest.version): group_metadata(manifest.attributes())}


def part_metadata(part: PartIndex) -> bytes:
    """Return a part's zarr.json. `labels` tells other Zarr readers which array holds each label set."""
    shown = {
        "series": list(part.series_names),
        "series_rows": part.series_rows.tolist(),
        "labels": {name: part.arrays[label_field(name)].path.rpartition("/")[2] for name in part.labels},
    }
    record = {
        "order": list(part.order),
        "arrays": {field: array.as_json() for field, array in part.arrays.items()},
        "sources": list(part.sources),
    }
    return group_metadata(shown | {"shardwin": record | {"checksum": json_checksum(shown | record)}})


def part_record(document: Mapping[str, Any]) -> dict[str, Any] | None:
    """The attributes of a part's group as one flat record, or None if they are unsound.

    Those that the first release wrote have no checksum, `order`, `arrays` and `sources`.
    """
    try:
        attributes = document["attributes"]
        record = {name: attributes[name] for name in ("series", "series_rows", "labels")}
        if "shardwin" in attributes:
            record |= attributes["shardwin"]
            return record if record.pop("checksum") == json_checksum(record) else None
        return record if len(record["series"]) == len(record["series_rows"]) else None
    except (KeyError, TypeError, ValueError):
        return None
