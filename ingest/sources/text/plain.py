"""The dialect of a plain table: one line of names, and under it nothing but numbers and ISO times.

Which numbers and times they are changes no part of it but the decimal mark. So a few made-up rows stand in for
them, and thousands of small files with the same names are sniffed once.
"""

import re
from collections.abc import Sequence
from functools import lru_cache

from shardwin.ingest.options import Options
from shardwin.ingest.sources.numbers import decimal_marks
from shardwin.ingest.sources.text.dialect import MARKED_CELLS, Dialect, sniff
from shardwin.ingest.sources.text.rows import cell_kind

_NUMBER = r"-?+[0-9]++(?:\.[0-9]++)?+(?:[eE][+-]?+[0-9]++)?+"
_TIME = r"[0-9]{4}-[0-9]{2}-[0-9]{2}(?:[T ][0-9:.+Z-]++)?+"
_NAME = re.compile(r'[A-Za-z_][^",;|\t]*')
_LEAST_COLUMNS = 3  # Two could be one number with a decimal comma.
_MOST_COLUMNS = 500  # Compiling the pattern of a row takes longer than sniffing does.
_LEAST_ROWS = 8


def plain_dialect(lines: Sequence[str], options: Options) -> Dialect | None:
    """What `sniff` gives, or None if the table is not plain."""
    rows = lines[1:] if lines[-1] else lines[1:-1]
    if len(rows) < _LEAST_ROWS or options.reader or options.given("header") or options.given("rows_from"):
        return None
    delimiter = options.delimiter or next((mark for mark in ",;\t|" if mark in lines[0]), ",")
    first = rows[0].split(delimiter)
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
    """None unless each column has a name that is a word."""
    names = header.split(delimiter)
    are_words = all(_NAME.fullmatch(name) and cell_kind(name.strip()) == "text" for name in names)
    if len(names) != len(are_times) or not are_words:
        return None
    return re.compile(re.escape(delimiter).join(_TIME if is_time else _NUMBER for is_time in are_times))


@lru_cache(maxsize=16)
def _sniffed(header: str, row: str, options: Options) -> Dialect:
    return sniff([header, *[row] * _LEAST_ROWS], options)
