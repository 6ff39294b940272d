"""Making a series of each feature column, for --series-from columns."""

import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwin.ingest.read.reader import Fields
from shardwin.store.schema import FEATURES

Rows = NDArray[np.int64] | range

HELD_BYTES = 2**25
"""A series' rows are turned in stretches of this size, so that each column is read back in long runs."""

_ROWS = "rows"


class _Spilled(NamedTuple):
    """Where an array lies in the temporary file."""

    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def read(self, file: IO[bytes]) -> NDArray[Any]:
        file.seek(self.offset)
        size = int(np.prod(self.shape)) * self.dtype.itemsize
        return np.frombuffer(file.read(size), self.dtype).reshape(self.shape)

    def column(self, index: int) -> "_Spilled":
        """Return one line of an array of (columns, rows), as (rows, 1)."""
        rows = self.shape[1]
        return _Spilled(self.offset + index * rows * self.dtype.itemsize, (rows, 1), self.dtype)


def by_column(pieces: Iterable[tuple[Rows, Fields]]) -> Iterator[tuple[int, Rows, Fields]]:
    """Yield all rows of one series once for each feature, with that feature's index and only its values."""
    with tempfile.TemporaryFile() as file:
        stretches = [
            {key: _spill(file, values.T if key == FEATURES else values) for key, values in fields.items()}
            for fields in _stretches(pieces)
        ]
        for index in range(stretches[0][FEATURES].shape[0]):
            for stretch in stretches:
                places = stretch | {FEATURES: stretch[FEATURES].column(index)}
                fields = {key: place.read(file) for key, place in places.items()}
                yield index, fields.pop(_ROWS), fields


def _stretches(pieces: Iterable[tuple[Rows, Fields]]) -> Iterator[Fields]:
    held: list[Fields] = []
    size = 0
    for rows, fields in pieces:
        if size >= HELD_BYTES:
            yield _joined(held)
            held = []
            size = 0
        numbers = np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows
        held.append({_ROWS: numbers, **fields})
        size += sum(values.nbytes for values in held[-1].values())
    yield _joined(held)


def _joined(pieces: list[Fields]) -> Fields:
    return {key: np.concatenate([piece[key] for piece in pieces]) for key in pieces[0]}


def _spill(file: IO[bytes], values: NDArray[Any]) -> _Spilled:
    place = _Spilled(file.tell(), values.shape, values.dtype)
    file.write(np.ascontiguousarray(values).data)
    return place
