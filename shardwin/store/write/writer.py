"""A store in the hands of its one writer: new versions, and clearing away what a dead writer left."""

import errno
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

from shardwin.errors import ShardwinError, printable
from shardwin.io.cancellable import best_effort, side_by_side
from shardwin.io.local import DRAFT
from shardwin.io.lock import writer_lock
from shardwin.io.storage import Storage
from shardwin.store.audit import audit_root
from shardwin.store.damage import COLLECTED, Damage, DamagedFileError
from shardwin.store.index import PartIndex, written_for
from shardwin.store.manifest import Manifest, NoStoreError, SegmentRecord, read_manifest, read_segment
from shardwin.store.roster import Roster
from shardwin.store.schema import Schema
from shardwin.store.series import SeriesTable
from shardwin.store.write.commit import (
    absent_arrays,
    commit,
    ensure,
    mend_root,
    restore_segment,
    write_segment,
    write_table,
)
from shardwin.store.write.recovery import PART_NAME, Repair, current_manifest, rebuild, refuse_other_folder
from shardwin.store.write.renumber import brings_back, next_roster
from shardwin.store.zarr_json import FOLDERS, part_metadata

_FEW_SEGMENTS = 3
_FOR_VERSION = re.compile(r"(?:(?:labels|column|moments)-)?(\d+)(?:-[0-9a-f]+)?")
_REMEDIES = {
    errno.ENOSPC: "Make room",
    errno.EDQUOT: "Make room or raise the quota",
    errno.EACCES: "Get the right to write there",
    errno.EPERM: "Get the right to write there",
    errno.EROFS: "Name a folder that can be written",
}


def _is_amended(part: PartIndex) -> bool:
    """Whether its group may have changed since it was written."""
    return bool(part.links) or any(
        written_for(array.path.rpartition("/")[2]) for array in part.arrays.values()
    )


