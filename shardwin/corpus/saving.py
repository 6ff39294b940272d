"""Writing the rows of a view to a new store."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from shardwin.corpus.metadata import series_metadata
from shardwin.corpus.view import Spans
from shardwin.errors import ShardwinError, ShardwinWarning, listing, printable
from shardwin.io.opening import refuse_bucket_settings
from shardwin.io.storage import Storage
from shardwin.store.index import PartIndex
from shardwin.store.read.arrays import ArrayPart
from shardwin.store.read.snapshot import Snapshot
from shardwin.store.schema import FEATURES, FORMAT_VERSION, Schema
from shardwin.store.series import BY_NAME, SeriesTable
from shardwin.store.write.part_writer import PartWriter
from shardwin.store.write.writer import open_writer

PART_BYTES = 2**26
BATCH_BYTES = 2**22


def save_rows(snapshot: Snapshot, spans: Spans, columns: Sequence[int], storage: Storage) -> None:
    """The store gets all its rows in one version, so a save that is cut short never passes for a whole one."""
    _warn_of_echoes(snapshot, columns)
    if not spans.lengths.any():
        raise ShardwinError("The corpus has no rows to save.")
    old = snapshot.schema
    schema = replace(
        old,
        columns=tuple(old.columns[column] for column in columns),
        dtype=_stored(old.dtype),
        format=FORMAT_VERSION,
        target_dtype=_stored(old.target_dtype),
    )
    # A series without rows joins the part before it, and at the start the first.
    rows_before = np.where(spans.lengths > 0, np.cumsum(spans.lengths) - spans.lengths, 0)
    names = _names_of(snapshot, spans)
    numbers = np.maximum.accumulate(rows_before * schema.spec(FEATURES).row_bytes // PART_BYTES).tolist()
    refuse_bucket_settings(storage)
    with open_writer(storage) as store:
        if store.parts:
            raise ShardwinError(f"{printable(storage.url)} is a store already. Save to a new folder.")
        store.commit(schema, [], [], False, {})
        parts = []
        for number, group in groupby(range(len(spans)), numbers.__getitem__):
            positions = list(group)
            series = [(names[i], int(spans.starts[i]), int(spans.stops[i])) for i in positions]
            parts.append(_write_part(snapshot, series, columns, schema, store.storage, number))
        store.commit(schema, parts, [], True, {}, _table_of(snapshot, spans, names))


def _names_of(snapshot: Snapshot, spans: Spans) -> list[str]:
    """Windows must not cross a hole in a view, so the rows after one become a series called "name@row"."""
    rows = spans.starts - snapshot.series_starts[spans.series]
    follows = np.diff(spans.series, prepend=-1) == 0
    positions = zip(spans.series.tolist(), rows.tolist(), follows.tolist(), strict=True)
    return [snapshot.series_names[series] + f"@{row}" * after_hole for series, row, after_hole in positions]


def _write_part(
    snapshot: Snapshot,
    series: Sequence[tuple[str, int, int]],
    columns: Sequence[int],
    schema: Schema,
    storage: Storage,
    number: int,
) -> PartIndex:
    step = max(BATCH_BYTES // snapshot.schema.spec(FEATURES).row_bytes, 1)
    with PartWriter(storage, schema) as writer:
        for name, start, stop in series:
            writer.begin_series(name)
            for first in range(start, stop, step):
                rows = {
                    field: snapshot.read(field, first, min(first + step, stop)) for field in schema.fields
                }
                rows[FEATURES] = rows[FEATURES].take(columns, axis=1)
                writer.append(
                    {field: np.asarray(each, schema.spec(field).dtype) for field, each in rows.items()}
                )
        return writer.finish((0, number))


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
