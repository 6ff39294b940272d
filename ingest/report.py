"""What an ingest found and did."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from shardwin.errors import ShardwinError, listing, printable
from shardwin.store.schema import ClassName, Schema

_LISTED_FAILURES = 200
_MAX_NOTES = 30


@dataclass
class IngestReport:
    """`ingested`, `skipped` and the keys of `failed` are paths. `rows` and `bytes` are what this run added.

    After a dry run they are what a real one is expected to do.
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
    """Some sources could not be ingested. All others are in the store; `report` says which are which."""

    report: IngestReport

    @classmethod
    def of(cls, report: IngestReport) -> "IngestError":
        total = len(report.failed) + len(report.ingested) + len(report.skipped)
        lines = failure_lines(report.failed)
        if total > 1:
            lines = [
                f"{len(report.failed)} of {total} sources cannot be ingested:",
                *(f"  {x}" for x in lines),
            ]
        if report.version is not None and total > len(report.failed):
            lines.append(
                "The others are in the store. Run the command again to add these once they are mended."
            )
        error = cls("\n".join(lines))
        error.report = report
        return error


class Voice:
    """Says each thing once, as plain text, and keeps the notes for the report."""

    def __init__(self, notes: list[str], quiet: bool) -> None:
        self.notes, self.quiet = notes, quiet

    def say(self, *lines: str) -> None:
        if not self.quiet:
            print("\n".join(map(printable, lines)), flush=True)

    def note(self, notes: Iterable[str]) -> None:
        for note in notes:
            if note not in self.notes and len(self.notes) < _MAX_NOTES:
                self.notes.append(note)
                self.say(note)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)


def failure_lines(failed: Mapping[str, str]) -> list[str]:
    lines = [printable(f"{path}: {reason}") for path, reason in failed.items()]
    left = len(lines) - _LISTED_FAILURES
    return lines[:_LISTED_FAILURES] + [f"... and {left} more."] * (left > 0)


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
