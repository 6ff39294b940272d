"""Which series each row belongs to, and signs that a file has more series than the command says."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.ingest.options import Options
from shardwin.ingest.read.roles import Roles
from shardwin.ingest.sources.table import (
    OTHER,
    TEXT,
    Batch,
    CellError,
    SourceError,
    SourceTable,
    distinct,
    first_true,
    name_key,
    series_ids,
)
from shardwin.store.series import joined_id

_TOTALS = ("total", "totals", "grandtotal", "subtotal", "sum")


class Ids:
    """The ids of the rows in one pass over a table. `suspects` are the columns without a role that could hold ids."""

    def __init__(self, table: SourceTable, roles: Roles, options: Options) -> None:
        self._options = options
        self._table = table
        self._columns = roles.series
        self._spellings: dict[tuple[int, str], str] = {}
        self._first: dict[int, Any] = {}
        self._repeating: set[int] = set()
        self.suspects = [i for i in roles.indexes if i != roles.time and self._could_hold_ids(i)]

    def of(self, batch: Batch) -> NDArray[Any]:
        """Return each row's id, as text."""
        found = [self._names(batch, position) for position in range(len(self._columns))]
        if len(found) == 1:
            names, codes = found[0]
            return np.array(names, object).take(codes)
        rows, codes = np.unique(np.column_stack([codes for _, codes in found]), axis=0, return_inverse=True)
        ids = [
            joined_id([names[code] for (names, _), code in zip(found, row, strict=True)])
            for row in rows.tolist()
        ]
        return np.array(ids, object).take(codes.reshape(-1))

    def watch(self, batch: Batch) -> None:
        """An index holds ids if its values repeat, and are not all the same."""
        for column in self.suspects:
            values, _ = distinct(batch.cells(column))
            first = self._first.setdefault(column, values[0])
            if 2 * len(values) <= batch.rows:
                self._repeating.add(column)
            if column in self._repeating and values != [first]:
                name = self._table.columns[column].name
                self._table.warnings.add(
                    f"the index {name!r} has several values that repeat, and their rows are read as one series. "
                    f"Name it in --series to keep them apart, or else in --drop."
                )

    def look_among(
        self, batch: Batch, features: NDArray[Any], columns: Sequence[int], times: NDArray[Any]
    ) -> None:
        """Look for ids in a file's first rows: a feature or an index that goes through the same values at every time.

        Windows over such rows would mix the series.
        """
        count = int(np.argmax(times != times[0]))
        rows = min(len(times) // max(count, 1), 8) * count
        if self._columns or count < 2 or rows < 3 * count:
            return
        codes = [distinct(batch.cells(column))[1][:rows] for column in self.suspects]
        features = np.column_stack([features[:rows], *codes])
        columns = [*columns, *self.suspects]
        rounds = features[:rows].reshape(-1, count, len(columns))
        are_even = (times[:rows].reshape(-1, count) == times[:rows:count, None]).all()
        repeat = ((rounds == rounds[0]) & (rounds == np.rint(rounds))).all((0, 1))
        for position in np.flatnonzero(repeat & are_even).tolist():
            is_index = columns[position] in self.suspects
            if len(np.unique(rounds[0, :, position])) == 1 or (self._options.features and not is_index):
                continue
            doubt = (
                f"each time has a row for each value of {self._table.columns[columns[position]].name!r}. Name it in "
                "--series to keep them apart. If they are one series, "
                + ("name it in --drop." if is_index else "list the features in --features.")
            )
            if self._options.is_new_store:
                raise SourceError(doubt)
            self._table.warnings.add(doubt)

    def _could_hold_ids(self, position: int) -> bool:
        """An index without a name mostly numbers the rows, from 0 again wherever frames were joined."""
        column = self._table.columns[position]
        if self._table.is_text or column.implied or column.constant or column.dtype == OTHER:
            return False
        levels = sum(each.index for each in self._table.columns)
        return column.dtype == TEXT or levels > 1 or not column.name.startswith("__index_level_")

    def _names(self, batch: Batch, position: int) -> tuple[list[str], NDArray[Any]]:
        values, codes = distinct(batch.cells(self._columns[position]))
        names = series_ids(values)
        if "" in names:
            raise CellError(
                first_true(codes == names.index("")), "the series' id is missing. Fill it in.", position
            )
        for name in names:
            key = name_key(name).rstrip(".")
            if key in _TOTALS and not self._table.is_text:
                self._table.warnings.add(
                    f"{name!r} becomes a series. If it sums up the others, remove its rows."
                )
            if (first := self._spellings.setdefault((position, key), name)) != name:
                self._table.note(f"The ids {first!r} and {name!r} look alike, but are different series.")
                break
        return names, codes
