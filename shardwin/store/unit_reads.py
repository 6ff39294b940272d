"""Fetching a range of bytes out of neighbouring uncompressed chunks, together with the rest of its units.

Places count the bytes of the chunks' rows from the first chunk's start, without the checksums that lie between.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from shardwin.store.scratch import PAGE, scratch

ReadAt = Callable[[int, Sequence[memoryview]], int]
"""`Storage.read_into` for one shard."""


class UnitRange(NamedTuple):
    """The wanted bytes begin at `start`, and have `before` and `after` them the rest of their units.

    `extents` are the [offset, size] of each chunk in the shard.
    """

    extents: list[list[int]]
    chunk_bytes: int
    start: int
    before: int
    after: int


class FetchedUnits(NamedTuple):
    """The units are `head`, the wanted bytes and `tail`. They are `complete` unless the shard is cut short."""

    head: memoryview
    tail: memoryview
    bytes: int
    complete: bool


def fetch_scattered(read: ReadAt, units: UnitRange, out: memoryview) -> FetchedUnits:
    """One read that puts the wanted bytes straight into `out`."""
    extents, size, start, before, after = units
    aside = scratch(before + after + 2 * PAGE)
    head = aside[:before]
    tail = aside[before : before + after]
    between = aside[before + after :]
    cut = size - start
    buffers = [head, out[:cut]]
    length = before + len(out) + after
    for i in range(1, len(extents)):
        gap = extents[i][0] - extents[i - 1][0] - size
        buffers += (between[:gap], out[cut : cut + size])
        length += gap
        cut += size
    buffers.append(tail)
    got = read(extents[0][0] + start - before, buffers)
    return FetchedUnits(head, tail, got, got == length)


def fetch_aligned(read: ReadAt, units: UnitRange, out: memoryview) -> FetchedUnits:
    """One read of whole pages into aligned memory, as direct I/O needs, and a copy into `out`."""
    extents, size, start, before, after = units
    begin = extents[0][0] + start
    end = extents[-1][0] + start + len(out) - (len(extents) - 1) * size
    origin = (begin - before) // PAGE * PAGE
    length = end + after - origin
    pages = scratch(length + -length % PAGE)
    got = read(origin, [pages])
    done = 0
    for offset, _ in extents:
        some = pages[max(offset, begin) - origin : min(offset + size, end) - origin]
        out[done : done + len(some)] = some
        done += len(some)
    head = pages[begin - before - origin : begin - origin]
    return FetchedUnits(head, pages[end - origin : length], got, got >= length)
