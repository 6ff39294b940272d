"""CRC-32C. fastcrc takes any buffer and releases the GIL, at twice the speed of the alternatives."""

import json
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any, cast

import fastcrc

crc32c = cast("Callable[..., int]", fastcrc.crc32.iscsi)


def json_checksum(body: Mapping[str, Any]) -> int:
    return crc32c(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())


def joined_crc(checksums: Iterable[int], size: int) -> int:
    """The checksum of several runs of `size` bytes laid end to end, from the checksum of each.

    With it one call checks many chunks. That matters beside a busy Python thread, where every call
    that releases the GIL waits up to 5 ms to get it back.
    """
    a, b, c, d = _shift_tables(size)
    total = 0
    for checksum in checksums:
        total = a[total & 255] ^ b[total >> 8 & 255] ^ c[total >> 16 & 255] ^ d[total >> 24] ^ checksum
    return total


@lru_cache(maxsize=16)
def _shift_tables(size: int) -> list[list[int]]:
    """Appending `size` bytes acts linearly on a checksum; one table for each of its four bytes."""
    zeros = bytes(size)
    origin = crc32c(zeros, 0)
    tables = []
    for byte in range(4):
        table = [0]
        for bit in range(8):
            image = crc32c(zeros, 1 << (8 * byte + bit)) ^ origin
            table += [entry ^ image for entry in table]
        tables.append(table)
    return tables
