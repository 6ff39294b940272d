"""The `ingest` function."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from numpy.typing import DTypeLike

from shardwin.ingest.agenda import Request, draw_up, stored_settings
from shardwin.ingest.discovery import PathLike
from shardwin.ingest.options import Options, Selector
from shardwin.ingest.report import IngestError, IngestReport, Voice, counted
from shardwin.ingest.run import Run
from shardwin.ingest.watch import open_runner
from shardwin.storage.access import is_url
from shardwin.storage.opening import open_storage
from shardwin.store.schema import ClassName
from shardwin.store.write.writer import open_writer

Selectors = Selector | Sequence[Selector] | None


def ingest(
    sources: PathLike | Iterable[PathLike],
    out: PathLike,
    *,
    label: Selector | None = None,
    labels_from: PathLike | None = None,
    label_ranges: PathLike | None = None,
    classes: Sequence[ClassName] | None = None,
    unlabeled: ClassName | Sequence[ClassName] | None = None,
    background: ClassName | None = None,
    time: Selector | None = None,
    time_format: str | None = None,
    time_reset: str | None = None,
    series: Selector | None = None,
    features: Selectors = None,
    drop: Selectors = None,
    targets: Selectors = None,
    mask: Selectors = None,
    transpose: bool = False,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    header: int | None = None,
    dtype: DTypeLike | None = None,
    chunk_rows: int | None = None,
    codec: str = "auto",
    replace: bool = False,
    repair: bool = False,
    dry_run: bool = False,
    threads: int | None = None,
    client: Any = None,
    storage_options: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> IngestReport:
    """Add the files, folders or patterns in `sources` to the store `out`, which is made if need be.

    Each keyword is the flag of `shardwin ingest` with that name; `client` is a `distributed.Client`.
    Sources and `out` may be URLs such as "s3://bucket/raw/*.pth"; `storage_options` are for all of them.
    Sources that the store has already are skipped, so the same call finishes an interrupted one.
    If some cannot be read, the others are committed and then an `IngestError` lists the reasons.
    """
    given = locals()
    options = Options.of(**{name: given[name] for name in Options.__dataclass_fields__})
    if isinstance(sources, Iterator):
        sources = list(sources)
    storage = open_storage(out, None if _only_for_sources(sources, out, options) else storage_options)
    report = IngestReport(storage.url)
    voice = Voice(report.notes, quiet)
    with (
        open_writer(storage, read_only=dry_run, recover=repair) as store,
        open_runner(threads, client) as runner,
    ):
        options = options.inheriting(stored_settings(store))
        agenda = draw_up(Request(sources, options, replace, repair), store, runner, report, voice)
        if report.skipped:
            rest = "" if agenda.packs or report.failed else " Nothing to add."
            voice.say(f"In the store already: {counted(len(report.skipped), 'source')}.{rest}")
        run = Run(store, runner, options, agenda, report, voice)
        if dry_run:
            run.preview()
        else:
            run.write()
    ranks = {source.path: source.rank for source in agenda.sources}
    report.ingested.sort(key=lambda path: ranks[path])
    report.failed = dict(sorted(report.failed.items(), key=lambda item: ranks.get(item[0], ())))
    if report.failed:
        raise IngestError.of(report)
    return report


def _only_for_sources(sources: Any, out: PathLike, options: Options) -> bool:
    named = sources if isinstance(sources, Iterable) and not isinstance(sources, str) else [sources]
    return not is_url(out) and any(map(is_url, [*named, options.labels_from, options.label_ranges]))
