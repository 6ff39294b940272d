"""Bytes as text. UTF-8 needs no decoding, since Arrow parses its bytes."""

import re

from charset_normalizer import from_bytes

from shardwin.ingest.sources.table import SourceError

_WIDE = ["utf_16", "utf_32", "utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]


def wide_encoding(start: bytes) -> str | None:
    """Return the UTF-16 or UTF-32 encoding of a file that begins with `start`, or None if it has neither."""
    if b"\0" not in start:
        return None
    line_end = start.rfind(b"\n")
    whole_lines = start[: line_end + line_end % 2] if line_end > 0 else start
    matches = from_bytes(whole_lines, threshold=1, cp_isolation=["utf_8", *_WIDE])
    # Nearly any bytes are valid UTF-16. The right reading of a table is the one that is shortest in UTF-8.
    best = min(matches, key=lambda match: (not match.bom, len(match.output())), default=None)
    return (
        best.encoding
        if best and best.encoding in _WIDE and (best.bom or len(best.output()) < len(start))
        else None
    )


def require_text(start: bytes) -> None:
    """Raise if more than one in fifty of a file's first bytes are control characters."""
    if len(re.findall(rb"[\x00-\x08\x0e-\x19]", start)) > len(start) // 50 + 1:
        raise SourceError(
            "it is not text, nor of another format that shardwin knows. If it is text, pass --encoding. "
            "Otherwise pass --reader with a function that reads it."
        )


def decoded(block: bytes) -> tuple[str, bool]:
    """Return the text, and whether it is Windows-1252 rather than UTF-8."""
    try:
        return block.decode(), False
    except UnicodeDecodeError:
        lines = block.decode(errors="replace").split("\n")
    if in_utf_8 := [line for line in lines if not line.isascii() and "\ufffd" not in line]:
        raise SourceError(
            f"it mixes two encodings: the line {in_utf_8[0][:60]!r} is UTF-8, but others are not. Save the file "
            "in one encoding, or pass --encoding cp1252 to read all of it as Windows-1252."
        )
    return block.decode("cp1252", "backslashreplace"), True
