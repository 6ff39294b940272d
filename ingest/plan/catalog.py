"""What a store knows of its sources, and so what is left to do."""

import dataclasses
import itertools
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from shardwin.errors import ShardwinError, listing, printable
from shardwin.ingest.discover import SourceFile, describe
from shardwin.ingest.labels.labelers import labels_digest
from shardwin.ingest.options import Options
from shardwin.ingest.plan.moves import Matches
from shardwin.ingest.plan.records import Contents, Record, has_grown, is_lost
from shardwin.ingest.sources.urls import as_path
from shardwin.io.storage import Storage
from shardwin.store.index import PartIndex
from shardwin.store.series import natural_rank
from shardwin.store.write.writer import StoreWriter

ALONE_FROM_BYTES = 2**24
PART_BYTES = 2**26
PART_FILES = 1000


@dataclass(frozen=True)
class PlannedPart:
    """The sources to read for one part. If it `replaces` a part, either all of them get in or none.

    With `confirms`, they must give the very rows of that part, which then stays unless it is `damaged`.
    """

    order: tuple[int, ...]
    sources: tuple[SourceFile, ...]
    replaces: str | None = None
    confirms: bool = False
    damaged: bool = False


@dataclass(frozen=True)
class NamedFiles:
    """A command's files in natural order, without `matches.copies`. `root` is what new names count from."""

    sources: list[SourceFile]
    root: str
    matches: Matches


@dataclass
class KnownSources:
    """The sources of a command that the store has already, by name. `changed` says how some of them differ now.

    The records of the `unconfirmed` were lost. The `unsure` are large, and equal as far as samples show.
    """

    stored: dict[str, SourceFile] = field(default_factory=dict)
    changed: dict[str, str] = field(default_factory=dict)
    unconfirmed: list[str] = field(default_factory=list)
    unsure: list[str] = field(default_factory=list)

    @property
    def warnings(self) -> list[str]:
        paths = listing((self.stored[name].path for name in self.unsure), 4)
        message = (
            f"Only samples show that the store has {paths} already: it is large, and has a new path and a new "
            "modification time. If it may have changed, pass --replace."
        )
        return [message] if self.unsure else []


class Catalog:
    """The sources of a store. Those with one of the `relabelled` meanings fit any settings for labels."""

    def __init__(self, parts: Iterable[PartIndex], relabelled: Collection[int] = ()) -> None:
        self._relabelled = relabelled
        self.parts = list(parts)
        self.records = {record["name"]: record for part in self.parts for record in part.sources}
        self._contents = Contents()

    def name_files(self, files: Sequence[str], root: str, options: Options, replace: bool) -> NamedFiles:
        """A file that is in the store keeps its name, also if it has moved."""
        relative_to = cache(_relative)
        rank_of = cache(natural_rank)
        files = sorted(files, key=lambda file: rank_of(relative_to(file, root)))
        found = [describe(file, "", (), options) for file in files]
        pairs = list(zip(files, found, strict=True))
        outside = {
            source.path for file, source in pairs if relative_to(file, root).startswith(os.pardir + os.sep)
        }
        matches = Matches(self.records.values(), found, outside, self._contents, options, replace)
        root = _root_now(root, pairs, matches, len(self.records))
        taken = set(self.records)
        paths = {record["path"] for record in self.records.values()}
        sources = []
        for file, source in pairs:
            if source.path not in matches.copies:
                relative = relative_to(file, root)
                record = matches.records.get(source.path)
                if record:
                    name = record["name"]
                elif source.path in paths:  # The source that had this path has been renamed.
                    name = _numbered_name(relative, taken)
                else:
                    name = _free_name(relative, as_path(file), taken)
                taken.add(name)
                sources.append(dataclasses.replace(source, name=name, rank=rank_of(relative)))
        return NamedFiles(sorted(sources, key=lambda source: source.rank), root, matches)

    def compare(self, sources: Iterable[SourceFile], options: Options, replace: bool) -> KnownSources:
        result = KnownSources()
        for source in sources:
            record = self.records.get(source.name)
            if record is None:
                continue
            result.stored[source.name] = source
            if is_lost(record):
                result.unconfirmed.append(source.name)
            elif record["meaning"] not in (options.meaning, *self._relabelled) and not replace:
                raise ShardwinError(
                    f"{printable(source.path)} is in the store with other settings for its columns or labels. "
                    "Leave those flags out to use the store's, name only new sources, or ingest into a new "
                    "store. `shardwin relabel` adds labels."
                )
            elif change := self.change_of(source, options):
                result.changed[source.name] = change
            elif self._contents.same(source, record) is None:
                if replace:
                    result.changed[source.name] = "it may have changed since it was ingested."
                else:
                    result.unsure.append(source.name)
        return result

    def change_of(self, source: SourceFile, options: Options) -> str | None:
        """Say how a source that the store has would give other rows now, or return None."""
        record = self.records[source.name]
        if record["meaning"] not in (options.meaning, *self._relabelled):
            return "it was ingested with other settings for its columns or labels."
        if self._contents.same(source, record) is False:
            if source.path == record["path"]:
                return "it has changed since it was ingested."
            return f"it has changed since it was ingested as {record['path']}."
        if record["meaning"] == options.meaning and labels_digest(source, options) != record["labels"]:
            return "its labels have changed since it was ingested."
        return None

    def advice_on_change(self, source: SourceFile) -> str:
        """Say what to do about a source that has changed. --replace drops the stored rows, so it may be wrong."""
        record = self.records[source.name]
        if self._contents.same(source, record) is not False or has_grown(source, record):
            return "Pass --replace to ingest it again."
        return (
            "If it holds further rows, as a file does that is written anew each day, give it another name. If it "
            "corrects the earlier rows, --replace drops those from the store and puts it in their place."
        )

    def among(self, sources: Iterable[SourceFile], records: Iterable[Record]) -> Iterator[SourceFile]:
        """The new ones of `sources` that have the file name and the contents of one of these records."""
        by_name: dict[str, list[Record]] = defaultdict(list)
        for record in records:
            by_name[os.path.basename(record["name"])].append(record)
        for source in (source for source in sources if source.name not in self.records):
            for record in by_name.get(os.path.basename(source.name), ()):
                if self.looks_like(source, record) or (is_lost(record) and source.name == record["name"]):
                    yield source

    def looks_like(self, source: SourceFile, record: Record) -> bool:
        """Whether a file has the record's size and digest. The digest of a large file is made of samples."""
        return bool(source.size == record["size"] and self._contents.digest(source) == record["digest"])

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


