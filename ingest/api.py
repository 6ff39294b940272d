"""The `ingest` function."""

import copy
import dataclasses
import shlex
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from numpy.typing import DTypeLike

from shardwin.errors import ShardwinWarning, printable
from shardwin.ingest.discover import PathLike
from shardwin.ingest.metadata import attach_table, read_given_table
from shardwin.ingest.options import Options, Selector
from shardwin.ingest.plan.plan import IngestRequest, make_plan, stored_settings, with_stored_settings
from shardwin.ingest.read.casts import NeedsFloat64
from shardwin.ingest.read.in_place import NOT_IN_PLACE
from shardwin.ingest.report import (
    IngestError,
    IngestReport,
    Messages,
    counted,
    differing_units,
    forgotten_flags,
    late_flags,
    late_in_place,
    unused_flags,
    unused_names,
)
from shardwin.ingest.tasks import open_runner
from shardwin.ingest.upkeep.repair import open_store
from shardwin.ingest.upkeep.upgrade import upgrade_first
from shardwin.ingest.write.commit import IngestRun
from shardwin.io.access import is_url
from shardwin.io.opening import open_storage
from shardwin.store.manifest import refuse_unused_settings
from shardwin.store.schema import ClassName
from shardwin.store.write.writer import StoreWriter

Selectors = Selector | Sequence[Selector] | None


