"""Tables with the same columns, one after the other: a file's groups, or the pieces that a reader yields."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardwin.errors import listing
from shardwin.ingest.sources.table import NOT_NUMBERS, TEXT, Batch, Cells, Column, SourceError, SourceTable

GROUP = "{group}"

Members = Callable[[], Iterable[tuple[str, SourceTable]]]
"""Each table with its name, from the first on."""


class StackedTable(SourceTable):
    """`first` gives the columns. Those of the others are found by name, and must be the same."""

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
            places = self._places(name, table, [*numbers, *cells])
            own_cells = [places[column] for column in cells if column < len(places)]
            for batch in table.batches([places[column] for column in numbers], own_cells):
                if table.empty_row is not None and self.empty_row is None:
                    self.empty_row = done + table.empty_row
                yield _StackedBatch(batch, places, name, batch.rows)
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
        by_name = {each: place for place, each in enumerate(names)}
        places = list(range(len(names))) if names == self._names else [by_name[each] for each in self._names]
        for column in (column for column in wanted if column < len(places)):
            ours = self.columns[column]
            theirs = table.columns[places[column]]
            if not table.is_text and _nature(ours) != _nature(theirs):
                raise SourceError(
                    f"in {name}, {ours.name!r} holds {_nature(theirs)}, and in the first {_nature(ours)}. "
                    "Make them alike."
                )
        return places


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
    """With an id column of the tables' names."""
    if not tables:
        raise SourceError("it has no group left for --series-from groups. Check --drop.")
    members = sorted(tables.items(), key=lambda member: re.sub(r"\d+", lambda n: n[0].zfill(20), member[0]))
    stacked = StackedTable(members[0][1], lambda: members)
    stacked.rows = sum(table.rows for table in tables.values())
    stacked.misfits = list({each.key: each for table in tables.values() for each in table.misfits}.values())
    kinds: dict[str, set[str]] = {column.name: set() for column in stacked.columns}
    for column in (column for table in tables.values() for column in table.columns):
        kinds.get(column.name, set()).add(column.dtype)
    for place, column in enumerate(stacked.columns):
        if kinds[column.name].isdisjoint(NOT_NUMBERS):
            stacked.columns[place] = replace(column, dtype=np.result_type(*kinds[column.name]).name)
    stacked.id_column = len(stacked.columns)
    stacked.columns.append(Column(GROUP, TEXT, implied=True))
    return stacked


def _nature(column: Column) -> str:
    stated = [NOT_NUMBERS.get(column.dtype, "numbers"), column.unit, column.zone, column.calendar]
    return " in ".join(filter(None, stated))
