"""Making written parts part of the store."""

import uuid
from collections.abc import Sequence

from shardwin.store.checksum import crc32c
from shardwin.store.index import PartIndex
from shardwin.store.manifest import Manifest, SegmentRecord, version_key
from shardwin.store.schema import ArraySpec
from shardwin.store.segment import encode_segment
from shardwin.store.shard_writer import array_metadata, group_metadata
from shardwin.store.storage import Storage


def write_segment(storage: Storage, parts: Sequence[PartIndex]) -> SegmentRecord:
    """Store the index of `parts` as a Zarr array of bytes, so that the store holds nothing but Zarr nodes."""
    data = encode_segment(parts)
    record = SegmentRecord(uuid.uuid4().hex[:16], len(parts), crc32c(data))
    with storage.create(record.key) as file:
        file.write(data + record.checksum.to_bytes(4, "little"))
    spec = ArraySpec("uint8", (), len(data), "none", (f"byte_{record.name}",))
    with storage.create(f"index/{record.name}/zarr.json") as file:
        file.write(array_metadata(spec, len(data), None))
    return record


def commit(storage: Storage, manifest: Manifest) -> None:
    """Make `manifest` the current version. All that it lists must be durable already."""
    if manifest.version == 1:
        for folder in ("parts", "index", "versions"):
            storage.replace(f"{folder}/zarr.json", group_metadata())
    document = group_metadata(manifest.attributes())
    storage.replace(version_key(manifest.version), document)
    storage.replace("zarr.json", document)
