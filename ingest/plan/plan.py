"""What a command asks of a store, given what the store already holds."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardwin.errors import ShardwinError
from shardwin.ingest.discover.files import PathLike, SourceFile, describe
from shardwin.ingest.discover.search import find_files
from shardwin.ingest.labels.classes import Numbering
from shardwin.ingest.labels.ranges import with_ranges
from shardwin.ingest.options import Options, flag
from shardwin.ingest.plan.catalog import Catalog, PlannedPart
from shardwin.ingest.report import IngestReport, Messages
from shardwin.ingest.verification import damaged_parts
from shardwin.store.index import PartIndex
from shardwin.store.schema import DEFAULT_LABELS, Schema
from shardwin.store.write.writer import StoreWriter
from shardwin.tasks.runner import Runner


@dataclass(frozen=True)
class IngestPlan:
    """The parts to write. `command` numbers the command, however many attempts it takes; its parts sort together.

    `completes`: once `parts` are written, no earlier command has sources left to add.
    """

    parts: Sequence[PlannedPart]
    numbering: Numbering
    command: int
    root: str
    settings: Mapping[str, Any]
    completes: bool

    @property
    def sources(self) -> list[SourceFile]:
        return [source for planned in self.parts for source in planned.sources]

    @property
    def sizes(self) -> list[int]:
        return [sum(source.size for source in planned.sources) for planned in self.parts]

    @property
    def appends(self) -> bool:
        return any(planned.replaces is None for planned in self.parts)

    def state(self, complete: bool) -> dict[str, Any]:
        """What `Manifest.ingest` keeps for the next command."""
        state = {"batch": self.command, "root": self.root, "settings": self.settings}
        unfinished = {"settled": self.numbering.settled, "ranked": self.numbering.was_ranked}
        return state if complete else state | unfinished


@dataclass(frozen=True)
class IngestRequest:
    sources: PathLike | Iterable[PathLike]
    options: Options
    replace: bool
    repair: bool


def stored_settings(store: StoreWriter) -> Mapping[str, Any]:
    return dict(store.manifest.ingest.get("settings", {})) if store.manifest and store.parts else {}


def make_plan(
    request: IngestRequest, store: StoreWriter, runner: Runner, report: IngestReport, messages: Messages
) -> IngestPlan:
    """Puts the sources that need no work, or must get none, in `report`."""
    options = request.options
    manifest = store.manifest if store.parts else None
    state = manifest.ingest if manifest else {}
    if manifest:
        _check_settings(manifest.schema, stored_settings(store), options)
    files, root = find_files(request.sources, store.storage.url, options, messages)
    catalog = Catalog(store.parts.values())
    root = state.get("root", root)
    sources = catalog.name_files(files, root, options)
    named = {source.name for source in sources}
    if request.replace or request.repair:
        # A part is written again from all its sources, also those that this command does not name.
        others = [record for name, record in catalog.records.items() if name not in named]
        sources += [describe(record["path"], record["name"], (), options) for record in others]
    if options.label_ranges:
        sources = with_ranges(sources, options, len(catalog.records), messages)
    found = catalog.compare(sources[: len(named)], options, request.replace)
    again = _holding(store, found.changed) if request.replace else {}
    if request.repair and store.manifest:
        suspects = [part for path, part in _holding(store, found.stored).items() if path not in again]
        damaged = damaged_parts(runner, store.storage, store.manifest.schema, suspects, not messages.quiet)
        again |= {part.path: part for part, _ in damaged}
    by_name = {source.name: source for source in sources}
    redo = [part for part in again.values() if _can_redo(part, by_name, catalog, request, report)]
    redone = {record["name"] for part in redo for record in part.sources}
    for name, source in found.stored.items():
        if name in found.changed and name not in redone:
            report.failed.setdefault(source.path, f"{found.changed[name]} Pass --replace to ingest it again.")
        elif name not in redone and source.path not in report.failed:
            report.skipped.append(source.path)
    resumes = manifest is not None and not manifest.complete
    command = state.get("batch", 0) + (manifest is not None and not resumes)
    completes = not resumes or catalog.added_by(command) <= named
    if not completes:
        messages.note("An earlier ingest is unfinished. The store stays incomplete until that is run again.")
    parts = [PlannedPart(old.order, tuple(by_name[r["name"]] for r in old.sources), old.path) for old in redo]
    parts += catalog.new_parts(sources[: len(named)], command)
    numbering = _numbering(manifest.schema if manifest else None, state).with_given(options.classes)
    return IngestPlan(parts, numbering, command, root, options.remembered(), completes)


def _holding(store: StoreWriter, names: Mapping[str, Any]) -> dict[str, PartIndex]:
    return {path: p for path, p in store.parts.items() if any(r["name"] in names for r in p.sources)}


def _can_redo(
    part: PartIndex,
    sources: Mapping[str, SourceFile],
    catalog: Catalog,
    request: IngestRequest,
    report: IngestReport,
) -> bool:
    """A repair must not quietly take in other rows than the part had."""
    own = [sources[record["name"]] for record in part.sources]
    changed = {} if request.replace else catalog.compare(own, request.options, False).changed
    for name, how in changed.items():
        report.failed[sources[name].path] = (
            f"its part is damaged, and {how} Pass --replace to take it as it is."
        )
    return not changed


def _numbering(schema: Schema | None, state: Mapping[str, Any]) -> Numbering:
    for labels in schema.label_sets if schema else ():
        if labels.name == DEFAULT_LABELS:
            settled = state.get("settled", len(labels.classes))
            return Numbering(labels.classes, settled, False, state.get("ranked", labels.ranked))
    return Numbering()


def _check_settings(schema: Schema, settings: Mapping[str, Any], options: Options) -> None:
    for name in ("dtype", "chunk_rows", "codec"):
        if getattr(options, name) not in (None, "auto", getattr(schema, name)):
            raise ShardwinError(
                f"The store has {flag(name)} {getattr(schema, name)}, not {getattr(options, name)}. "
                "Leave the setting out, or ingest into a new store."
            )
    if options.has_labels and all(labels.name != DEFAULT_LABELS for labels in schema.label_sets):
        raise ShardwinError("The store was made without labels. Add them with `shardwin relabel`.")
    if not options.has_labels and Options().inheriting(settings).has_labels:
        raise ShardwinError(
            "The store has labels, but this command none. Pass --label, --labels-from or --label-ranges."
        )
