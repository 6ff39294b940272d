"""Reading from several parts in one go, which is quicker where they are in a local store."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from shardwin.parts.snapshot import Part, StoredPart
from shardwin.store.bulk import ArrayRead, read_many
from shardwin.store.shards import ReadCost


class PartRows(NamedTuple):
    part: Part
    field: str
    start: int
    stop: int


def read_each_into(wanted: Sequence[PartRows], outs: Sequence[NDArray[Any]], cost: ReadCost) -> None:
    """As `Part.read_into`."""
    stored = []
    for (part, field, start, stop), out in zip(wanted, outs, strict=True):
        if isinstance(part, StoredPart):
            stored.append(ArrayRead(part.array(field), start, stop, out))
        else:
            part.read_into(field, start, stop, out, cost)
    read_many(stored, cost)


def read_each(wanted: Sequence[PartRows], cost: ReadCost) -> list[NDArray[Any]]:
    """As `Part.read`."""
    stored = []
    found = []
    for part, field, start, stop in wanted:
        if isinstance(part, StoredPart):
            array = part.array(field)
            first = start - start % array.spec.chunk_rows
            last = stop + -stop % array.spec.chunk_rows
            stored.append(ArrayRead(array, first, last, array.spec.empty(last - first)))
            found.append(stored[-1].out[start - first : stop - first])
        else:
            found.append(part.read(field, start, stop, cost))
    read_many(stored, cost)
    return found
