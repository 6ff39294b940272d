"""Adding a label set to a store. No feature is written again."""

import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from dataclasses import replace as replaced
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardwin.errors import ShardwinError, ShardwinWarning, printable
from shardwin.ingest.discover import PathLike, SourceFile, describe, exists
from shardwin.ingest.labels.classes import LabelEncoder, Labels, Numbering, class_name, labels_in, renumbered
from shardwin.ingest.labels.labelers import open_labeler
from shardwin.ingest.labels.ranges import with_ranges
from shardwin.ingest.options import Options, Selector
from shardwin.ingest.plan.catalog import source_places
from shardwin.ingest.plan.plan import stored_settings
from shardwin.ingest.plan.records import Contents, is_lost
from shardwin.ingest.plan.relabelled import way_of
from shardwin.ingest.read.roles import ColumnFinder, check_label_every
from shardwin.ingest.report import Messages, classes_line
from shardwin.ingest.sources import open_table
from shardwin.ingest.sources.table import CellError, SourceError, distinct
from shardwin.ingest.tasks import Progress, open_runner, results_of
from shardwin.ingest.upkeep.common import lost_columns, open_existing, require_complete, sorted_parts
from shardwin.ingest.upkeep.functions import (
    SeriesFunction,
    StoredSeries,
    results_for,
    series_by_part,
    series_in,
)
from shardwin.ingest.upkeep.spool import Spooled, spool
from shardwin.ingest.upkeep.staleness import without_stale_columns
from shardwin.ingest.upkeep.upgrade import upgrade_first
from shardwin.io.storage import Storage
from shardwin.io.tasks import Runner
from shardwin.store.index import PartIndex
from shardwin.store.label_sets import RECORDS, label_records, with_lacking
from shardwin.store.read.parts import StoredPart
from shardwin.store.read.snapshot import Snapshot, snapshot_of
from shardwin.store.schema import DEFAULT_LABELS, TIME, ClassName, LabelSet, Schema, TimeAxis, label_field
from shardwin.store.write.amend import BLOCK_ROWS, with_labels
from shardwin.store.write.writer import StoreWriter

PartLabeler = Callable[[], Iterable[tuple[str, Iterator[Labels]]]]
"""Gives the labels of each series or source of a part, with its name for error messages."""


