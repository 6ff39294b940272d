"""The package's errors and warnings, and the checks that many arguments share."""

import operator
from collections.abc import Iterable
from itertools import islice
from typing import Any


class ShardwinError(Exception):
    """Base of every error that shardwin raises. The message names the cause and the remedy."""


class DamagedStoreError(ShardwinError):
    """A file of a store is missing, cut short or fails its checksum."""


class ShardwinWarning(UserWarning):
    """Something that works, but probably not as the caller means it to."""


def printable(text: object) -> str:
    """`text` with control characters escaped, so that names from data cannot steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def listing(items: Iterable[object], most: int = 12) -> str:
    """The first few items, quoted, for a message."""
    shown = [repr(item) for item in islice(items, most + 1)]
    return ", ".join(shown[:most]) + (", ..." if len(shown) > most else "")


def whole_number(name: str, value: Any, least: int) -> int:
    """`value` as an int, or an error that names the argument."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or operator.index(value) < least:
        raise ShardwinError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return operator.index(value)


def one_of(name: str, value: object, choices: Iterable[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ShardwinError(f"{name} must be one of {listing(choices)}, not {value!r}.")
