"""The lines at the end of a text file that are no data."""

import re
from collections.abc import Collection, Iterable, Iterator

_TOTAL = rb"(?:[\w.-]+ )?(?:sub-?)?totals?(?: \w+)?"
# These may well be labels or ids, so they count only if they come once, near the end.
_SUMMARY = rb"sum|summe|gesamt(?:summe|ergebnis)?|totale|somme|average|avg|mean|mittelwert|median|std|min|max"
_LAST_LINES = 5


def without_footer(blocks: Iterable[bytes], count: int) -> Iterator[bytes]:
    """Without the last `count` lines that are not blank."""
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
