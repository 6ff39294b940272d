"""Reading from several parts in one go, which is quicker where they are in a local store."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwin.parts.joined_part import JoinedPart
from shardwin.parts.part import Part, PartInStore
from shardwin.parts.stored_part import StoredPart
from shardwin.parts.wide_part import WidePart
from shardwin.store.bulk import ArrayRead, read_many
from shardwin.store.shards import ReadCost


class PartRows(NamedTuple):
    part: Part
    field: str
    start: int
    stop: int


def for_single_windows(part: Part) -> Part:
    """As `PartInStore.for_single_windows`, of any part."""
    return part.for_single_windows if isinstance(part, PartInStore) else part


def read_each_into(wanted: Sequence[PartRows], outs: Sequence[NDArray[Any]], cost: ReadCost) -> None:
    """As `Part.read_into`."""
    reads: list[ArrayRead] = []
    for (part, field, start, stop), out in zip(wanted, outs, strict=True):
        if isinstance(part, PartInStore):
            reads += part.array_reads(field, start, stop, out)
        else:
            part.read_into(field, start, stop, out, cost)
    read_many(reads, cost)


def read_each(wanted: Sequence[PartRows], cost: ReadCost) -> list[NDArray[Any]]:
    """As `Part.read`."""
    reads: list[ArrayRead] = []
    found = [_planned(*rows, reads, cost) for rows in wanted]
    read_many(reads, cost)
    return [pieces[0] if len(pieces) == 1 else np.concatenate(pieces) for pieces in found]


def _planned(
    part: Part, field: str, start: int, stop: int, reads: list[ArrayRead], cost: ReadCost
) -> list[NDArray[Any]]:
    """The rows in one or more pieces, which are filled once `reads` are made. Those are of whole chunks."""
    if isinstance(part, JoinedPart) and start < stop:
        return [
            rows
            for own, first, last in part.pieces(start, stop)
            for rows in _planned(own, field, first, last, reads, cost)
        ]
    if not isinstance(part, StoredPart | WidePart):
        return [part.read(field, start, stop, cost)]
    spec = part.schema.spec(field)
    first = start - start % spec.chunk_rows
    last = stop + -stop % spec.chunk_rows
    out = spec.empty(last - first)
    reads += part.array_reads(field, first, last, out)
    return [out[start - first : stop - first]]