def ingest(
    sources: PathLike | Iterable[PathLike],
    out: PathLike,
    *,
    label: Selector | None = None,
    labels_from: PathLike | None = None,
    label_ranges: PathLike | None = None,
    label_every: int | None = None,
    annotations: str | None = None,
    map_labels: Mapping[Any, ClassName | None] | Sequence[str] | None = None,
    classes: Sequence[ClassName] | None = None,
    unlabeled: ClassName | Sequence[ClassName] | None = None,
    background: ClassName | None = None,
    time: Selectors = None,
    time_format: str | None = None,
    years_from: int | None = None,
    freq: str | None = None,
    time_reset: str | None = None,
    sort: bool = False,
    series: Selectors = None,
    series_from: str | None = None,
    join_series: bool = False,
    metadata: Any = None,
    features: Selectors = None,
    drop: Selectors = None,
    targets: Selectors = None,
    mask: Selectors = None,
    rename: Mapping[Any, str] | Sequence[str] | None = None,
    missing: str | float | Sequence[str | float] | None = None,
    transpose: bool = False,
    reader: Callable[[str], Any] | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    header: int | Sequence[int] | None = None,
    rows_from: int | None = None,
    footer: int | None = None,
    empty_rows: str | None = None,
    dtype: DTypeLike | None = None,
    chunk_rows: int | None = None,
    codec: str = "auto",
    in_place: bool | None = None,
    replace: bool = False,
    repair: bool = False,
    wait: bool = False,
    dry_run: bool = False,
    threads: int | None = None,
    client: Any = None,
    storage_options: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> IngestReport:
    """Add source files to a store, which is made if need be. Each file becomes one series.

    Sources that the store has already are skipped, so the same call finishes an interrupted one. A column
    is given by its name, its array's key or its position (-1 is the last). A call that names no column
    uses the store's earlier settings. Each keyword but `client` is also a flag of `shardwin ingest`.

    Args:
        sources: Files, folders, patterns or URLs: .pth, .npy, text, Parquet, HDF5, Zarr and other formats.
        out: The store's folder or URL.
        label: The column with each row's class. For a whole file: a single value's key, "{parent}" or "{stem}".
        labels_from: Or a file of labels for each source, such as "labels/{stem}.npy".
        label_ranges: Or a table with the columns file, start, stop and label.
        label_every: The number of rows that each label of `label` or `labels_from` is for.
        annotations: What a WFDB file of annotations labels: the rows of its "beats", every row by its
            "nearest-beat", or every row by its "rhythms". By default the beats, if it has any.
        map_labels: New labels for old ones, as in {("N", "L", "R"): "normal", "*": None}. The key "*" stands for
            all other labels, and None for no label.
        classes: All the labels, in the order of their ids. By default they are sorted.
        unlabeled: Labels that mean no label.
        background: The label of rows outside all ranges (0 by default), or of files without `label`.
        time: The column with each row's time: dates, durations or numbers. Or several, such as date and clock.
        time_format: "dayfirst", "monthfirst", "yearfirst", a strptime format or "excel". For a count since 1970,
            "s", "ms", "us" or "ns", or "epoch" to tell each count's unit by its size.
        years_from: The earliest year that two digits may stand for. By default they are 1969 to next year.
        freq: The step between the rows of series that have only a start time, such as "15min", "D" or "M".
        time_reset: Where time steps back, "error" (the default), or "split" to begin a new series.
        sort: Whether to sort the rows of each series by their time.
        series: A column of ids, or several. Each id's rows become a series.
        series_from: Make a series of each of a file's "groups", of each item on the "first-axis" of its arrays
            or each line of its text, of each row of "lists", or of each of its feature "columns".
        join_series: Whether the rows with one id are one series across files and appends, named by the id. Without
            ids, all files are the series "all". It holds for the whole store from then on.
        metadata: A table with a row for each series, as a file, a data frame or a dict of columns. Its column
            `file` or `series`, or its id columns, say which. It replaces the store's table.
        features: The feature columns, in order. By default, all that have no other role.
        drop: Columns to leave out.
        targets: Columns to predict, kept apart from the features.
        mask: Columns of 0 and 1 to keep beside each row.
        rename: New names for columns, which the other arguments then use. An old one may be a position, or a
            pattern such as "*_DE_time". A file need not have it.
        missing: Numbers or words that mean no value in a feature or target, such as -9999. They become NaN.
        transpose: Whether arrays are (channels, rows), and not (rows, columns).
        reader: Reads a source in any format. It takes the path, and returns an array, a dict of arrays or a
            data frame, or yields pieces of one. It is called more than once for a file, from several threads.
        delimiter: In text, one character, "tab" or "space". This and the next three are inferred by default.
        decimal: The decimal mark, "." or ",".
        encoding: The text's encoding, such as "cp1251".
        header: The line with the column names, from 1, or 0 for none. The names in several lines are joined.
        rows_from: The line where the data begins, if those under the header are not all data.
        footer: The number of lines to leave out at the end, blank ones included.
        empty_rows: In text, "skip" the rows whose cells are all empty, or "keep" them as missing values.
        dtype: Of the stored features. By default the source's. Text is float32, or float64 if it needs that.
        chunk_rows: Rows in a chunk. By default about 400 kB of them.
        codec: "none", "lz4", "zstd", "zstd-columns", or "auto": none, except in a bucket where lz4 halves the rows.
        in_place: Whether the features stay in the sources, and are read from there. By default they do if an
            earlier call for this store said so, and are copied otherwise.
        replace: Whether to ingest again the sources that have changed.
        repair: Whether to mend the store as `repair` does, and ingest again the sources of damaged parts.
        wait: Whether to wait for another writer to end, as when every node of a job makes this call.
        dry_run: Whether only to read the first rows of each source, and write nothing.
        threads: Tasks at a time. By default one more than there are cores, up to 8.
        client: A `distributed.Client` to run the tasks on.
        storage_options: Settings for all URLs, such as {"region": "eu-west-1"}.
        quiet: Whether to print nothing.

    Returns:
        What was ingested and skipped.

    Raises:
        IngestError: Some sources cannot be read. The others are committed first.

    Examples:
        >>> np.save("monday.npy", [[0.5, 7, 0], [1.5, 9, 1]])
        >>> report = ingest("monday.npy", "pumps.zarr", label=-1, quiet=True)
        >>> report.rows, report.columns, report.classes
        (2, ['0', '1'], [0, 1])
    """
    given = locals()  # First, while it holds only the arguments.
    asked = Options.of(**{name: given[name] for name in Options.__dataclass_fields__ if name in given})
    if isinstance(sources, Iterator):
        sources = list(sources)
    storage = open_storage(out, storage_options)
    table = None if metadata is None else read_given_table(asked.metadata or metadata, asked)
    report = IngestReport(storage.url)
    messages = Messages(report.notes, quiet)
    with (
        open_store(storage, messages, dry_run, repair, wait) as store,
        open_runner(threads, client) as runner,
    ):
        if not _names_a_url(sources, asked):
            refuse_unused_settings(storage, store.parts.values())
        earlier = stored_settings(store)
        options = with_stored_settings(asked, store)
        plan = make_plan(IngestRequest(sources, options, replace, repair), store, runner, report, messages)
        if report.skipped:
            rest = "" if plan.parts or report.failed else " Nothing to add."
            messages.say(f"In the store already: {counted(len(report.skipped), 'source')}.{rest}")
        # A damaged store cannot be upgraded before it is repaired.
        if store.parts and not repair and (plan.parts or table is not None or options.join_series):
            upgrade_first(store, runner, quiet)
        _carry_out(IngestRun(store, runner, options, plan, report, messages), dry_run)
        doubts = unused_flags(asked, options, report.ingested)
        if store.parts and not dry_run and (table is not None or report.ingested):
            doubts += attach_table(store, table, asked.metadata, report)
        if report.ingested:
            doubts += forgotten_flags(options, earlier)
            records = [record for part in store.parts.values() for record in part.sources]
            doubts += differing_units(records)
            doubts += [] if dry_run else unused_names(asked, records)
        elif report.skipped and not report.failed:
            doubts += late_flags(asked, earlier)
            doubts += late_in_place(asked, store.parts.values(), set(report.skipped))
    for doubt in doubts:
        warnings.warn(printable(doubt), ShardwinWarning, stacklevel=2)
    ranks = {source.path: source.rank for source in plan.sources}
    report.ingested.sort(key=lambda path: ranks[path])
    report.failed = dict(sorted(report.failed.items(), key=lambda item: ranks.get(item[0], ())))
    for path, reason in report.failed.items():
        if reason.startswith(NOT_IN_PLACE):
            words = [path, "-o", storage.url, *options.as_flags(), "--no-in-place", *["--replace"] * replace]
            report.failed[path] += f" To copy it: shardwin ingest {shlex.join(words)}"
    if report.failed:
        raise IngestError.of(report)
    return report


def _carry_out(run: IngestRun, dry_run: bool) -> None:
    """Preview or write a run. A new store is begun again in float64 as soon as any row turns out to need that.

    Few tables do, so this is cheaper than reading all text twice.
    """
    act = IngestRun.preview if dry_run else IngestRun.write
    is_new = run.store.manifest is None or not (run.store.parts or run.store.manifest.retired)
    run = dataclasses.replace(run, options=dataclasses.replace(run.options, is_new_store=is_new))
    before = copy.deepcopy(run.report)
    try:
        act(run)
    except NeedsFloat64 as need:
        run.messages.note(f"{need} The store is float64.")
        if run.store.manifest and not dry_run:
            _discard(run.store)
        vars(run.report).update(vars(before), notes=run.report.notes)
        plan = dataclasses.replace(run.plan, settings={**run.plan.settings, "dtype": "float64"})
        act(dataclasses.replace(run, options=dataclasses.replace(run.options, dtype="float64"), plan=plan))


def _discard(store: StoreWriter) -> None:
    """Remove an unfinished store. Its parts are taken out first, so that a kill at any point leaves a valid one."""
    manifest = store.manifest
    assert manifest is not None
    if store.parts:
        store.commit(manifest.schema, [], list(store.parts), False, manifest.ingest)
    store.discard()


def _names_a_url(sources: Any, options: Options) -> bool:
    named = sources if isinstance(sources, Iterable) and not isinstance(sources, str) else [sources]
    return any(map(is_url, [*named, options.labels_from, options.label_ranges, options.metadata]))
