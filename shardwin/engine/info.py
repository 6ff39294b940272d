"""What a dataset yields."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from shardwin.plan.rule import WindowRule

VALID = ".valid"
"""Added to an output's name, it names the flags of its real and finite values."""

# Several types and not optional fields, because DataLoader cannot collate None.


class Info(NamedTuple):
    """Where each window of a batch comes from.

    `series` is the lasting number that `Series.index` has, and `start` a row of that series. `weight` is
    1 / expected draws.
    """

    series: Tensor
    start: Tensor
    weight: Tensor


class TimedInfo(NamedTuple):
    """An `Info` of a corpus with times. `time` is that of the window's last row."""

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


class StreamInfo(NamedTuple):
    """An `Info` of `Streams`. `reset` is True where a window does not follow the one at its index in the last batch."""

    series: Tensor
    start: Tensor
    weight: Tensor
    reset: Tensor


class TimedStreamInfo(NamedTuple):
    series: Tensor
    start: Tensor
    weight: Tensor
    time: Tensor
    reset: Tensor


class MaskedStreamInfo(NamedTuple):
    series: Tensor
    start: Tensor
    weight: Tensor
    mask: Tensor
    reset: Tensor


class TimedMaskedStreamInfo(NamedTuple):
    series: Tensor
    start: Tensor
    weight: Tensor
    time: Tensor
    mask: Tensor
    reset: Tensor


_INFOS: dict[tuple[bool, bool, bool], Any] = {
    (False, False, False): Info,
    (True, False, False): TimedInfo,
    (False, True, False): MaskedInfo,
    (True, True, False): TimedMaskedInfo,
    (False, False, True): StreamInfo,
    (True, False, True): TimedStreamInfo,
    (False, True, True): MaskedStreamInfo,
    (True, True, True): TimedMaskedStreamInfo,
}


class MaskedValues(NamedTuple):
    """The target of `Values(nan="mask")`. `mask` is False where `values` has 0 for a NaN or for padding."""

    values: Tensor
    mask: Tensor


def assemble(rule: WindowRule, tensors: Mapping[str, Tensor]) -> Any:
    """Return `x` alone, or a tuple of `x` and whichever of `y` and the info there are."""
    items: list[Any] = [tensors["x"]]
    for name in rule.targets:
        valid = tensors.get(name + VALID)
        items.append(tensors[name] if valid is None else MaskedValues(tensors[name], valid))
    if isinstance(rule.window.target, dict):
        items[1:] = [dict(zip(rule.window.target, items[1:], strict=True))]
    if "series" in tensors:
        kind = _INFOS["time" in tensors, "mask" in tensors, "reset" in tensors]
        items.append(kind(*(tensors[name] for name in kind._fields)))
    return tuple(items) if len(items) > 1 else items[0]
