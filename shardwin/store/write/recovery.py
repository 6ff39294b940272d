"""Recovering a store whose root manifest or index segments are damaged, before a writer starts on it."""

import re
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from shardwin.errors import DamagedStoreError, ShardwinError, ShardwinWarning, listing, printable
from shardwin.io.cancellable import side_by_side
from shardwin.io.local import DRAFT
from shardwin.io.storage import MISSING, Storage
from shardwin.store.audit import read_json
from shardwin.store.damage import DamagedFileError, command
from shardwin.store.index import PartIndex
from shardwin.store.manifest import (
    Manifest,
    NoStoreError,
    SegmentRecord,
    newest_copy,
    overtaken_error,
    read_copy,
    read_manifest,
    read_parts,
    version_key,
)
from shardwin.store.reindex import reindex
from shardwin.store.segment import is_whole, salvage_records
from shardwin.store.write.commit import absent_arrays
from shardwin.store.zarr_json import part_record

PART_NAME = re.compile(r"[0-9a-f]{16}")

_SEGMENT_NAME = re.compile(r"(\d+)-[0-9a-f]+")

Records = dict[str, Mapping[str, Any]]
"""The records that index segments hold, by the path of their part."""


@dataclass
class Repair:
    """How a writer may mend a store's manifest and index, and what it then did.

    `guess_origin` gives a part of which no record is left its `order` and `sources`. It is also given the
    manifests of the versions that may have added it.
    """

    guess_origin: Callable[[PartIndex, Sequence[Manifest]], PartIndex]
    drop_lost: bool = False
    mended: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Rebuilt:
    """The rebuilt `parts`, in the order of their segment as far as that is known, and the paths of `dropped` ones.

    The `remains` of a dropped part have only its order, its sources and the names of its series.
    """

    parts: list[PartIndex]
    dropped: list[str]
    remains: list[PartIndex]


def rebuild(
    storage: Storage,
    manifest: Manifest,
    damaged: Sequence[SegmentRecord],
    sound: Collection[str],
    repair: Repair,
) -> Rebuilt:
    """Index the parts of damaged segments again.

    `sound` are the paths of the parts in the other segments. Nothing is written.
    """
    by_segment = _surviving_records(storage, manifest, damaged)
    records = {path: record for some in by_segment.values() for path, record in some.items()}
    copies = _copies(storage, manifest)
    others = {*sound, *manifest.retired}
    committed = {*records, *(path for copy in copies for path in copy.added)} - others
    paths, unsure, problems = _members(storage, committed, others, sum(each.parts for each in damaged))

    def attempt(path: str) -> PartIndex | str:
        try:
            return reindex(storage, manifest, path, records.get(path, {}))
        except DamagedFileError as error:
            series = records.get(path, {}).get("series") or _series_of(storage, path)
            return f"{error.damage} (it holds {listing(series, 4)})" if series else str(error.damage)

    results = dict(zip(paths, side_by_side(attempt, paths, min(storage.concurrency, 8)), strict=True))
    lost = {path: result for path, result in results.items() if isinstance(result, str)}
    _require_consent(storage, [*problems, *lost.values()], repair)
    # A version that added a part wrote a segment too, so a part without a record is from one that lost its own.
    origins = [copy for copy in copies if _lost_its_segment(copy, by_segment)] or [manifest]
    orders = {record["series"][0]: tuple(record["order"]) for record in records.values() if record["series"]}
    parts = []
    for part in (result for result in results.values() if isinstance(result, PartIndex)):
        if not part.order:
            part = repair.guess_origin(part, origins)
            part = replace(
                part, order=orders.get(part.series_names[0], part.order)
            )  # That of one it replaced.
        parts.append(part)
    positions = {path: position for position, path in enumerate(by_segment.get(damaged[0].name, ()))}
    parts.sort(key=lambda part: (positions.get(part.path, 0), part.order))
    remains = [found for path in lost if (found := _remains(storage, path, records))]
    if problems or len(remains) < len(lost):
        repair.warnings.append(
            "Nothing shows which series a lost part had, so the later series may now have other numbers and other "
            "sides of a split by series. Do not validate an earlier model on such a split."
        )
    return Rebuilt(parts, [*unsure, *lost], remains)


def _remains(storage: Storage, path: str, records: Records) -> PartIndex | None:
    record = records.get(path) or part_record(read_json(storage, f"{path}/zarr.json")) or {}
    if "order" not in record:
        return None
    none = np.empty(0, np.int64)
    return PartIndex(
        tuple(record["order"]), record["series"], none, {}, {}, none, none, np.empty(0), record["sources"]
    )


def _surviving_records(
    storage: Storage, manifest: Manifest, damaged: Sequence[SegmentRecord]
) -> dict[str, Records]:
    """Return the records of earlier versions and what can be read of the damaged segments, oldest segment first."""
    versions = {name: int(m[1]) for name in storage.list("index") if (m := _SEGMENT_NAME.fullmatch(name))}
    names = sorted(
        (name for name in versions if versions[name] <= manifest.version), key=versions.__getitem__
    )
    broken = {segment.name for segment in damaged}

    def read(name: str) -> Records:
        with suppress(*MISSING):
            data = storage.read(SegmentRecord(name, 0, 0).key)
            if not (name in broken and is_whole(data)):  # Or else it is another segment in this one's place.
                return salvage_records(data)
        return {}

    return dict(zip(names, side_by_side(read, names, storage.concurrency), strict=True))


