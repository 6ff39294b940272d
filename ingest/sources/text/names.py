"""From the rows of a header to a name for each column."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from shardwin.ingest.sources.numbers import is_number
from shardwin.ingest.sources.table import SourceError, tidy
from shardwin.ingest.sources.text.rows import Row

_COMMA_NUMBER = re.compile(r"-?\d+,\d+")


def joined(rows: Sequence[Row]) -> Row:
    """Levels of names as one: "left x". A merged cell has its text on the left, and is empty after that."""
    if len(rows) == 1:
        return rows[0]
    width = max(len(row.cells) for row in rows)
    levels = [row.cells + [""] * (width - len(row.cells)) for row in rows]
    if names_the_index(rows[-1]):
        return Row(rows[0].line, rows[-1].end, [levels[-1][0], *joined(rows[:-1]).cells[1:]])
    uses = Counter(levels[-1])
    for level in levels[:-1]:
        for place in range(1, width):
            lowest = levels[-1][place]
            if not level[place] and lowest and uses[lowest] > 1:
                level[place] = level[place - 1]
    names = [" ".join(filter(None, cells)) for cells in zip(*levels, strict=True)]
    return Row(rows[0].line, rows[-1].end, names)


def names_the_index(row: Row) -> bool:
    """Under several levels of names, pandas gives the name of the index a row of its own."""
    return len(row.cells) > 1 and not any(row.cells[1:]) and not is_number(row.cells[0])


def has_repeats(row: Row) -> bool:
    names = [cell for cell in row.cells if cell]
    return len(set(names)) < len(names)


def has_index(rows: Sequence[Row], names: Sequence[str], data: Sequence[list[str]]) -> bool:
    """Whether the first column only numbers the rows. Above it, pandas writes the name of each level."""
    if not rows:
        return False
    counts = all(cells[0] == str(number) for number, cells in enumerate(data))
    return names[0] in ("", "Unnamed: 0") or (len(rows) > 1 and counts and all(row.cells[0] for row in rows))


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
