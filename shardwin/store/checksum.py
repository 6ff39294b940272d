"""CRC-32C. fastcrc takes any buffer and releases the GIL, at twice the speed of the alternatives."""

import json
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, cast

import fastcrc

from shardwin.native import kernels

Crc = Callable[..., int]
"""A function of some bytes and, optionally, the checksum of those before them."""

crc32c = cast("Crc", fastcrc.crc32.iscsi)
zip_crc = cast("Crc", fastcrc.crc32.iso_hdlc)

_POLYNOMIALS = {crc32c: 0x82F63B78, zip_crc: 0xEDB88320}
_ONE = 1 << 31  # A checksum is a polynomial whose highest bit stands for 1, the next for x, and so on.


def json_checksum(body: Mapping[str, Any]) -> int:
    return crc32c(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())


def unit_checksums(data: memoryview, unit: int) -> Sequence[int]:
    """Return the checksum of each whole `unit` bytes of `data`."""
    return [crc32c(data[stop - unit : stop]) for stop in range(unit, len(data) + 1, unit)]


def running_checksums(data: bytes | memoryview, unit: int, before: int) -> Sequence[int]:
    """Return the checksum after each whole `unit` bytes of `data`, which follows bytes with the checksum `before`."""
    if kernels.engine and kernels.engine.HAS_CRC:
        return array("I", kernels.engine.running(data, before, unit))
    return chained(unit_checksums(memoryview(data), unit), unit, before)


def chained(checksums: Iterable[int], size: int, before: int = 0, crc: Crc = crc32c) -> Sequence[int]:
    """Return the running checksum after each of several runs of `size` bytes, from the checksum of each run."""
    shifts = _shift_table(size, _POLYNOMIALS[crc])
    running = array("I", checksums)
    if kernels.moments:
        kernels.moments.chain(running, shifts, before)
        return running
    for index, checksum in enumerate(running):
        for byte, value in enumerate(before.to_bytes(4, "little")):
            checksum ^= shifts[256 * byte + value]
        running[index] = before = checksum
    return running


def joined_crc(checksums: Iterable[int], size: int, crc: Crc = crc32c) -> int:
    """Return the checksum of several runs of `size` bytes laid end to end, from the checksum of each.

    With it one call checks many chunks. That matters beside a busy Python thread, where every call
    that releases the GIL waits up to 5 ms to get it back.
    """
    running = chained(checksums, size, 0, crc)
    return running[-1] if running else 0


@lru_cache(maxsize=16)
def _shift_table(size: int, polynomial: int) -> Sequence[int]:
    """Return what appending `size` bytes makes of each of the 256 values of each of the four bytes of a checksum.

    The checksum of A followed by B is crc(A) * x^(8 * len(B)) + crc(B), modulo the polynomial. The power is found
    by repeated squaring: for 5 bytes, which is 101 in binary, x^40 is x^8 * x^32.
    """
    factor = _ONE
    square = _ONE >> 8
    for bit in range(size.bit_length()):
        if size >> bit & 1:
            factor = _product(factor, square, polynomial)
        square = _product(square, square, polynomial)
    shifts = array("I")
    for byte in range(4):
        table = [0]
        for bit in range(8):
            image = _product(1 << (8 * byte + bit), factor, polynomial)
            table += [entry ^ image for entry in table]
        shifts.extend(table)
    return shifts


def _product(left: int, right: int, polynomial: int) -> int:
    product = 0
    for power in range(32):
        if left & _ONE >> power:
            product ^= right
        right = right >> 1 ^ (polynomial if right & 1 else 0)
    return product
