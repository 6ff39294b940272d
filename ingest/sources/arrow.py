"""Parquet, Feather and Arrow files."""

import itertools
import os
import re
import zoneinfo
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardwin.ingest.options import Options
from shardwin.ingest.sources.arrays import transposed
from shardwin.ingest.sources.lists import LIST_NUMBER, STEP, ListRows, ReadFields, is_list
from shardwin.ingest.sources.numbers import parse_numbers
from shardwin.ingest.sources.table import (
    DATETIME,
    DURATION,
    NOT_NUMBERS,
    OTHER,
    TEXT,
    Batch,
    CellError,
    Cells,
    Column,
    SourceError,
    SourceTable,
    as_numpy,
    batch_rows,
    check_width,
    numbered,
    tidy,
)
from shardwin.ingest.sources.text.encoding import decoded

_FLOAT64 = pa.float64()
_LISTS_ADVICE = "If each is a series, pass --series-from lists."


class ArrowBatch(Batch):
    """A batch of Arrow columns.

    `arrays` holds an Arrow array for each column that was asked for. `missing` are words for no value.
    """

    def __init__(
        self, arrays: dict[int, Any], rows: int, decimal: str | None = ".", missing: Sequence[str] = ()
    ) -> None:
        self._arrays = arrays
        self.rows = rows
        self._decimal = decimal
        self._missing = missing

    def cells(self, column: int) -> Cells:
        array = self._arrays[column]
        if array.type == _FLOAT64:  # The commonest by far, and asked for once for each column of each batch.
            return as_numpy(array)
        if pa.types.is_dictionary(array.type):
            array = array.dictionary_decode()
        if _dtype(array.type) == TEXT:
            return _as_text(array)
        if pa.types.is_time(array.type):
            array = array.cast(pa.time64("ns")).cast(pa.int64()).cast(pa.duration("ns"))
        if pa.types.is_decimal(array.type) or (array.null_count and pa.types.is_boolean(array.type)):
            array = array.cast(pa.float64())
        return array.to_numpy(zero_copy_only=False)

    def numbers(self, columns: Sequence[int]) -> NDArray[Any]:
        values = []
        for position, column in enumerate(columns):
            cells = self.cells(column)
            try:
                values.append(
                    cells
                    if isinstance(cells, np.ndarray)
                    else parse_numbers(cells, self._decimal, self._missing)
                )
            except CellError as error:
                raise CellError(error.row, str(error), position) from None
        return np.stack(values).T


class _ArrowTable(SourceTable):
    """A field of equally long lists of numbers is as many columns, under the field's name as their key."""

    def __init__(self, schema: Any, rows: int, read: ReadFields, with_nulls: set[str]) -> None:
        super().__init__()
        check_width(len(schema))
        if len(set(schema.names)) < len(schema):
            raise SourceError("two of its columns have the same name. Rename one.")
        self.rows = rows
        self._read = read
        self._advice = "" if LIST_NUMBER in schema.names else f" {_LISTS_ADVICE}"
        self.columns = []
        self._places: list[tuple[str, int, int]] = []
        pandas = schema.pandas_metadata or {}
        indexes = pandas.get("index_columns", [])
        zones = _pandas_zones(pandas)
        for field in schema:
            name = tidy(field.name)
            width = self._list_width(field)
            dtype = _dtype(field.type.value_type if width else field.type)
            if field.name in with_nulls and dtype.startswith(("int", "uint", "bool")):
                dtype = "float64"
            check_width(len(self.columns) + width)
            zone = zones.get(field.name) or getattr(field.type, "tz", None)
            unit = (field.metadata or {}).get(b"units", b"").decode(errors="replace") or None
            self.columns += [Column(f"{name}.{i}", dtype, name, unit=unit) for i in range(width)] or [
                Column(
                    name, dtype, None, field.name in indexes, zone, field.name in (LIST_NUMBER, STEP), unit
                )
            ]
            self._places += [(field.name, i, width) for i in range(max(width, 1))]
            if width and self._advice:
                self.note(f"Each list in {name!r} is one row of {width} columns.{self._advice}")
            elif is_list(field.type):
                self.advice = self._advice
        for index in indexes:
            if isinstance(index, dict) and index.get("name") is not None and LIST_NUMBER not in schema.names:
                self._add_range(str(index["name"]), index["start"], index["step"])

    @property
    def fields(self) -> list[str]:
        """The field that holds each of the file's own columns."""
        return [name for name, _, _ in self._places]

    def _add_range(self, name: str, start: int, step: int) -> None:
        """pandas stores an evenly spaced index as its ends alone."""
        if all(column.name != name for column in self.columns):
            self.add(Column(name, "int64"), lambda rows, _: start + step * numbered(rows))

    def _batches(self, numbers: Sequence[int], cells: Sequence[int]) -> Iterator[Batch]:
        wanted = {column: self._places[column] for column in (*numbers, *cells)}
        widths = {name: width for name, _, width in wanted.values()}
        step = max(batch_rows(8 * len(wanted)), 512)
        for whole in self._read(list(widths), step):
            for start in range(0, whole.num_rows, step):
                batch = whole.slice(start, step)
                fields = {
                    name: _split(name, batch.column(name), width, self._advice)
                    for name, width in widths.items()
                }
                yield ArrowBatch({c: fields[name][i] for c, (name, i, _) in wanted.items()}, batch.num_rows)

    def _list_width(self, field: Any) -> int:
        if not is_list(field.type) or _dtype(field.type.value_type) in NOT_NUMBERS:
            return 0
        if isinstance(field.type, pa.FixedSizeListType):
            return int(field.type.list_size)
        first = next((batch for batch in self._read([field.name], 1) if batch.num_rows), None)
        return 0 if first is None else len(first.column(field.name)[0].as_py() or ())


