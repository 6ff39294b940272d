"""How a read task's rows get into the buffer.

A task in the buffer's own process writes them there. One in another process sends back those that are needed.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from shardwin.arithmetic import Ints
from shardwin.parts.bulk import PartRows, read_each_into
from shardwin.parts.snapshot import Part
from shardwin.select.rule import Fetch
from shardwin.store.schema import Schema
from shardwin.store.shards import ReadCost


@dataclass(frozen=True, slots=True)
class RowRange:
    """Rows `start` to `stop` of a part, for the buffer from `row` on. They may end in the last chunk's padding."""

    part: Part
    fetch: Fetch
    start: int
    stop: int
    row: int


ReadInto = Callable[[Sequence[RowRange], Sequence[NDArray[Any]]], None]
"""Puts the stored rows of each range into its C-contiguous array."""


class Destination(Protocol):
    def place(self, field: str, row: int, count: int) -> AbstractContextManager[NDArray[Any]]:
        """C-contiguous memory for `count` stored rows, which on leaving become the buffer's from `row` on."""

    def fill(self, ranges: Sequence[RowRange], read: ReadInto) -> Sequence[RowRange]:
        """Take in those ranges that can be read many at a time. It returns the others, which are left to `place`."""


@dataclass(frozen=True)
class RemoteRows:
    """`values` are the `wanted` ones of the buffer's rows from `row` on, in the columns of `fetch`."""

    fetch: Fetch
    row: int
    wanted: NDArray[np.bool_]
    values: NDArray[Any]

    def write_to(self, destination: Destination) -> None:
        with destination.place(self.fetch.field, self.row, len(self.wanted)) as out:
            table = out.reshape(len(out), -1)
            if len(self.fetch.columns) == table.shape[1]:
                table[self.wanted] = self.values
            else:
                table[np.ix_(np.flatnonzero(self.wanted), np.array(self.fetch.columns))] = self.values


def read_ranges(
    schema: Schema,
    ranges: Sequence[RowRange],
    destination: Destination | None,
    cost: ReadCost,
    starts: Ints | None = None,
) -> list[RemoteRows]:
    """Without a `destination` the rows are returned: all, or those of the windows at the buffer rows `starts`."""
    if destination is None:
        starts = None if starts is None else np.sort(starts)
        return [_pack(schema, wanted, starts, cost) for wanted in ranges]

    def read(some: Sequence[RowRange], outs: Sequence[NDArray[Any]]) -> None:
        wanted = [PartRows(rows.part, rows.fetch.field, rows.start, rows.stop) for rows in some]
        read_each_into(wanted, outs, cost)

    for rows in destination.fill(ranges, read):
        with destination.place(rows.fetch.field, rows.row, rows.stop - rows.start) as out:
            read([rows], [out])
    return []


def _pack(schema: Schema, rows: RowRange, starts: Ints | None, cost: ReadCost) -> RemoteRows:
    fetch = rows.fetch
    out = schema.spec(fetch.field).empty(rows.stop - rows.start)
    rows.part.read_into(fetch.field, rows.start, rows.stop, out, cost)
    wanted = np.arange(rows.start, rows.stop) < rows.part.rows
    if starts is not None:
        in_buffer = rows.row + np.arange(len(out))
        begun = np.searchsorted(starts, in_buffer - fetch.first, "right")
        wanted &= begun > np.searchsorted(starts, in_buffer - fetch.last)
    values = out.reshape(len(out), -1)[wanted]
    if len(fetch.columns) < values.shape[1]:
        values = values.take(fetch.columns, axis=1)
    return RemoteRows(fetch, rows.row, wanted, values)
