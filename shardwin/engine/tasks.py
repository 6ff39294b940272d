"""Reading a dataset's outputs with the engine: here, or in tasks of a cluster that send the rows back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.io.storage import ReadCost
from shardwin.plan.rule import Fetch
from shardwin.store.read.copying import ALL_ROWS, Blocks, Copier, Cut, Format, Ranges
from shardwin.store.read.reading import FieldReader, ReadOptions, RowReader
from shardwin.util.arithmetic import Ints, joined, offsets

Cuts = Mapping[str, Mapping[str, Cut]]
"""By output and then by field: how the output of a window is cut from that field."""

RemoteRead = Callable[[str, Ints, Ints, Sequence[int]], NDArray[Any]]
"""Returns what `RowReader.read` would for a field, starts, counts and columns, by way of a task on a cluster."""


class OutputReader:
    """Reads the outputs of some `fetches`: as windows, or with `as_rows` into the tables of a buffer.

    It is kept from pass to pass, with the checksums that it has learned.
    """

    def __init__(
        self,
        rows: RowReader,
        fetches: Sequence[Fetch],
        cuts: Cuts,
        options: ReadOptions,
        as_rows: bool = False,
    ) -> None:
        self.rows = rows
        self.fetches = fetches
        self._memory = options.memory
        self._fields: dict[Fetch, list[tuple[str, list[str], FieldReader]]] = {fetch: [] for fetch in fetches}
        for fetch in fetches:
            for field in fetch.fields:
                names = [name for name in fetch.outputs if field in cuts[name]]
                own = [cuts[name][field] for name in names]
                if as_rows:
                    own = [replace(cut, first=0, count=ALL_ROWS, step=1, transposed=False) for cut in own]
                learns = options if "x" in names else replace(options, checksum_bytes=0)
                self._fields[fetch].append((field, names, FieldReader(rows.table, field, own, learns)))

    def read_windows(
        self,
        starts: Ints,
        slots: Ints,
        outs: Mapping[str, Blocks],
        cost: ReadCost,
        remote: RemoteRead | None = None,
        cold: bool = False,
    ) -> None:
        """Put all outputs of the windows that start at these corpus rows into their slots."""
        for fetch in self.fetches:
            self.read(fetch, Ranges.of(starts, slots, fetch.first, fetch.last + 1), outs, cost, remote, cold)

    def read(
        self,
        fetch: Fetch,
        wanted: Ranges,
        outs: Mapping[str, Blocks],
        cost: ReadCost,
        remote: RemoteRead | None = None,
        cold: bool = False,
    ) -> None:
        """Put some ranges of one fetch into its outputs."""
        for field, names, reader in self._fields[fetch]:
            blocks = [outs[name] for name in names]
            if remote is None:
                reader.read(wanted, blocks, cost, cold)
            else:
                self._read_remotely(field, reader.copier, wanted, blocks, cost, remote)

    def _read_remotely(
        self,
        field: str,
        copier: Copier,
        wanted: Ranges,
        outs: Sequence[Blocks],
        cost: ReadCost,
        remote: RemoteRead,
    ) -> None:
        """Read through a cluster's tasks, which send each wanted row and column once, within the limit of memory."""
        table = self.rows.table
        dtype = table.schema.spec(field).dtype
        columns = sorted({column for cut in copier.cuts for column in cut.columns})
        indexes = {column: index for index, column in enumerate(columns)}
        stored = Format(dtype, tuple(indexes.get(column, -1) for column in range(table.width(field))))
        wanted = wanted.take(wanted.bounds()[0].argsort())
        begins, ends = wanted.bounds()
        ends = np.maximum.accumulate(ends)
        new_rows = ends - np.maximum(begins, np.append(begins[0], ends[:-1]))
        turns = (np.cumsum(new_rows) - new_rows) * (len(columns) * np.dtype(dtype).itemsize) // self._memory
        for first, stop in pairwise([0, *(np.flatnonzero(np.diff(turns)) + 1).tolist(), len(begins)]):
            lows, highs = joined(begins[first:stop], ends[first:stop])
            rows = remote(field, lows, highs - lows, columns)
            began = perf_counter()
            own = wanted.take(slice(first, stop))
            shifts = (offsets(highs - lows)[:-1] - lows)[
                np.searchsorted(lows, begins[first:stop], "right") - 1
            ]
            copier.copy(rows, stored, own._replace(starts=own.starts + shifts), outs)
            cost.copy_seconds += perf_counter() - began
