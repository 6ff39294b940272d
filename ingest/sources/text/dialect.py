"""Working out from a text file's first lines how it is laid out."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from shardwin.ingest.options import Options
from shardwin.ingest.sources.numbers import decimal_marks
from shardwin.ingest.sources.table import TEXT, Column, SourceError, check_width
from shardwin.ingest.sources.text.header import column_names, find_header
from shardwin.ingest.sources.text.rows import Row, cell_kind, split_rows

SAMPLE_LINES = 400

_DELIMITERS = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars", " ": "spaces"}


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
    blank = [i for i in range(width) if all(cell_kind(cells[i]) == "missing" for cells in late)]
    header, skip = find_header(rows, width, typed, blank, delimiter, options)
    data = [row.cells for row in body if row.line > skip and len(row.cells) == width]
    if not data:
        raise SourceError("it has a header but no rows.")
    names = column_names(header, width, data, delimiter) if options.header != 0 else [""] * width
    # Without a header, only a last cell that is always empty is no column: a separator ends the rows.
    kept = [bool(name) or (header is None and i < max(width - 1, 1)) for i, name in enumerate(names)]
    places = [i for i in range(width) if kept[i] or any(cells[i] for cells in data)]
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


def _mostly_values(cells: Sequence[str]) -> bool:
    kinds = Counter(map(cell_kind, cells))
    return kinds["number"] + kinds["date"] > kinds["text"]


def _mostly_numbers(cells: Sequence[str]) -> bool:
    kinds = Counter(map(cell_kind, cells))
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
            kinds = [cell_kind(cell) for cells in even for cell in cells[:40]]
            values = 1 - kinds.count("text") / len(kinds)
            # Spaces also occur inside cells, so they must explain more.
            scores[delimiter] = (
                len(even) / len(rows) + values - (0.6 if delimiter == " " and values < 1 else 0)
            )
    best = max(scores, key=scores.__getitem__, default=",")
    return best if scores.get(best, 0) > 0.6 else ","
