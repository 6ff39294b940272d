"""Comparing the files of a store, and the sources that it reads in place, with its index and checksums."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.io.bucket import TransientFailure
from shardwin.io.storage import MISSING, ReadCost, Storage, unreadable
from shardwin.store.checksum import crc32c
from shardwin.store.checksum_table import BAD_TABLE, BadTable, TableBuilder, table_file
from shardwin.store.damage import Damage, DamagedFileError
from shardwin.store.index import ArrayRecord, LabelCounter, PartIndex
from shardwin.store.linked_array import CHANGED, GONE, LinkedArray, LinkedFile, unreadable_source
from shardwin.store.links import FileChecksums
from shardwin.store.manifest import Manifest
from shardwin.store.schema import Schema, has_row_per_block, label_field
from shardwin.store.shard_index import scratch
from shardwin.store.shards import FOREIGN, ShardedArray, damaged_file, part_array
from shardwin.store.zarr_json import (
    array_attributes,
    array_metadata,
    part_metadata,
    part_record,
    root_files,
    segment_metadata,
)

Advance = Callable[[float], None]
"""Is told of the stored bytes as they are checked."""

_ALTERED = "is missing or altered"
_ARRAY_KEYS = ("zarr_format", "node_type", "shape", "data_type", "chunk_grid", "dimension_names")
_READ_BYTES = 2**23


def audit_links(
    array: LinkedArray, advance: Callable[[float], None], spans: Sequence[tuple[int, int]] | None
) -> list[Damage]:
    """Every byte of each source is compared: of all, or of those with some of these `spans` of the part's rows."""
    wanted = {file.number for span in spans or [(0, array.rows)] for file, *_ in array.stretches(*span)}
    found = []
    entries = []
    for file in (array.files[number] for number in sorted(wanted)):
        try:
            entries.append(_entries_of(file, array.spec.chunk_rows, advance))
        except DamagedFileError as error:
            found.append(error.damage)
    try:
        array.table.read_all()
    except BadTable:
        is_known = len(entries) == len(array.files)
        content = table_file(b"".join(entries), array.table.digest) if is_known else None
        found.append(Damage(array.table.key, BAD_TABLE, content))
    except OSError as error:
        raise unreadable(array.storage, array.table.key, error) from error
    return found


def _entries_of(file: LinkedFile, chunk_rows: int, advance: Callable[[float], None]) -> bytes:
    def read(offset: int, size: int) -> memoryview:
        data = scratch(size)
        if file.storage.read_into(file.key, offset, [data]) < size:
            raise file.error(CHANGED)
        advance(size)
        return data

    try:
        if problem := file.problem_with_size():
            raise file.error(problem)
        checksum, entries = FileChecksums(file.link, chunk_rows, read).finish()
    except MISSING:
        raise file.error(GONE) from None
    except OSError as error:
        raise unreadable_source(file.url, error) from error
    if checksum != file.link.checksum:
        raise file.error(CHANGED)
    return entries


def audit_root(storage: Storage, manifest: Manifest, owed: bool = False) -> list[Damage]:
    """Return the damage to those files above the parts that only other Zarr readers need.

    `owed`: a commit may be under way, or have been cut short. It ends with some of them.
    """
    found = []
    for key, content in root_files(manifest).items():
        stored = read_json(storage, key)
        if stored != json.loads(content) and (stored or not owed):
            found.append(Damage(key, _ALTERED, content))
    for segment in manifest.segments:
        try:
            size = storage.read_tail(segment.key, 4)[1] - 4
        except OSError as error:
            raise unreadable(storage, segment.key, error) from error
        found += _compare_array(storage, segment.path, segment_metadata(segment, size))
    return found


