"""What a command asks of a store, given what the store already holds."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardwin.errors import ShardwinError
from shardwin.ingest.catalog import Catalog, Sorted, pack_again
from shardwin.ingest.classes import Numbering
from shardwin.ingest.discovery import PathLike, Source, describe, find_files
from shardwin.ingest.options import Options, flag
from shardwin.ingest.ranges import with_ranges
from shardwin.ingest.report import IngestReport, Voice
from shardwin.ingest.tasks import Pack
from shardwin.ingest.verification import damaged_parts
from shardwin.store.index import PartIndex
from shardwin.store.schema import DEFAULT_LABELS, Schema
from shardwin.store.write.writer import StoreWriter, part_path
from shardwin.tasks.runner import Runner


@dataclass(frozen=True)
class Agenda:
    """A *batch* is the sources of one command, however many attempts it takes; its parts sort together.

    `completes`: once `packs` are written, no earlier command has sources left to add.
    """

    packs: Sequence[Pack]
    numbering: Numbering
    batch: int
    root: str
    settings: Mapping[str, Any]
    completes: bool

    @property
    def sources(self) -> list[Source]:
        return [source for pack in self.packs for source in pack.sources]

    @property
    def appends(self) -> bool:
        return any(pack.replaces is None for pack in self.packs)

    def state(self, complete: bool) -> dict[str, Any]:
        """What `Manifest.ingest` keeps for the next command."""
        state = {"batch": self.batch, "root": self.root, "settings": self.settings}
        unfinished = {"settled": self.numbering.settled, "ranked": self.numbering.was_ranked}
        return state if complete else state | unfinished


@dataclass(frozen=True)
class Request:
    sources: PathLike | Iterable[PathLike]
    options: Options
    replace: bool
    repair: bool


def stored_settings(store: StoreWriter) -> Mapping[str, Any]:
    return dict(store.manifest.ingest.get("settings", {})) if store.manifest and store.parts else {}


def draw_up(
    request: Request, store: StoreWriter, runner: Runner, report: IngestReport, voice: Voice
) -> Agenda:
    """Puts the sources that need no work, or must get none, in `report`."""
    options, manifest = request.options, store.manifest if store.parts else None
    state, notes = manifest.ingest if manifest else {}, list[str]()
    if manifest:
        _check_settings(manifest.schema, stored_settings(store), options)
    files, root = find_files(request.sources, store.storage.url, options, notes)
    catalog, root = Catalog(store.parts.values()), state.get("root", root)
    sources = catalog.name_files(files, root, options)
    named = {source.name for source in sources}
    # A part is written again from all its sources, also those that this command does not name.
    others = (
        [r for r in catalog.records.values() if r["name"] not in named]
        if request.replace or request.repair
        else []
    )
    sources += [describe(record["path"], record["name"], (), options) for record in others]
    if options.label_ranges:
        sources = with_ranges(sources, options, len(catalog.records), notes)
    voice.note(notes)
    found = catalog.sort(sources[: len(named)], options, request.replace)
    again = _parts_to_redo(request, found, store, runner, voice)
    by_name = {source.name: source for source in sources}
    again = [part for part in again if _can_redo(part, by_name, catalog, request, report)]
    redone = {record["name"] for part in again for record in part.sources}
    for name, source in found.stored.items():
        if name in found.changed and name not in redone:
            report.failed.setdefault(source.path, f"{found.changed[name]} Pass --replace to ingest it again.")
        elif name not in redone and source.path not in report.failed:
            report.skipped.append(source.path)
    resumes = manifest is not None and not manifest.complete
    batch = state.get("batch", 0) + (manifest is not None and not resumes)
    begun = {r["name"] for part in catalog.parts if part.order[0] == batch for r in part.sources}
    completes = not resumes or begun <= named
    if not completes:
        voice.note(["An earlier ingest is unfinished. The store stays incomplete until that is run again."])
    packs = [*(pack_again(part, by_name) for part in again), *catalog.packs(sources[: len(named)], batch)]
    numbering = _numbering(manifest.schema if manifest else None, state).with_given(options.classes)
    return Agenda(packs, numbering, batch, root, options.remembered(), completes)


def _parts_to_redo(
    request: Request, found: Sorted, store: StoreWriter, runner: Runner, voice: Voice
) -> list[PartIndex]:
    def holding(names: Mapping[str, Any]) -> dict[str, PartIndex]:
        return {path: p for path, p in store.parts.items() if any(r["name"] in names for r in p.sources)}

    again = holding(found.changed) if request.replace else {}
    if request.repair and store.manifest:
        suspects = [part for path, part in holding(found.stored).items() if path not in again]
        damaged = damaged_parts(runner, store.storage, store.manifest.schema, suspects, not voice.quiet)
        again |= {part_path(part): part for part, _ in damaged}
    return list(again.values())


def _can_redo(
    part: PartIndex, sources: Mapping[str, Source], catalog: Catalog, request: Request, report: IngestReport
) -> bool:
    """A repair must not quietly take in other rows than the part had."""
    own = [sources[record["name"]] for record in part.sources]
    changed = {} if request.replace else catalog.sort(own, request.options, False).changed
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
