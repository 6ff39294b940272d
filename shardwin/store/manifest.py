"""The manifest: one version of a store, as the attributes of its root group, and its copies under versions/."""

import json
import operator
import re
import shlex
import warnings
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from shardwin.errors import ShardwinError, ShardwinWarning, listing, printable
from shardwin.io.opening import refuse_bucket_settings
from shardwin.io.storage import MISSING, Storage, unreadable
from shardwin.store.checksum import crc32c, json_checksum
from shardwin.store.codecs import CODECS
from shardwin.store.damage import FROM_A_COPY, Damage, DamagedFileError, command, oldest_kept
from shardwin.store.index import PartIndex, written_for
from shardwin.store.roster import Roster
from shardwin.store.schema import (
    FEATURES,
    FORMAT_VERSION,
    MAX_CHUNK_ROWS,
    MOMENTS,
    NONFINITE,
    TARGETS,
    AddedColumn,
    LabelSet,
    Schema,
    TimeAxis,
    column_field,
    moments_field,
)
from shardwin.store.segment import decode_segment

_SEGMENT_NAME = re.compile(r"[\w-]+", re.ASCII)
_PART_PATH = re.compile(r"parts/[\w-]+", re.ASCII)
_NONSENSE = (ValueError, KeyError, TypeError, AttributeError, IndexError, RecursionError, OverflowError)


class NoStoreError(ShardwinError):
    """A path holds nothing, or something other than a store."""


@dataclass(frozen=True)
class SegmentRecord:
    name: str
    parts: int
    checksum: int

    @property
    def path(self) -> str:
        return f"index/{self.name}"

    @property
    def key(self) -> str:
        return f"{self.path}/c/0"


@dataclass(frozen=True)
class TableRecord:
    """What the manifest knows of the table of metadata."""

    name: str
    checksum: int

    @property
    def key(self) -> str:
        return f"metadata/{self.name}/zarr.json"


@dataclass(frozen=True)
class Manifest:
    """One version of a store.

    `complete` is False while an ingest has sources left to add. `ingest` belongs to ingest.

    `retired` are the paths of parts that only earlier versions list. `added` are those that this version is the
    first of format 2 to list: when a segment is lost, they tell its parts from those of a killed writer.

    `roster` is None until a release that keeps one has written to the store.
    """

    version: int
    schema: Schema
    segments: tuple[SegmentRecord, ...] = ()
    complete: bool = True
    ingest: Mapping[str, Any] = field(default_factory=dict)
    retired: tuple[str, ...] = ()
    added: tuple[str, ...] = ()
    metadata: TableRecord | None = None
    roster: Roster | None = None

    def attributes(self) -> dict[str, Any]:
        fields = asdict(replace(self, roster=None))
        if self.roster:
            fields["roster"] = self.roster.as_json()
        else:
            del fields["roster"]
        # Format 1 has none of these keys.
        for owner, names in ((fields, ("added", "metadata")), (fields["schema"], ("joined", "added"))):
            for name in names:
                if not owner[name]:
                    del owner[name]
        body = {"format": fields["schema"].pop("format"), **fields}
        return {"shardwin": {**body, "checksum": json_checksum(body)}}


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
    if version < (oldest := oldest_kept(storage)):
        raise ShardwinError(
            f"Version {version} of {printable(storage.url)} has been freed by `shardwin gc`. Open one from {oldest} "
            f"to {current.version}."
        )
    return read_copy(storage, version)


def read_copy(storage: Storage, version: int) -> Manifest:
    """A version's manifest under versions/, whatever the root says."""
    try:
        return _read(storage, version_key(version))
    except NoStoreError:
        raise _damaged(storage, version_key(version), "is missing or is not a manifest") from None


def read_version(storage: Storage, version: int | None = None) -> tuple[Manifest, list[PartIndex]]:
    """Return the manifest and the parts of the current version, or of an earlier one."""
    manifest = read_manifest(storage, version)
    try:
        parts = read_parts(storage, manifest)
    except DamagedFileError as error:
        if version is None or any(each.key == error.damage.key for each in read_manifest(storage).segments):
            raise
        parts = parts_from_a_later_version(storage, manifest, error)
    refuse_unused_settings(storage, parts)
    return manifest, parts


