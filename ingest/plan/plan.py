"""What a command asks of a store, given what the store already holds."""

import os
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

from shardwin.errors import ShardwinError, listing
from shardwin.ingest.discover import PathLike, SourceFile, describe, find_files, real_path
from shardwin.ingest.labels.classes import Numbering
from shardwin.ingest.labels.ranges import with_ranges
from shardwin.ingest.options import Options, flag
from shardwin.ingest.plan.catalog import Catalog, KnownSources, NamedFiles, PlannedPart, find_again
from shardwin.ingest.plan.moves import Matches
from shardwin.ingest.plan.records import Record, is_lost
from shardwin.ingest.plan.relabelled import gives_no_labels, require_same_way
from shardwin.ingest.plan.rewrites import Rewrites
from shardwin.ingest.report import IngestReport, Messages, counted
from shardwin.io.tasks import Runner
from shardwin.store.label_sets import label_records
from shardwin.store.schema import DEFAULT_LABELS, Schema
from shardwin.store.write.writer import StoreWriter


@dataclass(frozen=True)
class IngestPlan:
    """The parts to write. `command` numbers the command, however many attempts it takes; its parts sort together.

    `completes`: once `parts` are written, no earlier command has sources left to add. `moved` has, by name,
    the unchanged sources that lie at a new path. `unchanged` is one that needs no work, if there is any.
    `insisted` are the paths that the command itself names with --replace, which get in despite a doubt.
    """

    parts: Sequence[PlannedPart]
    numbering: Numbering
    command: int
    root: str
    settings: Mapping[str, Any]
    completes: bool
    moved: Mapping[str, SourceFile]
    unchanged: SourceFile | None
    replace: bool
    insisted: Set[str]
    warnings: Sequence[str]

    @property
    def sources(self) -> list[SourceFile]:
        return [source for planned in self.parts for source in planned.sources]

    @property
    def sizes(self) -> list[int]:
        return [sum(source.size for source in planned.sources) for planned in self.parts]

    @property
    def appends(self) -> bool:
        return any(planned.replaces is None for planned in self.parts)

    def state(self, complete: bool, earlier: Mapping[str, Any]) -> dict[str, Any]:
        """Return what `Manifest.ingest` keeps for the next command, with what other commands put there `earlier`."""
        state = {name: value for name, value in earlier.items() if name not in ("settled", "ranked")}
        state |= {"batch": self.command, "root": self.root, "settings": self.settings}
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


def with_stored_settings(options: Options, store: StoreWriter) -> Options:
    """Return the options with those of the store's settings that hold for good.

    A --dtype allows rounding, and the store's own dtype cannot change.
    """
    settings = stored_settings(store)
    is_joined = bool(store.manifest and store.parts and store.manifest.schema.joined)
    return replace(
        options.inheriting(settings),
        dtype=options.dtype or settings.get("dtype"),
        in_place=settings.get("in_place") if options.in_place is None else options.in_place,
        join_series=options.join_series or is_joined,
        metadata=options.metadata or (store.manifest.ingest.get("metadata") if store.manifest else None),
    )


