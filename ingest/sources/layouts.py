"""A file's arrays as one table: side by side, one after the other, or as the series of --series-from."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardwin.errors import listing
from shardwin.ingest.options import Options
from shardwin.ingest.sources.arrays import ArrayTable, main_key
from shardwin.ingest.sources.lazy import Array, by_rows, stated
from shardwin.ingest.sources.table import (
    NOT_NUMBERS,
    TEXT,
    Batch,
    Cells,
    Column,
    SourceError,
    SourceTable,
    name_key,
    numbered,
)

GROUP = "{group}"

Members = Callable[[], Iterable[tuple[str, SourceTable]]]
"""Each table with its name, from the first on."""

Found = Mapping[str, Array | str]
"""Arrays by key. A string instead of an array says why it is not read."""

GROUPS_ADVICE = "To make a series of each, pass --series-from groups."


class StackedTable(SourceTable):
    """Tables one after the other. `first` gives the columns, which the others must have too, under the same names."""

    def __init__(self, first: SourceTable, members: Members) -> None:
        super().__init__()
        self._members = members
        self._names = [column.name for column in first.columns]
        self.columns = list(first.columns)
        self.rows = first.rows
        self.is_text = first.is_text
        self.decimal = first.decimal
        self.misfits = list(first.misfits)
        self._take_findings(first)

    def _batches(self, numbers: Sequence[int], cells: Sequence[int]) -> Iterator[Batch]:
        done = 0
        for name, table in self._members():
            indexes = self._places(name, table, [*numbers, *cells])
            own_cells = [indexes[column] for column in cells if column < len(indexes)]
            for batch in table.batches([indexes[column] for column in numbers], own_cells):
                if table.empty_row is not None and self.empty_row is None:
                    self.empty_row = done + table.empty_row
                yield _StackedBatch(batch, indexes, name, batch.rows)
                done += batch.rows
            self._take_findings(table)

    def _take_findings(self, table: SourceTable) -> None:
        self.notes += [note for note in table.notes if note not in self.notes]
        self.warnings |= table.warnings

    def _places(self, name: str, table: SourceTable, wanted: Sequence[int]) -> list[int]:
        names = [column.name for column in table.columns]
        if sorted(names) != sorted(self._names):
            raise SourceError(
                f"{name} has the columns {listing(names)}, where the first has {listing(self._names)}. "
                "Make them alike, or leave it out with --drop."
            )
        by_name = {each: index for index, each in enumerate(names)}
        indexes = list(range(len(names))) if names == self._names else [by_name[each] for each in self._names]
        for column in (column for column in wanted if column < len(indexes)):
            ours = self.columns[column]
            theirs = table.columns[indexes[column]]
            if not table.is_text and _nature(ours) != _nature(theirs):
                raise SourceError(
                    f"in {name}, {ours.name!r} holds {_nature(theirs)}, and in the first {_nature(ours)}. "
                    "Make them alike."
                )
        return indexes


@dataclass
class _StackedBatch(Batch):
    _batch: Batch
    _places: Sequence[int]
    _name: str
    rows: int

    def cells(self, column: int) -> Cells:
        if column == len(self._places):
            return pa.repeat(self._name, self.rows)
        return self._batch.cells(self._places[column])

    def numbers(self, columns: Sequence[int]) -> NDArray[Any]:
        return self._batch.numbers([self._places[column] for column in columns])


def groups_as_series(tables: Mapping[str, SourceTable]) -> SourceTable:
    """Return the tables one after the other, with an id column of their names."""
    if not tables:
        raise SourceError("it has no group left for --series-from groups. Check --drop.")
    members = sorted(tables.items(), key=lambda member: re.sub(r"\d+", lambda n: n[0].zfill(20), member[0]))
    stacked = StackedTable(members[0][1], lambda: members)
    stacked.rows = sum(table.rows for table in tables.values())
    stacked.misfits = list({each.key: each for table in tables.values() for each in table.misfits}.values())
    kinds: dict[str, set[str]] = {column.name: set() for column in stacked.columns}
    for column in (column for table in tables.values() for column in table.columns):
        kinds.get(column.name, set()).add(column.dtype)
    for index, column in enumerate(stacked.columns):
        if kinds[column.name].isdisjoint(NOT_NUMBERS):
            stacked.columns[index] = replace(column, dtype=np.result_type(*kinds[column.name]).name)
    stacked.id_column = len(stacked.columns)
    stacked.columns.append(Column(GROUP, TEXT, implied=True))
    return stacked


def _nature(column: Column) -> str:
    stated = [NOT_NUMBERS.get(column.dtype, "numbers"), column.unit, column.zone, column.calendar]
    return " in ".join(filter(None, stated))


def array_table(found: Found, options: Options) -> SourceTable:
    if options.series_from == "groups":
        return _by_group(found, options)
    if options.series_from == "first-axis":
        return _by_first_axis(found, options)
    table = ArrayTable(found, options)
    groups = _groups(found)
    if len(groups) > 1 and len({frozenset(members) for members in groups.values()}) == 1:
        table.advice = f" Its groups {listing(groups, 3)} are alike. {GROUPS_ADVICE}"
        if not options.features and not options.drop:
            table.warnings.add(
                f"The groups {listing(groups, 3)} are alike, and are read side by side as the columns of one "
                f"series. {GROUPS_ADVICE} If they are columns, name them in --features."
            )
    return table


def named_attributes(attributes: Mapping[str, Any], prefix: str, options: Options) -> dict[str, Array | str]:
    """The single values among a group's attributes that --label or --series names, as arrays."""
    wanted = set(map(name_key, options.names_in("label", "series")))
    values = {prefix + name: np.asarray(attributes[name]) for name in attributes if name_key(name) in wanted}
    return {key: value for key, value in values.items() if value.size == 1}


