"""Lines of text as rows of cells, and what kind of thing a cell is."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from shardwin.ingest.sources.numbers import MISSING, are_plain_numbers, is_number
from shardwin.ingest.sources.table import SourceError

_DATE = re.compile(
    r"\d{1,4}[-/.]\d\d?[-/.]\d|\d\d?:\d\d|\d\d?[- ][A-Za-z]{3,9}[- ]\d\d|[A-Za-z]{3,9} \d\d?, \d{4}"
)
_RULE = re.compile(r"[-=_*+|:,; \t]*[-=_*]{3}[-=_*+|:,; \t]*")


@dataclass(slots=True)
class Row:
    """The cells of one row. `line` is the number of its first line, from 1, and `end` that of its last."""

    line: int
    end: int
    cells: list[str]

    @property
    def is_comment(self) -> bool:
        first = self.cells[0]
        return first.startswith(("#", "//")) and first.lower() not in MISSING


def split_rows(lines: Sequence[str], delimiter: str, first_line: int = 1) -> Iterator[Row]:
    """The rows that hold something, with trimmed cells. Rules such as "-----" hold nothing."""
    if delimiter == " ":
        lines = [line.replace("\t", " ").strip() for line in lines]
    reader = csv.reader((line + "\n" for line in lines), delimiter=delimiter, skipinitialspace=True)
    done = 0
    try:
        for cells in reader:
            cells = list(map(str.strip, cells))
            if (any(cells) or lines[done] == '""') and not _RULE.fullmatch(lines[done]):
                yield Row(first_line + done, first_line + reader.line_num - 1, cells)
            done = reader.line_num
    except csv.Error as error:
        raise SourceError(f"line {first_line + done} cannot be split into cells ({error}).") from None


def is_empty_row(line: str, delimiter: str, width: int) -> bool:
    """Whether a line that holds nothing could still be a row: pandas writes a row of NaNs as bare commas."""
    if width == 1:
        return not line.strip()
    return delimiter != " " and line.count(delimiter) >= width - 1 and not line.strip(f'{delimiter} \t"')


def cell_kinds(cells: Sequence[str]) -> list[str]:
    return ["number"] * len(cells) if are_plain_numbers(cells) else list(map(cell_kind, cells))


@lru_cache(maxsize=4096)
def cell_kind(cell: str) -> str:
    if cell.lower() in MISSING:
        return "missing"
    return "number" if is_number(cell) else "date" if _DATE.match(cell) and not _splits(cell) else "text"


def _splits(cell: str) -> bool:
    return any(mark in cell for mark in ";\t|") or cell.count(",") > 1
