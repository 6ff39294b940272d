"""What an ingest found and did."""

from dataclasses import dataclass, field

from shardwin.errors import ShardwinError, listing, printable
from shardwin.store.schema import ClassName, Schema

_LISTED_FAILURES = 200
_MAX_NOTES = 30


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

    Example:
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

    Example:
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
        lines = [printable(f"{path}: {reason}") for path, reason in report.failed.items()]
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