def _copies(storage: Storage, manifest: Manifest) -> list[Manifest]:
    """The manifests of all versions, as far as they can be read."""

    def read(version: int) -> Manifest | None:
        with suppress(DamagedStoreError):
            return read_copy(storage, version)
        return None

    return [*filter(None, side_by_side(read, range(1, manifest.version), storage.concurrency)), manifest]


def _lost_its_segment(manifest: Manifest, by_segment: Mapping[str, Records]) -> bool:
    own = [each.name for each in manifest.segments if each.name.startswith(f"{manifest.version}-")]
    return any(not by_segment.get(name) for name in own)


def _members(
    storage: Storage, committed: set[str], others: set[str], count: int
) -> tuple[list[str], list[str], list[str]]:
    """The `count` parts to index; those that may be among them or be left by a killed writer; and problems."""
    lacking = count - len(committed)
    if lacking < 0:
        raise DamagedStoreError(
            f"The store {printable(storage.url)} is damaged: zarr.json does not fit its index, and may be another "
            f"store's. Delete it, and run `{printable(command('repair', storage))}`, which then takes its copy."
        )
    folders = {f"parts/{name}" for name in storage.list("parts") if PART_NAME.fullmatch(name)}
    unlisted = sorted(folders - committed - others) if lacking else []
    # A part's group is its last file, so one without it was never finished, or is damaged.
    finished = {path: series for path in unlisted if (series := _series_of(storage, path))}
    if len(finished) == lacking:
        return sorted([*committed, *finished]), [], []
    shown = ", ".join(f"{path} ({listing(series, 2)})" for path, series in finished.items())
    problem = f"the index listed {lacking} more of the parts, and nothing shows which"
    return sorted(committed), unlisted, [problem + (f" of {shown}" if shown else "")]


def _series_of(storage: Storage, path: str) -> Sequence[str]:
    series: Sequence[str] = (part_record(read_json(storage, f"{path}/zarr.json")) or {}).get("series", ())
    return series


def _require_consent(storage: Storage, problems: Sequence[str], repair: Repair) -> None:
    if problems and not repair.drop_lost:
        lines = [
            f"The index of {storage.url} cannot be rebuilt for all its parts:",
            *(f"  {problem}" for problem in problems),
            "Restore the damaged segment from a copy, if you have one.",
            "To go on without these parts, and append their sources afterwards: "
            f"{command('repair', storage)} --drop-lost",
        ]
        raise DamagedStoreError("\n".join(map(printable, lines)))
    repair.warnings += [f"Left out of the store: {problem}. Run its ingest again." for problem in problems]


def current_manifest(storage: Storage, repair: Repair | None, read_only: bool) -> Manifest | None:
    """Return the manifest that a writer starts from, or None where a new store can be made."""
    newest = newest_copy(storage)
    try:
        root = read_manifest(storage)
    except NoStoreError:
        if not (repair and newest):
            refuse_other_folder(storage, ())
            return None
        return _restore(storage, newest, repair)
    except DamagedStoreError:
        if not repair:
            raise
        return _restore(storage, max(newest, 1), repair)
    if repair and newest == root.version and _is_foreign(storage, root):
        return _restore(storage, newest, repair)
    if newest <= root.version:
        return root
    if root.schema.format == 1 and newest == root.version + 1:
        return _after_first_release(storage, root, read_only)
    if not repair:
        raise overtaken_error(storage, root.version, newest)
    return _restore(storage, newest, repair)


def refuse_other_folder(storage: Storage, signs: tuple[str, ...] = ("zarr.json", "versions")) -> None:
    """A folder is written to if it is empty, or has one of these `signs` of a store."""
    others = [name for name in storage.list("") if not DRAFT.fullmatch(name) and name != "lost+found"]
    if others and not set(signs) & set(others):
        raise ShardwinError(
            f"{printable(storage.url)} is not a shardwin store, and holds {listing(others, 4)}. "
            "It is left alone: name a new or empty folder."
        )


def _restore(storage: Storage, version: int, repair: Repair) -> Manifest:
    manifest = read_copy(storage, version)
    storage.replace("zarr.json", storage.read(version_key(version)))
    repair.mended.append(f"Restored zarr.json from the copy of version {version}.")
    return manifest


def _after_first_release(storage: Storage, root: Manifest, read_only: bool) -> Manifest:
    """Return the newest whole version of a store that the first release wrote.

    That release wrote the copy before the root, so one more version may be a commit that a kill cut short.

    If all of it is there it is taken, since it may as well have been committed.
    """
    with suppress(DamagedStoreError):
        copy = read_copy(storage, root.version + 1)
        if _is_whole(storage, copy):
            if not read_only:
                storage.replace("zarr.json", storage.read(version_key(copy.version)))
            message = f"zarr.json of {storage.url} had version {root.version}. Going on from {copy.version}."
            warnings.warn(printable(message), ShardwinWarning, stacklevel=2)
            return copy
    return root


def _is_foreign(storage: Storage, root: Manifest) -> bool:
    with suppress(DamagedStoreError):
        return read_copy(storage, root.version).segments != root.segments and not _is_whole(storage, root)
    return False


def _is_whole(storage: Storage, manifest: Manifest) -> bool:
    with suppress(DamagedStoreError):
        parts = read_parts(storage, manifest)
        arrays = [(part, field) for part in parts for field in part.arrays]
        return not absent_arrays(storage, manifest.schema, arrays)
    return False
