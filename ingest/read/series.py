"""From the blocks of a file to series: sorted on disk if need be, and split by id and where time steps back."""

import mmap
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby, pairwise
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from shardwin.ingest.options import Options
from shardwin.ingest.read.columns import by_column
from shardwin.ingest.read.reader import Block, Fields
from shardwin.ingest.sources.table import SourceError, batch_rows
from shardwin.store.overview import plain_time
from shardwin.store.schema import FEATURES, TIME, TimeAxis
from shardwin.store.series import joined_id, natural_rank, split_id

_ROW = "row"
_ID = "id"


def sorted_rows(
    blocks: Iterable[Block], by_time: bool
) -> Iterator[tuple[str | None, NDArray[np.int64], Fields]]:
    """An id, some of its row numbers in the file, and those rows. Ids come in natural order; ties keep theirs."""
    with tempfile.TemporaryFile() as arrived, tempfile.TemporaryFile() as grouped:
        record, ids, counts = _spill(blocks, arrived)
        order = sorted(ids, key=lambda each: natural_rank(each or ""))
        sizes = counts[[ids[each] for each in order]]
        starts = np.empty(len(ids), np.int64)
        starts[[ids[each] for each in order]] = np.cumsum(sizes) - sizes
        step = batch_rows(record.itemsize)
        _scatter(arrived, grouped, record, starts, 8 * step)
        first = 0
        for each, size in zip(order, sizes.tolist(), strict=True):
            span = range(first, first + size)
            for rows in (
                _by_time(grouped, record, span, 4 * step) if by_time else _runs(grouped, record, span, step)
            ):
                yield (
                    each,
                    rows[_ROW],
                    {key: rows[key] for key in record.names or () if key not in (_ROW, _ID)},
                )
            first += size


def _read(file: IO[bytes], record: np.dtype[Any], rows: range) -> NDArray[Any]:
    file.seek(rows.start * record.itemsize)
    return np.frombuffer(file.read(len(rows) * record.itemsize), record)


def _runs(file: IO[bytes], record: np.dtype[Any], span: range, step: int) -> Iterator[NDArray[Any]]:
    return (_read(file, record, span[done : done + step]) for done in range(0, len(span), step))


def _in_order(rows: NDArray[Any]) -> NDArray[Any]:
    return rows.take(rows[TIME].argsort(kind="stable"))


