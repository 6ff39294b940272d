"""What a store knows of its sources, and so what is left to do."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardwin.errors import ShardwinError, printable
from shardwin.ingest.discover.files import (
    WHOLE_DIGEST_BYTES,
    SourceFile,
    describe,
    digest_of,
    exists,
    natural_rank,
)
from shardwin.ingest.labels.labelers import labels_digest
from shardwin.ingest.options import Options
from shardwin.ingest.sources.urls import as_path, locate
from shardwin.store.index import PartIndex

ALONE_FROM_BYTES = 2**24
PART_BYTES = 2**26
PART_FILES = 1000

Record = Mapping[str, Any]
"""One source, as `PartIndex.sources` keeps it."""


@dataclass(frozen=True)
class PlannedPart:
    """The sources of one part. If it `replaces` a part, either all of them get in or none."""

    order: tuple[int, ...]
    sources: tuple[SourceFile, ...]
    replaces: str | None = None


@dataclass
class KnownSources:
    """Those of a command's sources that the store has, by name. `changed` says how some differ now."""

    stored: dict[str, SourceFile] = field(default_factory=dict)
    changed: dict[str, str] = field(default_factory=dict)


class Catalog:
    def __init__(self, parts: Iterable[PartIndex]) -> None:
        self.parts = list(parts)
        self.records = {record["name"]: record for part in self.parts for record in part.sources}
        self._by_path = {record["path"]: record for record in self.records.values()}
        self._by_name_and_size: dict[tuple[str, int], list[Record]] = defaultdict(list)
        for record in self.records.values():
            self._by_name_and_size[os.path.basename(record["path"]), record["size"]].append(record)

    def name_files(self, files: Sequence[str], root: str, options: Options) -> list[SourceFile]:
        """In natural order. A file that is in the store keeps its name, also if it has moved."""
        taken = set(self.records)
        claimed = set[str]()
        sources = []
        ranked = sorted(
            (natural_rank(name := os.path.relpath(as_path(file), root)), name, file) for file in files
        )
        for rank, relative, file in ranked:
            source = describe(file, relative, rank, options)
            record = self._by_path.get(source.path) or self._moved(source, claimed, options)
            name = record["name"] if record else _free_name(relative, as_path(file), taken)
            claimed.add(name)
            taken.add(name)
            sources.append(dataclasses.replace(source, name=name))
        return sources

    def compare(self, sources: Iterable[SourceFile], options: Options, replace: bool) -> KnownSources:
        result = KnownSources()
        for source in sources:
            record = self.records.get(source.name)
            if record is None:
                continue
            result.stored[source.name] = source
            if record["meaning"] != options.meaning and not replace:
                raise ShardwinError(
                    f"{printable(source.path)} is in the store with other settings for its columns or "
                    "labels. Use the earlier ones or a new store, or add labels with `shardwin relabel`."
                )
            if has_changed(source, record) or record["meaning"] != options.meaning:
                result.changed[source.name] = "it has changed since it was ingested."
            elif labels_digest(source, options) != record["labels"]:
                result.changed[source.name] = "its labels have changed since it was ingested."
        return result

    def added_by(self, command: int) -> set[str]:
        return {record["name"] for part in self.parts if part.order[0] == command for record in part.sources}

    def new_parts(self, sources: Sequence[SourceFile], command: int) -> Iterator[PlannedPart]:
        """The new ones of `sources`, in the parts that an unbroken run of `command` would make."""
        begun = self.added_by(command)
        planned: list[SourceFile] = []
        size = 0
        for source in sources:
            if source.name in self.records and source.name not in begun:
                continue
            alone = source.size >= ALONE_FROM_BYTES
            if planned and (
                alone or source.name in begun or size + source.size > PART_BYTES or len(planned) == PART_FILES
            ):
                yield PlannedPart((command, *planned[0].rank), tuple(planned))
                planned = []
                size = 0
            if source.name not in begun:
                planned.append(source)
                # A large source fills its part, so that the next one begins another.
                size += PART_BYTES + 1 if alone else source.size
        if planned:
            yield PlannedPart((command, *planned[0].rank), tuple(planned))

    def _moved(self, source: SourceFile, claimed: set[str], options: Options) -> Record | None:
        alike = self._by_name_and_size.get((os.path.basename(source.path), source.size), [])
        gone = [
            r
            for r in alike
            if r["name"] not in claimed and not exists(locate(r["path"], options.storage_options))
        ]
        digest = _digest(source) if gone else None
        return next((record for record in gone if record["digest"] == digest), None)


def has_changed(source: SourceFile, record: Record) -> bool:
    """A large file is not read whole to find out: one that was touched in its place counts as changed."""
    if (source.size, source.modified) == (record["size"], record["modified"]):
        return False
    unsure = source.size > WHOLE_DIGEST_BYTES and source.path == record["path"]
    return bool(unsure or source.size != record["size"] or _digest(source) != record["digest"])


def _digest(source: SourceFile) -> int | None:
    try:
        return digest_of(source.path)
    except OSError:
        return None


def _free_name(relative: str, path: str, taken: set[str]) -> str:
    """The path from the store's first sources, or as much more of it as makes it unique."""
    pieces = path.split(os.sep)
    shortest = len([piece for piece in relative.split(os.sep) if piece != os.pardir])
    for count in range(shortest, len(pieces) + 1):
        if (name := "/".join(pieces[-count:])) not in taken:
            return name
    raise ShardwinError(f"The store has another source called {printable(path)}. Rename this one.")
