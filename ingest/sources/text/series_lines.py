"""Text with a whole series in each line, as the UCR archive and the M4 competition have it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice, takewhile
from typing import Any

import numpy as np
import pyarrow as pa

from shardwin.ingest.options import Options
from shardwin.ingest.sources.arrow import list_table
from shardwin.ingest.sources.numbers import decimal_marks, parse_numbers
from shardwin.ingest.sources.table import (
    DATETIME,
    TEXT,
    CellError,
    Column,
    SourceError,
    SourceTable,
    name_key,
    position_in,
)
from shardwin.ingest.sources.text import lines as text_lines
from shardwin.ingest.sources.text.dialect import MARKED_CELLS, find_delimiter
from shardwin.ingest.sources.text.encoding import decoded
from shardwin.ingest.sources.text.footers import refusing_totals, without_footer
from shardwin.ingest.sources.text.lines import Lines, line_count
from shardwin.ingest.sources.text.rows import Row, cell_kind, cell_kinds, split_rows

VALUE = "value"

_ROLES = ("label", "series", "time", "targets", "mask", "drop")
_SAMPLE_LINES = 20
_SAMPLE_CELLS = 100
_SAMPLE_CHARACTERS = 2000


def numbered_blocks(path: str, options: Options, has_quotes: bool) -> Iterator[tuple[int, bytes]]:
    """Yield a file's blocks of lines, each with the number of its first."""
    line = 1
    with ExitStack() as stack:
        blocks = Lines(path, options.encoding, stack).blocks(text_lines.BLOCK_BYTES, has_quotes)
        for block in filter(None, without_footer(blocks, options.footer or 0)):
            yield line, block
            line += line_count(block)


def lines_of(block: bytes) -> list[str]:
    return decoded(block)[0].split("\n")[:-1]


def as_lists(cells: Any, lines: Sequence[int], decimal: str | None, options: Options) -> Any:
    """Turn Arrow lists of text into lists of numbers. `lines` has the line of each list."""
    try:
        numbers = parse_numbers(cells.flatten(), decimal, options.missing_words)
    except CellError as error:
        owner = int(np.searchsorted(cells.offsets, error.row, "right")) - 1
        raise SourceError(f"line {lines[owner]}: {error}") from None
    return pa.ListArray.from_arrays(cells.offsets, numbers)


def text_list_table(path: str, read: Callable[[], Iterator[Any]], options: Options) -> SourceTable:
    """Return a table of the record batches that `read` makes of a text's blocks."""
    batches = list(islice(read(), 2))
    if not batches:
        raise SourceError("it has no rows.")
    count = batches[0].num_rows
    if len(batches) > 1:
        with ExitStack() as stack:
            size = Lines(path, options.encoding, stack).estimate_size()
        count = round(count * max(size / text_lines.BLOCK_BYTES, 1))
    table = list_table(batches[0].schema, count, lambda *_: read(), options)
    table.is_text = True
    return table


