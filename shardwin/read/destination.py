"""How a read task's rows get into the buffer, wherever the task runs.

Task arguments are pickled, so a task is given a *ticket* and not the buffer. In the buffer's own process the
ticket leads to it. Anywhere else the task packs up the rows that are needed, and they are landed at home.
"""

import os
import threading
import uuid
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from shardwin.arithmetic import Ints
from shardwin.parts.snapshot import Part
from shardwin.select.rule import Fetch
from shardwin.store.schema import Schema
from shardwin.store.shards import ReadCost


class Landing(Protocol):
    def place(self, field: str, row: int, count: int) -> AbstractContextManager[NDArray[Any]]:
        """C-contiguous memory for `count` stored rows, which on leaving become the buffer's from `row` on."""


@dataclass(frozen=True)
class Load:
    """Chunks `first` to `stop` of a part, for the buffer from `row` on."""

    part: Part
    fetch: Fetch
    first: int
    stop: int
    row: int


@dataclass(frozen=True)
class Parcel:
    """`values` are the `wanted` ones of the rows from `row` on, in the columns of `fetch`."""

    fetch: Fetch
    row: int
    wanted: NDArray[np.bool_]
    values: NDArray[Any]

    def land(self, landing: Landing) -> None:
        with landing.place(self.fetch.field, self.row, len(self.wanted)) as out:
            table = out.reshape(len(out), -1)
            if len(self.fetch.columns) == table.shape[1]:
                table[self.wanted] = self.values
            else:
                table[np.ix_(np.flatnonzero(self.wanted), np.array(self.fetch.columns))] = self.values


_tickets: dict[str, tuple[int, Landing, threading.Lock]] = {}


@contextmanager
def ticket_to(landing: Landing) -> Iterator[str]:
    """Once this has ended nothing more is written, although a cancelled task may run on or be run again."""
    ticket, in_use = uuid.uuid4().hex, threading.Lock()
    _tickets[ticket] = os.getpid(), landing, in_use
    try:
        yield ticket
    finally:
        with in_use:
            del _tickets[ticket]


def deliver(
    schema: Schema, loads: Sequence[Load], ticket: str, cost: ReadCost, starts: Ints | None = None
) -> list[Parcel]:
    """Read `loads`. Away from home only the rows of the windows at the buffer rows `starts` are sent."""
    home = _tickets.get(ticket)
    if home is not None and home[0] == os.getpid():
        with home[2]:
            for load in loads if ticket in _tickets else ():
                with home[1].place(load.fetch.field, load.row, _rows(schema, load)) as out:
                    _read(schema, load, out, cost)
        return []
    starts = None if starts is None else np.sort(starts)
    return [_pack(schema, load, starts, cost) for load in loads]


def _rows(schema: Schema, load: Load) -> int:
    return (load.stop - load.first) * schema.chunk_rows


def _read(schema: Schema, load: Load, out: NDArray[Any], cost: ReadCost) -> None:
    field, size = load.fetch.field, schema.chunk_rows
    if schema.spec(field).chunk_rows == size:
        load.part.read_chunks(field, load.first, load.stop, out, cost)
    else:
        rows = load.part.read(field, load.first * size, min(load.stop * size, load.part.rows), cost)
        out[: len(rows)] = rows


def _pack(schema: Schema, load: Load, starts: Ints | None, cost: ReadCost) -> Parcel:
    fetch = load.fetch
    out = schema.spec(fetch.field).empty(_rows(schema, load))
    _read(schema, load, out, cost)
    rows = load.row + np.arange(len(out))
    wanted = rows - load.row < load.part.rows - load.first * schema.chunk_rows
    if starts is not None:
        wanted &= np.searchsorted(starts, rows - fetch.first, "right") > np.searchsorted(
            starts, rows - fetch.last
        )
    values = out.reshape(len(out), -1)[wanted]
    if len(fetch.columns) < values.shape[1]:
        values = values.take(fetch.columns, axis=1)
    return Parcel(fetch, load.row, wanted, values)
