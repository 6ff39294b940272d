"""A store in the hands of its one writer: new versions, and clearing away what a dead writer left."""

import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

from shardwin.errors import DamagedStoreError, ShardwinError, listing, printable
from shardwin.storage.cancellable import best_effort, side_by_side
from shardwin.storage.lock import writer_lock
from shardwin.storage.protocol import Storage
from shardwin.store.index import PartIndex
from shardwin.store.manifest import (
    Manifest,
    NoStoreError,
    SegmentRecord,
    read_manifest,
    read_segment,
    recover,
)
from shardwin.store.metadata import FOLDERS
from shardwin.store.schema import Schema
from shardwin.store.write.commit import commit, ensure, mend_root, write_segment
from shardwin.store.write.part_writer import part_metadata

_FEW_SEGMENTS = 3
_PART = re.compile(r"[0-9a-f]{16}")
_DRAFT = re.compile(r"zarr\.json\.[0-9a-f]{32}\.partial")
_FOR_VERSION = re.compile(r"(?:labels-)?(\d+)(?:-[0-9a-f]+)?")


def _is_relabeled(part: PartIndex) -> bool:
    return any("/labels-" in array.path for array in part.arrays.values())


class StoreWriter:
    """`manifest` is None until there is a store. `parts` are the current ones, by path."""

    def __init__(self, storage: Storage, manifest: Manifest | None) -> None:
        self.storage = storage
        self.manifest = manifest
        self._segments: list[tuple[SegmentRecord, list[PartIndex]]] = []
        if manifest:
            self._segments = [(s, read_segment(storage, s, manifest.schema)) for s in manifest.segments]
        self.parts = {part.path: part for _, parts in self._segments for part in parts}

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
    ) -> None:
        """A part that is both removed and added has new label arrays."""
        if self.manifest and read_manifest(self.storage).version != self.manifest.version:
            raise ShardwinError(f"Another process has written to {printable(self.storage.url)}. Run again.")
        gone = set(removed)
        new = {part.path: part for part in added}
        segments = self._next_segments(list(added), gone, complete)
        retired = (*(self.manifest.retired if self.manifest else ()), *sorted(gone - set(new)))
        records = tuple(record for record, _ in segments)
        manifest = Manifest(self.next_version, schema, records, complete, ingest, retired)
        for part in filter(_is_relabeled, added):
            self._drop_unused_labels(part)
        commit(self.storage, manifest)
        for path in gone:
            del self.parts[path]
        self.parts |= new
        # Last, because sweeping trusts `parts` whenever `manifest` is the stored one.
        self._segments = segments
        self.manifest = manifest
        self._mend_parts(added)

    def mend(self) -> None:
        """Write what a commit that was cut short still owed to other Zarr readers."""
        if self.manifest:
            mend_root(self.storage, self.manifest)
            self._mend_parts(self.parts.values())

    def sweep(self) -> None:
        """Delete what no version lists. Only names that a writer makes are touched."""
        storage = self.storage
        version = self.next_version - 1
        kept = {*self.parts, *(self.manifest.retired if self.manifest else ())}
        for name in storage.list("parts"):
            if _PART.fullmatch(name) and f"parts/{name}" not in kept:
                storage.delete(f"parts/{name}")
        folders = ("", *FOLDERS, f"versions/{version}", *self.parts)
        # In a bucket each listing is a round trip.
        listings = side_by_side(storage.list, folders, storage.concurrency)
        for folder, names in zip(folders, listings, strict=True):
            for name in names:
                # Segments and later label arrays carry the version that they were written for.
                match = _FOR_VERSION.fullmatch(name) if folder not in ("", "parts") else None
                if _DRAFT.fullmatch(name) or (match and int(match[1]) > version):
                    storage.delete(f"{folder}/{name}".lstrip("/"))

    def discard(self) -> None:
        """Remove a store that has no part, leaving its folder empty."""
        assert not self.parts
        for key in (*FOLDERS, "zarr.json"):
            self.storage.delete(key)
        self.manifest = None

    def _mend_parts(self, parts: Iterable[PartIndex]) -> None:
        for part in filter(_is_relabeled, parts):
            ensure(self.storage, f"{part.path}/zarr.json", part_metadata(part))

    def _drop_unused_labels(self, part: PartIndex) -> None:
        """Those that were written with stand-in ids, and that no version has listed."""
        path = part.path
        used = {array.path for array in part.arrays.values()}
        prefix = f"labels-{self.next_version}-" if path in self.parts else "labels"
        for name in self.storage.list(path):
            if name.startswith(prefix) and f"{path}/{name}" not in used:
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
def open_writer(storage: Storage, *, read_only: bool = False, recover: bool = False) -> Iterator[StoreWriter]:
    """`recover` puts its copy in the place of a damaged manifest. `read_only` locks and clears nothing."""
    try:
        with ExitStack() as stack:
            if not read_only:
                stack.enter_context(writer_lock(storage))
            writer = StoreWriter(storage, _current(storage, recover and not read_only))
            if not read_only:
                writer.sweep()
                writer.mend()
                stack.callback(_sweep_after, writer)
            yield writer
    except OSError as error:
        raise ShardwinError(
            f"Cannot write to {printable(storage.url)}: {error.strerror or error}. Make room or check "
            "the path, and run the same command again. What was committed is safe."
        ) from error


def _sweep_after(writer: StoreWriter) -> None:
    """After an error in a commit, only the store itself knows whether that commit took place."""
    with suppress(OSError, ShardwinError), best_effort() if sys.exception() else nullcontext():
        current = _current(writer.storage, False)
        if (current and current.version) == (writer.manifest and writer.manifest.version):
            writer.sweep()


def _current(storage: Storage, may_recover: bool) -> Manifest | None:
    try:
        return read_manifest(storage)
    except DamagedStoreError:
        if not may_recover:
            raise
        return recover(storage)
    except NoStoreError:
        others = [name for name in storage.list("") if not _DRAFT.fullmatch(name) and name != "lost+found"]
        if others:
            raise ShardwinError(
                f"{printable(storage.url)} is not a shardwin store, and holds {listing(others, 4)}. "
                "It is left alone: name a new or empty folder."
            ) from None
        return None