def relabel(
    store: PathLike,
    name: str,
    *,
    label: Selector | None = None,
    labels_from: PathLike | None = None,
    label_ranges: PathLike | None = None,
    label_every: int | None = None,
    annotations: str | None = None,
    map_labels: Mapping[Any, ClassName | None] | Sequence[str] | None = None,
    function: SeriesFunction | None = None,
    reader: Callable[[str], Any] | None = None,
    classes: Sequence[ClassName] | None = None,
    unlabeled: ClassName | Sequence[ClassName] | None = None,
    background: ClassName | None = None,
    replace: bool = False,
    threads: int | None = None,
    client: Any = None,
    storage_options: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> list[ClassName]:
    """Add a label set to a store, as one new version. No feature is written again.

    Pass just one of `label`, `labels_from`, `label_ranges` and `function`.

    Args:
        store: The store's folder or URL.
        name: The label set's name, as in `Label(name=...)`.
        label: A column of the source files, by name, key or position.
        labels_from: A file of labels for each source, such as "labels/{stem}.npy".
        label_ranges: A table with the columns file, start, stop and label.
        label_every: The number of rows that each label of `label` or `labels_from` is for.
        annotations: What a WFDB file of annotations labels: the rows of its "beats", every row by its
            "nearest-beat", or every row by its "rhythms". By default the beats, if it has any.
        map_labels: New labels for old ones, as in {("N", "L", "R"): "normal", "*": None}. The key "*" stands for
            all other labels, and None for no label.
        function: Returns a label for each row of a series, or yields them in pieces. The series has `name`, `rows`,
            `columns`, `read(start, stop)` for (rows, features), `column(name)`, `targets()`, `time()` and
            `labels(name)`. Several threads call it.
        reader: For `label`: the function that read the sources, if `ingest` was given one.
        classes: All the labels, in the order of their ids. By default they are sorted.
        unlabeled: Labels that mean no label.
        background: The label of rows outside all ranges (0 by default), or of files without `label`.
        replace: Whether to replace a label set of that name.
        threads: Tasks at a time. By default one more than there are cores, up to 8.
        client: A `distributed.Client` to run the tasks on.
        storage_options: Settings for all URLs, such as {"region": "eu-west-1"}.
        quiet: Whether to print nothing.

    Returns:
        The set's classes, by id.

    Examples:
        >>> relabel("pumps.zarr", "high", function=lambda series: series.read()[:, 0] > 1, quiet=True)
        [False, True]
    """
    ways: dict[str, Any] = {"label": label, "labels_from": labels_from, "label_ranges": label_ranges}
    if sum(way is not None for way in (*ways.values(), function)) != 1:
        raise ShardwinError("Pass just one of --label, --labels-from, --label-ranges and --function.")
    if not isinstance(name, str) or not name or not callable(function or len):
        raise ShardwinError(f"relabel needs a name and a callable function, not {name!r} and {function!r}.")
    given = dict(
        ways, classes=classes, unlabeled=unlabeled, background=background, storage_options=storage_options
    )
    given |= {"label_every": label_every, "annotations": annotations, "map_labels": map_labels}
    given |= {"reader": reader} if reader else {}
    own = Options.of(**given)
    messages = Messages([], quiet)
    with (
        open_existing(store, storage_options, reads_sources=True) as (writer, manifest),
        open_runner(threads, client) as runner,
    ):
        require_complete(manifest)
        manifest = upgrade_first(writer, runner, quiet)
        storage = writer.storage
        parts = sorted_parts(writer)
        sets = {labels.name: labels for labels in manifest.schema.label_sets}
        if name in sets and not replace:
            raise ShardwinError(
                f"The store has a label set {name!r}. Pass --replace, or choose another name."
            )
        # The sources are read with the settings of their ingest, but for those about labels.
        earlier = Options().inheriting(stored_settings(writer))
        options = replaced(earlier, **{key: getattr(own, key) for key in given})
        schema = replaced(manifest.schema, label_sets=tuple((sets | {name: LabelSet(name, ())}).values()))
        sources = _sources(storage, parts, options, messages)
        numbering = Numbering().with_given(options.classes)
        job = _Relabeling(storage, schema, writer.next_version, name, options, numbering)
        if function:
            labelers = job.by_function(function, runner, snapshot_of(storage, manifest, parts), quiet)
        else:
            labelers = [
                partial(job.by_sources, part, [sources[r["name"]] for r in part.sources]) for part in parts
            ]
        tasks = [partial(job.label_part, part, labels) for part, labels in zip(parts, labelers, strict=True)]
        sizes = [4 * part.rows for part in parts]
        files = [len(part.sources) for part in parts]
        written = results_of(runner, "relabel", tasks, sizes, quiet=quiet, files=files)
        seen = [value for part, names in written for value in labels_in(part, name, names).values()]
        numbering = numbering.extended(dict.fromkeys(seen, 1))
        final = renumbered(runner, storage, schema, job.version, name, written, numbering)
        schema = replaced(schema, label_sets=tuple((sets | {name: numbering.label_set(name)}).values()))
        _commit(writer, schema, final, name, None if function else way_of(options))
    messages.say(classes_line(numbering.classes), f"Added the label set {name!r}: version {job.version}.")
    return list(numbering.classes)


def _commit(
    writer: StoreWriter, schema: Schema, parts: Sequence[PartIndex], name: str, way: Mapping[str, Any] | None
) -> None:
    """Commit the parts with their new labels, and without the added columns that were worked out from the old."""
    manifest = writer.manifest
    assert manifest is not None
    final = {part.path: with_lacking(part, name, ()) for part in parts}
    if stale := without_stale_columns(manifest, final.values(), inputs=[label_field(name)]):
        final |= {part.path: part for part in stale}
        doubt = lost_columns(manifest, f"the labels of {name!r} were replaced")
        warnings.warn(printable(doubt), ShardwinWarning, stacklevel=3)
    record: dict[str, Any] = {"way": way}
    if name == DEFAULT_LABELS:
        record["meanings"] = list({source["meaning"]: None for part in parts for source in part.sources})
    state = {**manifest.ingest, RECORDS: label_records(manifest) | {name: record}}
    writer.commit(schema, list(final.values()), list(final), True, state)


def _sources(
    storage: Storage, parts: Sequence[PartIndex], options: Options, messages: Messages
) -> dict[str, SourceFile]:
    positions = (
        pair for part in parts for pair in zip(source_places(storage, part), part.sources, strict=True)
    )
    sources = [describe(position, record["name"], (), options) for position, record in positions]
    if options.label_ranges:
        sources = with_ranges(sources, options, 0, messages)
    return {source.name: source for source in sources}


@dataclass(frozen=True)
class _Relabeling:
    storage: Storage
    schema: Schema
    version: int
    name: str
    options: Options
    numbering: Numbering

    def label_part(
        self, part: PartIndex, labeler: PartLabeler, progress: Progress
    ) -> tuple[PartIndex, dict[int, ClassName]]:
        """The task: the part with its new label array, and the label that each id in that stands for."""
        encoder = self._encoder()
        with closing(_ids(labeler(), encoder, progress)) as ids:
            return with_labels(self.storage, self.schema, self.version, part, self.name, ids), encoder.names

    def by_function(
        self, function: SeriesFunction, runner: Runner, snapshot: Snapshot, quiet: bool
    ) -> list[PartLabeler]:
        """Return a labeler for each stored part."""
        if not self.schema.joined:
            return [partial(_of_each, function, series) for series in series_by_part(snapshot)]
        paths = [index.path for index in snapshot.indexes]
        job = partial(self._ids_of_series, function)
        spooled = spool(runner, snapshot, self.schema, label_field(self.name), paths, job, quiet)
        return [partial(_from_spool, spooled[path]) for path in paths]

    def by_sources(
        self, part: PartIndex, sources: Sequence[SourceFile]
    ) -> Iterator[tuple[str, Iterator[Labels]]]:
        if not part.sources:
            raise ShardwinError("The store does not know its source files. Label it with --function.")
        stored = StoredPart(self.storage, self.schema, part.arrays, part.rows)
        series = series_in(stored, self.schema, part.series_names, part.series_rows)
        for source, record, positions in zip(
            sources, part.sources, part.source_series().values(), strict=True
        ):
            yield source.path, self._by_source(source, record, series[positions.start : positions.stop])

    def _encoder(self) -> LabelEncoder:
        encoder = LabelEncoder(self.numbering, self.options)
        encoder.for_quantities = "A label set holds classes: round the values, or sort them into a few bins."
        return encoder

    def _ids_of_series(
        self, function: SeriesFunction, series: StoredSeries
    ) -> tuple[Iterator[NDArray[Any]], Mapping[int, ClassName]]:
        encoder = self._encoder()
        return _ids(_of_each(function, [series]), encoder, Progress()), encoder.names

    def _by_source(
        self, source: SourceFile, record: Mapping[str, Any], series: list[StoredSeries]
    ) -> Iterator[Labels]:
        options = self.options
        axis = self.schema.time
        _check_source(source, record, series, options, axis)
        if record["reordered"] and not (source.ranges and source.ranges.axis):
            raise SourceError(
                "--series, --sort or `remove` put its rows in another order, so labels by row do not fit. "
                "Use ranges of time or a function, or ingest into a new store."
            )
        if record.get("skips_empty_rows") and (
            options.label_every or (source.ranges and source.ranges.by_rows)
        ):
            raise SourceError(
                "its empty rows were skipped, so labels by row may not fit. Use ranges of time or a function, or "
                "ingest into a new store with --empty-rows keep or skip."
            )
        if options.label is not None:
            yield from _by_column(source, sum(each.rows for each in series), options)
            return
        with ExitStack() as stack:
            labeler = open_labeler(source, options, axis, stack)
            done = 0
            for each in series:
                for start in range(0, each.rows, BLOCK_ROWS):
                    rows = min(BLOCK_ROWS, each.rows - start)
                    times = each._read(TIME, start, start + rows) if axis else None
                    yield labeler.take(done, rows, times, _id_of(each, source, rows))
                    done += rows
            labeler.check_end(done)


def _id_of(series: StoredSeries, source: SourceFile, rows: int) -> NDArray[Any] | None:
    """The id in a name such as "plant.csv#7" or, after time has stepped back, "plant.csv#7@1200"."""
    rest = series.name.removeprefix(source.name)
    if not rest.startswith("#"):
        return None
    own, _, row = rest[1:].rpartition("@")
    return np.full(rows, own if own and row.isdigit() else rest[1:], object)


def _check_source(
    source: SourceFile,
    record: Mapping[str, Any],
    series: list[StoredSeries],
    options: Options,
    axis: TimeAxis | None,
) -> None:
    """Raise for a source that no longer fits its stored rows. Ingest's own flags are no remedy once rows are stored."""
    if is_lost(record) and (options.label is not None or record["reordered"]):
        raise SourceError("the store's record of it was lost with the index. Run its ingest again first.")
    if options.label is not None and not exists(source.path):
        raise SourceError(
            "it is gone. If it has moved, tell the store with `shardwin ingest NEW_PLACE -o STORE --replace`."
        )
    if options.label is not None and not Contents().same(source, record):
        raise SourceError("it has changed since it was ingested. Ingest it again with --replace first.")
    if source.ranges and source.ranges.axis and axis is None:
        raise SourceError("the store has no times. Give --label-ranges rows, in the columns start and stop.")
    by_id = source.ranges and any(each.series is not None for each in source.ranges.ranges)
    if by_id and _id_of(series[0], source, 0) is None:
        raise SourceError("it was not cut into series by id. Leave the column series out of --label-ranges.")


def _by_column(source: SourceFile, rows: int, options: Options) -> Iterator[Labels]:
    with open_table(source.path, options) as table:
        if (
            options.background is not None
            and options.label is not None
            and not ColumnFinder(table).find(options.label)
        ):
            for start in range(0, rows, BLOCK_ROWS):
                yield Labels(
                    [class_name(options.background)], np.zeros(min(BLOCK_ROWS, rows - start), np.int32)
                )
            return
        column = ColumnFinder(table).one("label", options.label)
        assert column is not None
        check_label_every(table, column, options)
        for batch in table.batches([], [column]):
            yield Labels.of(batch.cells(column))


def _ids(
    labeled: Iterable[tuple[str, Iterator[Labels]]], encoder: LabelEncoder, progress: Progress
) -> Generator[NDArray[Any], None, None]:
    for where, blocks in labeled:
        done = 0
        try:
            for labels in blocks:
                progress.advance(4 * len(labels.codes))
                yield encoder.encode(labels)
                done += len(labels.codes)
        except SourceError as error:
            row = f"row {done + error.row} (from 0): " if isinstance(error, CellError) else ""
            raise ShardwinError(printable(f"{where}: {row}{error}")) from None


def _of_each(
    function: SeriesFunction, series: Sequence[StoredSeries]
) -> Iterator[tuple[str, Iterator[Labels]]]:
    return ((each.name, map(_as_labels, results_for(function, each, "labels"))) for each in series)


def _as_labels(values: NDArray[Any]) -> Labels:
    if values.dtype.kind in "biuf":
        return Labels.of(values)
    return Labels.of(pa.array(["" if value is None else str(value) for value in values.tolist()]))


def _from_spool(pieces: Sequence[Spooled]) -> Iterator[tuple[str, Iterator[Labels]]]:
    def labels(piece: Spooled) -> Iterator[Labels]:
        for ids, codes in map(distinct, piece.blocks()):
            yield Labels([piece.names.get(each) for each in ids], codes)

    return ((piece.series, labels(piece)) for piece in pieces)