class _LineFormat:
    """How the lines of a file are made. `described` has the indexes of the cells that are no values, by selector."""

    def __init__(self, path: str, options: Options) -> None:
        self._path = path
        self._options = options
        lines = (line for _, block in numbered_blocks(path, options, True) for line in lines_of(block))
        sample = list(islice(lines, max([*options.listed("header"), options.rows_from or 0]) + _SAMPLE_LINES))
        self._delimiter = options.delimiter or find_delimiter([line[:_SAMPLE_CHARACTERS] for line in sample])
        rows = [row for row in split_rows(sample, self._delimiter) if not row.is_comment]
        above = _above_the_data(rows, options)
        wanted = {name_key(name) for name in options.names_in(*_ROLES)}
        named = [row for row in above if not wanted.isdisjoint(map(name_key, row.cells))]
        header = next(iter(named or above[-1:]), None)
        self._heading = [tuple(row.cells) for row in above]
        self._skip = options.rows_from - 1 if options.rows_from else above[-1].end if above else 0
        self.warnings: set[str] = set()
        self.names = header.cells if header else []
        rows = [row for row in rows if row.line > self._skip]
        if not rows:
            raise SourceError("it has no rows.")
        self.first = rows[0].cells
        marks = decimal_marks([cell for row in rows for cell in row.cells[:_SAMPLE_CELLS]][:MARKED_CELLS])
        self.decimal = options.decimal or (marks.pop() if len(marks) == 1 else None)
        self.described = self._described()
        self.indexes = sorted(set(self.described.values()), key=lambda index: (index < 0, index))
        self.value_names = self._values(self.names)
        self.is_dated = set(map(cell_kind, self.value_names)) == {"date"}

    def name_of(self, index: int) -> str:
        name = self.names[index] if -len(self.names) <= index < len(self.names) else ""
        return name or str(index % len(self.first))

    def batches(self) -> Iterator[Any]:
        blocks = numbered_blocks(self._path, self._options, True)
        for line, block in refusing_totals(
            blocks, self._delimiter, self._heading, self._options, self.warnings
        ):
            rows = split_rows(lines_of(block), self._delimiter, line)
            if data := [row for row in rows if row.line > self._skip and not row.is_comment]:
                yield self._batch(data)

    def _batch(self, rows: Sequence[Row]) -> Any:
        values = [self._values(row.cells) for row in rows]
        for row, cells in zip(rows, values, strict=True):
            # Shorter series are padded with empty cells or NaN. One that has no value at all keeps a missing one.
            while len(cells) > 1 and cell_kind(cells[-1]) == "missing":
                cells.pop()
            if not cells or any(index >= len(row.cells) for index in self.indexes):
                raise SourceError(
                    f"line {row.line} has too few cells. Correct it, or leave it out with --footer."
                )
            if self.is_dated and len(cells) > len(self.value_names):
                raise SourceError(
                    f"line {row.line} has more values than the header has dates. Correct one of them."
                )
        columns = {self.name_of(index): [row.cells[index] for row in rows] for index in self.indexes}
        lists = as_lists(pa.array(values), [row.line for row in rows], self.decimal, self._options)
        return pa.record_batch(columns | {VALUE: lists})

    def _values(self, cells: list[str]) -> list[str]:
        values = list(cells)
        for index in sorted({index % len(cells) for index in self.indexes if cells}, reverse=True):
            del values[index]
        return values

    def _described(self) -> dict[str, int]:
        """Return the cells that a flag names, and those before the values: words, an index, or what has no date."""
        words = takewhile(lambda cell: cell_kind(cell) in ("text", "date"), self.first)
        count = max(len(list(words)), self.names[:1] == [""])
        if self.names and cell_kind(self.names[-1]) == "date":
            count = max(count, cell_kinds(self.names).index("date"))
        described = {str(index): index for index in range(count)}
        keys = list(map(name_key, self.names))
        for selector in self._options.names_in(*_ROLES):
            if name_key(selector) in keys and not selector.lstrip("-").isdecimal():
                described[selector] = keys.index(name_key(selector))
            elif position_in(selector, len(self.first)) is not None:
                described[selector] = int(selector)
        return described


def _above_the_data(rows: Sequence[Row], options: Options) -> list[Row]:
    """Return the rows of titles, names and units. A series without any value has fewer words than empty cells."""

    def is_words(row: Row) -> bool:
        kinds = cell_kinds(row.cells)
        is_title = len(rows) > 1 and row is rows[0] and is_words(rows[1])
        return "number" not in kinds and (is_title or 2 * kinds.count("missing") < len(kinds))

    if options.header is not None:
        return [row for row in rows if row.line in options.listed("header")]
    if above := list(takewhile(is_words, rows)):
        return above
    numbers = rows[0].cells[1:_SAMPLE_CELLS] if rows else []
    if len(rows) > 1 and len(numbers) > 1 and all(map(str.isdecimal, numbers)):
        counts_up = list(map(int, numbers)) == list(range(int(numbers[0]), int(numbers[0]) + len(numbers)))
        if counts_up and (not all(map(str.isdecimal, rows[1].cells[1:])) or not rows[0].cells[0]):
            line = rows[0].line
            raise SourceError(
                f"line {line} could be names or a series. Pass --header {line}, or else --header 0."
            )
    return []


def open_series_lines(path: str, options: Options) -> SourceTable:
    """Open a text file for --series-from first-axis."""
    if options.transpose:
        raise SourceError(
            "each of its lines is a series. If each column is one, pass --series-from columns alone."
        )
    layout = _LineFormat(path, options)
    table = text_list_table(path, layout.batches, options)
    table.decimal = layout.decimal
    table.warnings = layout.warnings
    for position, index in enumerate(layout.indexes):
        # The values of a line are one column here, so a position in the file finds its cell as a key.
        key = next(
            (each for each, own in layout.described.items() if own == index and each == str(index)), None
        )
        dtype = {"number": "float64", "date": DATETIME}.get(cell_kind(layout.first[index]), TEXT)
        table.columns[position] = replace(
            table.columns[position], key=key, dtype=dtype, index=layout.names[index:][:1] == [""]
        )
    if layout.is_dated:
        assert table.step_column is not None
        dates = pa.array(layout.value_names)
        table.add(
            Column("time", DATETIME, index=True), lambda _, steps: dates.take(steps[0]), [table.step_column]
        )
    table.note("Text: each line is a series, without the missing values at its end.")
    return table
