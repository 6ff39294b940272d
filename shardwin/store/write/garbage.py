"""The files that no kept version lists. Only names that a writer makes are ever among them.

The copies of all manifests stay. They are small, and a repair needs them to tell which parts were committed.
"""

import re
from dataclasses import dataclass

from shardwin.errors import DamagedStoreError, printable
from shardwin.io.cancellable import side_by_side
from shardwin.io.storage import Storage
from shardwin.store.damage import COLLECTED, DamagedFileError, oldest_kept
from shardwin.store.index import written_for
from shardwin.store.manifest import Manifest, parts_from_a_later_version, read_copy, read_segment
from shardwin.store.write.recovery import PART_NAME
from shardwin.store.zarr_json import group_metadata

_VERSIONED = re.compile(r"\d+-[0-9a-f]+")
_FIRST_LABELS = re.compile(r"labels\d*")


@dataclass(frozen=True)
class Garbage:
    """The files that only versions before `oldest` need: the paths of their `segments`, and of all `others`."""

    oldest: int
    segments: list[str]
    others: list[str]
    bytes: int


def find_garbage(storage: Storage, current: Manifest, keep: int) -> Garbage:
    """Return what can be deleted if the newest `keep` complete versions are kept."""
    kept = [current]
    complete = int(current.complete)
    oldest = oldest_kept(storage)
    try:
        while complete < keep and kept[-1].version > oldest:
            kept.append(read_copy(storage, kept[-1].version - 1))
            complete += kept[-1].complete
        live = _listed_by(storage, kept)
    except DamagedFileError as error:
        advice = "So what it needs is unknown, and nothing is freed. Pass a smaller --keep."
        raise DamagedStoreError(
            printable(f"A version to keep cannot be opened: {error.damage}. {advice}")
        ) from None

    def dead(folder: str, pattern: re.Pattern[str]) -> list[str]:
        paths = (f"{folder}/{name}" for name in storage.list(folder) if pattern.fullmatch(name))
        return [path for path in paths if path not in live]

    def dead_arrays(part: str) -> list[str]:
        names = (name for name in storage.list(part) if written_for(name) or _FIRST_LABELS.fullmatch(name))
        return [f"{part}/{name}" for name in names if f"{part}/{name}" not in live]

    segments = dead("index", _VERSIONED)
    others = dead("parts", PART_NAME) + dead("metadata", _VERSIONED)
    parts = sorted(path for path in live if PART_NAME.fullmatch(path.removeprefix("parts/")))
    others += [path for some in side_by_side(dead_arrays, parts, storage.concurrency) for path in some]
    size = sum(side_by_side(storage.size, segments + others, storage.concurrency))
    return Garbage(kept[-1].version, segments, others, size)


def free(storage: Storage, garbage: Garbage) -> None:
    """The segments go first. So no version opens that lacks rows, and a full disk has room for the note."""
    for path in garbage.segments:
        storage.delete(path)
    if garbage.oldest > oldest_kept(storage):
        storage.replace(f"{COLLECTED}/zarr.json", group_metadata({"oldest": garbage.oldest}))
    for path in garbage.others:
        storage.delete(path)


def _listed_by(storage: Storage, manifests: list[Manifest]) -> set[str]:
    """The paths of their segments, tables, parts and arrays."""
    live = {manifest.metadata.key.rpartition("/")[0] for manifest in manifests if manifest.metadata}
    for manifest in manifests:
        for segment in (segment for segment in manifest.segments if segment.path not in live):
            live.add(segment.path)
            try:
                parts = read_segment(storage, segment, manifest.schema)
            except DamagedFileError as error:
                parts = parts_from_a_later_version(storage, manifest, error)
            for part in parts:
                live |= {part.path, *(array.path for array in part.arrays.values())}
    return live