def frame_table(frame: Any, options: Options) -> SourceTable:
    """Return a source table over an Arrow table in memory."""
    with_nulls = {
        name for name, cells in zip(frame.column_names, frame.columns, strict=True) if cells.null_count
    }
    return _table(frame.schema, frame.num_rows, lambda *_: iter(frame.to_batches()), with_nulls, options)


def _table(schema: Any, rows: int, read: ReadFields, with_nulls: set[str], options: Options) -> SourceTable:
    if options.series_from != "lists":
        has_starts = "start" in schema.names and "start" not in options.names_in("drop")
        if has_starts and "target" in schema.names and is_list(schema.field("target").type):
            raise SourceError(
                f"each row has a start and a list. {_LISTS_ADVICE} If it is one row, pass --drop start."
            )
        return transposed(_ArrowTable(schema, rows, read, with_nulls), True, options)
    return list_table(schema, rows, read, options, with_nulls)


def list_table(
    schema: Any, rows: int, read: ReadFields, options: Options, with_nulls: Collection[str] = ()
) -> SourceTable:
    """Return a table with a series for each row of lists. Its columns `start` and `freq` give the times."""
    lists = ListRows(schema, rows, read, options)
    table = _ArrowTable(lists.schema, lists.rows, lists.read, set(with_nulls))
    fields = table.fields
    table.id_column = fields.index(LIST_NUMBER)
    table.step_column = fields.index(STEP)
    for index, (field, column) in enumerate(zip(fields, table.columns, strict=True)):
        if not column.implied and field not in lists.series:
            column = replace(column, constant=True, index=column.index or field in lists.aside)
            if field == "freq" and column.dtype == TEXT:
                table.freq = index
                column = replace(column, index=True)
            elif field == "start" and column.dtype in (TEXT, DATETIME) and (options.freq or "freq" in fields):
                column = replace(column, index=True, dtype=DATETIME)
            table.columns[index] = column
    if options.transpose and not lists.widths:
        table.warnings.add("--transpose does nothing to lists that hold no lists.")
    for name, width in lists.widths.items():
        if width > lists.length and not options.transpose:
            doubt = f"{name!r} has more columns than rows. If it has lists of channels, pass --transpose."
            if "start" in fields:  # GluonTS has the channels first.
                raise SourceError(doubt)
            table.warnings.add(doubt)
    return table