def _by_time(file: IO[bytes], record: np.dtype[Any], span: range, step: int) -> Iterator[NDArray[Any]]:
    """A merge sort: runs of `step` rows are sorted in place, and then read side by side."""
    if len(span) <= step:
        yield _in_order(_read(file, record, span))
        return
    runs = [span[done : done + step] for done in range(0, len(span), step)]
    for run in runs:
        rows = _in_order(_read(file, record, run))
        file.seek(run.start * record.itemsize)
        file.write(rows.view(np.uint8).data)
    share = max(2 * step // len(runs), 16)
    heads = [_read(file, record, run[:share]) for run in runs]
    while runs:
        # No row that is still on disk comes before the earliest end of a head.
        limit, owner = min((head[TIME][-1], index) for index, head in enumerate(heads))
        counts = [
            head[TIME].searchsorted(limit, "right" if i <= owner else "left") for i, head in enumerate(heads)
        ]
        yield _in_order(
            np.concatenate(
                [head[:count] for head, count in zip(heads, counts, strict=True) if count], dtype=record
            )
        )
        for index in np.flatnonzero(counts).tolist():
            runs[index] = runs[index][counts[index] :]
            heads[index] = _read(file, record, runs[index][:share])
        heads = [head for head in heads if len(head)]
        runs = [run for run in runs if run]


def _spill(
    blocks: Iterable[Block], file: IO[bytes]
) -> tuple[np.dtype[Any], dict[str | None, int], NDArray[np.int64]]:
    ids: dict[str | None, int] = {}
    counts = np.zeros(0, np.int64)
    for block in blocks:
        parts: Any = [(key, values.dtype, values.shape[1:]) for key, values in block.fields.items()]
        record = np.dtype([(_ROW, np.int64), (_ID, np.int64), *parts], align=True)
        rows = np.zeros(len(block.fields[FEATURES]), record)
        rows[_ROW] = np.arange(block.first, block.first + len(rows))
        rows[_ID] = [
            ids.setdefault(each, len(ids)) for each in ([None] if block.ids is None else block.ids.tolist())
        ]
        for key, values in block.fields.items():
            rows[key] = values
        file.write(rows.view(np.uint8).data)
        counts = np.pad(counts, (0, len(ids) - len(counts))) + np.bincount(rows[_ID], minlength=len(ids))
    return record, ids, counts


def _scatter(
    arrived: IO[bytes], grouped: IO[bytes], record: np.dtype[Any], starts: NDArray[np.int64], step: int
) -> None:
    """A counting sort: each id's rows go to its next free index."""
    arrived.seek(0)
    shutil.copyfileobj(arrived, grouped, 2**20)  # Takes the room first: a full disk under a map is a crash.
    grouped.flush()
    arrived.seek(0)
    opaque = f"V{record.itemsize}"  # NumPy moves these whole, and records field by field.
    while data := arrived.read(step * record.itemsize):
        ids = np.frombuffer(data, record)[_ID]
        order = ids.argsort(kind="stable")
        counts = np.bincount(ids, minlength=len(starts))
        indexes = np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(len(ids))
        starts += counts
        with mmap.mmap(grouped.fileno(), 0) as mapped:
            np.frombuffer(mapped, opaque)[indexes] = np.frombuffer(data, opaque)[order]
    grouped.seek(0)
    arrived.truncate(0)


@dataclass(frozen=True)
class Piece:
    """More rows of the series `name`. `rows` are their row numbers in the file."""

    name: str
    rows: NDArray[np.int64] | range
    fields: Fields

    def follows(self, rows: int) -> bool:
        """Whether these are the file's next rows after so many, in the file's order."""
        return self.rows[0] == rows and (
            isinstance(self.rows, range) or bool((np.diff(self.rows) == 1).all())
        )

    def cut(self, name: str, start: int, stop: int) -> "Piece":
        return Piece(name, self.rows[start:stop], {key: v[start:stop] for key, v in self.fields.items()})


def series_of(
    name: str, blocks: Iterable[Block], options: Options, axis: TimeAxis | None, doubts: set[str]
) -> Iterator[Piece]:
    """The rows of the file `name`, series by series. What looks wrong about them is added to `doubts`."""
    if options.series_from == "columns":
        blocks = iter(blocks)
        first = next(blocks)
        blocks = chain([first], blocks)
    if options.series is None and not options.sort:
        pieces = _as_they_come(name, blocks)
    else:
        pieces = (
            Piece(_named(name, each), rows, fields)
            for each, rows, fields in sorted_rows(blocks, options.sort)
        )
    if options.series_from == "columns":
        pieces = _each_column(name, pieces, first)
    if options.sort:
        return _watched(pieces, doubts)
    return _in_time_order(pieces, axis, options.time_reset == "split", doubts) if axis else pieces


def _each_column(name: str, pieces: Iterable[Piece], first: Block) -> Iterator[Piece]:
    """Yield each series once for each of its features, whose name becomes the last part of the id."""
    for series, own in groupby(pieces, lambda piece: piece.name):
        text = series[len(name) + 1 :]
        ids = split_id(text) if first.id_columns > 1 else [text] * first.id_columns
        for index, rows, fields in by_column((piece.rows, piece.fields) for piece in own):
            yield Piece(_named(name, joined_id([*ids, first.columns[index]])), rows, fields)


def _named(name: str, series_id: str | None) -> str:
    return name if series_id is None else f"{name}#{series_id}"


def _as_they_come(name: str, blocks: Iterable[Block]) -> Iterator[Piece]:
    """Ids, if there are any, are not interleaved."""
    for block in blocks:
        rows = len(next(iter(block.fields.values())))
        piece = Piece(name, range(block.first, block.first + rows), block.fields)
        if block.ids is None:
            yield piece
            continue
        changes = np.flatnonzero(block.ids[1:] != block.ids[:-1]) + 1
        for start, stop in pairwise([0, *changes.tolist(), rows]):
            yield piece.cut(_named(name, block.ids[start]), start, stop)


def _watched(pieces: Iterable[Piece], doubts: set[str]) -> Iterator[Piece]:
    """Sorting mixes stretches that cover the same times."""
    for piece in pieces:
        times = piece.fields[TIME]
        mixed = (times[1:] == times[:-1]) & (np.diff(piece.rows) > 1)
        if mixed.any():
            doubts.add(
                "--sort brings together distant rows with equal times. If it holds several series, pass --series; "
                "if its clock was set back, pass --time-reset split in place of --sort."
            )
        yield piece


def _in_time_order(pieces: Iterable[Piece], axis: TimeAxis, split: bool, doubts: set[str]) -> Iterator[Piece]:
    """Yield the pieces, and check their times. Where time steps back and `split` is set, a new series begins.

    That series is named after its first row.
    """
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
        steps = np.flatnonzero(times < before)
        if len(steps) and not split:
            step = steps[0]
            raise SourceError(
                f"time steps back at data row {piece.rows[step]} (from 0), from {plain_time(before[step], axis)} "
                f"to {plain_time(times[step], axis)}. {_remedy(times, len(steps))}"
            )
        if len(steps) > 1 and 3 * len(steps) > len(times):
            doubts.add(f"--time-reset split makes series of a row or two. {_remedy(times, len(steps))}")
        done = 0
        for step in steps.tolist():
            if step > done:
                yield piece.cut(name, done, step)
            name = f"{series}@{piece.rows[step]}"
            done = step
        yield piece.cut(name, done, len(times))
        last = times[-1]


def _remedy(times: NDArray[Any], steps_back: int) -> str:
    if steps_back > 1 and (times[1:] <= times[:-1]).all():
        return "The newest rows come first: pass --sort."
    if 3 * steps_back > len(times) > 3:
        return "Pass --series if it holds several series, and --sort if their rows are out of order."
    return (
        "Pass --series if it holds several series, --sort if rows are out of order, or --time-reset split "
        "to start a new series where the clock was set back."
    )
