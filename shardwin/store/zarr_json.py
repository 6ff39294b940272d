"""The zarr.json files of a store's groups and arrays."""

import json
import operator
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
    """Return the zarr.json of an array. Without `chunks_per_shard` it is not sharded.

    The bytes are those that zarr-python writes. Importing that would add a sixth to the start-up of a command.
    """
    dtype = np.dtype(spec.dtype)
    chunk_shape = [spec.chunk_rows, *spec.row_shape]
    codecs = [_named("bytes", endian="little") if dtype.itemsize > 1 else _named("bytes"), _named("crc32c")]
    if how := COMPRESSIONS.get(spec.codec):
        settings = {"cname": how.compressor, "clevel": how.level, "shuffle": how.shuffle, "blocksize": 0}
        codecs.insert(1, _named("blosc", typesize=dtype.itemsize, **settings))
        if how.by_column:
            codecs.insert(0, _named("transpose", order=list(reversed(range(len(chunk_shape))))))
    if chunks_per_shard:
        index = {
            "index_codecs": [_named("bytes", endian="little"), _named("crc32c")],
            "index_location": "end",
        }
        codecs = [_named("sharding_indexed", chunk_shape=chunk_shape, codecs=codecs, **index)]
        chunk_shape = [spec.chunk_rows * chunks_per_shard, *spec.row_shape]
    document = {
        "shape": [rows, *spec.row_shape],
        "data_type": dtype.name,
        "chunk_grid": _named("regular", chunk_shape=chunk_shape),
        "chunk_key_encoding": _named("default", separator="/"),
        "fill_value": dtype.type(0).item(),
        "codecs": codecs,
        "attributes": dict(attributes or {}),
        "dimension_names": spec.dimensions,
        "zarr_format": 3,
        "node_type": "array",
        "storage_transformers": [],
    }
    return json.dumps(document, indent=2, default=operator.index).encode()


def _named(name: str, **configuration: Any) -> dict[str, Any]:
    return {"name": name, "configuration": configuration} if configuration else {"name": name}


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
