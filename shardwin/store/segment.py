"""An index segment: the `PartIndex` of any number of parts as one file."""

import io
import json
import re
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.store.checksum import crc32c
from shardwin.store.index import ArrayRecord, ColumnIndex, LabelIndex, PackedNames, PartIndex
from shardwin.store.schema import FEATURES, MOMENTS, NONFINITE, UNLABELED, Schema, column_field, moments_field

_PACKED_FROM = 2000
_ARRAY_PATH = re.compile(r"parts/[\w-]+/[\w-]+", re.ASCII)
_ZIP_HEADER = struct.Struct("<14xI8xHH")
"""A zip member's CRC-32, and the sizes of the two fields between the header and its data."""


def encode_segment(parts: Sequence[PartIndex]) -> bytes:
    """An .npz of the parts' tables end to end, and of JSON records that say how long each part's are."""
    records = json.dumps([record_of(part) for part in parts])
    indexes = [index for part in parts for index in part.labels.values()]
    columns = [column for part in parts for column in part.columns]
    tables: dict[str, list[NDArray[Any]]] = {
        "records": [np.frombuffer(records.encode(), np.uint8)],
        "series_rows": [part.series_rows for part in parts],
        "labels": [np.empty((0, 3), np.int32), *(index.entries for index in indexes)],
        "nonfinite_chunks": [part.nonfinite_chunks for part in parts],
        "times": [part.times for part in parts],
        "moments": [part.moments[None] for part in parts],
        "runs": [index.runs for index in indexes if index.runs is not None],
        "series_times": [part.series_times for part in parts if part.series_times is not None],
        "column_moments": [column.moments[None] for column in columns],
        "column_chunks": [column.nonfinite_chunks for column in columns],
    }
    members: dict[str, Any] = {name: np.concatenate(some) for name, some in tables.items() if some}
    file = io.BytesIO()
    np.savez_compressed(file, **members)
    return file.getvalue()


def record_of(part: PartIndex) -> dict[str, Any]:
    record = {
        "order": part.order,
        "series": list(part.series_names),
        "arrays": {field: record.as_json() for field, record in part.arrays.items()},
        "labels": [[name, index.background, len(index.entries)] for name, index in part.labels.items()],
        "nonfinite_chunks": len(part.nonfinite_chunks),
        "times": len(part.times),
        "sources": list(part.sources),
    }
    optional = {
        "runs": {name: len(index.runs) for name, index in part.labels.items() if index.runs is not None},
        "series_times": part.series_times is not None,
        "columns": [[column.name, len(column.nonfinite_chunks)] for column in part.columns],
    }
    return record | {name: value for name, value in optional.items() if value}


def decode_segment(data: bytes, schema: Schema) -> Iterator[PartIndex]:
    """Yield the parts of a segment. Raise ValueError, KeyError, TypeError or the like if it makes no sense."""
    with np.load(io.BytesIO(data), allow_pickle=False) as file:
        records = json.loads(str(file["records"].data, "utf-8"), object_hook=_with_packed_names)
        tables = {name: file[name] for name in file.files if name != "records"}
    used = dict.fromkeys(tables, 0)

    def take(name: str, count: int) -> NDArray[Any]:
        some: NDArray[Any] = tables[name][used[name] : used[name] + count]
        used[name] += count
        if len(some) != count:
            raise ValueError(f"the table {name} is too short")
        return some

    for record in records:
        runs = {name: take("runs", count) for name, count in record.get("runs", {}).items()}
        part = PartIndex(
            order=tuple(record["order"]),
            series_names=record["series"],
            series_rows=take("series_rows", len(record["series"])),
            arrays={field: ArrayRecord.from_json(array) for field, array in record["arrays"].items()},
            labels={
                name: LabelIndex(common, take("labels", count), runs.get(name))
                for name, common, count in record["labels"]
            },
            nonfinite_chunks=take("nonfinite_chunks", record["nonfinite_chunks"]),
            times=take("times", record["times"]),
            moments=take("moments", 1)[0],
            sources=record["sources"],
            columns=tuple(
                ColumnIndex(name, take("column_moments", 1)[0], take("column_chunks", count))
                for name, count in record.get("columns", ())
            ),
            series_times=take("series_times", len(record["series"])) if "series_times" in record else None,
        )
        _check(part, schema)
        yield part


