"""What an ingest found and did, and the warnings that only a whole command can give."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardwin.errors import ShardwinError, listing, printable
from shardwin.ingest.options import Options, flag
from shardwin.ingest.sources import is_source_name, may_be_text
from shardwin.store.index import PartIndex
from shardwin.store.schema import ClassName, Schema

_LISTED_FAILURES = 200
_LISTED_ALIKE = 3
_MAX_NOTES = 30

_OF_TEXT = ("delimiter", "decimal", "encoding", "header", "rows_from", "footer", "empty_rows")
_OF_LABELS = ("classes", "unlabeled", "background", "map_labels", "annotations")


@dataclass
class IngestReport:
    """What a call of `ingest` did or, after a dry run, is expected to do.

    Args:
        store: The store's folder or URL.
        version: The store's version afterwards. None after a dry run, or if there is no store.
        ingested: The paths of the sources that were added.
        skipped: Those that the store had already.
        failed: Why each of the others was refused, by path.
        rows: The rows that were added.
        bytes: Their size in the store.
        columns: The names of the features.
        classes: The labels, by class id.
        notes: What was inferred, such as a delimiter.

    Examples:
        >>> report = ingest("monday.npy", "pumps.zarr", quiet=True)  # For the second time.
        >>> report.rows, len(report.skipped)
        (0, 1)
    """

    store: str
    version: int | None = None
    ingested: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    rows: int = 0
    bytes: int = 0
    columns: list[str] = field(default_factory=list)
    classes: list[ClassName] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        files = f"{len(self.ingested)} ingested, {len(self.skipped)} skipped, {len(self.failed)} failed"
        return f"<IngestReport of {printable(self.store)}: {files}, {self.rows:,} rows>"


class IngestError(ShardwinError):
    """Some sources could not be ingested. All others are in the store.

    Attributes:
        report: The `IngestReport`, whose `failed` has the reasons.

    Examples:
        >>> Path("empty.csv").touch()
        >>> try:
        ...     ingest("empty.csv", "pumps.zarr", quiet=True)
        ... except IngestError as error:
        ...     print(*error.report.failed.values())
        it is empty.
    """

    report: IngestReport

    @classmethod
    def of(cls, report: IngestReport) -> "IngestError":
        total = len(report.failed) + len(report.ingested) + len(report.skipped)
        paths_by_reason: dict[str, list[str]] = defaultdict(list)
        for path, reason in report.failed.items():
            paths_by_reason[reason].append(path)
        lines = []
        for reason, paths in paths_by_reason.items():
            if len(paths) <= _LISTED_ALIKE:
                lines += [f"{path}: {reason}" for path in paths]
            else:
                others = listing(paths[1:], _LISTED_FAILURES // 10)
                lines += [f"{paths[0]}: {reason}", f"The same holds for {len(paths) - 1:,} more: {others}."]
        lines = list(map(printable, lines))
        if len(lines) > _LISTED_FAILURES:
            lines[_LISTED_FAILURES:] = [f"... and {len(lines) - _LISTED_FAILURES} more."]
        if total > 1:
            lines = [f"  {line}" for line in lines]
            lines.insert(0, f"{len(report.failed)} of {total} sources cannot be ingested:")
        if report.version is not None and total > len(report.failed):
            lines.append(
                "The others are in the store. Run the command again to add these once they are mended."
            )
        error = cls("\n".join(lines))
        error.report = report
        return error


class Messages:
    """Says each thing once, as plain text, and keeps the notes for the report."""

    def __init__(self, notes: list[str], quiet: bool) -> None:
        self.notes = notes
        self.quiet = quiet

    def say(self, *lines: str) -> None:
        if not self.quiet:
            print("\n".join(map(printable, lines)), flush=True)

    def note(self, *notes: str) -> None:
        for note in notes:
            if note not in self.notes and len(self.notes) < _MAX_NOTES:
                self.notes.append(note)
                self.say(note)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)


def schema_lines(schema: Schema) -> list[str]:
    lines = [f"Features: {len(schema.columns)} of {schema.dtype}: {listing(schema.columns)}"]
    if schema.targets:
        lines.append(f"Targets: {len(schema.targets)} of {schema.target_dtype}: {listing(schema.targets)}")
    if schema.mask_shape is not None:
        lines.append(f"Mask: {schema.mask_shape[0] if schema.mask_shape else 1} per row")
    if time := schema.time:
        lines.append(f"Time: {time.name!r}, {time.kind}" + (f" in {time.zone}" if time.zone else ""))
    return [*lines, f"Chunks: {schema.chunk_rows} rows, codec {schema.codec}"]


def classes_line(classes: tuple[ClassName, ...]) -> str:
    shown = ", ".join(f"{i} = {name!r}" for i, name in enumerate(classes[:40]))
    return f"Classes: {shown or 'none'}" + (f", ... ({len(classes):,} in all)" if len(classes) > 40 else "")


def unused_flags(asked: Options, options: Options, paths: Sequence[str]) -> list[str]:
    """Return warnings about flags that did nothing.

    `asked` is what the command said, and `options` has the store's earlier settings too.
    """
    reasons: dict[str, str] = {}
    if paths and (options.reader or not any(map(may_be_text, paths))):
        reasons |= dict.fromkeys(_OF_TEXT, "no source is read as text")
        if options.labels_from and may_be_text(options.labels_from):
            del reasons["empty_rows"]
    if not options.has_labels:
        reasons |= dict.fromkeys(_OF_LABELS, "there is no --label, --labels-from or --label-ranges")
    elif not options.labels_from or is_source_name(options.labels_from):
        reasons["annotations"] = "--labels-from names no WFDB annotations"
        if options.labels_from:
            reasons["background"] = "--labels-from gives every row its label"
    return [f"{flag(name)} does nothing, since {why}." for name, why in reasons.items() if asked.given(name)]


def unused_names(asked: Options, records: Iterable[Mapping[str, Any]]) -> list[str]:
    """Return a warning about the old names in --rename that no source of the store has."""
    used = {name for record in records for name in record.get("renamed", ())}
    unused = [name for name in asked.pairs("rename") if name not in used]
    return [f"--rename does nothing to {listing(unused)}, since no source has such a column."] * bool(unused)


def late_flags(asked: Options, earlier: Mapping[str, Any]) -> list[str]:
    """Return warnings about flags that had no effect because the store had all sources already."""
    before = Options().inheriting(earlier)
    return [
        f"{flag(name)} does nothing to the sources that the store has already. To read them with it, use a new store."
        for name in (*_OF_TEXT, "drop", "time_format", "time_reset", "years_from", "rename")
        if not set(asked.names_in(name)) <= set(before.names_in(name))
    ]


def late_in_place(asked: Options, parts: Iterable[PartIndex], paths: Collection[str]) -> list[str]:
    """Return a warning if --in-place had no effect because the store had the sources at these `paths` already."""
    kept = {bool(part.links) for part in parts for record in part.sources if record["path"] in paths}
    if asked.in_place is None or kept <= {asked.in_place}:
        return []
    if asked.in_place:
        return ["--in-place does nothing to the sources that the store has copied already. Use a new store."]
    return [
        "--no-in-place does nothing to the sources that the store has already. `shardwin materialize` copies them."
    ]


def forgotten_flags(options: Options, earlier: Mapping[str, Any]) -> list[str]:
    """Return a warning if the reader of earlier commands is missing now. The store cannot remember it."""
    doubt = (
        "The store's earlier sources were read with --reader, and these without. If they need it too, "
        "pass it with --replace."
    )
    return [doubt] * ("reader" in earlier and not options.reader)


def about(source: str, doubt: str) -> str:
    return f"In {source}: {doubt}"


def in_short(doubts: Iterable[str]) -> list[str]:
    """Return the warnings with each said once for all its sources, also where its numbers differ."""
    alike: dict[str, list[str]] = defaultdict(list)
    for doubt in sorted(doubts):
        alike[re.sub(r"^In .*?: |\d+", "", doubt) if doubt.startswith("In ") else doubt].append(doubt)
    # Doubts about one source come last, and those about whole columns cannot crowd them out.
    general = [same[0] for same in alike.values() if not same[0].startswith("In ")]
    return (
        general[:10]
        + [
            same[0] + f" There are {len(same) - 1:,} more such cases." * (len(same) > 1)
            for same in alike.values()
            if same[0].startswith("In ")
        ][:10]
    )


def differing_units(records: Iterable[Mapping[str, Any]]) -> list[str]:
    """Return warnings about columns whose unit differs among the `records` of the store's sources."""
    stated: dict[str, dict[str, str]] = defaultdict(dict)
    for record in records:
        for column, unit in record.get("units", {}).items():
            stated[f"The unit of {column!r}"].setdefault(repr(unit), record["name"])
        if "rate" in record:
            stated["The sampling rate"].setdefault(f"{record['rate']:g} Hz", record["name"])
    doubts = []
    for what, sources in stated.items():
        if len(sources) > 1:
            examples = " and ".join(f"{value} in {name}" for value, name in list(sources.items())[:3])
            doubts.append(
                f"{what} is {examples}. Nothing is converted: do that in a --reader, or use two stores."
            )
    return doubts[:5]
