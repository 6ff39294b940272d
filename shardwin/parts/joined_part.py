"""A part whose rows are pieces of stored parts, end to end."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwin.parts.part import PartInStore
from shardwin.store.bulk import ArrayRead
from shardwin.store.links import joined_spans
from shardwin.store.moments import Moments, merged, moments_of, no_moments
from shardwin.store.schema import FEATURES, MOMENTS, TARGETS, Schema
from shardwin.store.shards import ReadCost

_BLOCKS_PER_READ = 256


class StoredRows(NamedTuple):
    part: PartInStore
    start: int
    stop: int


class JoinedPart(PartInStore):
    """Its chunks and blocks count from its own first row, and so are not those that are stored."""

    def __init__(self, schema: Schema, pieces: Sequence[StoredRows]) -> None:
        self._schema = schema
        self._pieces = pieces
        self._starts = [0, *accumulate(stop - start for _, start, stop in pieces)]
        self.rows = self._starts[-1]

    def __reduce__(self) -> tuple[Any, ...]:
        return JoinedPart, (self._schema, self._pieces)

    @cached_property
    def for_single_windows(self) -> "JoinedPart":
        if self._pieces[0].part.for_single_windows is self._pieces[0].part:
            return self
        return JoinedPart(
            self._schema, [piece._replace(part=piece.part.for_single_windows) for piece in self._pieces]
        )

    def pieces(self, start: int, stop: int) -> Iterator[StoredRows]:
        """Where these rows are stored."""
        stop = min(stop, self.rows)
        place = bisect_right(self._starts, start) - 1
        while start < stop:
            part, first, _ = self._pieces[place]
            shift = first - self._starts[place]
            place += 1
            end = min(stop, self._starts[place])
            yield StoredRows(part, start + shift, end + shift)
            start = end

    def unit_rows(self, field: str) -> int:
        return self._pieces[0].part.unit_rows(field)

    def array_reads(self, field: str, start: int, stop: int, out: NDArray[Any]) -> Iterator[ArrayRead]:
        done = 0
        for part, first, last in self.pieces(start, stop):
            yield from part.array_reads(field, first, last, out[done : done + last - first])
            done += last - first

    def read(self, field: str, start: int, stop: int, cost: ReadCost | None = None) -> NDArray[Any]:
        if field == MOMENTS:
            size = self._schema.block_rows
            return np.stack(
                [self.moments([(block * size, (block + 1) * size)]) for block in range(start, stop)]
            )
        found = [part.read(field, first, last, cost) for part, first, last in self.pieces(start, stop)]
        return np.concatenate(found) if found else self._schema.spec(field).empty(0)

    def moments(self, spans: Iterable[tuple[int, int]]) -> Moments:
        """Of some rows: from the stored blocks that they cover, and from the rows beside those."""
        by_part: dict[int, list[StoredRows]] = defaultdict(list)
        for piece in (piece for span in spans for piece in self.pieces(*span)):
            by_part[id(piece.part)].append(piece)
        total = no_moments(self._schema.value_count)
        for pieces in by_part.values():
            for start, stop in joined_spans(sorted((piece.start, piece.stop) for piece in pieces)):
                for some in self._moments_of(StoredRows(pieces[0].part, start, stop)):
                    total = merged(np.concatenate([total[None], some]))
        return total

    def _moments_of(self, piece: StoredRows) -> Iterator[NDArray[np.float64]]:
        part, start, stop = piece
        size = self._schema.block_rows
        blocks = range(-(-start // size), -(-stop // size) if stop == part.rows else stop // size)
        for first in blocks[::_BLOCKS_PER_READ]:
            yield part.read(MOMENTS, first, min(first + _BLOCKS_PER_READ, blocks.stop))
        fields = [FEATURES, TARGETS] if self._schema.targets else [FEATURES]
        ends = [(start, blocks.start * size), (blocks.stop * size, stop)] if blocks else [(start, stop)]
        for first, last in ends:
            if first < last:
                yield np.hstack([moments_of(part.read(field, first, last)) for field in fields])[None]
