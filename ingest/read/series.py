"""From the blocks of a file to series: split by id, and where time steps back."""

import mmap
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from shardwin.ingest.discover.files import natural_rank
from shardwin.ingest.read.reader import Block, Fields
from shardwin.ingest.sources.table import SourceError, batch_rows
from shardwin.store.overview import plain_time
from shardwin.store.schema import TIME, TimeAxis

_ROW = "row"
_ID = "id"


@dataclass(frozen=True)
class Piece:
    """More rows of the series `name`. `rows` are their places in the file."""

    name: str
    rows: NDArray[np.int64] | range
    fields: Fields

    def cut(self, name: str, start: int, stop: int) -> "Piece":
        return Piece(name, self.rows[start:stop], {key: v[start:stop] for key, v in self.fields.items()})


def whole_file(name: str, blocks: Iterable[Block]) -> Iterator[Piece]:
    for block in blocks:
        rows = len(next(iter(block.fields.values())))
        yield Piece(name, range(block.first, block.first + rows), block.fields)


def by_id(name: str, blocks: Iterable[Block]) -> Iterator[Piece]:
    """One series for each id, in natural order. Ids may be interleaved, so the rows are sorted on disk."""
    with tempfile.TemporaryFile() as arrived, tempfile.TemporaryFile() as grouped:
        record, ids, counts = _spill(blocks, arrived)
        order = sorted(ids, key=natural_rank)
        sizes = counts[[ids[each] for each in order]]
        starts = np.empty(len(ids), np.int64)
        starts[[ids[each] for each in order]] = np.cumsum(sizes) - sizes
        step = batch_rows(record.itemsize)
        _scatter(arrived, grouped, record, starts, 8 * step)
        for each, size in zip(order, sizes.tolist(), strict=True):
            for done in range(0, size, step):
                rows = np.frombuffer(grouped.read(min(step, size - done) * record.itemsize), record)
                fields = {key: rows[key] for key in record.names or () if key not in (_ROW, _ID)}
                yield Piece(f"{name}#{each}", rows[_ROW], fields)


def in_time_order(pieces: Iterable[Piece], axis: TimeAxis, split: bool) -> Iterator[Piece]:
    """Where time steps back, a new series begins if `split`, and is named after its first row."""
    series = None
    name = ""
    last = 0
    for piece in pieces:
        times = piece.fields[TIME]
        if piece.name != series:
            series = piece.name
            name = piece.name
            last = times[0]
        before = np.append(last, times[:-1])
        done = 0
        for step in np.flatnonzero(times < before).tolist():
            if not split:
                raise SourceError(
                    f"time steps back at data row {piece.rows[step]} (from 0), from "
                    f"{plain_time(before[step], axis)} to {plain_time(times[step], axis)}. Sort the rows, "
                    "pass --time-reset split to start a new series there, or --series if it holds several."
                )
            if step > done:
                yield piece.cut(name, done, step)
            name = f"{series}@{piece.rows[step]}"
            done = step
        yield piece.cut(name, done, len(times))
        last = times[-1]


def _spill(
    blocks: Iterable[Block], file: IO[bytes]
) -> tuple[np.dtype[Any], dict[str, int], NDArray[np.int64]]:
    ids: dict[str, int] = {}
    counts = np.zeros(0, np.int64)
    for block in blocks:
        assert block.ids is not None
        parts: Any = [(key, values.dtype, values.shape[1:]) for key, values in block.fields.items()]
        record = np.dtype([(_ROW, np.int64), (_ID, np.int64), *parts], align=True)
        rows = np.zeros(len(block.ids), record)
        rows[_ROW] = np.arange(block.first, block.first + len(rows))
        rows[_ID] = [ids.setdefault(each, len(ids)) for each in block.ids.tolist()]
        for key, values in block.fields.items():
            rows[key] = values
        file.write(rows.view(np.uint8).data)
        counts = np.pad(counts, (0, len(ids) - len(counts))) + np.bincount(rows[_ID], minlength=len(ids))
    return record, ids, counts


def _scatter(
    arrived: IO[bytes], grouped: IO[bytes], record: np.dtype[Any], starts: NDArray[np.int64], step: int
) -> None:
    """A counting sort: each id's rows go to its next free place."""
    arrived.seek(0)
    shutil.copyfileobj(arrived, grouped, 2**20)  # Takes the room first: a full disk under a map is a crash.
    grouped.flush()
    arrived.seek(0)
    opaque = f"V{record.itemsize}"  # NumPy moves these whole, and records field by field.
    while data := arrived.read(step * record.itemsize):
        ids = np.frombuffer(data, record)[_ID]
        order = ids.argsort(kind="stable")
        counts = np.bincount(ids, minlength=len(starts))
        places = np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(len(ids))
        starts += counts
        with mmap.mmap(grouped.fileno(), 0) as mapped:
            np.frombuffer(mapped, opaque)[places] = np.frombuffer(data, opaque)[order]
    grouped.seek(0)
    arrived.truncate(0)