class StoreWriter:
    """A store that is open for writing.

    `manifest` is None until there is a store. `parts` are the current ones, by path.
    """

    def __init__(self, storage: Storage, read_only: bool, repair: Repair | None) -> None:
        self.storage = storage
        self.manifest = current_manifest(storage, repair, read_only)
        self.read_only = read_only
        self._segments: list[tuple[SegmentRecord, list[PartIndex]]] = []
        self._dropped: list[str] = []
        self._lost: list[PartIndex] = []
        damaged = []
        if self.manifest:
            for segment in self.manifest.segments:
                try:
                    self._segments.append((segment, read_segment(storage, segment, self.manifest.schema)))
                except DamagedFileError:
                    if not repair:
                        raise
                    damaged.append(segment)
        self.parts = {part.path: part for _, parts in self._segments for part in parts}
        self._numbered_to = max((part.order for part in self.parts.values()), default=())
        """The roster may list the series of all parts up to this `order`."""
        if repair and damaged:
            self._rebuild(damaged, repair)

    @property
    def next_version(self) -> int:
        return self.manifest.version + 1 if self.manifest else 1

    def commit(
        self,
        schema: Schema,
        added: Sequence[PartIndex],
        removed: Sequence[str],
        complete: bool,
        ingest: Mapping[str, Any],
        table: SeriesTable | None = None,
        roster: Roster | None = None,
    ) -> None:
        """Make a new version. A part that is both removed and added has new arrays, or new records of its sources.

        Without a `table` of metadata, the store keeps the one that it has. Without a `roster`, its series keep their
        numbers.
        """
        self._check_before_commit(schema, added)
        gone = set(removed)
        new = {part.path: part for part in added}
        changed = [part for part in added if part.path in self.parts or _is_amended(part)]
        parts = {path: part for path, part in self.parts.items() if path not in gone} | new
        segments = self._next_segments(list(added), gone, complete)
        retired = (*(self.manifest.retired if self.manifest else ()), *sorted(gone - set(new)))
        records = tuple(record for record, _ in segments)
        named_before = self.parts if self.manifest and self.manifest.schema.has_tables else {}
        firsts = tuple(sorted(set(parts) - set(named_before))) if schema.has_tables else ()
        metadata = self.manifest.metadata if self.manifest else None
        if table is not None:
            metadata = write_table(self.storage, table, self.next_version)
        manifest = Manifest(self.next_version, schema, records, complete, ingest, retired, firsts, metadata)
        if schema.has_tables:  # Format 1 has no roster, and only a repair commits in it.
            manifest = replace(manifest, roster=roster or self._next_roster(manifest, parts, added, removed))
        for part in filter(_is_amended, added):
            self._drop_unused_arrays(part)
        # After a kill, `mend` would not know that these have changed.
        self.describe(
            part for part in changed if not _is_amended(part) and _is_amended(self.parts[part.path])
        )
        commit(self.storage, manifest)
        self.parts = parts
        # Last, because sweeping trusts `parts` whenever `manifest` is the stored one.
        self._segments = segments
        self.manifest = manifest
        self.describe(changed)

    def amend(self, parts: Sequence[PartIndex], schema: Schema | None = None, **ingest: Any) -> None:
        """Commit parts that replace those with their paths, and change nothing else but what is given."""
        old = self.manifest
        assert old is not None
        self.commit(
            schema or old.schema, parts, [part.path for part in parts], old.complete, {**old.ingest, **ingest}
        )

    def restore(self, found: Iterable[Damage]) -> list[Damage]:
        """Write the files whose content is known again. Returns the other damage."""
        left = []
        for damage in found:
            if damage.content is None:
                left.append(damage)
            elif not self.read_only:
                self.storage.replace(damage.key, damage.content)
        return left

    def describe(self, parts: Iterable[PartIndex]) -> None:
        """Bring each part's zarr.json up to date."""
        for part in parts:
            ensure(self.storage, f"{part.path}/zarr.json", part_metadata(part))

    def mend(self) -> None:
        """Write what a commit that was cut short still owed to other Zarr readers."""
        if self.manifest:
            mend_root(self.storage, self.manifest)
            self.describe(filter(_is_amended, self.parts.values()))

    def sweep(self) -> None:
        """Delete what no version lists. Only names that a writer makes are touched."""
        storage = self.storage
        version = self.next_version - 1
        kept = {*self.parts, *self._dropped, *(self.manifest.retired if self.manifest else ())}
        for name in storage.list("parts"):
            if PART_NAME.fullmatch(name) and f"parts/{name}" not in kept:
                storage.delete(f"parts/{name}")
        folders = ("", *FOLDERS, "metadata", f"versions/{version}", COLLECTED, *self.parts)
        # In a bucket each listing is a round trip.
        listings = side_by_side(storage.list, folders, storage.concurrency)
        for folder, names in zip(folders, listings, strict=True):
            for name in names:
                # Segments, tables and later arrays carry the version that they were written for.
                match = _FOR_VERSION.fullmatch(name) if folder not in ("", "parts") else None
                if DRAFT.fullmatch(name) or (match and int(match[1]) > version):
                    storage.delete(f"{folder}/{name}".lstrip("/"))

    def discard(self) -> None:
        """Remove a store that has no part, leaving its folder empty."""
        assert not self.parts
        for key in (*FOLDERS, "zarr.json"):
            self.storage.delete(key)
        self.manifest = None

    def _rebuild(self, damaged: Sequence[SegmentRecord], repair: Repair) -> None:
        """Rebuild damaged segments, under their old names if possible, since earlier versions may list them too."""
        manifest = self.manifest
        assert manifest is not None
        rebuilt = rebuild(self.storage, manifest, damaged, self.parts, repair)
        self._dropped = rebuilt.dropped
        self._lost = rebuilt.remains
        self.parts |= {part.path: part for part in rebuilt.parts}
        keys = ", ".join(segment.key for segment in damaged)
        if len(damaged) == 1 and restore_segment(self.storage, damaged[0], rebuilt.parts):
            self._segments.insert(manifest.segments.index(damaged[0]), (damaged[0], rebuilt.parts))
            repair.mended.append(f"Rebuilt {keys}.")
            return
        self.sweep()  # Or what a killed writer made for the next version would pass for committed.
        mend_root(self.storage, manifest)
        paths = [*(part.path for part in rebuilt.parts), *rebuilt.dropped]
        self.commit(manifest.schema, rebuilt.parts, paths, manifest.complete, manifest.ingest)
        self._lost = []
        repair.mended.append(f"Rebuilt the index as version {manifest.version + 1}.")

    def _next_roster(
        self,
        new: Manifest,
        parts: Mapping[str, PartIndex],
        added: Sequence[PartIndex],
        removed: Sequence[str],
    ) -> Roster:
        old = self.manifest or replace(new, roster=Roster())
        if old.roster and old.schema.joined == new.schema.joined:
            # The many commits of a long command need not go through all series. New ones are numbered by position.
            only_amends = old.complete and parts.keys() == self.parts.keys() and not self._lost
            only_appends = (
                not new.complete and not removed and all(each.order > self._numbered_to for each in added)
            )
            if only_amends or (only_appends and not brings_back(old.roster, added, new.schema.joined)):
                return old.roster
        before = sorted([*self.parts.values(), *self._lost], key=lambda part: part.order)
        after = sorted(parts.values(), key=lambda part: part.order)
        self._numbered_to = after[-1].order if after else ()
        try:
            return next_roster(self.storage, old, before, new, after)
        except DamagedFileError:
            if not self._lost:
                raise
            # A damaged table of metadata must not stop the repair that has to come before it can be replaced.
            return next_roster(self.storage, replace(old, metadata=None), before, new, after)

    def _check_before_commit(self, schema: Schema, added: Sequence[PartIndex]) -> None:
        """Against writers that do not heed the lock, and workers that see another folder at the same path."""
        url = printable(self.storage.url)
        if _stored_version(self.storage) != self.next_version - 1:
            raise ShardwinError(f"Another process has written to {url}. Run again.")
        listed = [self.parts[part.path] for part in added if part.path in self.parts]
        old = {array.path for part in listed for array in part.arrays.values()}
        new = [(part, field) for part in added for field in part.arrays if part.arrays[field].path not in old]
        if absent := absent_arrays(self.storage, schema, new):
            raise ShardwinError(
                f"{absent[0]} was written, but is not in {url}, and so is not committed. Make sure that the "
                "store has no other writer and that all Dask workers see it at this path, and run again."
            )

    def _drop_unused_arrays(self, part: PartIndex) -> None:
        """Delete the arrays that no version has listed: labels with stand-in ids, and the work of a task that ran
        twice.
        """
        path = part.path
        used = {array.path for array in part.arrays.values()}
        for name in self.storage.list(path):
            is_new = written_for(name) == self.next_version or (
                path not in self.parts and name.startswith("labels")
            )
            if is_new and f"{path}/{name}" not in used:
                self.storage.delete(f"{path}/{name}")

    def _next_segments(
        self, fresh: list[PartIndex], gone: set[str], complete: bool
    ) -> list[tuple[SegmentRecord, list[PartIndex]]]:
        """Segments merge as the digits of a binary counter carry, so n parts cost n log n in all."""
        segments = []
        for record, parts in self._segments:
            if gone and any(part.path in gone for part in parts):
                fresh += [part for part in parts if part.path not in gone]
            else:
                segments.append((record, parts))
        merge_all = complete and len(segments) + bool(fresh) > _FEW_SEGMENTS
        while segments and (merge_all or len(segments[-1][1]) <= len(fresh)):
            fresh = segments.pop()[1] + fresh
        if fresh:
            segments.append((write_segment(self.storage, fresh, self.next_version), fresh))
        return segments


