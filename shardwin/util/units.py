"""Sizes in bytes and lengths of time, as people write and read them."""

import math
import numbers
import re

from shardwin.errors import ShardwinError

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?)b?|b)\s*", re.IGNORECASE)


def parse_bytes(name: str, size: object) -> int:
    """Bytes in a number, or in text such as "24GB" (powers of 1000) or "24GiB" (powers of 1024)."""
    if isinstance(size, numbers.Real) and not isinstance(size, bool) and 0 <= float(size) < math.inf:
        return int(float(size))
    match = _SIZE.fullmatch(size) if isinstance(size, str) else None
    if match is None:
        raise ShardwinError(f'{name} must be a number of bytes or a size such as "4GB", not {size!r}.')
    number, prefix, binary = match.groups()
    power = " kmgt".index((prefix or " ").lower())
    return round(float(number) * int((1024 if binary else 1000) ** power))


def format_bytes(size: float) -> str:
    """Three digits and a unit, rounded up, so that a quoted minimum is enough when passed back."""
    for power, unit in ((12, "TB"), (9, "GB"), (6, "MB"), (3, "kB")):
        if size >= 10**power:
            step = 10 ** (len(str(int(size))) - 3)
            return f"{math.ceil(size / step) * step / 10**power:g}{unit}"
    return f"{math.ceil(size)}B"


def format_duration(seconds: float) -> str:
    for size, unit in ((86_400, "days"), (3600, "h"), (60, "min")):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{max(seconds, 0):.0f} s" if seconds >= 10 or seconds <= 0 else f"{seconds:.2g} s"
