"""Delimited text. Arrow parses each block of lines; a block that it refuses is read again, cell by cell."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain, groupby
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import csv

from shardwin.ingest.options import Options
from shardwin.ingest.sources.arrays import transposed
from shardwin.ingest.sources.arrow import ArrowBatch
from shardwin.ingest.sources.numbers import MISSING
from shardwin.ingest.sources.table import Batch, SourceError, SourceTable
from shardwin.ingest.sources.text import lines as text_lines
from shardwin.ingest.sources.text.dialect import SAMPLE_LINES, plain_dialect, sniff
from shardwin.ingest.sources.text.encoding import decoded
from shardwin.ingest.sources.text.footers import refusing_totals, without_footer
from shardwin.ingest.sources.text.lines import Lines, line_count
from shardwin.ingest.sources.text.rows import Row, cell_kind, is_empty_row, split_rows
from shardwin.ingest.sources.text.series_lines import open_series_lines

_SAMPLE_BYTES = 2**16
_COMMENT = re.compile(rb"(?m)^[ \t]*(?:#|//|%)")
_NULLS = sorted({spell(word) for word in MISSING for spell in (str, str.upper, str.title)} | {"NaN"})
_NULLS_BY_INITIAL = {
    initial.encode(): list(words) for initial, words in groupby(_NULLS, lambda word: word[:1])
}


class _TextTable(SourceTable):
    is_text = True

    def __init__(self, path: str, options: Options) -> None:
        super().__init__()
        self._path = path
        self._options = options
        self._encoding = options.encoding
        with ExitStack() as stack:
            lines = Lines(path, self._encoding, stack)
            sample = b""
            is_whole = True
            for block in lines.blocks(_SAMPLE_BYTES):
                sample += block
                if sample.count(b"\n") >= (SAMPLE_LINES if len(sample) < 2**21 else 8):
                    is_whole = False
                    break
            size = max(lines.estimate_size(), len(sample))
        if lines.encoding and not options.encoding:
            self.note(
                f"Text is read as {lines.encoding.upper().replace('_', '-')}; --encoding names another."
            )
        if options.footer and is_whole:
            sample = b"".join(without_footer([sample], options.footer))
        first_lines = self._text(sample).split("\n")[:SAMPLE_LINES]
        self._dialect = plain_dialect(first_lines, options) or sniff(first_lines, options)
        self.columns = list(self._dialect.columns)
        self.decimal = self._dialect.decimal
        self.rows = max(round(sample.count(b"\n") * size / len(sample)) - self._dialect.skip, 1)
        self.note(self._dialect.note)
        self.warnings.update(filter(None, [self._dialect.doubt]))

    @property
    def has_names(self) -> bool:
        return bool(self._dialect.heading)

    def _batches(self, numbers: Sequence[int], cells: Sequence[int]) -> Iterator[Batch]:
        indexes = self._dialect.places
        # Cells without a column must stay empty, which Arrow's null type checks.
        types = dict.fromkeys(set(range(self._dialect.width)) - set(indexes), pa.null())
        types |= {indexes[c]: pa.float64() for c in numbers} | {indexes[c]: pa.string() for c in cells}
        done = 0
        empty: list[int] = []
        dialect = self._dialect
        blocks = refusing_totals(
            self._blocks(), dialect.delimiter, dialect.heading, self._options, self.warnings
        )
        for line, block, parsed in self.threads.map(
            lambda each: (*each, self._parse(each[1], types)), blocks
        ):
            arrays = parsed or self._parse_slowly(block, types, line, done, empty)
            if rows := len(next(iter(arrays.values()))):
                done += rows
                if empty and empty[0] < done and not self._options.empty_rows:
                    self.empty_row = empty[0]
                wanted = {column: arrays[indexes[column]] for column in (*numbers, *cells)}
                yield ArrowBatch(wanted, rows, self.decimal, self._options.missing_words)

    def _blocks(self) -> Iterator[tuple[int, bytes]]:
        """The lines of data, each block with the number of its first."""
        line = 1
        terminator = self._dialect.terminator
        with ExitStack() as stack:
            blocks = Lines(self._path, self._encoding, stack).blocks(text_lines.BLOCK_BYTES)
            for block in without_footer(blocks, self._options.footer or 0):
                count = line_count(block)
                skip = max(self._dialect.skip + 1 - line, 0)
                if skip < count:
                    block = block.split(b"\n", skip)[-1]
                    if terminator:
                        block = re.sub(rb"[%s]+[ \t]*\n" % terminator.encode(), b"\n", block)
                    yield line + skip, block
                line += count

    def _parse(self, block: bytes, types: dict[int, Any]) -> dict[int, Any] | None:
        """Parse a block with Arrow, or return None if it must be read cell by cell."""
        delimiter = self._dialect.delimiter
        quoted = b'"' in block
        if _has_comment(block):
            return None
        if self._dialect.width == 1 and (block.startswith(b"\n") or b"\n\n" in block):
            return None  # Arrow would skip what may be missing values.
        if delimiter == " ":
            if quoted:
                return None
            block = b"\n".join([b" ".join(line.split()) for line in block.split(b"\n")])
        if self._dialect.least < self._dialect.width and not quoted:
            block = _padded(block, delimiter, self._dialect.least, self._dialect.width)
        try:
            table = csv.read_csv(
                pa.BufferReader(block),
                csv.ReadOptions(
                    use_threads=False,
                    block_size=len(block) + 1,
                    column_names=list(map(str, range(self._dialect.width))),
                ),
                csv.ParseOptions(delimiter=delimiter, newlines_in_values=quoted),
                csv.ConvertOptions(
                    column_types={str(index): kind for index, kind in types.items()},
                    include_columns=list(map(str, types)),
                    null_values=[*_nulls_in(block), *self._options.missing_words],
                    decimal_point=self.decimal or ".",
                ),
            )
        except pa.ArrowInvalid:
            return None
        arrays = {index: column.combine_chunks() for index, column in zip(types, table.columns, strict=True)}
        if quoted and self._dialect.width > 1 and f'{delimiter} "'.encode() in block:
            return None  # Arrow would keep quotes that follow a space as part of the cell.
        return arrays if self._all_rows_are_data(arrays) else None

    def _all_rows_are_data(self, arrays: dict[int, Any]) -> bool:
        """Whether every row has a number, which empty rows and repeated headers have not."""
        filled = None
        for array in arrays.values():
            if array.type == pa.float64():
                if not array.null_count:
                    return True
                valid = array.is_valid().to_numpy(zero_copy_only=False)
                filled = valid if filled is None else filled | valid
        return filled is not None and bool(filled.all())

    def _parse_slowly(
        self, block: bytes, types: dict[int, Any], line: int, done: int, empty: list[int]
    ) -> dict[int, Any]:
        """Parse a block cell by cell, after `done` rows of the file.

        `empty` gets the number of rows before the first empty one that is skipped.
        """
        dialect = self._dialect
        lines = self._text(block).split("\n")[:-1]
        rows = []
        unused = [index for index, kind in types.items() if kind == pa.null()]
        found = list(self._with_empty_rows(lines, line))
        firsts = {row.cells[0] for row in found if row.cells}
        for row in found:
            if not row.cells:
                if self._options.empty_rows == "keep":
                    rows.append([""] * dialect.width)
                elif not empty:
                    self.has_empty_rows = True
                    empty.append(done + len(rows))
            elif tuple(row.cells) in dialect.heading and not row.cells[-1].isdecimal():
                self.note("The header is repeated among the rows, and skipped there.")
            elif self._is_comment(row, firsts):
                self.note("Lines that begin with #, // or % are skipped.")
            else:
                rows.append(self._checked(row, unused))
        if len(rows) < len(lines):
            self.note("Lines that hold no row are skipped.")
        return {index: pa.array([cells[index] for cells in rows], pa.string()) for index in types}

    def _with_empty_rows(self, lines: Sequence[str], first_line: int) -> Iterator[Row]:
        """An empty row has no cells."""
        delimiter = self._dialect.delimiter
        line = first_line
        end = first_line + len(lines)
        for row in chain(split_rows(lines, delimiter, first_line), [Row(end, end, [])]):
            for passed in range(line, row.line):
                if is_empty_row(lines[passed - first_line], delimiter, self._dialect.width):
                    yield Row(passed, passed, [])
            if row.cells:
                yield row
            line = row.end + 1

    def _is_comment(self, row: Row, firsts: Collection[str]) -> bool:
        """Whether a row is a comment. `firsts` are the first cells of the rows around it.

        Among ids, "#12" is one more. But "#pump" is a row of "pump" that someone has commented out.
        """
        if not row.is_comment and not row.cells[0].startswith("%"):
            return False
        if len(row.cells) != self._dialect.width or self.columns[0].dtype == "float64":
            return True
        rest = row.cells[0].lstrip("#/%")
        return rest.startswith(" ") or rest in firsts or cell_kind(rest) == "date"

    def _checked(self, row: Row, unused: list[int]) -> list[str]:
        width = self._dialect.width
        cells = row.cells
        if len(cells) < min(self._dialect.least, self._dialect.places[-1] + 1) or any(cells[width:]):
            raise SourceError(
                f"line {row.line} has {len(cells)} cells where the other rows have {width}: "
                f"{self._dialect.delimiter.join(cells)[:80]!r}. Correct or remove the line; "
                "--footer leaves out the last ones, and --rows-from the first."
            )
        cells = cells + [""] * (width - len(cells))
        if any(cells[index] for index in unused):
            raise SourceError(f"line {row.line} has a value in a column without a name. Name the column.")
        return cells

    def _text(self, block: bytes) -> str:
        text, is_windows = decoded(block)
        if is_windows:
            self.note("Text that is not UTF-8 is read as Windows-1252; --encoding names another encoding.")
        return text


def _has_comment(block: bytes) -> bool:
    """A search for each line's start takes longer than parsing, so it is only made if a mark is there."""
    marks = [mark for mark in (b"#", b"//", b"%") if mark[:1] in block and mark in block]
    return any(
        block.startswith(mark) or b"\n" + mark in block or (b" " + mark in block and _COMMENT.search(block))
        for mark in marks
    )


def _padded(block: bytes, delimiter: str, least: int, width: int) -> bytes:
    """Return the block with empty cells after each line that has `least` cells or more, but fewer than `width`."""
    data = np.frombuffer(block, np.uint8)
    ends = np.flatnonzero(data == ord("\n"))
    cells = np.diff(np.flatnonzero(data == ord(delimiter)).searchsorted(ends), prepend=0) + 1
    is_short = (cells >= least) & (cells < width) & (np.diff(ends, prepend=-1) > 1)
    return np.insert(data, ends[is_short].repeat(width - cells[is_short]), ord(delimiter)).tobytes()


def _nulls_in(block: bytes) -> list[str]:
    """Return the words for no value that a block may hold.

    Arrow builds a tree of those words for each column, which takes longer than parsing a small file.
    """
    # Of an initial that has several bytes one is enough, and is found much faster.
    return [word for initial, words in _NULLS_BY_INITIAL.items() if initial[-1:] in block for word in words]


def open_text(path: str, options: Options, stack: ExitStack) -> SourceTable:
    if options.series_from == "first-axis":
        return open_series_lines(path, options)
    table = _TextTable(path, options)
    return transposed(table, table.has_names, options)