@contextmanager
def open_writer(
    storage: Storage, *, read_only: bool = False, repair: Repair | None = None, wait: bool = False
) -> Iterator[StoreWriter]:
    """Lock a store, and yield its writer.

    `repair` mends a damaged manifest and index first. `read_only` locks, clears and mends nothing.
    """
    try:
        if read_only:
            yield StoreWriter(storage, True, None)
            return
        refuse_other_folder(storage)  # Before the lock is put there.
        with ExitStack() as stack:
            stack.enter_context(writer_lock(storage, wait))
            writer = StoreWriter(storage, False, repair)
            writer.sweep()
            if repair and writer.manifest:
                found = audit_root(storage, writer.manifest)
                writer.restore(found)
                repair.mended += [f"Restored {damage.key}." for damage in found]
            writer.mend()
            stack.callback(_sweep_after, writer)
            yield writer
    except OSError as error:
        remedy = _REMEDIES.get(error.errno or 0, "Check the path and the storage")
        raise ShardwinError(
            f"Cannot write to {printable(storage.url)}: {error.strerror or error}. {remedy}, and run the same "
            "command again. What was committed is safe."
        ) from error


def _sweep_after(writer: StoreWriter) -> None:
    """Delete what the writer left unlisted. After an error in a commit, only the store knows whether it took place."""
    with suppress(OSError, ShardwinError), best_effort() if sys.exception() else nullcontext():
        if _stored_version(writer.storage) == writer.next_version - 1:
            writer.sweep()
        else:
            mend_root(writer.storage, read_manifest(writer.storage))


def _stored_version(storage: Storage) -> int:
    try:
        return read_manifest(storage).version
    except NoStoreError:
        return 0