def parts_from_a_later_version(
    storage: Storage, manifest: Manifest, error: DamagedFileError
) -> list[PartIndex]:
    """Return the parts of a version with a lost segment, as the next version that opens lists them.

    That is usually the one that a repair made. It serves if it has all of them, with the arrays that they had.
    """
    sound: dict[str, PartIndex] = {}
    for segment in manifest.segments:
        with suppress(DamagedFileError):
            sound |= {part.path: part for part in read_segment(storage, segment, manifest.schema)}
    newer: set[str] = set()
    before = manifest
    for version in range(manifest.version + 1, read_manifest(storage).version + 1):
        with suppress(DamagedFileError):
            later = read_manifest(storage, version)
            newer.update(
                later.added if before.schema.has_tables else ()
            )  # An upgrade lists all parts as added.
            before = later
            listed = [part for part in read_parts(storage, later) if part.path not in newer]
            found = {part.path: own for part in listed if (own := _as_in(storage, manifest, part))} | sound
            retired = set(later.retired) - set(manifest.retired) - newer
            if len(found) == sum(each.parts for each in manifest.segments) and retired <= sound.keys():
                return sorted(found.values(), key=lambda part: part.order)
            break
    advice = "Only earlier versions list it, and its parts have changed since. Open a later one, or restore that file."
    raise DamagedFileError.of(storage, error.damage, advice) from None


def _as_in(storage: Storage, manifest: Manifest, part: PartIndex) -> PartIndex | None:
    """Return a part of a later version as it was in `manifest`, or None if it was otherwise or not there."""
    schema = manifest.schema
    fields = {*schema.fields, MOMENTS, NONFINITE}
    fields |= {field(column.name) for column in schema.added for field in (column_field, moments_field)}
    arrays = {field: array for field, array in part.arrays.items() if field in fields}
    paths = {array.path for array in arrays.values()}
    is_later = any(written_for(path.rpartition("/")[2]) > manifest.version for path in paths)
    if is_later or part.order[0] > manifest.ingest.get("batch", 0):
        return None
    labels = {each.name: part.labels[each.name] for each in schema.label_sets}
    columns = tuple(column for column in part.columns if column_field(column.name) in arrays)
    if len(columns) < len(schema.added):
        # It may have had the values that it lacks now.
        unlisted = (name for name in storage.list(part.path) if f"{part.path}/{name}" not in paths)
        if any(name.startswith("column-") and written_for(name) <= manifest.version for name in unlisted):
            return None
    return replace(part, arrays=arrays, labels=labels, columns=columns)


def refuse_unused_settings(storage: Storage, parts: Iterable[PartIndex]) -> None:
    """A local store takes the settings for buckets only if it reads its sources from one."""
    if not any(link.is_remote for part in parts for link in part.links):
        refuse_bucket_settings(storage)


def read_parts(storage: Storage, manifest: Manifest) -> list[PartIndex]:
    """The index of every part of a version, in order."""
    parts = [part for s in manifest.segments for part in read_segment(storage, s, manifest.schema)]
    return sorted(parts, key=lambda part: part.order)


def read_segment(storage: Storage, segment: SegmentRecord, schema: Schema) -> list[PartIndex]:
    data = _fetch(storage, segment.key)
    if data is None:
        raise _damaged(storage, segment.key, "is missing")
    if data[-4:] != segment.checksum.to_bytes(4, "little") or crc32c(data[:-4]) != segment.checksum:
        raise _damaged(storage, segment.key, "fails its checksum")
    try:
        parts = list(decode_segment(data[:-4], schema))
    except (*_NONSENSE, zipfile.BadZipFile, zlib.error, EOFError, OSError, MemoryError) as error:
        raise _damaged(storage, segment.key, f"makes no sense ({error})") from error
    if len(parts) != segment.parts:
        raise _damaged(storage, segment.key, f"lists {len(parts)} parts and not {segment.parts}")
    return parts


def _read(storage: Storage, key: str) -> Manifest:
    url = printable(storage.url)
    data = _fetch(storage, key)
    try:
        body = json.loads(data or b"")["attributes"]["shardwin"]
    except _NONSENSE:
        if _fetch(storage, version_key(1)) is not None:  # So there was a store here.
            raise _damaged(storage, key, "is missing" if data is None else "is not a manifest") from None
        raise _no_store(storage) from None
    try:
        if body["format"] > FORMAT_VERSION:
            raise ShardwinError(
                f"{url} has format version {body['format']}, and this shardwin reads up to "
                f"{FORMAT_VERSION}. Upgrade shardwin."
            )
        if body.pop("checksum") != json_checksum(body):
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
        "format": operator.index(body["format"]),
        "added": tuple(AddedColumn(**column) for column in raw.get("added", ())),
    }
    segments = tuple(SegmentRecord(**segment) for segment in body["segments"])
    if not all(_SEGMENT_NAME.fullmatch(segment.name) for segment in segments):
        raise ValueError("a segment's name leads outside index/")
    schema = Schema(**raw | parsed)
    _check(schema)
    if len({segment.name for segment in segments}) < len(segments):
        raise ValueError("a segment is listed twice")
    if not all(0 <= operator.index(segment.checksum) < 2**32 for segment in segments):
        raise ValueError("a segment's checksum is none")
    version = operator.index(body["version"])
    retired = tuple(body["retired"])
    added = tuple(body.get("added", ()))
    if not all(_PART_PATH.fullmatch(path) for path in added):
        raise ValueError("a part's path leads outside parts/")
    table = TableRecord(**body["metadata"]) if "metadata" in body else None
    if table and not _SEGMENT_NAME.fullmatch(table.name):
        raise ValueError("the name of the table leads outside metadata/")
    roster = Roster.from_json(body["roster"]) if "roster" in body else None
    ingest = dict(body["ingest"])
    return Manifest(version, schema, segments, body["complete"], ingest, retired, added, table, roster)


