"""The package's errors and warnings, and the checks that many arguments share."""

import operator
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import Any


class ShardwinError(Exception):
    """Base of every error that shardwin raises. The message names the cause and the remedy.

    Examples:
        >>> try:
        ...     sw.from_arrays(np.zeros((10, 2)), labels=np.zeros(9))
        ... except sw.ShardwinError as error:
        ...     print(error)
        Series 0 has 10 rows in x, but 9 in labels.
    """


class DamagedStoreError(ShardwinError):
    """A file of a store is missing, cut short or fails its checksum. `shardwin verify` lists all such."""


class ShardwinWarning(UserWarning):
    """Something that works, but probably not as the caller means it to.

    Examples:
        >>> import warnings
        >>> with warnings.catch_warnings(action="ignore", category=sw.ShardwinWarning):
        ...     train, val = sw.from_arrays([np.zeros((10, 2))] * 2).split(0.5, 0.5)  # It has no times.
    """


def printable(text: object) -> str:
    """Return `text` with control characters escaped, so that names from data cannot steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def listing(items: Iterable[object], most: int = 12) -> str:
    """The first few items, quoted, for a message."""
    shown = [repr(item) for item in islice(items, most + 1)]
    return ", ".join(shown[:most]) + (", ..." if len(shown) > most else "")


def whole_number(name: str, value: Any, least: int) -> int:
    """Return `value` as an int, or raise an error that names the argument."""
    with suppress(TypeError):
        if not isinstance(value, bool) and operator.index(value) >= least:
            return operator.index(value)
    raise ShardwinError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def one_of(name: str, value: object, choices: Iterable[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ShardwinError(f"{name} must be one of {listing(choices)}, not {value!r}.")
