"""Telling a text file's header from its titles, its units and its first rows."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from shardwin.ingest.options import Options
from shardwin.ingest.sources.numbers import is_number
from shardwin.ingest.sources.table import SourceError, name_key, tidy
from shardwin.ingest.sources.text.rows import Row, cell_kind

_COMMA_NUMBER = re.compile(r"-?\d+,\d+")
_UNIT = re.compile(
    r"[\[(].*[\])]|.*[°%/µ²³].*|-?|units?|[kmunMGh]?(s|m|g|V|A|W|Pa|Hz|N|l|L|bar|Wh|K|C)|deg\w?|rad|rpm|sec|dB"
)


def find_header(
    rows: Sequence[Row],
    width: int,
    typed: Sequence[int],
    blank: Sequence[int],
    delimiter: str,
    options: Options,
) -> tuple[Row | None, int]:
    """The row of names, if there is one, and the number of lines before the data."""
    if options.header:
        named = next((row for row in rows if row.line == options.header), None)
        if named is None:
            raise SourceError(f"--header names line {options.header}, which is empty.")
        return _uncommented(named, delimiter), named.end
    if options.header == 0:
        return None, 0
    if not typed and not blank:  # Nothing but text: only a name that was asked for can show a header.
        return (rows[0], rows[0].end) if len(rows) == 1 or _has_wanted_name(rows[0], options) else (None, 0)
    data = next((i for i, row in enumerate(rows) if _is_data(row, width, typed)), len(rows))
    above = [_uncommented(row, delimiter) for row in rows[:data]]
    candidates = [row for row in above if _may_be_header(row, width, [*typed, *blank])]
    if not candidates:
        if data + 1 < len(rows) and _is_numbering(rows[data], rows[data + 1 : data + 20]):
            return rows[data], rows[data].end
        # Whatever may be a damaged row counts as data, so that it is reported and not lost.
        first = next(row for row in rows if row is rows[-1] or _may_be_data(row, width, typed))
        return None, first.line - 1
    wanted = [row for row in candidates if _has_wanted_name(row, options)]
    plain = [row for row in candidates if not rows[above.index(row)].is_comment] or candidates
    *others, header = wanted or [row for row in plain if not _is_units(row)] or plain[:1]
    if not wanted and len(typed) == 1 and others and others[-1].end + 1 == header.line:
        raise SourceError(
            f"line {header.line} could be the header, or a row with a bad value under a header in line "
            f"{others[-1].line}. Pass --header with the header's line."
        )
    below = rows[above.index(header) + 1 :][:2]
    return header, below[0].end if len(below) == 2 and _holds_no_row(*below) else header.end


def _holds_no_row(row: Row, following: Row) -> bool:
    """Units under the names. Dashes alone could be missing values, unless the row has no date either."""
    kinds = list(map(cell_kind, row.cells))
    dateless = any(cell_kind(cell) == "date" for cell in following.cells) and "text" not in kinds
    return {"number", "date"}.isdisjoint(kinds) and (dateless or _is_units(row))


def _uncommented(row: Row, delimiter: str) -> Row:
    """numpy.savetxt writes its header as a comment."""
    if not row.is_comment or (row.cells[0] == "#" and delimiter != " "):
        return row
    first = row.cells[0].lstrip("#/ ")
    return Row(row.line, row.end, [first] * bool(first) + row.cells[1:])


def _count(row: Row, typed: Sequence[int]) -> tuple[int, int]:
    """Values and texts in the columns that hold values further down."""
    kinds = Counter(cell_kind(row.cells[i]) for i in typed if i < len(row.cells))
    return kinds["number"] + kinds["date"], kinds["text"]


def _is_data(row: Row, width: int, typed: Sequence[int]) -> bool:
    values, texts = _count(row, typed)
    return len(row.cells) == width and not row.is_comment and not texts and 2 * values > len(typed)


def _may_be_data(row: Row, width: int, typed: Sequence[int]) -> bool:
    only_values = "text" not in map(cell_kind, row.cells)
    is_full = len(row.cells) == width and 2 * sum(map(bool, row.cells)) > width
    return not row.is_comment and (only_values or (is_full and _count(row, typed)[0] > 0))


def _may_be_header(row: Row, width: int, typed: Sequence[int]) -> bool:
    filled = [cell for cell in row.cells if cell]
    if not len(filled) <= width <= len(row.cells) + 1 or 2 * len(filled) < width + (width > 2):
        return False
    values, texts = _count(row, typed)
    if texts > values or (texts and not values):
        return True
    # Names may be numbers, such as channels or wavelengths, but then they rise.
    try:
        numbers = [float(cell) for cell in filled if cell_kind(cell) != "text"]
    except ValueError:
        return False
    return bool(texts) and len(numbers) > 1 and all(a < b for a, b in pairwise(numbers))


def _is_numbering(row: Row, following: Sequence[Row]) -> bool:
    """pandas calls unnamed columns 0, 1, 2... Above whole numbers that could be data too."""
    cells = row.cells[1:] if not row.cells[0] else row.cells
    start = len(row.cells) - len(cells)
    counted = next((i for i, cell in enumerate(cells) if cell != str(i)), len(cells))
    if counted < min(len(row.cells), 2) - start or any(cell_kind(cell) != "text" for cell in cells[counted:]):
        return False
    fractions = any(not cell.lstrip("-").isdigit() for r in following for cell in r.cells[1:counted] if cell)
    return bool(start) or fractions


def _is_units(row: Row) -> bool:
    units = sum(bool(_UNIT.fullmatch(cell)) for cell in row.cells if cell)
    return 2 * units > sum(map(bool, row.cells)) and "text" in map(cell_kind, row.cells)


def _has_wanted_name(row: Row, options: Options) -> bool:
    selectors = (options.label, options.time, options.series, *options.features, *options.targets)
    wanted = {name_key(s) for s in selectors if isinstance(s, str) and not is_number(s)}
    return any(name_key(cell) in wanted for cell in row.cells)


def column_names(header: Row | None, width: int, data: Sequence[list[str]], delimiter: str) -> list[str]:
    """One for each cell of a row; empty where there is none."""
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
    if len(names) == width - 1 and not any(cells[-1] for cells in data):
        return [*names, ""]
    firsts = [cells[0] for cells in data]
    counts_rows = len(data) > 2 and firsts == [str(n + 1) for n in range(len(data))]
    if len(names) == width - 1 and _are_row_names(firsts) and (counts_rows or not one_number):
        return ["", *names]
    if len(names) != width:
        advice = (
            "pass --delimiter ';' if the commas are decimal ones" if delimiter == "," else "pass --delimiter"
        )
        raise SourceError(
            f"line {header.line} has {len(names)} names, but the rows have {width} cells. Correct it, "
            f"name the header's line with --header, or {advice}."
        )
    return names


def _are_row_names(cells: Sequence[str]) -> bool:
    """R writes them without a name above them."""
    if all(cell.isdecimal() for cell in cells):
        return all(int(a) < int(b) for a, b in pairwise(cells))
    return len(set(cells)) == len(cells) and not any(map(is_number, cells))
