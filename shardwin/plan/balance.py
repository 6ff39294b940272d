"""How many windows of each stratum an epoch takes."""

import math
import numbers
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

import numpy as np

from shardwin.errors import ShardwinError, listing, whole_number
from shardwin.plan.window import Label
from shardwin.util.arithmetic import Ints


@dataclass(frozen=True)
class Bins:
    """Strata by the value in a column, for `Balance(by=)`. They are numbered from 0, as by `numpy.digitize`.

    Args:
        column: The name of a feature or of a stored target. A window whose value is not finite is left out.
        edges: Rising numbers. Bin 0 is below the first, and a value on an edge is in the bin above it.
        ahead: How many rows after the window's last the value lies. By default it is the first that the window's
            `Values` predict of this column, or else that of its last row. In a column of `Predictions`, it is the
            window's own prediction.

    Examples:
        >>> peaks_too = sw.Balance("equal", by=sw.Bins("load", [0.5, 2.0]))
    """

    column: str
    edges: Sequence[float]
    ahead: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.column, str):
            raise ShardwinError(f"Bins takes the name of one column, not {self.column!r}.")
        edges = np.empty(0)
        with suppress(TypeError, ValueError):
            edges = np.asarray(self.edges, np.float64)
        if edges.ndim != 1 or not len(edges) or np.isnan(edges).any() or (edges[1:] <= edges[:-1]).any():
            raise ShardwinError(
                f"edges must be a list of rising numbers, such as [0.5, 2.0], not {self.edges!r}."
            )
        object.__setattr__(self, "edges", tuple(edges.tolist()))
        if self.ahead is not None:
            object.__setattr__(self, "ahead", whole_number("ahead", self.ahead, 0))


By = Label | Bins | str


@dataclass(frozen=True)
class Balance:
    """How many windows of each class, or of any other strata, an epoch takes. The counts are exact.

    Keys are labels as in `Corpus.classes`, or the strata that `WindowDataset.counts` lists.

    Args:
        ratio: The largest epoch in these proportions that repeats no window. It names every class that has
            windows, or is "equal".
        keep: In place of `ratio`, the share to keep of some classes; the others stay whole. Above 1 it repeats.
        read_fraction: Read only this share of the groups that hold nothing but thinned classes, and take more
            windows from each.
        by: What is balanced: a `Label`, "series", a metadata column, `Bins`, or a tuple of them, whose strata are
            tuples. By default the window's first `Label` target.
        windows: The size of an epoch, over all ranks. `ratio` and `keep` then give only the proportions, and a
            stratum that is too small is repeated.

    Examples:
        >>> four_to_one = sw.Balance(ratio={0: 4, 1: 1})
        >>> thinned = sw.Balance(keep={0: 0.05}, read_fraction=0.5)
        >>> fair = sw.Balance("equal", by=("subject", sw.Label()), windows=100_000)
    """

    ratio: Mapping[Any, float] | Literal["equal"] | None = None
    keep: Mapping[Any, float] | None = None
    read_fraction: float = 1.0
    by: By | tuple[By, ...] | None = None
    windows: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.by, list):
            object.__setattr__(self, "by", tuple(self.by))
        if self.by == () or not all(isinstance(key, By) for key in self.keys):
            raise ShardwinError(
                f'by must be a Label, "series", a metadata column, Bins, or a tuple of them, not {self.by!r}.'
            )
        if self.windows is not None:
            object.__setattr__(self, "windows", whole_number("windows", self.windows, 1))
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
        if self.read_fraction < 1 and self.ratio is None and self.keep is None and self.windows is None:
            raise ShardwinError(
                "read_fraction skips groups of thinned classes, so it needs ratio or keep, as in "
                f'Balance("equal", read_fraction={self.read_fraction}).'
            )

    @property
    def keys(self) -> tuple[By, ...]:
        """`by` as a tuple."""
        return () if self.by is None else self.by if isinstance(self.by, tuple) else (self.by,)


def quotas(balance: Balance, classes: Sequence[Any], available: Ints) -> Ints:
    """Draws per epoch by class id, given the windows that each class has."""
    counts: list[int] = available.tolist()
    shares = _shares(balance, classes, counts)
    if isinstance(balance.ratio, Mapping):
        _require_windows(_by_id("ratio", balance.ratio, classes), classes, counts)
    if balance.windows is not None:
        draws = _apportioned(balance.windows, shares)
    elif balance.ratio is not None:
        draws = _in_ratio(shares, classes, counts)
    else:
        draws = [round(share) for share in shares]
    if not 0 < sum(draws) < 2**50:
        raise ShardwinError(f"{balance} keeps {sum(draws):,} of {sum(counts):,} windows. Change its shares.")
    return np.array(draws, np.int64)


