"""Lines of text as rows of cells, what kind of thing a cell is, and which lines at the end are no data."""

import csv
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from shardwin.ingest.sources.numbers import MISSING, are_plain_numbers, is_number
from shardwin.ingest.sources.table import SourceError

_DATE = re.compile(
    r"\d{1,4}[-/.]\d\d?[-/.]\d|\d\d?:\d\d|\d\d?[- ][A-Za-z]{3,9}[- ]\d\d|[A-Za-z]{3,9} \d\d?, \d{4}"
)
_RULE = re.compile(r"[-=_*+|:,; \t]*[-=_*]{3}[-=_*+|:,; \t]*")

_TOTAL = rb"(?:[\w.-]+ )?(?:sub-?)?totals?(?: \w+)?"
# These may well be labels or ids, so they count only if they come once, near the end.
_SUMMARY = rb"sum|summe|gesamt(?:summe|ergebnis)?|totale|somme|average|avg|mean|mittelwert|median|std|min|max"
_LAST_LINES = 5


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


def without_footer(blocks: Iterable[bytes], count: int) -> Iterator[bytes]:
    """Yield the blocks without the last `count` lines that are not blank."""
    if not count:
        yield from blocks
        return
    held = b""
    for block in blocks:
        held += block
        cut = _start_of_last(held, count)
        yield held[:cut]
        held = held[cut:]


def total_in(block: bytes, delimiter: str, heading: Collection[tuple[str, ...]]) -> tuple[int, str] | None:
    """The line in the block, from 0, and the text of a cell such as "Total" that names no column."""
    edge = re.escape(delimiter.encode())
    # A search of a whole block takes longer than parsing it.
    searches = [(_TOTAL, 0)] * (_holds(block, b"otal") or _holds(block, b"OTAL"))
    for words, start in [*searches, (_SUMMARY, _start_of_last(block, _LAST_LINES))]:
        cell = re.compile(rb'(?im)(?:^|%s)[ "]*(%s)[ :"]*(?:%s|$)' % (edge, words, edge))
        match = cell.search(block, start)
        if match and (words == _TOTAL or block.count(match[1]) == 1):
            text = match[1].decode()
            if all(text not in cells for cells in heading):
                return block.count(b"\n", 0, match.start(1)), text
    return None


def _holds(block: bytes, word: bytes) -> bool:
    """A single byte is found much faster, and rows of numbers lack most letters."""
    return all(letter in block for letter in word) and word in block


def _start_of_last(lines: bytes, count: int) -> int:
    start = len(lines)
    while count and start:
        end = start
        start = lines.rfind(b"\n", 0, end - 1) + 1
        count -= bool(lines[start:end].strip(b" \t\n,;|"))
    return start