def _with_packed_names(fields: dict[str, Any]) -> dict[str, Any]:
    """Check the names in a part's record, and pack a long list of them before the next record is parsed."""
    if "order" in fields and "arrays" in fields:
        if not all(type(name) is str for name in fields["series"]):
            raise ValueError("a series' name is of the wrong type")
        if fields.get("series_times") and len(fields["series"]) >= _PACKED_FROM:
            fields["series"] = PackedNames(fields["series"])
    return fields


def is_whole(file: bytes) -> bool:
    """Whether a segment's file ends with the checksum of the rest."""
    return len(file) > 4 and crc32c(file[:-4]).to_bytes(4, "little") == file[-4:]


def salvage_records(file: bytes) -> dict[str, Mapping[str, Any]]:
    """Return the records that can still be read of a damaged segment, by the part's path.

    They are the archive's first member, so they survive damage to the others.

    zipfile cannot open an archive whose end is lost.
    """
    try:
        checksum, name_bytes, extra_bytes = _ZIP_HEADER.unpack_from(file)
        member = zlib.decompressobj(-zlib.MAX_WBITS).decompress(
            file[_ZIP_HEADER.size + name_bytes + extra_bytes :]
        )
        if zlib.crc32(member) != checksum:
            return {}
        records = json.loads(np.load(io.BytesIO(member), allow_pickle=False).tobytes())
        paths = [array["path"] for record in records for array in record["arrays"].values()]
        if not all(map(_ARRAY_PATH.fullmatch, paths)):
            return {}
        return {record["arrays"][FEATURES]["path"].rpartition("/")[0]: record for record in records}
    except (struct.error, zlib.error, ValueError, KeyError, TypeError, AttributeError, EOFError):
        return {}


def _check(part: PartIndex, schema: Schema) -> None:
    needed = {*schema.fields, MOMENTS, *([NONFINITE] if len(part.nonfinite_chunks) else [])}
    needed |= {field(column.name) for column in part.columns for field in (column_field, moments_field)}
    if needed - set(part.arrays) or {labels.name for labels in schema.label_sets} - set(part.labels):
        raise ValueError("a part lacks an array that the manifest promises")
    if not all(_ARRAY_PATH.fullmatch(array.path) for array in part.arrays.values()):
        raise ValueError("an array's path leads outside parts/")
    if (part.series_rows < 0).any() or part.moments.shape != (5, schema.value_count):
        raise ValueError("a part's tables do not fit the manifest")
    if not all(type(n) is int for n in part.order):
        raise ValueError("a part's order is of the wrong type")
    chunks, blocks = -(-part.rows // schema.chunk_rows), -(-part.rows // schema.block_rows)
    if len(part.times) != (blocks if schema.time else 0) or not _within(part.nonfinite_chunks, 0, chunks):
        raise ValueError("a part's tables do not fit its rows")
    if schema.joined and schema.time and part.series_times is None:
        raise ValueError("a part lacks the times at which its series are joined")
    if part.links and sum(stop - start for link in part.links for start, stop in link.spans) != part.rows:
        raise ValueError("a part's sources do not have its rows")
    for labels in schema.label_sets:
        index = part.labels[labels.name]
        classes = len(labels.classes)
        chunk, ids, rows = index.entries.T
        fits = _within(chunk, 0, chunks) and _within(rows, 1, schema.chunk_rows + 1)
        if not fits or not _within(np.append(ids, index.background), UNLABELED, classes):
            raise ValueError("a part's class counts do not fit its rows or the classes")


def _within(values: NDArray[Any], least: int, stop: int) -> bool:
    return values.dtype.kind == "i" and bool(((values >= least) & (values < stop)).all())
