"""Making written parts part of the store."""

import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict

from shardwin.io.cancellable import side_by_side
from shardwin.io.storage import Storage
from shardwin.store.checksum import crc32c
from shardwin.store.checksum_table import TABLE_NAME
from shardwin.store.index import PartIndex
from shardwin.store.manifest import Manifest, SegmentRecord, TableRecord, version_key
from shardwin.store.schema import Schema
from shardwin.store.segment import encode_segment
from shardwin.store.series import SeriesTable
from shardwin.store.shards import part_array
from shardwin.store.zarr_json import group_metadata, root_files, segment_metadata


def write_segment(storage: Storage, parts: Sequence[PartIndex], version: int = 1) -> SegmentRecord:
    """The parts are sorted, so that the same ones always give the same bytes."""
    data = encode_segment(sorted(parts, key=lambda part: part.order))
    record = SegmentRecord(f"{version}-{uuid.uuid4().hex[:12]}", len(parts), crc32c(data))
    for key, content in _segment_files(record, data).items():
        with storage.create(key) as file:
            file.write(content)
    return record


def write_table(storage: Storage, table: SeriesTable, version: int) -> TableRecord:
    record = TableRecord(f"{version}-{uuid.uuid4().hex[:12]}", table.checksum)
    ensure(storage, "metadata/zarr.json", group_metadata())
    with storage.create(record.key) as file:
        file.write(group_metadata(asdict(table)))
    return record


def restore_segment(storage: Storage, record: SegmentRecord, parts: Sequence[PartIndex]) -> bool:
    """Write a segment again in its place, if `parts` give the very bytes that it had."""
    data = encode_segment(parts) if parts else b""
    if (len(parts), crc32c(data)) != (record.parts, record.checksum):
        return False
    for key, content in _segment_files(record, data).items():
        ensure(storage, key, content)
    return True


def _segment_files(record: SegmentRecord, data: bytes) -> dict[str, bytes]:
    return {
        f"{record.path}/zarr.json": segment_metadata(record, len(data)),
        record.key: data + record.checksum.to_bytes(4, "little"),
    }


def absent_arrays(storage: Storage, schema: Schema, arrays: Sequence[tuple[PartIndex, str]]) -> list[str]:
    """Return the paths of those of the parts' fields that lack a shard."""

    def absent(item: tuple[PartIndex, str]) -> str | None:
        part, field = item
        record = part.arrays[field]
        if record.links:
            return None if TABLE_NAME in storage.list(record.path) else record.path
        array = part_array(storage, schema, field, record, part.rows)
        there = set(storage.list(f"{array.path}/c"))
        return None if there >= set(map(str, range(array.shards))) else array.path

    return list(filter(None, side_by_side(absent, arrays, storage.concurrency)))


def commit(storage: Storage, manifest: Manifest) -> None:
    """Make `manifest` the current version. All that it lists must be durable already.

    The root comes first. So a folder is as good as empty or a store whenever we die, and a version with a copy
    was committed.
    """
    document = group_metadata(manifest.attributes())
    storage.replace("zarr.json", document)
    if manifest.version == 1:
        mend_root(storage, manifest)
    else:
        storage.replace(version_key(manifest.version), document)


def mend_root(storage: Storage, manifest: Manifest) -> None:
    for key, data in root_files(manifest).items():
        ensure(storage, key, data)


def ensure(storage: Storage, key: str, data: bytes) -> None:
    """Write a file unless it has this content."""
    with suppress(FileNotFoundError):
        if storage.read(key) == data:
            return
    storage.replace(key, data)
