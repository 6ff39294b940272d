"""Whether the names of two files say which comes first. Without times, nothing else orders a joined series."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

# A number, a letter that stands alone, or other text.
_TOKEN = re.compile(r"[0-9]+|(?<![^\W\d_])[a-z](?![^\W\d_])|[^\W\d_]+|.", re.DOTALL)
# Dates that may not begin with their year: 31-12-2024, 24-12-31, 12-2024, and 31122024.
_DOUBTFUL_DATE = re.compile(
    r"(?<!\d)(?<!\d{4}[-_./])(?<!\d{4}[-_./]\d\d[-_./])(?<!\d{4}[-_./]\d\d[-_./]\d\d.)(?<!\d{8}.)"
    r"(\d\d?([-_./ ])\d\d?\2(\d\d|\d{4})|\d\d?[-_.](19|20)\d\d)(?![-_.]?\d)"
)
_YEAR_LAST = re.compile(r"(?<!\d)(?!(?:19|20)\d\d(?:0\d|1[0-2]))([0-3]\d)([0-3]\d)((?:19|20)\d\d)(?!\d)")
_YEAR = re.compile(r"(19|20)\d\d")
_MONTH = re.compile(
    r"(jan|january)|(feb|february)|(mar|march)|(apr|april)|(may)|(june?)|(july?)|(aug|august)|(sept?|september)|"
    r"(oct|october)|(nov|november)|(dec|december)"
)
_DECIMAL = re.compile(r"(?<![0-9.])[0-9]+\.[0-9]+(?!\.?[0-9])")


def comes_before(earlier: str, later: str) -> bool | None:
    """Whether the names put `earlier` first, or None if they do not say.

    They do if their first difference is a number, as in "9.npy" and "10.npy", or a rising single letter. They do not
    for "feb" and "jan", nor where another reading turns them round: "01-02-2024" and "02-01-2024", or "0.5" and "0.25".
    """
    names = [_YEAR_LAST.sub(r"\1-\2-\3", name.casefold()) for name in (earlier, later)]
    pairs = [(one, other) for one, other in zip(*map(_TOKEN.findall, names), strict=False) if one != other]
    if not pairs:
        return None
    one, other = pairs[0]
    if not (one.isdecimal() and other.isdecimal()):
        return (len(one + other) == 2 and "a" <= one < other <= "z") or None
    rises = int(one) < int(other)
    return None if int(one) == int(other) or (not rises) in _other_readings(names, pairs) else rises


def _other_readings(names: Sequence[str], pairs: Sequence[tuple[str, str]]) -> Iterator[bool]:
    """Yield whether the names rise, by each later number or month that may count for more than their first difference.

    `pairs` are the tokens in which they differ.
    """
    may_be_days = max(map(int, pairs[0])) <= 31
    # What differs before a date, as in "run1_23-59-00" and "run2_00-00-00", counts for more than the date.
    heads = [name[: date.start()] for name in names if (date := _DOUBTFUL_DATE.search(name))]
    are_dates = may_be_days and len(heads) == 2 and heads[0] == heads[1]
    for pair in pairs[1:]:
        if "".join(pair).isdecimal() and (are_dates or (may_be_days and all(map(_YEAR.fullmatch, pair)))):
            yield int(pair[0]) < int(pair[1])
        elif may_be_days and all(months := list(map(_month_of, pair))):
            counts_on = months == [12, 1] and int(pairs[0][0]) + 1 == int(pairs[0][1])  # "2_dec" and "3_jan"
            yield counts_on or months[0] < months[1]
    for one, other in zip(*map(_DECIMAL.findall, names), strict=False):
        if (one.partition(".")[2], other.partition(".")[2]) == pairs[0] and not _YEAR.match(one):
            yield float(one) < float(other)


def _month_of(token: str) -> int:
    """Return the number of the month that the token names, or 0."""
    match = _MONTH.fullmatch(token)
    return (match and match.lastindex) or 0


def first_unordered(names: Sequence[str]) -> int | None:
    """Return the index of the first name that is not known to come before the next."""
    return next((i for i, pair in enumerate(pairwise(names)) if not comes_before(*pair)), None)


def unknown_order(earlier: str, later: str) -> str:
    return (
        f"there are no times, and the names of {earlier} and {later} do not say which comes first. Pass --time, "
        "begin the names with a number or a date such as 2024-01-31, or ingest the files one by one, in their order, "
        "into a new store."
    )
