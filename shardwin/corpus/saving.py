"""Writing the rows of a view to a new store."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.corpus.metadata import series_metadata
from shardwin.corpus.outdated import saved_label_records
from shardwin.corpus.view import Spans, View
from shardwin.errors import ShardwinError, ShardwinWarning, listing, printable
from shardwin.io.opening import refuse_bucket_settings
from shardwin.io.storage import Storage
from shardwin.store.index import PartIndex
from shardwin.store.label_sets import RECORDS
from shardwin.store.read.arrays import ArrayPart
from shardwin.store.read.snapshot import Snapshot
from shardwin.store.roster import Roster, runs_of
from shardwin.store.schema import FEATURES, FORMAT_VERSION, Schema
from shardwin.store.series import BY_NAME, SeriesTable
from shardwin.store.write.part_writer import PartWriter
from shardwin.store.write.writer import StoreWriter, open_writer

PART_BYTES = 2**26
BATCH_BYTES = 2**22

SavedSeries = tuple[str, int, int]
"""The name of a series in the new store, and the start and the stop of its corpus rows."""


def save_rows(view: View, storage: Storage) -> None:
    """The store gets all its rows in one version, so a save that is cut short never passes for a whole one."""
    snapshot = view.snapshot
    _warn_of_echoes(snapshot, view.columns)
    if not view.spans.lengths.any():
        raise ShardwinError("The corpus has no rows to save.")
    old = snapshot.schema
    schema = replace(
        old,
        columns=view.column_names,
        dtype=_stored(old.dtype),
        format=FORMAT_VERSION,
        target_dtype=_stored(old.target_dtype),
    )

    def read(start: int, stop: int) -> dict[str, NDArray[Any]]:
        rows = {field: snapshot.read(field, start, stop) for field in schema.fields}
        return rows | {FEATURES: rows[FEATURES].take(view.columns, axis=1)}

    refuse_bucket_settings(storage)
    with open_writer(storage) as store:
        if store.parts:
            raise ShardwinError(f"{printable(storage.url)} is a store already. Save to a new folder.")
        store.commit(schema, [], [], False, {})
        groups = enumerate(saved_parts(view, schema.spec(FEATURES).row_bytes))
        read_bytes = old.spec(FEATURES).row_bytes
        parts = [write_saved_part(read, some, schema, storage, number, read_bytes) for number, some in groups]
        records = saved_label_records(view, _names_of(snapshot, view.spans))
        commit_saved(store, schema, parts, view, {RECORDS: records} if records else {})


def saved_parts(view: View, row_bytes: int) -> list[list[SavedSeries]]:
    """Return the series of each part of a store that has the view's rows."""
    spans = view.spans
    # A series without rows joins the part before it, and at the start the first.
    rows_before = np.where(spans.lengths > 0, np.cumsum(spans.lengths) - spans.lengths, 0)
    numbers = np.maximum.accumulate(rows_before * row_bytes // PART_BYTES).tolist()
    series = list(
        zip(_names_of(view.snapshot, spans), spans.starts.tolist(), spans.stops.tolist(), strict=True)
    )
    return [[series[i] for i in group] for _, group in groupby(range(len(spans)), numbers.__getitem__)]


def write_saved_part(
    read: Callable[[int, int], Mapping[str, NDArray[Any]]],
    series: Sequence[SavedSeries],
    schema: Schema,
    storage: Storage,
    number: int,
    read_bytes: int = 0,
) -> PartIndex:
    """Write one of the `saved_parts`. `read(start, stop)` gives each field's rows, and is called in corpus order.

    `read_bytes` is what `read` holds for each row, if that is more than it returns.
    """
    step = max(BATCH_BYTES // max(schema.spec(FEATURES).row_bytes, read_bytes), 1)
    with PartWriter(storage, schema) as writer:
        for name, start, stop in series:
            writer.begin_series(name)
            for first in range(start, stop, step):
                rows = read(first, min(first + step, stop))
                writer.append(
                    {field: np.asarray(rows[field], schema.spec(field).dtype) for field in schema.fields}
                )
        return writer.finish((0, number))


def commit_saved(
    store: StoreWriter, schema: Schema, parts: Sequence[PartIndex], view: View, ingest: Mapping[str, Any]
) -> None:
    """Commit the parts as a complete store, whose series have the metadata and the numbers that they have in view."""
    names = _names_of(view.snapshot, view.spans)
    table = _table_of(view.snapshot, view.spans, names)
    store.commit(schema, parts, [], True, ingest, table, _roster_of(view, names))


def _names_of(snapshot: Snapshot, spans: Spans) -> list[str]:
    """Windows must not cross a hole in a view, so the rows after one become a series called "name@row"."""
    rows = spans.starts - snapshot.series_starts[spans.series]
    follows = np.diff(spans.series, prepend=-1) == 0
    positions = zip(spans.series.tolist(), rows.tolist(), follows.tolist(), strict=True)
    return [snapshot.series_names[series] + f"@{row}" * after_hole for series, row, after_hole in positions]


def _roster_of(view: View, names: Sequence[str]) -> Roster:
    """A series that begins after a hole gets a new number, and follows the series that it was cut from in a split."""
    snapshot = view.snapshot
    roster = snapshot.roster
    series = view.spans.series
    count = max(roster.count, int(snapshot.series_numbers.max()) + 1)
    cut_off = np.flatnonzero(np.diff(series, prepend=-1) == 0)
    numbers = snapshot.series_numbers[series]
    numbers[cut_off] = count + np.arange(len(cut_off))
    wholes = {names[span]: snapshot.series_names[series[span]] for span in cut_off.tolist()}
    continues = {piece: roster.continues.get(whole, whole) for piece, whole in wholes.items()}
    return replace(
        roster,
        runs=runs_of(numbers),
        count=count + len(cut_off),
        founding=roster.founding or count,
        gone=tuple(each for each in roster.gone if each.number in view.gone),
        holes=(),
        continues={**roster.continues, **continues},
    )


def _table_of(snapshot: Snapshot, spans: Spans, names: Sequence[str]) -> SeriesTable | None:
    known = series_metadata(snapshot)
    rows = {
        name: known[series]
        for name, series in zip(names, spans.series.tolist(), strict=True)
        if known[series]
    }
    return SeriesTable([BY_NAME], [[name] for name in rows], list(rows.values())) if rows else None


def _stored(dtype: str) -> str:
    return "uint8" if dtype == "bool" else dtype


def _warn_of_echoes(snapshot: Snapshot, columns: Sequence[int]) -> None:
    """Arrays show that a feature is the label itself, and a dataset guards against that. A copy cannot show it."""
    echoes = {
        column for part in snapshot.parts if isinstance(part, ArrayPart) for column in part.echoes.values()
    }
    if names := [snapshot.schema.columns[column] for column in columns if column in echoes]:
        warnings.warn(
            f"The labels or targets are also saved as the features {listing(names)}, where a model can read them. "
            "Leave those out with select(columns=), or pass a copy if they are meant to be there.",
            ShardwinWarning,
            stacklevel=4,
        )
