"""A store's pieces as joined series: the parts that readers see, and their summaries.

The index counts by the chunks and blocks of stored parts, and readers count by those of joined parts. Here one becomes
the other. A *padded row* counts through all joined parts, as if each ended with a whole block.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise, starmap
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwin.store.checksum import crc32c
from shardwin.store.index import ArrayRecord, LabelIndex, PartIndex, class_runs, time_steps
from shardwin.store.moments import Moments
from shardwin.store.read.joined import JoinedPart, JoinedPieces
from shardwin.store.read.parts import Part
from shardwin.store.roster import Hole
from shardwin.store.schema import (
    FEATURES,
    MAX_CLASSES,
    TIME,
    UNLABELED,
    Schema,
    label_field,
)
from shardwin.store.series import names_as_read
from shardwin.util.arithmetic import Ints, offsets, ranges, sums_by

PART_BYTES = 2**26
"""Short series share a joined part, up to about this size."""

_SLAB_ROWS = 2**20


class _Overlaps(NamedTuple):
    """Ranges of a stored part. Each has `rows` rows of one `piece`, after one `cut` and in one joined `cell`."""

    piece: Ints
    cut: Ints
    cell: Ints
    rows: Ints


class Joins:
    """Series come in the order of their first pieces. `schema` and `indexes` are as readers see them."""

    def __init__(self, schema: Schema, stored: Sequence[Part], indexes: Sequence[PartIndex]) -> None:
        self._schema = schema
        self._stored = stored
        self._indexes = indexes
        numbers: dict[str, int] = {}
        names = (name for index in indexes for name in names_as_read(index, joined=True))
        self._series = np.fromiter((numbers.setdefault(name, len(numbers)) for name in names), np.int32)
        self._names = list(numbers)
        self._first_piece = offsets(np.array([len(index.series_rows) for index in indexes]))
        # There may be a piece for every row, so what can be is worked out for one stored part at a time.
        self._series_rows = np.zeros(len(numbers), np.int64)
        for own, index in self._pieces_by_part():
            np.add.at(self._series_rows, self._series[own], index.series_rows)

        series_starts = offsets(self._series_rows)
        sizes = series_starts[:-1] * schema.spec(FEATURES).row_bytes // PART_BYTES
        self._first_series = np.append(np.flatnonzero(np.diff(sizes, prepend=-1)), len(numbers))
        part_starts = series_starts[self._first_series]
        self._first_block = offsets(-(-np.diff(part_starts) // schema.block_rows))
        shifts = self._first_block[:-1] * schema.block_rows - part_starts[:-1]
        shifts = np.repeat(shifts, np.diff(self._first_series))

        # A counting sort of the pieces by their series. These two say where each series goes on.
        next_piece = offsets(np.bincount(self._series, minlength=len(numbers)))
        next_row = series_starts.copy()
        self._bounds = next_piece[self._first_series]
        self._owner = np.empty(len(self._series), np.int32)
        """The stored part of each piece, in the order of the joined ones."""
        self._padded = np.empty(len(self._series), np.int64)
        starts = np.full(len(self._series) + 1, series_starts[-1])
        rows = np.empty(len(self._series), np.int64)
        stored_row = 0
        for number, (own, index) in enumerate(self._pieces_by_part()):
            order = self._series[own].argsort(kind="stable")
            series = self._series[own][order]
            heads = np.searchsorted(series, series)
            rows_before = offsets(index.series_rows[order])[:-1]
            joined = next_piece[series] + np.arange(len(series)) - heads
            starts[joined] = next_row[series] + rows_before - rows_before[heads]
            rows[joined] = stored_row + offsets(index.series_rows)[order]
            self._owner[joined] = number
            self._padded[own][order] = starts[joined] + shifts[series]
            np.add.at(next_piece, series, 1)
            np.add.at(next_row, series, index.series_rows[order])
            stored_row += index.rows
        self._pieces = JoinedPieces(stored, starts, rows)
        self.parts = [JoinedPart(schema, self._pieces, *bounds) for bounds in pairwise(self._bounds.tolist())]

    def summaries(self) -> list["JoinedSummary"]:
        return [
            JoinedSummary(self, number, self._names[first:stop], self._series_rows[first:stop])
            for number, (first, stop) in enumerate(pairwise(self._first_series))
        ]

    def breaks(self, holes: Sequence[Hole]) -> Ints:
        """Return the joined rows at which a series goes on after one of these holes."""
        pieces = self._pieces
        found = [np.empty(0, np.int64)]
        ends = {
            name: origin + stop
            for index, origin in zip(
                self._indexes if holes else (), pieces.stored_starts.tolist(), strict=False
            )
            for name, (_, stop) in index.source_rows().items()
        }
        positions = {name: position for position, name in enumerate(self._names)} if holes else {}
        series_starts = offsets(self._series_rows)
        for hole in holes:
            is_behind = pieces.rows >= ends[hole.after]
            rows = pieces.starts[1:-1][is_behind[1:] & ~is_behind[:-1]]
            series = np.searchsorted(series_starts, rows, "right") - 1
            cut = series if hole.series is None else [positions.get(name, -1) for name in hole.series]
            found.append(rows[np.isin(series, cut) & (rows > series_starts[series])])
        return np.unique(np.concatenate(found))

    @cached_property
    def arrays(self) -> list[dict[str, ArrayRecord]]:
        """The array records of each joined part, whose bytes are its share of the stored ones."""
        found: list[dict[str, ArrayRecord]] = [{} for _ in self.parts]
        absent = ArrayRecord("", 0, 0)
        for field in dict.fromkeys(field for index in self._indexes for field in index.arrays):
            records = [index.arrays.get(field, absent) for index in self._indexes]
            digests = np.array([record.digest for record in records], "<u4")
            row_bytes = np.array(
                [record.bytes / part.rows for record, part in zip(records, self._stored, strict=True)]
            )
            for own, (first, stop) in zip(found, pairwise(self._bounds), strict=True):
                owners = self._owner[first:stop]
                size = round(float(row_bytes[owners] @ np.diff(self._pieces.starts[first : stop + 1])))
                own[field] = ArrayRecord("", size, crc32c(digests[owners].tobytes()))
        return found

    @cached_property
    def labels(self) -> dict[str, list[LabelIndex]]:
        """By label set, for each joined part."""
        return {labels.name: self._label_indexes(labels.name) for labels in self._schema.label_sets}

    @cached_property
    def nonfinite_chunks(self) -> list[Ints]:
        """The chunks of each joined part that overlap a stored chunk with a value that is not finite."""
        size = self._schema.chunk_rows
        found = [np.empty(0, np.int64)]
        for number, index in enumerate(self._indexes):
            if len(index.nonfinite_chunks):
                overlaps = self._overlaps(number, np.arange(0, index.rows, size), index.rows, size)
                found.append(overlaps.cell[np.isin(overlaps.cut, index.nonfinite_chunks)])
        chunks = np.unique(np.concatenate(found))
        return [chunks[some] - first for some, first in self._by_part(chunks)]

    @cached_property
    def times(self) -> list[NDArray[Any]]:
        """Bounds on the times of each joined part: no time lies outside them, and no step is longer."""
        size = self._schema.block_rows
        dtype = self._schema.spec(TIME).dtype
        all_ends = [index.series_times for index in self._indexes if index.series_times is not None]
        times = np.empty((self._first_block[-1], 3), dtype)
        times[:] = max(ends[:, 1].max() for ends in all_ends), min(ends[:, 0].min() for ends in all_ends), 0
        latest = np.zeros(len(self._names), dtype)
        has_begun = np.zeros(len(self._names), bool)
        for number, ((own, index), ends) in enumerate(zip(self._pieces_by_part(), all_ends, strict=True)):
            piece, block, cell, _ = self._overlaps(number, np.arange(0, index.rows, size), index.rows, size)
            np.minimum.at(times[:, 0], cell, np.maximum(index.times[block, 0], ends[piece, 0]))
            np.maximum.at(times[:, 1], cell, np.minimum(index.times[block, 1], ends[piece, 1]))
            np.maximum.at(times[:, 2], cell, index.times[block, 2])
            # The steps from the last time of one piece to the first of the next in its series.
            order = self._series[own].argsort(kind="stable")
            series = self._series[own][order]
            follows = np.diff(series, prepend=-1) == 0
            before = np.where(follows, np.roll(ends[order, 1], 1), latest[series])
            steps = time_steps(np.column_stack([before, ends[order, 0]]).ravel(), 0)[1::2]
            goes_on = follows | has_begun[series]
            np.maximum.at(times[:, 2], self._padded[own][order[goes_on]] // size, steps[goes_on])
            is_last = np.append(~follows[1:], True)
            latest[series[is_last]] = ends[order[is_last], 1]
            has_begun[series] = True
        return np.split(times, self._first_block[1:-1])

    def finite_columns(self, number: int) -> NDArray[np.bool_]:
        """The values that are finite throughout the stored parts of a joined one."""
        owned = np.unique(self._owner[self._bounds[number] : self._bounds[number + 1]])
        return np.asarray(np.all([self._indexes[i].finite_columns for i in owned], axis=0))

    def _pieces_by_part(self) -> Iterator[tuple[slice, PartIndex]]:
        """Yield the numbers of each stored part's pieces, with its index."""
        return zip(starmap(slice, pairwise(self._first_piece.tolist())), self._indexes, strict=True)

    def _overlaps(self, number: int, cuts: Ints, stop: int, size: int) -> _Overlaps:
        """The rows of a stored part from its first cut to `stop`, cut also at its pieces and at cells of `size`."""
        own = slice(*self._first_piece[number : number + 2])
        rows = self._indexes[number].series_rows
        starts = offsets(rows)[:-1]
        shifts = self._padded[own] - starts
        begins = np.clip(starts, cuts[0], stop)
        ends = np.clip(starts + rows, cuts[0], stop)
        firsts = begins + -(begins + shifts) % size
        grid = ranges(firsts, np.maximum(-(-(ends - firsts) // size), 0), size)
        edges = np.unique(np.concatenate([cuts, begins[begins < stop], grid]))
        piece = np.searchsorted(starts, edges, "right") - 1
        cut = np.searchsorted(cuts, edges, "right") - 1
        return _Overlaps(piece, cut, (edges + shifts[piece]) // size, np.diff(edges, append=stop))

    def _label_indexes(self, name: str) -> list[LabelIndex]:
        backgrounds = np.array([index.labels[name].background for index in self._indexes]) - UNLABELED
        background = int(np.bincount(backgrounds, [part.rows for part in self._stored]).argmax()) + UNLABELED
        keys = []
        counts = []
        for number in range(len(self._stored)):
            for runs, stop in self._runs(number, name):
                _, run, chunk, rows = self._overlaps(number, runs[:, 0], stop, self._schema.chunk_rows)
                rare = runs[run, 1] != background
                own, positions = np.unique(
                    (chunk * (MAX_CLASSES + 1) + runs[run, 1] - UNLABELED)[rare], return_inverse=True
                )
                keys.append(own)
                counts.append(sums_by(positions, rows[rare], len(own)))
        different, positions = np.unique(np.concatenate(keys), return_inverse=True)
        chunks, shifted = np.divmod(different, MAX_CLASSES + 1)
        entries = np.column_stack(
            [chunks, shifted + UNLABELED, sums_by(positions, np.concatenate(counts), len(chunks))]
        )
        return [
            LabelIndex(background, (entries[some] - (first, 0, 0)).astype(np.int32))
            for some, first in self._by_part(chunks)
        ]

    def _runs(self, number: int, name: str) -> Iterator[tuple[Ints, int]]:
        """Yield the runs of a stored part's labels, with the row where they end.

        They are read only if the index lacks them.
        """
        part = self._stored[number]
        if (runs := self._indexes[number].labels[name].runs) is not None:
            yield runs, part.rows
            return
        for start in range(0, part.rows, _SLAB_ROWS):
            stop = min(start + _SLAB_ROWS, part.rows)
            yield class_runs(part.read(label_field(name), start, stop), start), stop

    def _by_part(self, chunks: Ints) -> Iterator[tuple[slice, int]]:
        """Yield, for each joined part, which of these sorted chunks are its own, and the number of its first chunk."""
        firsts = self._first_block * (self._schema.block_rows // self._schema.chunk_rows)
        edges = np.searchsorted(chunks, firsts).tolist()
        return ((slice(*edges[i : i + 2]), first) for i, first in enumerate(firsts[:-1].tolist()))


class JoinedSummary:
    """What a `PartIndex` tells, for the joined part of this `number`. Each figure is computed on first use."""

    def __init__(self, joins: Joins, number: int, names: Sequence[str], rows: Ints) -> None:
        self._joins = joins
        self._number = number
        self.series_names = names
        self.series_rows = rows
        self.rows = int(rows.sum())

    @property
    def arrays(self) -> dict[str, ArrayRecord]:
        return self._joins.arrays[self._number]

    @property
    def labels(self) -> dict[str, LabelIndex]:
        return {name: indexes[self._number] for name, indexes in self._joins.labels.items()}

    @property
    def nonfinite_chunks(self) -> Ints:
        return self._joins.nonfinite_chunks[self._number]

    @property
    def times(self) -> NDArray[Any]:
        return self._joins.times[self._number]

    @property
    def finite_columns(self) -> NDArray[np.bool_]:
        return self._joins.finite_columns(self._number)

    @property
    def moments(self) -> Moments:
        return self._joins.parts[self._number].moments