def audit_part(
    storage: Storage,
    schema: Schema,
    part: PartIndex,
    advance: Advance,
    spans: Sequence[tuple[int, int]] | None = None,
) -> list[Damage]:
    """Return the damage to a part, or only to these `spans` of its rows, which needs checksum tables."""
    found = list(_audit_group(storage, schema, part))
    for field, record in part.arrays.items():
        if record.links:
            found += audit_links(LinkedArray(storage, schema, record), advance, spans)
            continue
        array = part_array(storage, schema, field, record, part.rows)
        try:
            if spans is None:
                found += _audit_rows(array, field, part, schema, advance)
            else:
                _read_spans(array, spans, schema.block_rows if has_row_per_block(field) else 1, advance)
        except DamagedFileError as error:
            found.append(error.damage)
        # shardwin does not read an array's zarr.json, but other Zarr readers depend on it.
        per_shard = max(min(array.chunks_per_shard, array.chunks), 1)
        content = array_metadata(array.spec, array.rows, per_shard, array_attributes(schema, field))
        found += _compare_array(storage, array.path, content)
    return found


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
    advance: Advance,
    take: Callable[[NDArray[Any]], object] | None = None,
) -> bytes:
    """Read every chunk, and compare them with the index. Returns the checksum table that they should have.

    `take` is given the rows in order.
    """
    spec = array.spec
    size = spec.chunk_rows
    table = TableBuilder(spec)
    digest = 0
    for first, rows, checksums in chunk_batches(array):
        digest = extend_digest(digest, checksums)
        for i, checksum in enumerate(checksums):
            if spec.codec == "none":
                table.add_raw(rows[i * size : (i + 1) * size].data.cast("B"))
            else:
                table.add_compressed(checksum)
        if take:
            take(rows[: array.rows - first * size])
        advance(record.bytes * len(checksums) / array.chunks)
    if digest != record.digest:
        raise damaged_file(array.storage, array.path, FOREIGN)
    return table.finish(digest)


def chunk_batches(array: ShardedArray) -> Iterator[tuple[int, NDArray[Any], list[int]]]:
    """Yield some chunks at a time: the first one's number, their padded rows in reused memory, and their checksums."""
    size = array.spec.chunk_rows
    step = max(_READ_BYTES // array.spec.chunk_bytes, 1)
    buffer = array.spec.empty(min(step, array.chunks) * size)
    for first in range(0, array.chunks, step):
        count = min(step, array.chunks - first)
        rows = buffer[: count * size]
        yield first, rows, array.read_chunks(first, first + count, rows)


def extend_digest(digest: int, checksums: Sequence[int]) -> int:
    return crc32c(np.array(checksums, "<u4").tobytes(), digest)


def read_json(storage: Storage, key: str) -> dict[str, Any]:
    """Return a file's JSON object, or an empty dict if the file is missing or holds none."""
    try:
        return dict(json.loads(storage.read(key)))
    except TransientFailure as error:  # It says nothing about the file.
        raise unreadable(storage, key, error) from error
    except (OSError, ValueError, TypeError, RecursionError):
        return {}


def _audit_group(storage: Storage, schema: Schema, part: PartIndex) -> Iterator[Damage]:
    key = f"{part.path}/zarr.json"
    record = part_record(read_json(storage, key)) or {}
    expected: dict[str, Any] = {"series": list(part.series_names), "series_rows": part.series_rows.tolist()}
    if schema.has_tables:
        expected["order"] = list(part.order)
    if any(record.get(name) != value for name, value in expected.items()):
        yield Damage(key, _ALTERED, part_metadata(part))


def _audit_rows(
    array: ShardedArray, field: str, part: PartIndex, schema: Schema, advance: Advance
) -> Iterator[Damage]:
    index = next((index for name, index in part.labels.items() if label_field(name) == field), None)
    counter = LabelCounter(schema.chunk_rows)
    stored = sound_table(array)
    readable = array if stored else array.unchecked()
    table = scan_array(readable, part.arrays[field], advance, counter.add if index else None)
    counted = counter.finish()
    if index and (
        counted.background != index.background or not np.array_equal(counted.entries, index.entries)
    ):
        yield Damage(array.path, "does not have the class counts that the index gives")
    if array.table and stored != table:
        yield Damage(array.table.key, BAD_TABLE, table)


def _read_spans(array: ShardedArray, spans: Sequence[tuple[int, int]], scale: int, advance: Advance) -> None:
    """A row of the array stands for `scale` rows of its part. A chunk that spans share is read once."""
    size = array.spec.chunk_rows
    step = max(_READ_BYTES // array.spec.chunk_bytes, 1)
    done = 0
    for start, stop in spans:
        end = -(-stop // (scale * size))
        for first in range(max(start // (scale * size), done), end, step):
            cost = ReadCost()
            array.read(first * size, min(first + step, end) * size, cost)
            advance(cost.bytes)
        done = end


def _compare_array(storage: Storage, path: str, content: bytes) -> Iterator[Damage]:
    """Versions of zarr-python spell the other keys differently."""
    key = f"{path}/zarr.json"
    found = read_json(storage, key)
    expected = json.loads(content)
    if any(found.get(name) != expected[name] for name in _ARRAY_KEYS):
        yield Damage(key, _ALTERED, content)
