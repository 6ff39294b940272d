"""Working out from a text file's first lines how it is laid out."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice, pairwise

from shardwin.ingest.options import Options
from shardwin.ingest.sources.numbers import MISSING, decimal_marks, is_number
from shardwin.ingest.sources.table import TEXT, Column, SourceError, check_width, name_key, tidy

SAMPLE_LINES = 400

_DELIMITERS = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars", " ": "spaces"}
_DATE = re.compile(
    r"\d{1,4}[-/.]\d\d?[-/.]\d|\d\d?:\d\d|\d\d?[- ][A-Za-z]{3,9}[- ]\d\d|[A-Za-z]{3,9} \d\d?, \d{4}"
)
_RULE = re.compile(r"[-=_*+|:,; \t]*[-=_*]{3}[-=_*+|:,; \t]*")
_UNIT = re.compile(
    r"[\[(].*[\])]|.*[°%/µ²³].*|-?|units?|[kmunMGh]?(s|m|g|V|A|W|Pa|Hz|N|l|L|bar|Wh|K|C)|deg\w?|rad|rpm|sec|dB"
)


@dataclass(frozen=True)
class Dialect:
    """Data begins after `skip` lines, in rows of `width` cells. `places` says which of them `columns` are."""

    delimiter: str
    decimal: str | None
    skip: int
    width: int
    header: tuple[str, ...]
    columns: tuple[Column, ...]
    places: tuple[int, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Row:
    """`line` is the number of its first line, from 1, and `end` that of its last."""

    line: int
    end: int
    cells: list[str]

    @property
    def is_comment(self) -> bool:
        first = self.cells[0].lower()
        return first.startswith(("#", "//")) and first not in MISSING


def split_rows(lines: Sequence[str], delimiter: str, first_line: int = 1) -> Iterator[Row]:
    """The rows that hold something, with trimmed cells. Rules such as "-----" hold nothing."""
    if delimiter == " ":
        lines = [line.replace("\t", " ").strip() for line in lines]
    reader = csv.reader((line + "\n" for line in lines), delimiter=delimiter, skipinitialspace=True)
    done = 0
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if (any(cells) or lines[done] == '""') and not _RULE.fullmatch(lines[done]):
                yield Row(first_line + done, first_line + reader.line_num - 1, cells)
            done = reader.line_num
    except csv.Error as error:
        raise SourceError(f"line {first_line + done} cannot be split into cells ({error}).") from None


def sniff(lines: Sequence[str], options: Options) -> Dialect:
    declared = re.fullmatch(r'"?sep=(.)"?\s*', lines[0]) if lines else None
    lines = [""] * bool(declared) + list(lines[bool(declared) :])
    delimiter = options.delimiter or (declared[1] if declared else _delimiter(lines))
    rows = list(split_rows(lines, delimiter))
    body = [row for row in rows if not row.is_comment and row.line > (options.header or 0)]
    if not body:
        raise SourceError("it has no rows.")
    width = _usual_width(body)
    check_width(width)
    late = [row.cells for row in body[len(body) // 2 :] if len(row.cells) == width][-20:]
    typed = [i for i in range(width) if _mostly_values([cells[i] for cells in late])]
    header, skip = _find_header(rows, width, typed, delimiter, options)
    data = [row.cells for row in body if row.line > skip and len(row.cells) == width]
    if not data:
        raise SourceError("it has a header but no rows.")
    names = _names(header, width, data, delimiter)
    places = [i for i in range(len(names)) if names[i] or any(cells[i] for cells in data)]
    numeric = {i for i in places if _mostly_numbers([cells[i] for cells in data[:20]])}
    has_index = header is not None and names[0] in ("", "Unnamed: 0")
    columns = [
        Column(names[i] or str(i), "float64" if i in numeric else TEXT, index=has_index and i == 0)
        for i in places
    ]
    marks = decimal_marks(islice((cells[i] for cells in data for i in numeric), 1000))
    decimal = options.decimal or (marks.pop() if len(marks) == 1 else None)
    found = [f"cells between {_DELIMITERS.get(delimiter, repr(delimiter))}"] * (width > 1)
    found += ["decimal commas"] * (decimal == ",")
    found += [f"names in line {header.line}" if header else "no header", f"rows from line {skip + 1}"]
    notes = (f"Text: {', '.join(found)}.",)
    cells = tuple(header.cells if header else ())
    return Dialect(delimiter, decimal, skip, len(names), cells, tuple(columns), tuple(places), notes)


@lru_cache(maxsize=4096)
def _kind(cell: str) -> str:
    if cell.lower() in MISSING:
        return "missing"
    return "number" if is_number(cell) else "date" if _DATE.match(cell) and not _splits(cell) else "text"


def _splits(cell: str) -> bool:
    return any(mark in cell for mark in ";\t|") or cell.count(",") > 1


def _mostly_values(cells: Sequence[str]) -> bool:
    kinds = Counter(map(_kind, cells))
    return kinds["number"] + kinds["date"] > kinds["text"]


def _mostly_numbers(cells: Sequence[str]) -> bool:
    kinds = Counter(map(_kind, cells))
    return kinds["number"] >= kinds["text"] + kinds["date"]


def _usual_width(rows: Sequence[Row]) -> int:
    widths = Counter(len(row.cells) for row in rows[len(rows) // 2 :])
    return max(widths, key=lambda width: (widths[width], width))


def _delimiter(lines: Sequence[str]) -> str:
    """The one that cuts the later lines into equally many cells, with most numbers and dates among them."""
    filled = [line for line in lines if line.strip() and not line.startswith("#")]
    late = filled[len(filled) // 2 :][-12:]
    scores = {}
    for delimiter in _DELIMITERS:
        try:
            rows = list(split_rows(late, delimiter)) if any(delimiter in line for line in late) else []
        except SourceError:
            continue
        if rows and (width := _usual_width(rows)) > 1:
            even = [row.cells for row in rows if len(row.cells) == width]
            kinds = [_kind(cell) for cells in even for cell in cells[:40]]
            values = 1 - kinds.count("text") / len(kinds)
            # Spaces also occur inside cells, so they must explain more.
            scores[delimiter] = (
                len(even) / len(rows) + values - (0.6 if delimiter == " " and values < 1 else 0)
            )
    best = max(scores, key=scores.__getitem__, default=",")
    return best if scores.get(best, 0) > 0.6 else ","


def _find_header(
    rows: Sequence[Row], width: int, typed: Sequence[int], delimiter: str, options: Options
) -> tuple[Row | None, int]:
    """The row of names, if there is one, and the number of lines before the data."""
    if options.header:
        named = next((row for row in rows if row.line == options.header), None)
        if named is None:
            raise SourceError(f"--header names line {options.header}, which is empty.")
        return _uncommented(named, delimiter), named.end
    if options.header == 0:
        return None, 0
    if not typed:  # Nothing but text: only a name that was asked for can show a header.
        return (rows[0], rows[0].end) if len(rows) == 1 or _has_wanted_name(rows[0], options) else (None, 0)
    data = next((i for i, row in enumerate(rows) if _is_data(row, width, typed)), len(rows))
    above = [_uncommented(row, delimiter) for row in rows[:data]]
    candidates = [row for row in above if _may_be_header(row, width, typed)]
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
    kinds = list(map(_kind, row.cells))
    dateless = any(_kind(cell) == "date" for cell in following.cells) and "text" not in kinds
    return {"number", "date"}.isdisjoint(kinds) and (dateless or _is_units(row))


def _uncommented(row: Row, delimiter: str) -> Row:
    """numpy.savetxt writes its header as a comment."""
    if not row.is_comment or (row.cells[0] == "#" and delimiter != " "):
        return row
    first = row.cells[0].lstrip("#/ ")
    return Row(row.line, row.end, [first] * bool(first) + row.cells[1:])


def _count(row: Row, typed: Sequence[int]) -> tuple[int, int]:
    """Values and texts in the columns that hold values further down."""
    kinds = Counter(_kind(row.cells[i]) for i in typed if i < len(row.cells))
    return kinds["number"] + kinds["date"], kinds["text"]


def _is_data(row: Row, width: int, typed: Sequence[int]) -> bool:
    values, texts = _count(row, typed)
    return len(row.cells) == width and not row.is_comment and not texts and 2 * values > len(typed)


def _may_be_data(row: Row, width: int, typed: Sequence[int]) -> bool:
    only_values = "text" not in map(_kind, row.cells)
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
        numbers = [float(cell) for cell in filled if _kind(cell) != "text"]
    except ValueError:
        return False
    return bool(texts) and len(numbers) > 1 and all(a < b for a, b in pairwise(numbers))


def _is_numbering(row: Row, following: Sequence[Row]) -> bool:
    """pandas calls unnamed columns 0, 1, 2... Above whole numbers that could be data too."""
    cells = row.cells[1:] if not row.cells[0] else row.cells
    start = len(row.cells) - len(cells)
    counted = next((i for i, cell in enumerate(cells) if cell != str(i)), len(cells))
    if counted < min(len(row.cells), 2) - start or any(_kind(cell) != "text" for cell in cells[counted:]):
        return False
    fractions = any(not cell.lstrip("-").isdigit() for r in following for cell in r.cells[1:counted] if cell)
    return bool(start) or fractions


def _is_units(row: Row) -> bool:
    units = sum(bool(_UNIT.fullmatch(cell)) for cell in row.cells if cell)
    return 2 * units > sum(map(bool, row.cells)) and "text" in map(_kind, row.cells)


def _has_wanted_name(row: Row, options: Options) -> bool:
    selectors = (options.label, options.time, options.series, *options.features, *options.targets)
    wanted = {name_key(s) for s in selectors if isinstance(s, str) and not is_number(s)}
    return any(name_key(cell) in wanted for cell in row.cells)


def _names(header: Row | None, width: int, data: Sequence[list[str]], delimiter: str) -> list[str]:
    """One for each cell of a row; empty where there is none."""
    if header is None:
        return [""] * width
    names = [tidy(cell) for cell in header.cells]
    while len(names) > width and not names[-1]:
        names.pop()
    if len(names) == width - 1 and not any(cells[-1] for cells in data):
        return [*names, ""]
    if len(names) == width - 1 and _are_row_names([cells[0] for cells in data]):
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