def _groups(found: Found) -> dict[str, dict[str, Array | str]]:
    groups: dict[str, dict[str, Array | str]] = defaultdict(dict)
    for key, array in found.items():
        group, _, name = key.rpartition("/")
        if group:
            groups[group][name] = array
    return groups


def _by_group(found: Found, options: Options) -> SourceTable:
    """Arrays outside the groups belong to each of them. Where there are no groups, each array is one."""
    shared = {key: array for key, array in found.items() if "/" not in key}
    groups = _groups(found)
    if not groups:
        groups = {key: {"": array} for key, array in shared.items() if isinstance(array, str) or array.shape}
        shared = {key: array for key, array in shared.items() if key not in groups}
    if "" in groups:
        raise SourceError("it holds one array, and no groups. Try --series-from first-axis.")
    dropped = options.names_in("drop")
    tables = {}
    for name in (name for name in groups if name not in dropped):
        try:
            tables[name] = ArrayTable(shared | groups[name], options)
        except SourceError as error:
            raise SourceError(f"in the group {name!r}: {error}") from None
    table = groups_as_series(tables)
    table.left_out = [name for name in groups if name in dropped]
    return table


def _by_first_axis(found: Found, options: Options) -> SourceTable:
    """Return a table of arrays of (series, rows, columns) or (series, rows).

    Arrays of (series,) and of (rows,) are repeated to fit.
    """
    arrays = {key: array for key, array in found.items() if not isinstance(array, str)}
    if not arrays:
        return ArrayTable(found, options)
    shape = arrays[main_key(arrays, options)].shape
    if len(shape) not in (2, 3) or not math.prod(shape):
        raise SourceError(
            f"--series-from first-axis needs (series, rows, columns), and it has shape {shape}."
        )
    count = shape[0]
    axis = len(shape) - 1 if options.transpose else 1
    length = shape[axis]
    flat = dict(found)
    for key, array in arrays.items():
        column = replace(stated(array), time_axis=None)
        own_axis = min(axis, len(array.shape) - 1)
        if array.shape[:1] == (count,) and len(array.shape) in (2, 3) and array.shape[own_axis] == length:
            width = array.shape[3 - own_axis :][:1] if len(array.shape) == 3 else ()
            read = partial(_joined_rows, array, own_axis)
        elif array.shape in ((count,), (count, 1), (length,)):
            is_time = name_key(key) in map(name_key, options.names_in("time"))
            per_row = array.shape == (length,) and (count != length or is_time)
            column = replace(column, constant=not per_row)
            width = ()
            read = partial(_repeated_rows, np.asarray(array[:]).reshape(-1), length, per_row)
        else:
            continue
        flat[key] = by_rows((count * length, *width), array.dtype, read, column)
    table = ArrayTable(flat, replace(options, transpose=False))
    if length == 1 and len(shape) == 3 and not options.transpose:
        table.warnings.add(
            f"each series has one row. If {shape} is (series, channels, rows), pass --transpose."
        )
    table.id_column = table.add(Column("{item}", "int64"), lambda rows, _: numbered(rows) // length)
    table.step_column = table.add(Column("{step}", "int64"), lambda rows, _: numbered(rows) % length)
    return table


def _joined_rows(array: Array, axis: int, start: int, stop: int) -> NDArray[Any]:
    """Return rows of all series end to end, in up to three reads: one's end, some whole ones, one's start."""
    length = array.shape[axis]
    pieces = []
    while start < stop:
        item, row = divmod(start, length)
        items = max((stop - start) // length, 1) if row == 0 else 1
        rows = slice(row, min(row + stop - start, length))
        piece = np.asarray(array[(slice(item, item + items), *[slice(None)] * (axis - 1), rows)])
        piece = np.moveaxis(piece, axis, 1)
        pieces.append(piece.reshape(-1, *piece.shape[2:]))
        start += len(pieces[-1])
    return np.concatenate(pieces)


def _repeated_rows(values: NDArray[Any], length: int, per_row: bool, start: int, stop: int) -> NDArray[Any]:
    rows = np.arange(start, stop)
    return values[rows % length if per_row else rows // length]
