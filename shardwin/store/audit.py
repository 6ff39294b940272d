"""Comparing the files of a store with its index."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np

from shardwin.errors import DamagedStoreError
from shardwin.storage.bucket import TransientFailure
from shardwin.storage.protocol import Storage, unreadable
from shardwin.store.checksum import crc32c
from shardwin.store.index import LabelCounter, PartIndex
from shardwin.store.manifest import Manifest
from shardwin.store.metadata import array_metadata, root_files
from shardwin.store.schema import Schema, label_field
from shardwin.store.shards import ShardedArray, part_array

_READ_BYTES = 2**23


def audit_root(storage: Storage, manifest: Manifest) -> list[str]:
    """Problems of the files above the parts that shardwin itself can do without."""
    files = root_files(manifest).items()
    return [f"{key} is missing or altered" for key, data in files if _json(storage, key) != json.loads(data)]


def audit_part(
    storage: Storage, schema: Schema, part: PartIndex, advance: Callable[[float], None]
) -> list[str]:
    """What is wrong with the part. `advance` is told of the stored bytes as they are checked."""
    problems = []
    key = f"{part.path}/zarr.json"
    if _json(storage, key).get("attributes", {}).get("series") != list(part.series_names):
        problems.append(f"{key} is missing or altered")
    for field, record in part.arrays.items():
        array = part_array(storage, schema, field, record.path, part.rows)
        try:
            problem = _audit_rows(array, field, part, schema, advance)
        except DamagedStoreError as error:
            problem = str(error).partition(" is damaged: ")[2].partition(". Run `")[0]
        if problem := problem or _audit_metadata(array):
            problems.append(problem)
    return problems


def _audit_rows(
    array: ShardedArray, field: str, part: PartIndex, schema: Schema, advance: Callable[[float], None]
) -> str | None:
    index = next((index for name, index in part.labels.items() if label_field(name) == field), None)
    size = array.spec.chunk_rows
    step = max(_READ_BYTES // array.spec.chunk_bytes, 1)
    buffer = array.spec.empty(min(step, array.chunks) * size)
    counter = LabelCounter(schema.chunk_rows)
    digest = 0
    for first in range(0, array.chunks, step):
        count = min(step, array.chunks - first)
        checksums = array.read_chunks(first, first + count, buffer[: count * size])
        digest = crc32c(np.array(checksums, "<u4").tobytes(), digest)
        if index:
            counter.add(buffer[: min(count * size, array.rows - first * size)])
        advance(part.arrays[field].bytes * count / array.chunks)
    if digest != part.arrays[field].digest:
        return f"{array.path} has sound chunks, but not those that were written there"
    counted = counter.finish()
    if index and (
        counted.background != index.background or not np.array_equal(counted.entries, index.entries)
    ):
        return f"{array.path} does not have the class counts that the index gives"
    return None


def _audit_metadata(array: ShardedArray) -> str | None:
    """shardwin does not read an array's zarr.json, but other Zarr readers depend on it."""
    key = f"{array.path}/zarr.json"
    per_shard = max(min(array.chunks_per_shard, array.chunks), 1)
    found, expected = _json(array.storage, key), json.loads(array_metadata(array.spec, array.rows, per_shard))
    names = ("zarr_format", "node_type", "shape", "data_type", "chunk_grid", "dimension_names")
    intact = all(found.get(name) == expected[name] for name in names)
    return None if intact else f"{key} is missing or altered"


def _json(storage: Storage, key: str) -> dict[str, Any]:
    try:
        return dict(json.loads(storage.read(key)))
    except TransientFailure as error:  # It says nothing about the file.
        raise unreadable(storage, key, error) from error
    except (OSError, ValueError, TypeError, RecursionError):
        return {}
