"""Joined series: the pieces that many files hold of each series, read as if they lay end to end."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwin.io.storage import ReadCost
from shardwin.store.moments import Moments, merged, moments_of, no_moments
from shardwin.store.read.parts import Part
from shardwin.store.schema import (
    FEATURES,
    MOMENTS,
    TARGETS,
    Schema,
)
from shardwin.util.arithmetic import Ints, joined, offsets, ranges

_BLOCKS_PER_READ = 256


class StoredRows(NamedTuple):
    part: Part
    start: int
    stop: int


@dataclass(frozen=True)
class JoinedPieces:
    """Piece i is the joined rows from `starts[i]` to `starts[i + 1]`, which lie in one of the `stored` parts.

    It begins there at `rows[i]`, counted through all of them end to end. A store of daily bars has a piece for each
    row, so there is no object for a piece.
    """

    stored: Sequence[Part]
    starts: Ints
    rows: Ints

    @classmethod
    def listed(cls, pieces: Sequence[StoredRows]) -> "JoinedPieces":
        stored = list({id(piece.part): piece.part for piece in pieces}.values())
        origins = dict(zip(map(id, stored), offsets(np.array([part.rows for part in stored])), strict=False))
        table = np.array([(origins[id(part)] + start, stop - start) for part, start, stop in pieces])
        return cls(stored, offsets(table[:, 1]), table[:, 0].copy())

    @cached_property
    def stored_starts(self) -> Ints:
        return offsets(np.array([part.rows for part in self.stored]))


class JoinedPart:
    """The `pieces` from `first` to `stop`. Its chunks and blocks count from its own first row."""

    def __init__(
        self,
        schema: Schema,
        pieces: JoinedPieces | Sequence[StoredRows],
        first: int = 0,
        stop: int | None = None,
    ) -> None:
        self._schema = schema
        # Released pickles hold a list.
        self.pieces = pieces if isinstance(pieces, JoinedPieces) else JoinedPieces.listed(pieces)
        self.first = first
        self.stop = len(self.pieces.rows) if stop is None else stop
        self.rows = int(self.pieces.starts[self.stop] - self.pieces.starts[first])

    def detached(self) -> "JoinedPart":
        """Return the same part without the pieces of the others, to travel with a task."""
        pieces = self.pieces
        starts = pieces.starts[self.first : self.stop + 1]
        return JoinedPart(
            self._schema, JoinedPieces(pieces.stored, starts - starts[0], pieces.rows[self.first : self.stop])
        )

    def read(self, field: str, start: int, stop: int, cost: ReadCost | None = None) -> NDArray[Any]:
        size = self._schema.block_rows
        if field == MOMENTS:
            return np.stack([self._moments(block * size, (block + 1) * size) for block in range(start, stop)])
        out = self._schema.spec(field).empty(max(min(stop, self.rows) - start, 0))
        rows, counts, positions = self._stored_ranges(start, stop)
        for which, (part, first, last) in self._by_stretch(rows, counts, self._schema.spec(field).chunk_rows):
            values = part.read(field, first, last, cost)
            if which.stop - which.start == 1:
                out[positions[which.start] :][: last - first] = values
            else:
                own = ranges(rows[which] - rows[which.start], counts[which])
                out[ranges(positions[which], counts[which])] = values[own]
        return out

    @cached_property
    def moments(self) -> Moments:
        return self._moments(0, self.rows)

    def _stored_ranges(self, start: int, stop: int) -> tuple[Ints, Ints, Ints]:
        """Return where these rows are stored, in rising order: first rows, counts, and offsets from `start`."""
        starts = self.pieces.starts
        origin = starts[self.first]
        start, stop = origin + start, origin + min(stop, self.rows)
        own = np.arange(np.searchsorted(starts, start, "right") - 1, np.searchsorted(starts, stop))[
            : max(stop - start, 0)
        ]
        own = own[self.pieces.rows[own].argsort()]
        begins = np.maximum(starts[own], start)
        return (
            self.pieces.rows[own] + begins - starts[own],
            np.minimum(starts[own + 1], stop) - begins,
            begins - start,
        )

    def _by_stretch(self, rows: Ints, counts: Ints, size: int) -> Iterator[tuple[slice, StoredRows]]:
        """Group rising ranges that begin in the same `size` rows of a stored part, and so can share a read."""
        origins = self.pieces.stored_starts
        parts = np.searchsorted(origins, rows, "right") - 1
        rows = rows - origins[parts]
        heads = np.flatnonzero(np.diff(parts, prepend=-1) | np.diff(rows // size, prepend=-1))
        for first, stop in pairwise([*heads.tolist(), len(rows)]):
            end = int(rows[stop - 1] + counts[stop - 1])
            yield slice(first, stop), StoredRows(self.pieces.stored[parts[first]], int(rows[first]), end)

    def _moments(self, start: int, stop: int) -> Moments:
        """Merge the stored blocks that these rows cover with the moments of the rows beside those."""
        size = self._schema.block_rows
        fields = [FEATURES, TARGETS] if self._schema.targets else [FEATURES]
        total = no_moments(self._schema.value_count)
        origins = self.pieces.stored_starts
        rows, counts, _ = self._stored_ranges(start, stop)
        # Neighbours become one range, but not across the end of a stored part.
        parts = np.searchsorted(origins, rows, "right") - 1
        begins, ends = joined(rows + parts, rows + counts + parts)
        parts = np.searchsorted(origins + np.arange(len(origins)), begins, "right") - 1
        begins, ends, origins, limits = begins - parts, ends - parts, origins[parts], origins[parts + 1]
        firsts = -((origins - begins) // size)
        stops = np.where(ends == limits, -((origins - ends) // size), (ends - origins) // size)
        for part, first, last in np.stack([parts, firsts, stops])[:, firsts < stops].T.tolist():
            for block in range(first, last, _BLOCKS_PER_READ):
                some = self.pieces.stored[part].read(MOMENTS, block, min(block + _BLOCKS_PER_READ, last))
                total = merged(np.concatenate([total[None], some]))
        inner = np.where(firsts < stops, np.minimum(origins + np.stack([firsts, stops]) * size, ends), ends)
        rows = np.column_stack([begins, inner[1]]).ravel()
        counts = np.column_stack([inner[0], ends]).ravel() - rows
        rows, counts = rows[counts > 0], counts[counts > 0]
        for which, (stored, first, last) in self._by_stretch(rows, counts, size):
            own = ranges(rows[which] - rows[which.start], counts[which])
            found = np.hstack([moments_of(stored.read(field, first, last)[own]) for field in fields])
            total = merged(np.stack([total, found]))
        return total
