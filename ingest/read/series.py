"""From the blocks of a file to series: split by id, and where time steps back."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.ingest.options import Options
from shardwin.ingest.read.reader import Block, Fields
from shardwin.ingest.read.sorting import sorted_rows
from shardwin.ingest.sources.table import SourceError
from shardwin.store.overview import plain_time
from shardwin.store.schema import TIME, TimeAxis


@dataclass(frozen=True)
class Piece:
    """More rows of the series `name`. `rows` are their places in the file."""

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
    if options.series is None and not options.sort:
        pieces = _as_they_come(name, blocks)
    else:
        pieces = (
            Piece(_named(name, each), rows, fields)
            for each, rows, fields in sorted_rows(blocks, options.sort)
        )
    if options.sort:
        return _watched(pieces, doubts)
    return _in_time_order(pieces, axis, options.time_reset == "split", doubts) if axis else pieces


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
