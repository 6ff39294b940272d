"""Comparing the files of a store with its index."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.errors import DamagedStoreError
from shardwin.storage.bucket import TransientFailure
from shardwin.storage.protocol import Storage, unreadable
from shardwin.store.checksum import crc32c
from shardwin.store.checksum_table import BadTable, TableBuilder
from shardwin.store.index import ArrayRecord, LabelCounter, PartIndex
from shardwin.store.manifest import Manifest
from shardwin.store.metadata import array_metadata, root_files
from shardwin.store.schema import Schema, label_field
from shardwin.store.shards import FOREIGN, ShardedArray, damaged_file, part_array, problem_of

BAD_TABLE = "is missing, altered or the checksum table of another array"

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
        array = part_array(storage, schema, field, record, part.rows)
        try:
            problem = _audit_rows(array, field, part, schema, advance)
        except DamagedStoreError as error:
            problem = problem_of(error)
        if problem := problem or _audit_metadata(array):
            problems.append(problem)
    return problems


def sound_table(array: ShardedArray) -> bytes | None:
    """The content of the array's checksum table, if it has one that is sealed with its digest."""
    if array.table:
        try:
            with suppress(BadTable):
                return array.table.read_all()
        except OSError as error:
            raise unreadable(array.storage, array.table.key, error) from error
    return None


def scan_array(
    array: ShardedArray,
    record: ArrayRecord,
    advance: Callable[[float], None],
    take: Callable[[NDArray[Any]], None] | None = None,
) -> bytes:
    """Read every chunk, and compare them with the index. Returns the checksum table that they should have.

    `take` is given the rows in order.
    """
    spec = array.spec
    size = spec.chunk_rows
    step = max(_READ_BYTES // spec.chunk_bytes, 1)
    buffer = spec.empty(min(step, array.chunks) * size)
    table = TableBuilder(spec)
    digest = 0
    for first in range(0, array.chunks, step):
        count = min(step, array.chunks - first)
        checksums = array.read_chunks(first, first + count, buffer[: count * size])
        digest = crc32c(np.array(checksums, "<u4").tobytes(), digest)
        for i, checksum in enumerate(checksums):
            if spec.codec == "none":
                table.add_raw(buffer[i * size : (i + 1) * size].data.cast("B"))
            else:
                table.add_compressed(checksum)
        if take:
            take(buffer[: min(count * size, array.rows - first * size)])
        advance(record.bytes * count / array.chunks)
    if digest != record.digest:
        raise damaged_file(array.storage, array.path, FOREIGN)
    return table.finish(digest)


def _audit_rows(
    array: ShardedArray, field: str, part: PartIndex, schema: Schema, advance: Callable[[float], None]
) -> str | None:
    index = next((index for name, index in part.labels.items() if label_field(name) == field), None)
    counter = LabelCounter(schema.chunk_rows)
    stored = sound_table(array)
    readable = array if stored else array.unchecked()
    table = scan_array(readable, part.arrays[field], advance, counter.add if index else None)
    counted = counter.finish()
    if index and (
        counted.background != index.background or not np.array_equal(counted.entries, index.entries)
    ):
        return f"{array.path} does not have the class counts that the index gives"
    if array.table and stored != table:
        return f"{array.table.key} {BAD_TABLE}"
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
