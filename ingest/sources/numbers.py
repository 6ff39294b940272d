"""Numbers as people and spreadsheets spell them."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardwin.ingest.sources.table import parse_each

NO_VALUE = frozenset({"", "na", "n/a", "n.a.", "nan", "-nan", "null", "<na>", "#n/a", "#na", "nat", "\\n"})
"""These mean "missing" in any column, in any case."""

MISSING = NO_VALUE | {"none", "nil", "missing", "-", "--", "?", ".", "\u2013", "\u2014", "1.#qnan", "-1.#ind"}
MISSING |= {"#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
"""These mean it among numbers. Among labels, "none" or "-" may well be a class."""

_WORDS = {"true": 1.0, "false": 0.0, "\u221e": np.inf, "-\u221e": -np.inf}
_PLAIN = re.compile(r"[+-]?(?:(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?|inf|infinity)", re.ASCII)
# As in 1,234, where the mark may be a decimal or a thousands one.
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_TWO_POINTS = re.compile(r"\.[^.\n]*+\.")
_GROUPED = re.compile(r"([+-]?[1-9]\d{0,2}([ ',.\u2019])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,](\d*))?")


def parse_numbers(cells: Any, decimal: str | None, missing: Collection[str] = ()) -> NDArray[np.float64]:
    """Arrow strings as float64. `decimal` is the file's decimal mark, None if it is not known."""
    if decimal != ",":
        try:
            return np.asarray(cells.cast(pa.float64()).to_numpy(zero_copy_only=False))
        except pa.ArrowInvalid:
            pass
    return parse_each(
        cells, lambda text: np.nan if text.strip() in missing else parse_number(text, decimal), np.float64
    )


def parse_number(text: str, decimal: str | None) -> float:
    """NaN for a missing value. The ValueError's message reads on from the cell's text."""
    text = _normal(text)
    if text in MISSING or text in _WORDS:
        return _WORDS.get(text, np.nan)
    if _EITHER.fullmatch(text):
        if decimal is None and "," in text:
            raise ValueError("may have a decimal comma or a thousands comma. Pass --decimal , or --decimal .")
        mark = text[-4]
        return float(text.replace(mark, "." if mark == (decimal or ".") else ""))
    if not _PLAIN.fullmatch(plain := text.replace(",", ".").replace("d", "e")):
        grouped = _GROUPED.fullmatch(text)
        if not grouped:
            raise ValueError(
                "is not a number. Correct the cell, or name it in --missing if it means no value."
            )
        plain = f"{grouped[1].replace(grouped[2], '')}.{grouped[3] or 0}"
    return float(plain)


def is_number(text: str) -> bool:
    if _PLAIN.fullmatch(text):
        return True
    try:
        return not np.isnan(parse_number(text, "."))
    except ValueError:
        return False


def are_plain_numbers(cells: Sequence[str]) -> bool:
    """Whether all are spelled as programs spell them. It is far quicker than asking of each."""
    return all(map(_PLAIN.fullmatch, cells))


def decimal_marks(cells: Sequence[str]) -> set[str]:
    """The marks that some cell shows beyond doubt to be decimal ones."""
    marks = set()
    everything = "\n".join(cells)
    # A comma shows by itself, or by points between the thousands.
    no_comma = everything.isascii() and "," not in everything and not _TWO_POINTS.search(everything)
    for text in map(_normal, cells):
        if ("," in text or "." in text) and not _EITHER.fullmatch(text) and is_number(text):
            mark = text[max(text.rfind(","), text.rfind("."))]
            marks.add(mark if text.count(mark) == 1 else ",."[mark == ","])
            if no_comma:
                break
    return marks


def _normal(text: str) -> str:
    if not text.isascii() and not any(unicodedata.category(c) == "No" for c in text):  # 10² is not 102.
        text = unicodedata.normalize("NFKC", text).replace("\u2212", "-")
    text = text.strip().lower()
    if text[:1] == "(" and text[-1:] == ")":
        return "-" + text[1:-1]
    return "-" + text[:-1] if text[-1:] == "-" and text[:1].isdigit() else text
