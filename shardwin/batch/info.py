"""What a dataset yields."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

# Four types and not optional fields, because DataLoader cannot collate None.


class Info(NamedTuple):
    """`series` counts in the whole store and `start` in that series; `weight` is 1 / expected draws."""

    series: Tensor
    start: Tensor
    weight: Tensor


class TimedInfo(NamedTuple):
    """`time` is that of the window's last row."""

    series: Tensor
    start: Tensor
    weight: Tensor
    time: Tensor


class MaskedInfo(NamedTuple):
    series: Tensor
    start: Tensor
    weight: Tensor
    mask: Tensor


class TimedMaskedInfo(NamedTuple):
    series: Tensor
    start: Tensor
    weight: Tensor
    time: Tensor
    mask: Tensor


_INFOS: dict[tuple[bool, bool], Any] = {
    (False, False): Info,
    (True, False): TimedInfo,
    (False, True): MaskedInfo,
    (True, True): TimedMaskedInfo,
}


def assemble(tensors: Mapping[str, Tensor]) -> Any:
    """`x` alone, or a tuple of `x` and whichever of `y` and the info there are."""
    items: list[Any] = [tensors[name] for name in ("x", "y") if name in tensors]
    if "series" in tensors:
        kind = _INFOS["time" in tensors, "mask" in tensors]
        items.append(kind(*(tensors[name] for name in kind._fields)))
    return tuple(items) if len(items) > 1 else items[0]