def later_quotas(balance: Balance, classes: Sequence[Any], available: Ints, windows: int) -> Ints:
    """Return the quotas of a later epoch whose windows differ from the first's, but which must have as many draws."""
    shares = _shares(balance, classes, available.tolist())
    if not any(shares):
        raise ShardwinError(
            'With offset="random", the grid of this epoch meets no usable window. Lower the stride, or leave '
            "the offset out."
        )
    # If there are more classes than draws, those with the least shares wait for another epoch.
    for index in sorted(range(len(shares)), key=shares.__getitem__)[:-windows]:
        shares[index] = 0
    return np.array(_apportioned(windows, shares), np.int64)


def _shares(balance: Balance, classes: Sequence[Any], counts: list[int]) -> list[Any]:
    """Return the proportions of the classes. Without a ratio they are numbers of windows."""
    if balance.ratio == "equal":
        return [int(count > 0) for count in counts]
    if balance.ratio is None:
        keep = _by_id("keep", balance.keep or {}, classes)
        return [keep.get(i, 1) * count for i, count in enumerate(counts)]
    ratio = _by_id("ratio", balance.ratio, classes)
    # As fractions, so that 0.1 : 0.3 is 1 : 3 to the last window.
    return [
        Fraction(ratio.get(i, 0)).limit_denominator(10**12) * (count > 0) for i, count in enumerate(counts)
    ]


def _apportioned(windows: int, shares: list[Any]) -> list[int]:
    """Divide exactly `windows` in these proportions, by the largest remainder method.

    Every class that has a share gets at least one window, so that no weight is lost.
    """
    rising = sorted((i for i, share in enumerate(shares) if share), key=shares.__getitem__)
    if len(rising) > windows:
        raise ShardwinError(
            f"windows={windows:,} cannot give each of {len(rising):,} strata a window. Raise it."
        )
    draws = [0] * len(shares)
    exact = {i: Fraction(shares[i]) for i in rising}
    total = sum(exact.values())
    for i in rising:
        if windows * exact[i] >= total:
            break
        draws[i] = 1
        windows -= 1
        total -= exact.pop(i)
    remainders = {}
    for i, share in exact.items():
        draws[i], remainders[i] = divmod(windows * share, total)
    for i in sorted(remainders, key=remainders.__getitem__, reverse=True)[
        : windows - sum(draws[i] for i in exact)
    ]:
        draws[i] += 1
    return draws


def _require_windows(ratio: dict[int, float], classes: Sequence[Any], counts: list[int]) -> None:
    if unnamed := [classes[i] for i, count in enumerate(counts) if count and i not in ratio]:
        raise ShardwinError(
            f"ratio must name every class that has windows, and lacks {listing(unnamed)}. 0 leaves one out."
        )
    if empty := [classes[i] for i, share in ratio.items() if share and not counts[i]]:
        raise ShardwinError(f"ratio asks for {listing(empty)}, of which there is no window here. Give it 0.")


def _in_ratio(shares: list[Any], classes: Sequence[Any], counts: list[int]) -> list[int]:
    """Return the largest counts in these proportions that repeat no window."""
    scale = min(
        (Fraction(count, share) for count, share in zip(counts, shares, strict=True) if share), default=0
    )
    draws = [math.floor(scale * share) for share in shares]
    if starved := [classes[i] for i, share in enumerate(shares) if share and not draws[i]]:
        raise ShardwinError(f"At this ratio {listing(starved)} gets less than one window. Raise its share.")
    return draws


def _by_id(name: str, shares: Mapping[Any, float], classes: Sequence[Any]) -> dict[int, float]:
    ids = {label: number for number, label in enumerate(classes)}
    if unknown := [label for label in shares if label not in ids]:
        raise ShardwinError(f"{name} names {listing(unknown)}, but the classes are {listing(classes)}.")
    return {ids[label]: float(share) for label, share in shares.items()}


def _is_share(value: object) -> bool:
    return isinstance(value, numbers.Real) and 0 <= float(value) < math.inf
