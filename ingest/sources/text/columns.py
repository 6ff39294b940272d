"""Fitting a text file's header to its rows: a name for each cell, and the last columns that a row may lack."""

import re
import shlex
from collections.abc import Sequence
from itertools import pairwise

from shardwin.ingest.options import Options
from shardwin.ingest.sources.numbers import is_number
from shardwin.ingest.sources.table import SourceError, name_key, position_in, tidy
from shardwin.ingest.sources.text.rows import Row, cell_kind

_COMMA_NUMBER = re.compile(r"-?\d+,\d+")


def row_widths(
    header: Row, rows: Sequence[Row], usual: int, delimiter: str, options: Options
) -> tuple[int, int]:
    """Return the fewest and the most cells of a row, when most of the first `rows` have `usual`.

    Loggers write a last column, such as an event, only in the rows that have one. But a short row may also have lost
    a cell in the middle. So the lacking ones must be words, or the user must have vouched for the header.
    """
    names = header.cells[: max((i + 1 for i, name in enumerate(header.cells) if name), default=0)]
    width = max(len(names), usual)
    is_vouched = bool(options.header) and delimiter != " "

    def is_named_in(index: int, *settings: str) -> bool:
        selectors = options.names_in(*settings)
        return any(
            name_key(each) == name_key(names[index]) or position_in(each, width) == index
            for each in selectors
        )

    def is_optional(index: int) -> bool:
        kinds = {cell_kind(row.cells[index]) for row in rows if len(row.cells) > index} - {"missing"}
        if index >= usual:
            return is_vouched or kinds == {"text"} or is_named_in(index, "drop", "label")
        is_often_lacking = sum(len(row.cells) == index for row in rows) > 1
        if kinds <= {"text"}:
            return is_often_lacking or is_named_in(index, "drop")
        return is_often_lacking and is_vouched

    least = width
    while 1 < least <= len(names) and is_optional(least - 1):
        least -= 1
    if least > usual:
        keep = f", or --header {header.line} to keep them" * (delimiter != " ")
        raise SourceError(
            f"{_misfit(header, len(names), usual)} If the rows lack the last columns, pass "
            f"--drop {shlex.join(names[usual:])}{keep}. {_without_header(header)}"
        )
    return least, width


def _misfit(header: Row, names: int, cells: int) -> str:
    return f"line {header.line} has {names} names, but the rows have {cells} cells."


def _without_header(header: Row) -> str:
    return f"To go on without names, pass --header 0 --rows-from {header.end + 1}."


def column_names(header: Row | None, width: int, data: Sequence[list[str]], delimiter: str) -> list[str]:
    """Return a name for each cell of a row, which is empty where the header has none."""
    one_number = delimiter == "," and width == 2 and all(_COMMA_NUMBER.fullmatch(",".join(c)) for c in data)
    if header is None:
        if one_number and any(cells[1].startswith("0") and cells[1] != "0" for cells in data):
            raise SourceError(
                "its commas may be decimal ones. Pass --delimiter ';' if so, or else --header 0."
            )
        return [""] * width
    names = [tidy(cell) for cell in header.cells]
    while len(names) > width and not names[-1]:
        names.pop()
    if len(names) < width and not any(cell for cells in data for cell in cells[len(names) :]):
        return names + [""] * (width - len(names))
    firsts = [cells[0] for cells in data]
    counts_rows = len(data) > 2 and firsts == [str(n + 1) for n in range(len(data))]
    if len(names) == width - 1 and _are_row_names(firsts) and (counts_rows or not one_number):
        return ["", *names]
    if len(names) != width:
        advice = (
            "pass --delimiter ';' if the commas are decimal ones" if delimiter == "," else "pass --delimiter"
        )
        raise SourceError(
            f"{_misfit(header, len(names), width)} Correct it, name the header's line with --header, or {advice}. "
            f"{_without_header(header)}"
        )
    return names


def _are_row_names(cells: Sequence[str]) -> bool:
    """R writes them without a name above them."""
    if all(cell.isdecimal() for cell in cells):
        return all(int(a) < int(b) for a, b in pairwise(cells))
    return len(set(cells)) == len(cells) and not any(map(is_number, cells))