def make_plan(
    request: IngestRequest, store: StoreWriter, runner: Runner, report: IngestReport, messages: Messages
) -> IngestPlan:
    """Puts the sources that need no work, or must get none, in `report`."""
    options = request.options
    manifest = store.manifest if store.parts else None
    state = manifest.ingest if manifest else {}
    if manifest:
        _check_settings(manifest.schema, stored_settings(store), options)
    if options.join_series and options.time_reset == "split":
        raise ShardwinError(
            "--time-reset split cuts series apart, and --join-series joins them. Use one of them."
        )
    files, root = find_files(request.sources, store.storage.url, options, messages)
    relabelled = label_records(manifest).get(DEFAULT_LABELS) if manifest else None
    meanings = relabelled["meanings"] if relabelled else ()
    catalog = Catalog(store.parts.values(), meanings)
    named = catalog.name_files(files, state.get("root", root), options, request.replace)
    sources = _with_the_others(named, catalog, request, messages)
    if found := find_again(store, catalog, sources.values(), named.root):
        messages.note(f"The store reads {counted(found, 'source')} from a new path from now on.")
        catalog = Catalog(store.parts.values(), meanings)
    own = [sources[source.name] for source in named.sources]
    insisted = _named_with_replace(request)
    own = _without_removed(own, state.get("removed", ()), catalog, insisted, report, messages)
    known = catalog.compare(own, options, request.replace)
    rewrites = Rewrites(store, catalog, sources, known, options, request.replace, request.repair)
    parts = rewrites.plan(runner, report, not messages.quiet)
    read = {source.name for part in parts for source in part.sources}
    _report_known(known, catalog, named.matches, read, report, messages)
    resumes = manifest is not None and not manifest.complete
    command = state.get("batch", 0) + (manifest is not None and not resumes)
    completes = not resumes or catalog.added_by(command) <= set(known.stored)
    if not completes:
        messages.note("An earlier ingest is unfinished. The store stays incomplete until that is run again.")
    parts += catalog.new_parts(own, command)
    if relabelled and parts:
        require_same_way(relabelled, options)
    classes = () if relabelled and (not parts or gives_no_labels(options)) else options.classes
    return IngestPlan(
        parts=parts,
        numbering=_numbering(manifest.schema if manifest else None, state).with_given(classes),
        command=command,
        root=named.root,
        settings=_settings(options, stored_settings(store)),
        completes=completes,
        moved=_moved(known, catalog),
        unchanged=next((known.stored[n] for n in known.stored if n not in known.changed), None),
        replace=request.replace,
        insisted=insisted,
        warnings=[*named.matches.warnings, *known.warnings],
    )


def _settings(options: Options, earlier: Mapping[str, Any]) -> dict[str, Any]:
    """--no-in-place is for one command."""
    lasting = {"dtype": options.dtype, "in_place": options.in_place or earlier.get("in_place")}
    return options.remembered() | {name: value for name, value in lasting.items() if value}


def _named_with_replace(request: IngestRequest) -> set[str]:
    named = [request.sources] if isinstance(request.sources, str | os.PathLike) else request.sources
    return {real_path(os.path.expanduser(each)) for each in named} if request.replace else set()


def _without_removed(
    sources: Sequence[SourceFile],
    removed: Sequence[Record],
    catalog: Catalog,
    insisted: Set[str],
    report: IngestReport,
    messages: Messages,
) -> list[SourceFile]:
    """Leave out what `remove` took out of the store, unless it has changed or is itself named with --replace."""
    left_out = {source.path for source in catalog.among(sources, removed)} - insisted
    if left_out:
        report.skipped += sorted(left_out)
        messages.note(
            f"Left out, since `shardwin remove` took them out of the store: {listing(sorted(left_out), 4)}. "
            "To add one again, name the file itself and pass --replace."
        )
    return [source for source in sources if source.path not in left_out]


def _with_the_others(
    named: NamedFiles, catalog: Catalog, request: IngestRequest, messages: Messages
) -> dict[str, SourceFile]:
    """Return the named sources and the store's others, by name. A damaged part is written again from all of its own."""
    options = request.options
    sources = {source.name: source for source in named.sources}
    if request.replace or request.repair or any(map(is_lost, catalog.records.values())):
        for name, record in catalog.records.items():
            if name not in sources:
                sources[name] = describe(named.matches.place_of(record), name, (), options)
    if options.label_ranges:
        return {
            s.name: s for s in with_ranges(list(sources.values()), options, len(catalog.records), messages)
        }
    return sources


def _report_known(
    known: KnownSources,
    catalog: Catalog,
    matches: Matches,
    read: set[str],
    report: IngestReport,
    messages: Messages,
) -> None:
    for name, source in known.stored.items():
        if name in known.changed and name not in read:
            report.failed.setdefault(source.path, f"{known.changed[name]} {catalog.advice_on_change(source)}")
        elif name not in read and source.path not in report.failed:
            report.skipped.append(source.path)
    report.skipped += sorted(matches.copies)
    elsewhere = [path for path, record in matches.records.items() if path != record["path"]]
    if elsewhere:
        first = elsewhere[0]
        messages.note(
            f"The store knows {counted(len(elsewhere), 'source')} from another path, such as {first} from "
            f"{matches.records[first]['path']}."
        )


def _moved(known: KnownSources, catalog: Catalog) -> dict[str, SourceFile]:
    doubtful = {*known.changed, *known.unconfirmed, *known.unsure}
    elsewhere = {
        name for name, source in known.stored.items() if source.path != catalog.records[name]["path"]
    }
    return {name: known.stored[name] for name in elsewhere - doubtful}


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
