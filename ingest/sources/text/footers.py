"""Lines of text that are no data although they stand among it: a footer, and rows of totals."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, pairwise

from shardwin.ingest.options import Options
from shardwin.ingest.sources.table import SourceError
from shardwin.ingest.sources.text.rows import cell_kind

_TOTAL = rb"(?:[\w.-]+ )?(?:sub-?)?totals?(?: \w+)?"
_ONLY_TOTAL = re.compile(rb"(?i)(?:sub[- ]?|grand )?totals?")
# These may well be labels or ids, so they count only if they come once, near the end.
_SUMMARY = rb"sum|summe|gesamt(?:summe|ergebnis)?|totale|somme|average|avg|mean|mittelwert|median|std|min|max"
_LAST_LINES = 5
_MOST_MATCHES = 50
_BLANK = b" \t\n,;|"


def without_footer(blocks: Iterable[bytes], count: int) -> Iterator[bytes]:
    """Yield the blocks without their last `count` lines, as an editor counts them.

    If some of those are blank, as many lines above them go too, but only such as are plainly no data. So one number
    serves files that end in more or fewer blank lines, and no row is lost.
    """
    if not count:
        yield from blocks
        return
    held = b""
    for block in blocks:
        held += block
        cut = _start_of_last(held, count)
        yield held[:cut]
        held = held[cut:]
    lines = held.splitlines(keepends=True)
    kept = max(len(lines) - count, 0)
    for index in reversed(range(kept)):
        if not lines[index].strip(_BLANK):
            continue
        if _may_be_data(lines[index]):
            break
        kept = index
    if kept and not b"".join(lines[kept:]).strip(_BLANK):
        needed = held.count(b"\n", _start_of_last(held, 1))
        raise SourceError(
            f"--footer {count} leaves out only blank lines. Pass --footer {needed} to leave out the last line "
            "that has something too, or else leave the flag out."
        )
    yield b"".join(lines[:kept])


def _may_be_data(line: bytes) -> bool:
    words = re.findall(r'[^\s,;|"]+', line.decode(errors="replace"))
    return not _cell_pattern(_TOTAL + b"|" + _SUMMARY, rb"[,;|\t]").search(line) and any(
        cell_kind(word) != "text" for word in words
    )


def refusing_totals(
    blocks: Iterable[tuple[int, bytes]],
    delimiter: str,
    heading: Collection[tuple[str, ...]],
    options: Options,
    warnings: set[str],
) -> Iterator[tuple[int, bytes]]:
    """Yield blocks with their first lines' numbers, and raise at a row that seems to sum up others.

    With --footer 0, all rows are data. A recurring id is a series of its own, so it only adds to `warnings`.
    """
    before = b""
    for (line, block), (_, after) in pairwise(chain(blocks, [(0, b"")])):
        total = None if options.footer == 0 else _total_in(before, block, after, delimiter, heading)
        if total and total.recurs and options.series is not None:
            warnings.add(f"{total.text!r} is read as data. If it sums up other rows, remove it.")
        elif total:
            remedy = "Remove the lines that sum up other rows. If they are data"
            if total.lines_to_end:
                count = total.lines_to_end + (options.footer or 0)
                remedy = f"If it sums up other rows, pass --footer {count}. If it is data"
            raise SourceError(f"line {line + total.line} says {total.text!r}. {remedy}, pass --footer 0.")
        yield line, block
        before = block


@dataclass(frozen=True)
class _Total:
    """A cell that says "Total" or the like, in the block's `line` from 0.

    One that `recurs` is in other rows too. Otherwise `lines_to_end` counts from there, if it is near the file's end.
    """

    line: int
    text: str
    lines_to_end: int | None
    recurs: bool


def _total_in(
    before: bytes, block: bytes, after: bytes, delimiter: str, heading: Collection[tuple[str, ...]]
) -> _Total | None:
    """Return the first row of a block that seems to sum up others. `before` and `after` are the blocks around it."""
    edge = re.escape(delimiter.encode())
    ending = _start_of_last(block, _LAST_LINES - after.count(b"\n")) if len(after) < 1000 else len(block)
    matches = list(_cell_pattern(_SUMMARY, edge).finditer(block, ending))
    matches = [
        match for match in matches if sum(part.count(match[1]) for part in (before, block, after)) == 1
    ]
    # A search of a whole block takes longer than parsing it.
    if _holds(block, b"otal") or _holds(block, b"OTAL"):
        matches += islice(_cell_pattern(_TOTAL, edge).finditer(block), _MOST_MATCHES)
    for match in sorted(matches, key=re.Match.start):
        word = match[1]
        start = block.rfind(b"\n", 0, match.start(1)) + 1
        stop = block.find(b"\n", start) + 1
        above = block[:start] or before
        neighbours = above[above.rfind(b"\n", 0, -1) + 1 :] + (block[stop:] or after).partition(b"\n")[0]
        recurs = sum(part.count(word) for part in (before, block, after)) > 1
        is_last = start >= ending and not recurs
        # A class such as "total failure" has a run of rows, or at least is not where a spreadsheet puts its totals.
        is_total = word not in neighbours and (
            is_last or match.start() == start or _ONLY_TOTAL.fullmatch(word)
        )
        if is_total and all(word.decode() not in cells for cells in heading):
            lines_to_end = block.count(b"\n", start) + after.count(b"\n") if is_last else None
            return _Total(block.count(b"\n", 0, start), word.decode(), lines_to_end, recurs)
    return None


def _cell_pattern(words: bytes, edge: bytes) -> re.Pattern[bytes]:
    return re.compile(rb'(?im)(?:^|%s)[ "]*(%s)[ :"]*(?:%s|$)' % (edge, words, edge))


def _holds(block: bytes, word: bytes) -> bool:
    """A single byte is found much faster, and rows of numbers lack most letters."""
    return all(letter in block for letter in word) and word in block


def _start_of_last(lines: bytes, count: int) -> int:
    """Return where the last `count` lines that are not blank begin."""
    start = len(lines)
    while count > 0 and start:
        end = start
        start = lines.rfind(b"\n", 0, end - 1) + 1
        count -= bool(lines[start:end].strip(_BLANK))
    return start
