"""Telling a text file's header from its titles, its units and its first rows."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from shardwin.ingest.options import Options
from shardwin.ingest.sources.numbers import is_number
from shardwin.ingest.sources.table import SourceError, name_key
from shardwin.ingest.sources.text.rows import Row, cell_kind

_UNIT = re.compile(
    r"[\[(].*[\])]|.*[°%/µ²³].*|-?|units?|[kmunMGh]?(s|m|g|V|A|W|Pa|Hz|N|l|L|bar|Wh|K|C)|[dD]eg ?\w?|rad|rpm|sec|dB"
)
_STATE = re.compile(
    r"(?i)^(?:on|off|ok|bad|idle|down|err|error|fault|alarm)$|offline|online|fail|invalid|unknown|timeout|standby"
    r"|^(?:init|boot|wait|warm|calibrat|overflow|disconnect|unavailab|no[ _-]?(?:data|signal|value))[a-z]*$"
)
_MOST_LEVELS = 4


def joined(rows: Sequence[Row]) -> Row:
    """Levels of names as one: "left x". A merged cell has its text on the left, and is empty after that."""
    if len(rows) == 1:
        return rows[0]
    width = max(len(row.cells) for row in rows)
    levels = [row.cells + [""] * (width - len(row.cells)) for row in rows]
    if count := _index_names(rows[-1], rows[-2]):
        return Row(rows[0].line, rows[-1].end, [*levels[-1][:count], *joined(rows[:-1]).cells[count:]])
    uses = Counter(levels[-1])
    for level in levels[:-1]:
        for position in range(1, width):
            lowest = levels[-1][position]
            if not level[position] and lowest and uses[lowest] > 1:
                level[position] = level[position - 1]
    names = [" ".join(filter(None, cells)) for cells in zip(*levels, strict=True)]
    return Row(rows[0].line, rows[-1].end, names)


def _index_names(row: Row, above: Row) -> int:
    """Return how many names of an index a row has, if it has nothing else. pandas writes them so under the levels."""
    count = sum(map(bool, row.cells))
    are_names = all(cell_kind(cell) == "text" for cell in row.cells[:count])
    return count if count < len(row.cells) and are_names and not any(above.cells[1:count]) else 0


def has_repeats(row: Row) -> bool:
    names = [cell for cell in row.cells if cell]
    return len(set(names)) < len(names)


def has_index(rows: Sequence[Row], names: Sequence[str], data: Sequence[list[str]]) -> bool:
    """Whether the first column only numbers the rows. Above it, pandas writes the name of each level."""
    if not rows:
        return False
    counts = all(cells[0] == str(number) for number, cells in enumerate(data))
    return names[0] in ("", "Unnamed: 0") or (len(rows) > 1 and counts and all(row.cells[0] for row in rows))


@dataclass(frozen=True)
class Header:
    """The header of a text file.

    `rows` hold the names, and the data begins after `skip` lines. `doubt` tells of another reading.
    """

    rows: Sequence[Row]
    skip: int
    units: Sequence[str] = ()
    doubt: str | None = None


def find_header(
    rows: Sequence[Row],
    width: int,
    typed: Sequence[int],
    blank: Sequence[int],
    delimiter: str,
    options: Options,
) -> Header:
    """Further down, the columns `typed` hold numbers or dates, and the columns `blank` nothing."""
    if options.header == 0:
        header = Header([], 0)
    elif options.header:
        named = [_uncommented(_row_in(line, rows), delimiter) for line in sorted(options.listed("header"))]
        header = _with_descriptions(named, rows)
    else:
        header = _inferred(rows, width, typed, blank, delimiter, options)
    if options.rows_from is None:
        return header
    if header.rows and options.rows_from <= header.rows[-1].end:
        raise SourceError(
            f"--rows-from {options.rows_from} is not below the names in line {header.rows[-1].line}. "
            "Correct it, or pass --header 0 if that line is data."
        )
    return replace(header, skip=options.rows_from - 1)


def _row_in(line: int, rows: Sequence[Row]) -> Row:
    row = next((row for row in rows if row.line == line), None)
    if row is None:
        raise SourceError(f"--header names line {line}, which is empty.")
    return row


def _inferred(
    rows: Sequence[Row],
    width: int,
    typed: Sequence[int],
    blank: Sequence[int],
    delimiter: str,
    options: Options,
) -> Header:
    if not typed and not blank:  # Nothing but text: only a name that was asked for can show a header.
        is_named = _has_wanted_name(rows[0], options) or (len(rows) == 1 and width > 1)
        return Header(rows[:1], rows[0].end) if is_named else Header([], 0)
    data = next((i for i, row in enumerate(rows) if _is_data(row, width, typed)), len(rows))
    above = [_uncommented(row, delimiter) for row in rows[:data]]
    if levels := _levels_of_pandas(above, width):
        return Header(levels, levels[-1].end)
    candidates = [row for row in above if _may_be_header(row, width, [*typed, *blank])]
    misfit = _names_of_another_width(rows, above, width, delimiter)
    if misfit and all(
        _is_units(row) or (row.line < misfit.line and not _is_all_names(row, width)) for row in candidates
    ):
        return _with_descriptions([misfit], rows)
    if not candidates and above and len(above[-1].cells) == 1 and not rows[data - 1].is_comment:
        # A header that was typed by hand may have another delimiter than the rows.
        retyped = replace(above[-1], cells=re.split(r"[,;|\s]+", above[-1].cells[0]))
        if len(retyped.cells) == width and _is_all_names(retyped, width) and not _is_sentence(retyped.cells):
            return Header([retyped], retyped.end)
    if not candidates:
        return _without_words(rows, data, width, typed)
    wanted = [row for row in candidates if _has_wanted_name(row, options)]
    plain = [row for row in candidates if not rows[above.index(row)].is_comment] or candidates
    *others, row = wanted or [row for row in plain if not _is_units(row)] or plain[:1]
    levels = _levels(row, above, width)
    if wanted or len(levels) > 1:
        return _with_descriptions(levels, rows)
    rivals = [other for other in others if _is_all_names(other, width)]
    # Above a single column of values, any word could be its name.
    alone = [other for other in others[-1:] if len(typed) == 1 and other.end + 1 == row.line]
    if not rivals and not alone:
        return _with_descriptions(levels, rows)
    rival = (rivals + alone)[-1]
    remedy = (
        f"Pass --header {row.line}; or --header {rival.line},{row.line} to join them; or --header {rival.line}, "
        f"with --rows-from {row.end + 1} to skip line {row.line} or --missing if its words mean no value."
    )
    if alone or has_repeats(row) or "date" in map(cell_kind, row.cells) or _is_states(row):
        raise SourceError(f"the names could be in line {rival.line} or in line {row.line}. {remedy}")
    doubt = f"the names are taken from line {row.line}, but could be in line {rival.line}. {remedy}"
    return replace(_with_descriptions(levels, rows), doubt=doubt)


def _levels_of_pandas(above: Sequence[Row], width: int) -> list[Row]:
    """Return the rows of a header that ends with the name of the index, or none if there is no such header.

        Price,Close,High
        Ticker,XYZ,XYZ
        Date,,

    A level that is the same for all columns is left out, so that the files of all tickers have the same columns.
    """
    end = next((i for i in range(2, len(above)) if _index_names(above[i], above[i - 1])), None)
    if end is None or len(above[end].cells) != width:
        return []
    count = _index_names(above[end], above[end - 1])
    levels: list[Row] = []
    for row, below in reversed(list(pairwise(above[: end + 1]))):
        if row.end + 1 != below.line or len(row.cells) != width or not row.cells[count]:
            break
        levels.insert(0, row)
    if len(levels) < 2 or any(cell_kind(row.cells[0]) in ("number", "date") for row in levels):
        return []
    return [*([row for row in levels if len(set(row.cells[count:])) > 1] or levels[:1]), above[end]]


def _names_of_another_width(
    rows: Sequence[Row], above: Sequence[Row], width: int, delimiter: str
) -> Row | None:
    """Return the last line of words above the data, if it looks like names but has too many or too few of them.

    Taken for a title, it would leave the columns without names, and those of two files could swap unseen.
    """
    worded = [i for i, row in enumerate(above) if not _has_values(row) and not _is_units(row)]
    index = worded[-1] if worded else None
    if index is None or index + 1 == len(rows):
        return None
    row = above[index]
    names = [cell for cell in row.cells if cell]
    if len(names) < 2 or len(names) <= width <= len(row.cells) + 1:
        return None
    stands_apart = rows[index].is_comment or row.end + 1 < rows[index + 1].line
    if delimiter == " ":
        is_prose = stands_apart or _is_sentence(names)
    else:
        is_prose = stands_apart and any(" " in name for name in names)
    # Lines of "key,value" come in a block.
    is_setting = len(names) < width and index > 0 and len(above[index - 1].cells) == len(row.cells)
    return None if is_prose or is_setting else row


def _is_sentence(words: Sequence[str]) -> bool:
    return words[0].istitle() and all(word.islower() and word.isalpha() for word in words[1:])


def _is_states(row: Row) -> bool:
    """Whether a row has only the words that a logger writes for a sensor that gives no value."""
    return 2 * sum(bool(_STATE.search(cell)) for cell in row.cells) >= max(len(row.cells), 3)


def _without_words(rows: Sequence[Row], data: int, width: int, typed: Sequence[int]) -> Header:
    """Return the header of a file with no row of names above its data. The first row of numbers may be one."""
    following = rows[data + 1 : data + 20]
    if following and _is_numbering(rows[data], following):
        row = rows[data]
        doubt = (
            f"line {row.line} is taken for names. Pass --header 0 if it is data, or else --header {row.line}."
        )
        return Header([row], row.end, doubt=doubt if row.cells[0] else None)
    # Whatever may be a damaged row counts as data, so that it is reported and not lost.
    row = next(row for row in rows if row is rows[-1] or _may_be_data(row, width, typed))
    doubt = (
        f"line {row.line} is taken for data. Pass --header {row.line} if it has names, or else --header 0."
    )
    return Header([], row.line - 1, doubt=doubt if _may_be_numbered(row, following, typed) else None)


def _levels(row: Row, above: Sequence[Row], width: int) -> list[Row]:
    """The row of names. If some come twice, also the rows next to it that tell them apart."""
    position = above.index(row)
    spans = [(position - count, position + 1) for count in range(_MOST_LEVELS)]
    spans += [(position, position + count) for count in range(2, _MOST_LEVELS + 1)]
    for start, stop in spans if has_repeats(row) else ():
        levels = list(above[max(start, 0) : stop])
        touch = all(a.end + 1 == b.line for a, b in pairwise(levels))
        # A row that would do as a header alone is a rival, and no level.
        fit = all(len(each.cells) >= width and not _is_all_names(each, width) for each in levels)
        if touch and fit and not has_repeats(joined(levels)):
            return levels + [each for each in above[stop : stop + 1] if _index_names(each, levels[-1])]
    return [row]


def _with_descriptions(names: Sequence[Row], rows: Sequence[Row]) -> Header:
    """Return the header, with the rows of units and the like that stand under its names.

    Other words or dashes could be bad or missing values, unless the row has no date where the data has one.
    """
    below = [row for row in rows if row.line > names[-1].end][: _MOST_LEVELS + 1]
    first = next((i for i, row in enumerate(below) if _has_values(row)), min(len(below) - 1, 1))
    is_dated = bool(below) and "date" in map(cell_kind, below[first].cells)
    described: list[Row] = []
    for row in below[: max(first, 0)]:
        has_words = "text" in map(cell_kind, row.cells)
        if not _is_units(row) and not (is_dated and (has_words or not described)):
            break
        described.append(row)
    units = next((row.cells for row in described if any(map(_is_unit, row.cells))), ())
    doubts = (
        f"line {row.line} has neither a time nor a value, and is skipped. If it is a row, give it its time."
        for row in filter(_is_states, described)
    )
    return Header(names, [*names, *described][-1].end, units, next(doubts, None))


def _is_unit(cell: str) -> bool:
    return bool(cell.strip("-") and _UNIT.fullmatch(cell))


def _has_values(row: Row) -> bool:
    return not {"number", "date"}.isdisjoint(map(cell_kind, row.cells))


def _is_all_names(row: Row, width: int) -> bool:
    """Whether a row names every column but an index. A title or a row of groups does not."""
    cells = row.cells[int(not row.cells[0]) : width]
    is_full = all(cells[:-1]) and sum(map(bool, row.cells)) >= max(width - 1, min(width, 2))
    return is_full and not has_repeats(row) and not _has_values(row)


def _may_be_numbered(row: Row, following: Sequence[Row], typed: Sequence[int]) -> bool:
    """Names such as 0, 1, 2; or such as years, which rise and are whole above numbers that never are."""
    cells = [row.cells[i] for i in typed if i < len(row.cells)]
    if not following or not cells or not all(cell.isdecimal() for cell in cells):
        return False
    if len(cells) > 1 and row.cells == [str(i) for i in range(len(row.cells))]:
        return True
    later = [each.cells[i] for each in following for i in typed if i < len(each.cells)]
    rise = all(int(a) < int(b) for a, b in pairwise(cells)) if len(cells) > 1 else row.cells == ["0"]
    return rise and len(following) > 2 and not any(cell.lstrip("-").isdecimal() for cell in later)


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
    names = options.names_in("label", "time", "series", "features", "targets", "mask", "drop")
    wanted = {name_key(name) for name in names if name and not is_number(name)}
    return any(name_key(cell) in wanted for cell in row.cells)