def _relative(file: str, root: str) -> str:
    return os.path.relpath(as_path(file), root)


def _root_now(root: str, files: Sequence[tuple[str, SourceFile]], matches: Matches, known: int) -> str:
    """Return the folder that names count from.

    In a moved folder, or a copy with all `known` sources, new files are named as they would be in the first.
    """
    named = [
        (as_path(file), record) for file, source in files if (record := matches.records.get(source.path))
    ]
    roots = {
        path.removesuffix(record["name"]) for path, record in named if path.endswith(f"/{record['name']}")
    }
    if len(roots) != 1:
        return root
    gone = not os.path.exists(root) and matches.is_gone(named[0][1]["path"])
    return os.path.normpath(roots.pop()) if gone or len(named) == known else root


def _numbered_name(relative: str, taken: set[str]) -> str:
    """Return a name for a file at a path that has held other sources: "today.csv", then "today~2.csv"."""
    stem, suffix = os.path.splitext(relative.replace(os.pardir + os.sep, ""))
    names = itertools.chain([stem + suffix], (f"{stem}~{number}{suffix}" for number in itertools.count(2)))
    return next(name for name in names if name not in taken)


def _free_name(relative: str, path: str, taken: set[str]) -> str:
    """The path from the store's first sources, or as much more of it as makes it unique."""
    pieces = path.split(os.sep)
    shortest = len([piece for piece in relative.split(os.sep) if piece != os.pardir])
    for count in range(shortest, len(pieces) + 1):
        if (name := "/".join(pieces[-count:])) not in taken:
            return name
    return _numbered_name(relative, taken)


def source_places(storage: Storage, part: PartIndex) -> list[str]:
    """Return where the store expects each of the part's sources."""
    return [link.place(storage) for link in part.links] or [record["path"] for record in part.sources]


def find_again(store: StoreWriter, catalog: Catalog, sources: Iterable[SourceFile], root: str) -> int:
    """Commit the new paths of the sources that are unchanged, and return their number.

    Samples are enough to tell, since every read is checked.
    """
    by_name = {source.name: source for source in sources}
    parts = []
    found = 0
    for part in catalog.parts:
        links = list(part.links)
        records = list(part.sources)
        for place, link in enumerate(part.links):
            record = records[place]
            source = by_name.get(record["name"])
            if source is None:
                continue
            is_copy = source.path != record["path"] and source.modified != record["modified"]
            if (is_copy or source.path != link.place(store.storage)) and catalog.looks_like(source, record):
                links[place] = link.placed(source.path, store.storage)
                records[place] = {**record, "path": str(source.path), "modified": source.modified}
                found += links[place] != link
        if tuple(links) != part.links:
            parts.append(replace(part.with_links(links), sources=records))
    if not parts or store.read_only:
        return 0
    store.amend(parts, root=root)
    return found
