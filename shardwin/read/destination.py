"""How a read task's rows get into the buffer.

A task in the buffer's own process writes them there. One in another process sends back those that are needed.
"""

from collections.abc import Sequence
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


class Destination(Protocol):
    def place(self, field: str, row: int, count: int) -> AbstractContextManager[NDArray[Any]]:
        """C-contiguous memory for `count` stored rows, which on leaving become the buffer's from `row` on."""

    def straight(self, field: str, row: int, count: int) -> NDArray[Any] | None:
        """The buffer's own memory for them, if they need no conversion. Any number of these may be filled at once."""


@dataclass(frozen=True, slots=True)
class RowRange:
    """Rows `start` to `stop` of a part, for the buffer from `row` on. They may end in the last chunk's padding."""

    part: Part
    fetch: Fetch
    start: int
    stop: int
    row: int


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
    wanted = []
    outs = []
    for rows in ranges:
        field = rows.fetch.field
        own = PartRows(rows.part, field, rows.start, rows.stop)
        if (straight := destination.straight(field, rows.row, rows.stop - rows.start)) is not None:
            wanted.append(own)
            outs.append(straight)
            continue
        with destination.place(field, rows.row, rows.stop - rows.start) as out:
            read_each_into([own], [out], cost)
    read_each_into(wanted, outs, cost)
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
