"""How many windows of each class an epoch takes."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

import numpy as np

from shardwin.arithmetic import Ints
from shardwin.errors import ShardwinError, listing


@dataclass(frozen=True)
class Balance:
    """How many windows of each class an epoch takes. The counts are exact. Keys are labels, as in `Corpus.classes`.

    Args:
        ratio: The largest epoch in these proportions that repeats no window. It names every class that has
            windows, or is "equal".
        keep: In place of `ratio`, the share to keep of some classes; the others stay whole. Above 1 it repeats.
        read_fraction: Read only this share of the groups that hold nothing but thinned classes, and take more
            windows from each.

    Example:
        >>> four_to_one = sw.Balance(ratio={0: 4, 1: 1})
        >>> thinned = sw.Balance(keep={0: 0.05}, read_fraction=0.5)
    """

    ratio: Mapping[Any, float] | Literal["equal"] | None = None
    keep: Mapping[Any, float] | None = None
    read_fraction: float = 1.0

    def __post_init__(self) -> None:
        if self.ratio is not None and self.keep is not None:
            raise ShardwinError(
                "Balance takes ratio or keep, not both: each fixes the class counts by itself."
            )
        for name, shares in (("ratio", self.ratio), ("keep", self.keep)):
            if shares is None or (isinstance(shares, str) and (name, shares) == ("ratio", "equal")):
                continue
            if not isinstance(shares, Mapping) or not all(map(_is_share, shares.values())):
                raise ShardwinError(f"{name} must map labels to numbers of 0 or more, not {shares!r}.")
            object.__setattr__(self, name, dict(shares))
        if not _is_share(self.read_fraction) or not 0 < self.read_fraction <= 1:
            raise ShardwinError(f"read_fraction must be above 0 and at most 1, not {self.read_fraction!r}.")
        if self.read_fraction < 1 and self.ratio is None and self.keep is None:
            raise ShardwinError(
                "read_fraction skips groups of thinned classes, so it needs ratio or keep, as in "
                f'Balance("equal", read_fraction={self.read_fraction}).'
            )


def quotas(balance: Balance, classes: Sequence[Any], available: Ints) -> Ints:
    """Draws per epoch by class id, given the windows that each class has."""
    counts: list[int] = available.tolist()
    if balance.ratio == "equal":
        draws = (available[available > 0].min() * (available > 0)).tolist()
    elif balance.ratio is not None:
        draws = _in_ratio(_by_id("ratio", balance.ratio, classes), classes, counts)
    else:
        keep = _by_id("keep", balance.keep or {}, classes)
        draws = [round(keep[i] * count) if i in keep else count for i, count in enumerate(counts)]
    if not 0 < sum(draws) < 2**50:
        raise ShardwinError(f"{balance} keeps {sum(draws):,} of {sum(counts):,} windows. Change its shares.")
    return np.array(draws, np.int64)


def _in_ratio(ratio: dict[int, float], classes: Sequence[Any], counts: list[int]) -> list[int]:
    if unnamed := [classes[i] for i, count in enumerate(counts) if count and i not in ratio]:
        raise ShardwinError(
            f"ratio must name every class that has windows, and lacks {listing(unnamed)}. 0 leaves one out."
        )
    # As fractions, so that 0.1 : 0.3 is 1 : 3 to the last window.
    shares = {i: Fraction(share).limit_denominator(10**12) for i, share in ratio.items() if share > 0}
    if empty := [classes[i] for i in shares if not counts[i]]:
        raise ShardwinError(f"ratio asks for {listing(empty)}, of which there is no window here. Give it 0.")
    scale = min((counts[i] / share for i, share in shares.items()), default=0)
    draws = [math.floor(scale * shares.get(i, 0)) for i in range(len(counts))]
    if starved := [classes[i] for i in shares if not draws[i]]:
        raise ShardwinError(f"At this ratio {listing(starved)} gets less than one window. Raise its share.")
    return draws


def _by_id(name: str, shares: Mapping[Any, float], classes: Sequence[Any]) -> dict[int, float]:
    ids = {label: number for number, label in enumerate(classes)}
    if unknown := [label for label in shares if label not in ids]:
        raise ShardwinError(f"{name} names {listing(unknown)}, but the classes are {listing(classes)}.")
    return {ids[label]: float(share) for label, share in shares.items()}


def _is_share(value: object) -> bool:
    return isinstance(value, numbers.Real) and 0 <= float(value) < math.inf