def open_parquet(path: str, options: Options, stack: ExitStack) -> SourceTable:
    from pyarrow import parquet

    def opened(**settings: Any) -> Any:
        source = stack.enter_context(pa.OSFile(os.fsencode(path)))
        return parquet.ParquetFile(
            source, buffer_size=2**16, pre_buffer=False, page_checksum_verification=True, **settings
        )

    def read(names: list[str], rows: int) -> Iterator[Any]:
        if old := [name for name in names if name in int96]:
            # Arrow lets INT96 times wrap around in nanoseconds; in milliseconds they can be checked.
            for batch in opened(coerce_int96_timestamp_unit="ms").iter_batches(columns=old):
                for name in old:
                    _check_years(name, batch.column(name))
        # A reader of all row groups at once holds on to more and more of them.
        for group in range(file.num_row_groups):
            yield from file.iter_batches(rows, row_groups=[group], columns=names, use_threads=False)

    file = opened()
    leaves = [file.schema.column(i) for i in range(len(file.schema))]
    int96 = {leaf.path for leaf in leaves if leaf.physical_type == "INT96"}
    whole = [i for i, leaf in enumerate(leaves) if leaf.physical_type in ("INT32", "INT64", "BOOLEAN")]
    groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
    with_nulls = {
        leaves[i].path for i in whole if any(getattr(g.column(i).statistics, "null_count", 0) for g in groups)
    }
    schema = file.schema_arrow
    # Without Arrow's own schema in the file, pandas's is only among the file's keys.
    schema = schema.with_metadata((file.metadata.metadata or {}) | (schema.metadata or {}))
    return _table(schema, file.metadata.num_rows, read, with_nulls, options)


def open_arrow(path: str, options: Options, stack: ExitStack) -> SourceTable:
    def read(names: list[str], rows: int) -> Iterator[Any]:
        source.seek(0)
        if magic == b"FEA1":
            from pyarrow import feather

            yield from feather.read_table(source).to_batches()
        elif magic == b"ARRO":
            file = pa.ipc.open_file(source)
            yield from (file.get_batch(i) for i in range(file.num_record_batches))
        else:
            yield from pa.ipc.open_stream(source)

    source = stack.enter_context(pa.memory_map(os.fsencode(path)))
    magic = source.read(4)
    sample = list(itertools.islice(read([], 0), 4))
    if not sample:
        raise SourceError("it has no rows.")
    schema = sample[0].schema
    rows = sum(batch.num_rows for batch in sample)
    if len(sample) == 4:
        rows = max(rows, rows * os.path.getsize(path) // max(sum(batch.nbytes for batch in sample), 1))
    with_nulls = {name for batch in sample for i, name in enumerate(schema.names) if batch[i].null_count}
    return _table(schema, rows, read, with_nulls, options)


def _pandas_zones(pandas: Mapping[str, Any]) -> dict[str, str]:
    """Parquet itself only knows whether times are in UTC."""
    zones = {}
    for column in pandas.get("columns", []):
        if zone := known_zone((column.get("metadata") or {}).get("timezone")):
            zones[column.get("field_name") or column["name"]] = zone
    return zones


def known_zone(name: object) -> str | None:
    """A zone's name or its offset, as a store keeps it."""
    if not isinstance(name, str):
        return None
    if offset := re.fullmatch(r"(?:UTC)?([+-]\d\d:\d\d)", name):
        return offset[1]
    try:
        return zoneinfo.ZoneInfo(name.rpartition("zoneinfo/")[2].removeprefix("dateutil/")).key
    except (ValueError, OSError, zoneinfo.ZoneInfoNotFoundError):
        return None


def _as_text(array: Any) -> Cells:
    try:
        return array.cast(pa.string())
    except pa.ArrowInvalid:
        return pa.array(
            [None if cell is None else decoded(cell)[0] for cell in array.to_pylist()], pa.string()
        )


def _split(name: str, array: Any, width: int, advice: str) -> list[Any]:
    if not width:
        return [array]
    values = array.flatten()
    if array.null_count or (array.value_lengths().to_numpy() != width).any():
        raise SourceError(
            f"the lists in {name!r} are not all {width} long.{advice or ' Leave it out with --drop.'}"
        )
    return [values.take(np.arange(i, len(values), width)) for i in range(width)]


def _check_years(name: str, times: Any) -> None:
    try:
        times.cast(pa.timestamp("ns"))
    except pa.ArrowInvalid:
        raise SourceError(f"{name!r} has times outside the years 1678 to 2261. Correct them.") from None


def _dtype(kind: Any) -> str:
    if pa.types.is_dictionary(kind):
        return _dtype(kind.value_type)
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return {"halffloat": "float16", "float": "float32", "double": "float64"}.get(str(kind), str(kind))
    if pa.types.is_decimal(kind):
        return "float64"
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return DATETIME
    if pa.types.is_duration(kind) or pa.types.is_time(kind):
        return DURATION
    textual = any(word in str(kind) for word in ("string", "binary", "null"))
    return TEXT if textual and not pa.types.is_nested(kind) else OTHER
