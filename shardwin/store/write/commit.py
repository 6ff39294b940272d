"""Making written parts part of the store."""

import uuid
from collections.abc import Sequence
from contextlib import suppress

from shardwin.storage.protocol import Storage
from shardwin.store.checksum import crc32c
from shardwin.store.index import PartIndex
from shardwin.store.manifest import Manifest, SegmentRecord, version_key
from shardwin.store.metadata import array_metadata, group_metadata, root_files
from shardwin.store.schema import ArraySpec
from shardwin.store.segment import encode_segment


def write_segment(storage: Storage, parts: Sequence[PartIndex], version: int = 1) -> SegmentRecord:
    """Store the index of `parts` as a Zarr array of bytes, so that the store holds nothing but Zarr nodes."""
    data = encode_segment(parts)
    record = SegmentRecord(f"{version}-{uuid.uuid4().hex[:12]}", len(parts), crc32c(data))
    with storage.create(record.key) as file:
        file.write(data + record.checksum.to_bytes(4, "little"))
    spec = ArraySpec("uint8", (), len(data), "none", (f"byte_{record.name}",))
    with storage.create(f"index/{record.name}/zarr.json") as file:
        file.write(array_metadata(spec, len(data), None))
    return record


def commit(storage: Storage, manifest: Manifest) -> None:
    """Make `manifest` the current version. All that it lists must be durable already."""
    document = group_metadata(manifest.attributes())
    if manifest.version == 1:
        # The root comes first, so that a folder is either as good as empty or a store, whenever we die.
        storage.replace("zarr.json", document)
        mend_root(storage, manifest)
    else:
        storage.replace(version_key(manifest.version), document)
        storage.replace("zarr.json", document)


def mend_root(storage: Storage, manifest: Manifest) -> None:
    for key, data in root_files(manifest).items():
        ensure(storage, key, data)


def ensure(storage: Storage, key: str, data: bytes) -> None:
    """Write a file unless it has this content."""
    with suppress(FileNotFoundError):
        if storage.read(key) == data:
            return
    storage.replace(key, data)
