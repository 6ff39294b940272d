"""Working out from a text file's first lines how it is laid out."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import dropwhile

from shardwin.ingest.options import Options
from shardwin.ingest.sources.numbers import are_plain_numbers, decimal_marks, is_number
from shardwin.ingest.sources.table import TEXT, Column, SourceError, check_width
from shardwin.ingest.sources.text.columns import column_names, row_widths
from shardwin.ingest.sources.text.header import find_header, has_index, joined
from shardwin.ingest.sources.text.rows import Row, cell_kind, cell_kinds, is_empty_row, split_rows

SAMPLE_LINES = 400
MARKED_CELLS = 1000  # So many numbers are looked at for the decimal mark.

_DELIMITERS = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars", " ": "spaces"}

_NUMBER = r"-?+[0-9]++(?:\.[0-9]++)?+(?:[eE][+-]?+[0-9]++)?+"
_TIME = r"[0-9]{4}-[0-9]{2}-[0-9]{2}(?:[T ][0-9:.+Z-]++)?+"
_COUNT = re.compile(r"[1-9][0-9]*(\.0*)?")
_NAME = re.compile(r'[A-Za-z_][^",;|\t]*')
_LEAST_COLUMNS = 3  # Two could be one number with a decimal comma.
_MOST_COLUMNS = 500  # Compiling the pattern of a row takes longer than sniffing does.
_LEAST_ROWS = 8


@dataclass(frozen=True)
class Dialect:
    """Data begins after `skip` lines, in rows of `least` to `width` cells. `places` says which are `columns`.

    `terminator` ends each line, and is no part of its last cell. `heading` has the cells of the rows that stand
    between the titles and the data. `doubt` tells of another way to read them.
    """

    delimiter: str
    terminator: str | None
    decimal: str | None
    skip: int
    least: int
    width: int
    heading: frozenset[tuple[str, ...]]
    columns: tuple[Column, ...]
    places: tuple[int, ...]
    note: str
    doubt: str | None


def sniff(lines: Sequence[str], options: Options) -> Dialect:
    declared = re.fullmatch(r'"?sep=(.)"?\s*', lines[0]) if lines else None
    lines = [""] * bool(declared) + list(lines[bool(declared) :])
    delimiter = options.delimiter or (declared[1] if declared else None)
    terminator = _terminator(lines, delimiter)
    lines = [line.rstrip().rstrip(terminator) for line in lines] if terminator else lines
    delimiter = delimiter or find_delimiter(lines)
    words = options.missing_words
    rows = [_without(words, row) for row in split_rows(lines, delimiter)]
    above = max([*options.listed("header"), (options.rows_from or 1) - 1])
    body = [row for row in rows if not row.is_comment and row.line > above]
    if not body:
        raise SourceError("it has no rows" + f" in lines {above + 1} to {SAMPLE_LINES}" * bool(above) + ".")
    width = _usual_width(body)
    check_width(width)
    late = [row.cells for row in body[len(body) // 2 :] if len(row.cells) == width][-20:]
    if len(body) < 8 and width > 1:  # In so short a file, the header may reach into the later half.
        late = list(dropwhile(lambda cells: set(map(cell_kind, cells)) == {"text"}, late)) or late
    typed = [i for i in range(width) if _mostly_values([cells[i] for cells in late])]
    blank = [i for i in range(width) if all(cell_kind(cells[i]) == "missing" for cells in late)]
    header = find_header(rows, width, typed, blank, delimiter, options)
    skip = header.skip
    while (
        skip and not header.rows and not options.rows_from and is_empty_row(lines[skip - 1], delimiter, width)
    ):
        skip -= 1
    body = [row for row in body if row.line > skip]
    named = joined(header.rows) if header.rows else None
    least, width = row_widths(named, body, width, delimiter, options) if named and body else (width, width)
    body = [row for row in body if least <= len(row.cells) <= width]
    data = [row.cells + [""] * (width - len(row.cells)) for row in body]
    if not data:
        raise SourceError("it has a header but no rows.")
    if options.rows_from is None and not options.transpose:
        _refuse_settings_as_rows(body, named is None and options.header is None)
    names = column_names(named, width, data, delimiter) if options.header != 0 else [""] * width
    # Without a header, only a last cell that is always empty is no column: a separator ends the rows.
    kept = [bool(name) or (named is None and i < max(width - 1, 1)) for i, name in enumerate(names)]
    places = [i for i in range(width) if kept[i] or any(cells[i] for cells in data)]
    numeric = {
        i for i in places if _mostly_numbers([cells[i] for cells in (data[:20] if i < least else data)])
    }
    indexed = has_index(header.rows, names, data)
    units = (
        [cell.strip("[]()-") or None for cell in header.units]
        if len(header.units) == width
        else [None] * width
    )
    columns = [
        Column(
            names[i] or str(i), "float64" if i in numeric else TEXT, index=indexed and i == 0, unit=units[i]
        )
        for i in places
    ]
    marked = data[: MARKED_CELLS // max(len(numeric), 1) + 1]
    marks = decimal_marks([cells[i] for cells in marked for i in numeric][:MARKED_CELLS])
    decimal = options.decimal or (marks.pop() if len(marks) == 1 else None)
    found = [f"cells between {_DELIMITERS.get(delimiter, repr(delimiter))}"] * (width > 1)
    found += [f"{terminator!r} after each row"] * bool(terminator) + ["decimal commas"] * (decimal == ",")
    where = " and ".join(str(row.line) for row in header.rows)
    found += [f"names in line {where}" if named else "no header", f"rows from line {skip + 1}"]
    described = [
        row
        for row in rows
        if named and named.line <= row.line <= skip and "text" in map(cell_kind, row.cells)
    ]
    heading = frozenset(tuple(row.cells) for row in [*header.rows, *described])
    note = f"Text: {', '.join(found)}."
    return Dialect(
        delimiter,
        terminator,
        decimal,
        skip,
        least,
        len(names),
        heading,
        tuple(columns),
        tuple(places),
        note,
        header.doubt,
    )


def _refuse_settings_as_rows(rows: Sequence[Row], is_bare: bool) -> None:
    """Raise if the first row is far from all others, as a start time, a rate or a count of rows above them is.

    Only in a file that `is_bare` of any header can smaller numbers than a time since 1970 be such settings.
    """
    if len(rows) < 3 or not are_plain_numbers(rows[0].cells[:1]):
        return
    first, second, *later = rows
    cells = [row.cells[0] for row in later]
    if not are_plain_numbers(cells):
        return
    largest = max(abs(float(cell)) for cell in cells)
    number = float(first.cells[0])
    is_time = 1e9 <= number < 2.2e18 and number > 1e4 * largest and (is_bare or len(set(first.cells)) == 1)
    are_counts = all(map(_COUNT.fullmatch, filter(None, first.cells))) and not any(
        map(_COUNT.fullmatch, cells)
    )
    if not is_time and not (
        is_bare and are_counts and len(rows) >= _LEAST_ROWS and number > 10 * largest > 0
    ):
        return
    is_rate = is_time and len(set(second.cells)) == 1 and _COUNT.fullmatch(second.cells[0])
    remedy = f"name the first line of data, as in --rows-from {(second if is_rate else first).end + 1}"
    if set(cell_kinds(second.cells)) == {"text"}:
        remedy = f"pass --header {second.line}"
    raise SourceError(
        f"line {first.line} begins with {first.cells[0]}, far from the rows below it. If it is a start time, a rate "
        f"or a count, {remedy}. If it has names, pass --header {first.line}. If it is data, pass "
        f"--rows-from {first.line}."
    )


def _without(words: Sequence[str], row: Row) -> Row:
    """The words of --missing are no evidence of a header, or of a column of text."""
    return replace(row, cells=["NA" if cell in words else cell for cell in row.cells]) if words else row


def _late_lines(lines: Sequence[str]) -> list[str]:
    filled = [line for line in lines if line.strip() and not line.startswith("#")]
    return filled[len(filled) // 2 :][-12:]


def _terminator(lines: Sequence[str], delimiter: str | None) -> str | None:
    """A mark that ends most lines, while another separates their cells, as in "1,2,3;"."""
    late = [line.rstrip() for line in _late_lines(lines)]
    for mark in ";|":
        bare = [line.rstrip(mark) for line in late if line.endswith(mark)]
        if mark == delimiter or 2 * len(bare) <= len(late) or any(mark in line for line in bare):
            continue
        is_one_number = not delimiter and all(map(is_number, bare))
        cells = [cell for line in bare for cell in line.split(delimiter or find_delimiter(bare))]
        if not is_one_number and len(cells) > len(bare) and any(map(is_number, cells)):
            return mark
    return None


def _mostly_values(cells: Sequence[str]) -> bool:
    kinds = cell_kinds(cells)
    return kinds.count("number") + kinds.count("date") > kinds.count("text")


def _mostly_numbers(cells: Sequence[str]) -> bool:
    kinds = cell_kinds(cells)
    return kinds.count("number") >= kinds.count("text") + kinds.count("date")


def _usual_width(rows: Sequence[Row]) -> int:
    widths = Counter(len(row.cells) for row in rows[len(rows) // 2 :])
    return max(widths, key=lambda width: (widths[width], width))


def find_delimiter(lines: Sequence[str]) -> str:
    """The one that cuts the later lines into equally many cells, with most numbers and dates among them."""
    late = _late_lines(lines)
    scores = {}
    for delimiter in _DELIMITERS:
        try:
            rows = list(split_rows(late, delimiter)) if any(delimiter in line for line in late) else []
        except SourceError:
            continue
        if rows and (width := _usual_width(rows)) > 1:
            even = [row.cells for row in rows if len(row.cells) == width]
            kinds = cell_kinds([cell for cells in even for cell in cells[:40]])
            values = 1 - kinds.count("text") / len(kinds)
            # Spaces also occur inside cells, so they must explain more.
            scores[delimiter] = (
                len(even) / len(rows) + values - (0.6 if delimiter == " " and values < 1 else 0)
            )
    best = max(scores, key=scores.__getitem__, default=",")
    return best if scores.get(best, 0) > 0.6 else ","


# The dialect of a plain table: one line of names, and under it nothing but numbers and ISO times.
#
# Which numbers and times they are changes no part of it but the decimal mark. So a few made-up rows stand in for
# them, and thousands of small files with the same names are sniffed once.


def plain_dialect(lines: Sequence[str], options: Options) -> Dialect | None:
    """Return what `sniff` would, or None if the table is not plain."""
    rows = lines[1:] if lines[-1] else lines[1:-1]
    if len(rows) < _LEAST_ROWS or options.reader or options.given("header") or options.given("rows_from"):
        return None
    delimiter = options.delimiter or next((mark for mark in ",;\t|" if mark in lines[0]), ",")
    first = rows[0].split(delimiter)
    if len(first[0]) > 9 and len(set(first)) == 1:  # It may be a start time for each column.
        return None
    if delimiter not in ",;\t|" or not _LEAST_COLUMNS <= len(first) <= _MOST_COLUMNS:
        return None
    are_times = tuple(cell[4:5] == cell[7:8] == "-" for cell in first)
    pattern = _row_pattern(lines[0], delimiter, are_times)
    if pattern is None or not all(map(pattern.fullmatch, rows)):
        return None
    numbers = [i for i, is_time in enumerate(are_times) if not is_time]
    marked = (row.split(delimiter) for row in rows[: MARKED_CELLS // max(len(numbers), 1) + 1])
    marks = decimal_marks([cells[i] for cells in marked for i in numbers][:MARKED_CELLS])
    row = delimiter.join("2000-01-01" if is_time else "0.5" if marks else "5" for is_time in are_times)
    return _sniffed(lines[0], row, options)


@lru_cache(maxsize=16)
def _row_pattern(header: str, delimiter: str, are_times: tuple[bool, ...]) -> re.Pattern[str] | None:
    """Return a pattern for the rows of a plain table, or None unless each column's name is a word."""
    names = header.split(delimiter)
    are_words = all(_NAME.fullmatch(name) and cell_kind(name.strip()) == "text" for name in names)
    if len(names) != len(are_times) or not are_words:
        return None
    return re.compile(re.escape(delimiter).join(_TIME if is_time else _NUMBER for is_time in are_times))


@lru_cache(maxsize=16)
def _sniffed(header: str, row: str, options: Options) -> Dialect:
    return sniff([header, *[row] * _LEAST_ROWS], options)
