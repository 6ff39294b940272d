"""Whether the names of two files say which comes first. Without times, nothing else orders a joined series."""

import re
from collections.abc import Sequence
from itertools import pairwise

# A number, a letter that stands alone, or other text.
_TOKEN = re.compile(r"[0-9]+|(?<![^\W\d_])[a-z](?![^\W\d_])|[^\W\d_]+|.", re.DOTALL)
# Dates that may not begin with their year: 31-12-2024, 24-12-31, 12-2024, and 31122024.
_DOUBTFUL_DATE = re.compile(
    r"(?<!\d)(?<!\d{4}[-_./])(?<!\d{4}[-_./]\d\d[-_./])(?<!\d{4}[-_./]\d\d[-_./]\d\d.)(?<!\d{8}.)"
    r"(\d\d?([-_./])\d\d?\2(\d\d|\d{4})|\d\d?[-_.](19|20)\d\d)(?![-_.]?\d)"
)
_YEAR_LAST = re.compile(r"(?<!\d)(?!(?:19|20)\d\d(?:0\d|1[0-2]))([0-3]\d)([0-3]\d)((?:19|20)\d\d)(?!\d)")


def comes_before(earlier: str, later: str) -> bool | None:
    """Whether the names put `earlier` first, or None if they do not say.

    They do if their first difference is a number, as in "9.npy" and "10.npy", or a rising single letter. They do not
    for "feb" and "jan", nor for "01-02-2024" and "02-01-2024".
    """
    names = [_YEAR_LAST.sub(r"\1-\2-\3", name.casefold()) for name in (earlier, later)]
    pairs = [(one, other) for one, other in zip(*map(_TOKEN.findall, names), strict=False) if one != other]
    if not pairs:
        return None
    one, other = pairs[0]
    if not (one.isdecimal() and other.isdecimal()):
        return (len(one + other) == 2 and "a" <= one < other <= "z") or None
    rises = [int(one) < int(other) for one, other in pairs if (one + other).isdecimal()]
    if int(one) == int(other) or (len(set(rises)) > 1 and all(map(_DOUBTFUL_DATE.search, names))):
        return None
    return rises[0]


def first_unordered(names: Sequence[str]) -> int | None:
    """Return the index of the first name that is not known to come before the next."""
    return next((i for i, pair in enumerate(pairwise(names)) if not comes_before(*pair)), None)


def unknown_order(earlier: str, later: str) -> str:
    return (
        f"there are no times, and the names of {earlier} and {later} do not say which comes first. Pass --time, "
        "begin the names with a number or a date such as 2024-01-31, or ingest the files one by one, in their order, "
        "into a new store."
    )
