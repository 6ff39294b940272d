"""Delimited text. Arrow parses each block of lines; a block that it refuses is read again, cell by cell."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import pyarrow as pa
from pyarrow import csv

from shardwin.ingest.options import Options
from shardwin.ingest.sources.arrow import ArrowBatch
from shardwin.ingest.sources.numbers import MISSING
from shardwin.ingest.sources.table import Batch, SourceError, SourceTable
from shardwin.ingest.sources.text import lines as text_lines
from shardwin.ingest.sources.text.dialect import SAMPLE_LINES, sniff
from shardwin.ingest.sources.text.encoding import decoded
from shardwin.ingest.sources.text.lines import Lines
from shardwin.ingest.sources.text.rows import Row, split_rows

_SAMPLE_BYTES = 2**16
_NULLS = sorted({spell(word) for word in MISSING for spell in (str, str.upper, str.title)} | {"NaN"})


class _TextTable(SourceTable):
    is_text = True

    def __init__(self, path: str, options: Options) -> None:
        super().__init__()
        self._path = path
        self._encoding = options.encoding
        with ExitStack() as stack:
            lines = Lines(path, self._encoding, stack)
            sample = b""
            for block in lines.blocks(_SAMPLE_BYTES):
                sample += block
                if sample.count(b"\n") >= (SAMPLE_LINES if len(sample) < 2**21 else 8):
                    break
            size = max(os.path.getsize(path) * lines.bytes_out / lines.bytes_in, len(sample))
        if lines.encoding and not options.encoding:
            self.note(
                f"Text is read as {lines.encoding.upper().replace('_', '-')}; --encoding names another."
            )
        self._dialect = sniff(self._text(sample).split("\n")[:SAMPLE_LINES], options)
        self.columns = self._dialect.columns
        self.decimal = self._dialect.decimal
        self.rows = max(round(sample.count(b"\n") * size / len(sample)) - self._dialect.skip, 1)
        self.notes += self._dialect.notes

    def batches(self, numbers: Sequence[int], cells: Sequence[int]) -> Iterator[Batch]:
        places = self._dialect.places
        # Cells without a column must stay empty, which Arrow's null type checks.
        types = dict.fromkeys(set(range(self._dialect.width)) - set(places), pa.null())
        types |= {places[c]: pa.float64() for c in numbers} | {places[c]: pa.string() for c in cells}
        line = 1
        with ExitStack() as stack:
            for block in Lines(self._path, self._encoding, stack).blocks(text_lines.BLOCK_BYTES):
                count = block.count(b"\n")
                skip = max(self._dialect.skip + 1 - line, 0)
                if skip < count:
                    block = block.split(b"\n", skip)[-1]
                    arrays = self._parse(block, types) or self._parse_slowly(block, types, line + skip)
                    if rows := len(next(iter(arrays.values()))):
                        yield ArrowBatch(
                            {c: arrays[places[c]] for c in (*numbers, *cells)}, rows, self.decimal
                        )
                line += count

    def _parse(self, block: bytes, types: dict[int, Any]) -> dict[int, Any] | None:
        """None if the block needs a closer look."""
        delimiter = self._dialect.delimiter
        quoted = b'"' in block
        if block.startswith((b"#", b"//")) or (b"#" in block and b"\n#" in block):
            return None
        if delimiter == " ":
            if quoted:
                return None
            block = b"\n".join([b" ".join(line.split()) for line in block.split(b"\n")])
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
                    column_types={str(place): kind for place, kind in types.items()},
                    include_columns=list(map(str, types)),
                    null_values=_NULLS,
                    decimal_point=self.decimal or ".",
                ),
            )
        except pa.ArrowInvalid:
            return None
        arrays = {place: column.combine_chunks() for place, column in zip(types, table.columns, strict=True)}
        if quoted and self._dialect.width > 1 and f'{delimiter} "'.encode() in block:
            return None  # Arrow would keep quotes that follow a space as part of the cell.
        return arrays if self._all_rows_are_data(arrays) else None

    def _all_rows_are_data(self, arrays: dict[int, Any]) -> bool:
        """Empty rows and repeated headers have no number in them."""
        filled = None
        for array in arrays.values():
            if array.type == pa.float64():
                if not array.null_count:
                    return True
                valid = array.is_valid().to_numpy(zero_copy_only=False)
                filled = valid if filled is None else filled | valid
        return filled is not None and bool(filled.all())

    def _parse_slowly(self, block: bytes, types: dict[int, Any], line: int) -> dict[int, Any]:
        dialect = self._dialect
        lines = self._text(block).split("\n")[:-1]
        rows = []
        unused = [place for place, kind in types.items() if kind == pa.null()]
        for row in split_rows(lines, dialect.delimiter, line):
            if tuple(row.cells) == dialect.header and not row.cells[-1].isdecimal():
                self.note("The header is repeated among the rows, and skipped there.")
            elif row.is_comment and not (len(row.cells) == dialect.width and self._starts_with_text()):
                self.note("Lines that begin with # are skipped.")
            else:
                rows.append(self._checked(row, unused))
        if len(rows) < len(lines):
            self.note("Lines that hold no row are skipped.")
        return {place: pa.array([cells[place] for cells in rows], pa.string()) for place in types}

    def _starts_with_text(self) -> bool:
        """Then a first cell such as "#12" is a value."""
        return self.columns[0].dtype != "float64"

    def _checked(self, row: Row, unused: list[int]) -> list[str]:
        width = self._dialect.width
        cells = row.cells
        if len(cells) <= self._dialect.places[-1] or any(cells[width:]):
            raise SourceError(
                f"line {row.line} has {len(cells)} cells where the other rows have {width}: "
                f"{self._dialect.delimiter.join(cells)[:80]!r}. Correct or remove the line."
            )
        cells = cells + [""] * (width - len(cells))
        if any(cells[place] for place in unused):
            raise SourceError(f"line {row.line} has a value in a column without a name. Name the column.")
        return cells

    def _text(self, block: bytes) -> str:
        text, is_windows = decoded(block)
        if is_windows:
            self.note("Text that is not UTF-8 is read as Windows-1252; --encoding names another encoding.")
        return text


def open_text(path: str, options: Options, stack: ExitStack) -> SourceTable:
    return _TextTable(path, options)