def _check(schema: Schema) -> None:
    """A checksum shows that nothing has changed, but not that its writer was shardwin."""
    sizes = (schema.chunk_rows, schema.block_rows, schema.chunks_per_shard)
    if not all(type(size) is int and 1 <= size <= 2 * MAX_CHUNK_ROWS for size in sizes):
        raise ValueError("a chunk, block or shard has an impossible size")
    if any(np.dtype(str(dtype)).kind not in "biuf" for dtype in (schema.dtype, schema.target_dtype)):
        raise ValueError("a dtype is not one of numbers")
    if schema.block_rows % schema.chunk_rows or schema.codec not in CODECS or not schema.columns:
        raise ValueError("the layout of the arrays is impossible")
    if not all(isinstance(name, str) for name in (*schema.columns, *schema.targets)):
        raise ValueError("a column's name is not text")
    if not all(isinstance(each.name, str) and each.field in (FEATURES, TARGETS) for each in schema.added):
        raise ValueError("an added column is neither a feature nor a target")
    if schema.time is not None and schema.time.kind not in ("datetime", "int", "float"):
        raise ValueError("the kind of time is unknown")


def _fetch(storage: Storage, key: str) -> bytes | None:
    try:
        return storage.read(key)
    except MISSING:
        return None
    except OSError as error:
        raise unreadable(storage, key, error) from error


def _no_store(storage: Storage) -> NoStoreError:
    """Return the error for a path without a store. If it holds something else, that is likely the sources."""
    url = storage.url
    try:
        names = storage.list("")
        found = f" It holds {listing(names, 3)}." if names else ""
    except NotADirectoryError:
        found = " It is a file."
    except OSError:
        found = ""
    is_bucket = re.fullmatch(r"\w+://[^/]+", url)
    beside = f"{url}/corpus.zarr" if is_bucket else f"{url}.zarr"
    line = shlex.join([url, "-o", beside] if found else ["SOURCES", "-o", url])
    return NoStoreError(
        printable(
            f"There is no shardwin store at {url}.{found} Check the path, or make one with `shardwin ingest {line}`."
        )
    )


def _damaged(storage: Storage, key: str, problem: str) -> DamagedFileError:
    remedy = FROM_A_COPY
    if key == "zarr.json":
        remedy = f"`{command('repair', storage)}` restores it from its copy."
    elif key.startswith("index/"):
        remedy = f"`{command('repair', storage)}` rebuilds it from the parts."
    return DamagedFileError.of(storage, Damage(key, problem), remedy)


def newest_copy(storage: Storage) -> int:
    """The highest version that has a copy, or 0."""
    try:
        numbers = sorted((int(name) for name in storage.list("versions") if name.isdecimal()), reverse=True)
        return next((number for number in numbers if _has_copy(storage, number)), 0)
    except NotADirectoryError:
        return 0
    except OSError as error:
        raise unreadable(storage, "versions", error) from error


def warn_if_overtaken(storage: Storage, version: int) -> None:
    """Warn if there is a later version than the root's `version`. The check costs one read if all is well."""
    with suppress(OSError):  # A bucket that may not be listed refuses to say that an object is absent.
        if _has_copy(storage, version + 1) and read_manifest(storage).version == version:
            error = overtaken_error(storage, version, newest_copy(storage))
            warnings.warn(str(error), ShardwinWarning, stacklevel=4)


def overtaken_error(storage: Storage, version: int, newest: int) -> DamagedFileError:
    """A copy is written after its root, so the later versions were committed."""
    return DamagedFileError.of(
        storage,
        Damage("zarr.json", f"has version {version}, but the store has versions up to {newest}"),
        "An older file was copied over it, or a commit of an earlier release was cut short. "
        f"`{command('repair', storage)}` goes on from the newest.",
    )


def _has_copy(storage: Storage, version: int) -> bool:
    with suppress(*MISSING):
        storage.read(version_key(version))
        return True
    return False
