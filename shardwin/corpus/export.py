"""Writing the rows of a view to a Parquet file, a few megabytes at a time."""

import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from shardwin.corpus.view import View
from shardwin.errors import ShardwinError, printable
from shardwin.io.access import is_url
from shardwin.store.schema import DEFAULT_LABELS, FEATURES, MASK, TARGETS, TIME, label_field

_ROW_GROUP_BYTES = 2**25


def write_parquet(view: View, path: str | os.PathLike[str]) -> None:
    """Write the file under another name first, so that an export that is cut short leaves no file at `path`."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    if is_url(path):
        raise ShardwinError("to_parquet writes a local file. Write one, and then upload it.")
    final = Path(path).expanduser()
    draft = final.with_name(f".{final.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with draft.open("wb") as file, pq.ParquetWriter(file, _table(view, 0, 0, 0).schema) as writer:
            for tables in _row_groups(view):
                writer.write_table(pa.concat_tables(tables))
        draft.replace(final)
    except OSError as error:
        raise ShardwinError(
            f"Cannot write {printable(path)}: {error.strerror or error}. Give a file in a folder that you can write."
        ) from error
    finally:
        draft.unlink(missing_ok=True)


def _row_groups(view: View) -> Iterator[list[Any]]:
    """Yield the tables of each row group. Short series share one."""
    schema = view.snapshot.schema
    spans = view.spans
    size = max(_ROW_GROUP_BYTES // (32 + sum(schema.spec(field).row_bytes for field in schema.fields)), 1)
    tables = []
    held = 0
    for series, start, stop in np.stack([spans.series, spans.starts, spans.stops], axis=1).tolist():
        for first in range(start, stop, size):
            tables.append(_table(view, series, first, min(first + size, stop)))
            held += len(tables[-1])
            if held >= size:
                yield tables
                tables = []
                held = 0
    if tables:
        yield tables


def _table(view: View, series: int, start: int, stop: int) -> Any:
    """Return corpus rows of one series. A column whose name is already taken gets a trailing underscore."""
    import pyarrow as pa

    snapshot = view.snapshot
    schema = snapshot.schema
    features = dict(
        zip(view.column_names, snapshot.read(FEATURES, start, stop).T[list(view.columns)], strict=True)
    )
    columns: dict[str, Any] = {}

    def add(name: str, values: Any) -> None:
        while name in columns or name in features:
            name += "_"
        columns[name] = values

    add(
        "series",
        pa.DictionaryArray.from_arrays(np.zeros(stop - start, np.int32), [snapshot.series_names[series]]),
    )
    add("row", np.arange(start, stop) - snapshot.series_starts[series])
    if axis := schema.time:
        kind = pa.timestamp("ns", axis.zone) if axis.kind == "datetime" else None
        add(axis.name, pa.array(snapshot.read(TIME, start, stop), kind))
    columns |= features
    if schema.targets:
        for name, values in zip(schema.targets, snapshot.read(TARGETS, start, stop).T, strict=True):
            add(name, values)
    for labels in schema.label_sets:
        ids = snapshot.read(label_field(labels.name), start, stop)
        # A column of Parquet has one type.
        is_mixed = len({isinstance(each, str) for each in labels.classes}) > 1
        classes = pa.array(list(map(str, labels.classes)) if is_mixed else labels.classes)
        add(
            "label" if labels.name == DEFAULT_LABELS else labels.name,
            classes.take(pa.array(ids, mask=ids < 0)),
        )
    if schema.mask_shape:
        for number, flags in enumerate(snapshot.read(MASK, start, stop).T):
            add(f"mask{number}", flags)
    elif schema.mask_shape is not None:
        add("mask", snapshot.read(MASK, start, stop))
    return pa.table(columns)
