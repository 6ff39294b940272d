"""Bytes as text. UTF-8 needs no decoding, since Arrow parses its bytes."""

import re

from charset_normalizer import from_bytes

from shardwin.ingest.sources.table import SourceError

_WIDE = ["utf_16", "utf_32", "utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]


def wide_encoding(start: bytes) -> str | None:
    """Which UTF-16 or UTF-32 a file that begins with `start` is in, if any."""
    if zeros := start.count(0):
        # One of the two samples does not end in half a character. Read rightly, it is shortest in UTF-8.
        samples = (start, start[:-2] or start)
        found = [match for some in samples for match in from_bytes(some, threshold=1, cp_isolation=_WIDE)]
        best = min(found, key=lambda match: (not match.bom, len(match.output())), default=None)
        # Nearly any bytes are valid UTF-16. A table in it is mostly ASCII: many zero bytes, but few NULs.
        if best and (best.bom or (zeros > len(start) // 4 and str(best).count("\0") <= len(start) // 50)):
            return best.encoding
    if len(re.findall(rb"[\x00-\x08\x0e-\x19]", start)) > len(start) // 50 + 1:
        raise SourceError(
            "it is not text, nor of another format that shardwin knows. Pass --reader with a function that reads it."
        )
    return None


def decoded(block: bytes) -> tuple[str, bool]:
    """The text, and whether some of it had to be read as Windows-1252.

    Logs that two programs appended to have lines of both kinds, so no single encoding fits them. Nor does a
    fallback for each byte: the end of the Windows-1252 word „Fuß“ is valid UTF-8.
    """
    try:
        return block.decode(), False
    except UnicodeDecodeError:
        if b"\n" not in block:
            return block.decode("cp1252", "backslashreplace"), True
        return "\n".join(decoded(line)[0] for line in block.split(b"\n")), True
