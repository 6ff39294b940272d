"""The manifest: one version of a store, as the attributes of its root group."""

import json
import re
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from shardwin.errors import DamagedStoreError, ShardwinError, printable
from shardwin.store.checksum import crc32c
from shardwin.store.index import PartIndex
from shardwin.store.schema import LabelSet, Schema, TimeAxis
from shardwin.store.segment import decode_segment
from shardwin.store.storage import Storage

FORMAT_VERSION = 1

_SEGMENT_NAME = re.compile(r"[\w-]+", re.ASCII)
_NONSENSE = (ValueError, KeyError, TypeError, AttributeError, IndexError, RecursionError)


@dataclass(frozen=True)
class SegmentRecord:
    name: str
    parts: int
    checksum: int

    @property
    def key(self) -> str:
        return f"index/{self.name}/c/0"


@dataclass(frozen=True)
class Manifest:
    """`complete` is False while an ingest has sources left to add. `ingest` belongs to ingest."""

    version: int
    schema: Schema
    segments: tuple[SegmentRecord, ...] = ()
    complete: bool = True
    ingest: Mapping[str, Any] = field(default_factory=dict)

    def attributes(self) -> dict[str, Any]:
        body = {"format": FORMAT_VERSION, **asdict(self)}
        return {"shardwin": {**body, "checksum": _checksum(body)}}


def version_key(version: int) -> str:
    return f"versions/{version}/zarr.json"


def read_manifest(storage: Storage, version: int | None = None) -> Manifest:
    """The current manifest, or an earlier version's."""
    current = _read(storage, "zarr.json")
    if version is None or version == current.version:
        return current
    if not 1 <= version < current.version:
        raise ShardwinError(
            f"{printable(storage.url)} has no version {version}; its versions are 1 to {current.version}."
        )
    return _read(storage, version_key(version))


def read_parts(storage: Storage, manifest: Manifest) -> list[PartIndex]:
    """The index of every part of a version, in order."""
    parts: list[PartIndex] = []
    for segment in manifest.segments:
        data = _fetch(storage, segment.key)
        if data is None:
            raise _damaged(storage, segment.key, "is missing")
        if data[-4:] != segment.checksum.to_bytes(4, "little") or crc32c(data[:-4]) != segment.checksum:
            raise _damaged(storage, segment.key, "fails its checksum")
        try:
            parts += decode_segment(data[:-4], manifest.schema)
        except (*_NONSENSE, zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise _damaged(storage, segment.key, f"makes no sense ({error})") from error
    return sorted(parts, key=lambda part: part.order)


def _read(storage: Storage, key: str) -> Manifest:
    url = printable(storage.url)
    data = _fetch(storage, key)
    try:
        body = json.loads(data or b"")["attributes"]["shardwin"]
    except _NONSENSE:
        if _holds_a_store(storage):
            raise _damaged(storage, key, "is missing" if data is None else "is not a manifest") from None
        raise ShardwinError(
            f"There is no shardwin store at {url}. Check the path, or make one with "
            f"`shardwin ingest SOURCES -o {url}`."
        ) from None
    try:
        if body["format"] > FORMAT_VERSION:
            raise ShardwinError(
                f"{url} has format version {body['format']}, and this shardwin reads up to "
                f"{FORMAT_VERSION}. Upgrade shardwin."
            )
        if body.pop("checksum") != _checksum(body):
            raise _damaged(storage, key, "fails its checksum")
        return _parse(body)
    except _NONSENSE as error:
        raise _damaged(storage, key, f"makes no sense ({error})") from error


def _parse(body: dict[str, Any]) -> Manifest:
    raw = body["schema"]
    parsed = {
        "columns": tuple(raw["columns"]),
        "targets": tuple(raw["targets"]),
        "label_sets": tuple(LabelSet(s["name"], tuple(s["classes"]), s["ranked"]) for s in raw["label_sets"]),
        "mask_shape": None if raw["mask_shape"] is None else tuple(raw["mask_shape"]),
        "time": raw["time"] and TimeAxis(**raw["time"]),
    }
    segments = tuple(SegmentRecord(**segment) for segment in body["segments"])
    if not all(_SEGMENT_NAME.fullmatch(segment.name) for segment in segments):
        raise ValueError("a segment's name leads outside index/")
    return Manifest(body["version"], Schema(**raw | parsed), segments, body["complete"], body["ingest"])


def _checksum(body: Mapping[str, Any]) -> int:
    return crc32c(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())


def _fetch(storage: Storage, key: str) -> bytes | None:
    try:
        return storage.read(key)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None
    except OSError as error:
        raise ShardwinError(f"Cannot read {key} of {printable(storage.url)}: {error}.") from error


def _holds_a_store(storage: Storage) -> bool:
    return _fetch(storage, version_key(1)) is not None


def _damaged(storage: Storage, key: str, problem: str) -> DamagedStoreError:
    return DamagedStoreError(
        f"The store {printable(storage.url)} is damaged: {key} {printable(problem)}. "
        "Restore that file from a copy, or ingest the sources again into a new store."
    )
