"""Integer tools of the plan.

All randomness is a hash of what is being ordered. NumPy's generators may change between releases, and a
checkpoint must mean the same order for ever.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Hashes = NDArray[np.uint64]

_MODULUS = 2**64
_FACTORS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
_STEP = 0x9E3779B97F4A7C15
SLOPES = np.array([n for n in range(2**20 + 1, 2**20 + 1200, 2) if (n % np.arange(3, 1100, 2)).all()][:64])


def key_of(*words: int | str) -> int:
    """Return a 64-bit key in which the words are mixed, so that (seed 1, epoch 0) is unlike (seed 0, epoch 1)."""
    key = 0
    for word in words:
        number = int.from_bytes(word.encode()) if isinstance(word, str) else word
        for shift in range(0, max(number.bit_length(), 1), 64):
            key = ((key ^ number >> shift) + _STEP) % _MODULUS
            for factor, bits in zip(_FACTORS, (30, 27), strict=True):
                key = (key ^ key >> bits) * factor % _MODULUS
            key ^= key >> 31
    return key


def hashed(key: int, numbers: Ints) -> Hashes:
    """Number i of the SplitMix64 sequence that starts at `key`. No two numbers share a hash."""
    values = numbers.astype(np.uint64)
    values *= np.uint64(_STEP)
    values += np.uint64(key)
    for factor, bits in zip(_FACTORS, (30, 27), strict=True):
        values ^= values >> np.uint64(bits)
        values *= np.uint64(factor)
    values ^= values >> np.uint64(31)
    return values


def unhashed(key: int, hashes: Hashes) -> Ints:
    values = hashes.copy()
    for factor, bits in zip((_FACTORS[1], _FACTORS[0], 1), (31, 27, 30), strict=True):
        values ^= values >> np.uint64(bits) ^ values >> np.uint64(2 * bits)
        values *= np.uint64(pow(factor, -1, _MODULUS))
    values -= np.uint64(key)
    values *= np.uint64(pow(_STEP, -1, _MODULUS))
    return values.view(np.int64)


def shuffled_within(key: int, numbers: Ints, sets: Ints) -> Ints:
    """Return the order that sorts by `sets`, which are below 2**17, and inside each by the hashes of `numbers`."""
    keys = hashed(key, numbers) >> np.uint64(17)
    keys |= sets.astype(np.uint64) << np.uint64(47)
    order = keys.argsort()
    # Cutting the hashes makes ties possible, if rare, and only the slower sort settles them alike everywhere.
    ordered = keys[order]
    return np.lexsort((hashed(key, numbers), sets)) if (ordered[1:] == ordered[:-1]).any() else order


def permuted(keys: Hashes, indexes: Ints, sizes: Ints) -> Ints:
    """Return where each index goes in the permutation of range(size) that its key picks. Sizes are at most 2**20.

    A random line with a prime slope spreads the indexes. Then three rounds pair each with a mirror image, and
    swap the pair or not, which breaks up the line's regular steps.
    """
    bits = (keys >> np.uint64(1)).view(np.int64)
    moved: Ints = (indexes * SLOPES[bits & 63] + (bits >> 6 & 2**31 - 1)) % sizes
    for shift in (11, 24, 37):
        mirrored = ((bits >> shift) - moved) % sizes
        swap = (np.maximum(moved, mirrored) + (bits >> shift)) * 0x2545F491 % 2**31
        moved = np.where(swap * swap >> 40 & 1, mirrored, moved)
    return moved


def scaled(a: Ints, b: Ints, plus: Ints, divisor: Ints) -> Ints:
    """Return (a * b + plus) // divisor exactly, also where a * b overflows, for figures below 2**52.

    Floats give a quotient that is close. Its remainder is small, so wrapping integers get that right.
    """
    close: Ints = ((a.astype(np.float64) * b + plus) / divisor).astype(np.int64)
    close += (a * b + plus - close * divisor) // divisor
    return close


def offsets(counts: NDArray[Any]) -> Ints:
    """Return where each of some runs starts when they are laid end to end, and then the total."""
    starts = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=starts[1:])
    return starts


def ranges(starts: Ints, counts: Ints, step: int = 1) -> Ints:
    """Return `counts[i]` numbers from `starts[i]` on, for each i in turn."""
    bounds = offsets(counts)
    numbers = np.arange(0, bounds[-1] * step, step)
    numbers += np.repeat(starts - bounds[:-1] * step, counts)
    return numbers


def owners(counts: Ints) -> Ints:
    """Return the run of each item, when runs of these lengths are laid end to end: [2, 1] gives [0, 0, 1]."""
    return np.repeat(np.arange(len(counts)), counts)


def sums_by(keys: NDArray[Any], counts: NDArray[Any], size: int) -> Ints:
    totals = np.zeros(size, np.int64)
    np.add.at(totals, keys, counts.astype(np.int64, copy=False))
    return totals


def joined(starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    """Return the union of ranges whose starts and stops both rise, as ranges that do not touch."""
    if not len(starts):
        return starts, stops
    apart = starts[1:] > stops[:-1]
    return starts[np.append(True, apart)], stops[np.append(apart, True)]


def sums_by_pair(major: NDArray[Any], minor: NDArray[Any], counts: NDArray[Any]) -> tuple[Ints, Ints, Ints]:
    """Return the distinct pairs in rising order, with the sum of each one's counts.

    Those that sum to 0 are left out.
    """
    if not len(counts):
        return np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.int64)
    least_major = int(major.min())
    least_minor = int(minor.min())
    width = int(minor.max()) + 1 - least_minor
    keys = np.multiply(major, width, dtype=np.int64)
    keys += minor
    keys -= least_major * width + least_minor
    if (size := int(keys.max()) + 1) <= 2 * len(keys):
        totals = sums_by(keys, counts, size)
        keys = np.flatnonzero(totals)
        totals = totals[keys]
    else:
        order = keys.argsort(kind="stable")  # They often come in a few sorted runs, which this sort merges.
        keys = keys[order]
        starts = np.flatnonzero(np.diff(keys, prepend=-1))
        totals = np.add.reduceat(counts[order], starts, dtype=np.int64)
        keys = keys[starts][totals > 0]
        totals = totals[totals > 0]
    major, minor = np.divmod(keys, width)
    major += least_major
    minor += least_minor
    return major, minor, totals
