"""A dataset's arguments, checked."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from shardwin.errors import ShardwinError, one_of, whole_number
from shardwin.plan.balance import Balance
from shardwin.plan.samplers.base import WindowSampler
from shardwin.plan.window import Window
from shardwin.util.units import parse_bytes

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Shuffle:
    """An order that comes back to each stretch of the corpus all through the epoch, for a few windows each time.

    It trains much like a true permutation, for a fraction of the reads. `shardwin plan` compares the orders.

    Args:
        per_visit: The most windows that one read of a stretch gives. Fewer shuffle better, and read more. Where
            `memory` holds too few stretches to mix a batch well, visits shrink, down to single windows.

    Examples:
        >>> data = sw.WindowDataset(sw.open("corpus.zarr"), 64, 32, shuffle=sw.Shuffle(per_visit=16))
    """

    per_visit: int

    def __post_init__(self) -> None:
        try:
            object.__setattr__(self, "per_visit", whole_number("per_visit", self.per_visit, 1))
        except ShardwinError as error:
            raise ShardwinError(f"{error} The choices for shuffle are {_SHUFFLES}.") from None


ShuffleChoice = Literal[False, "global", "once"] | Shuffle
"""A checked `shuffle`. True has become "global", the name of the true permutation."""

_SHUFFLES = 'True, False, "once" or Shuffle(per_visit=k), such as 16'


def checked_shuffle(shuffle: Any) -> ShuffleChoice:
    if getattr(shuffle, "ndim", 0) == 0 and shuffle in (True, False):
        return "global" if shuffle else False
    if isinstance(shuffle, Shuffle):
        return shuffle
    if isinstance(shuffle, str) and shuffle in ("global", "once"):
        return "once" if shuffle == "once" else "global"
    raise ShardwinError(f"shuffle must be {_SHUFFLES}, not {shuffle!r}.")


def describe_shuffle(shuffle: ShuffleChoice) -> bool | str:
    """Return the order's name as plain JSON. States hold this, so the wording stays."""
    return f"{shuffle.per_visit} per visit" if isinstance(shuffle, Shuffle) else shuffle


def shuffle_named(name: Any) -> ShuffleChoice:
    """Undo `describe_shuffle`."""
    if isinstance(name, str) and name.endswith(" per visit"):
        return Shuffle(int(name.removesuffix(" per visit")))
    return checked_shuffle(name)


def reads_once(shuffle: ShuffleChoice) -> bool:
    """Whether the order visits each group once, and takes its windows in time order."""
    return shuffle in (False, "once")


@dataclass(frozen=True)
class Settings:
    """The arguments that decide which windows come in which order. `memory` is in bytes; `itemsize` is of `x`.

    With `each_by_last`, Label("each") takes only windows whose last row has a label. A state of format 1 finishes its
    epoch by that rule.
    """

    window: Window
    batch_size: int
    balance: Balance | None
    shuffle: ShuffleChoice
    seed: int
    drop_last: bool
    memory: int
    itemsize: int
    each_by_last: bool = False
    sampler: WindowSampler | None = None

    def __post_init__(self) -> None:
        if self.sampler and self.balance:
            raise ShardwinError(
                "sampler and balance both choose the windows, so give only one. A sampler can balance by itself, as "
                "a WeightedRandomSampler does whose weights follow data.windows().label."
            )
        if self.sampler and self.shuffle not in (False, "global"):
            raise ShardwinError(
                f"shuffle={self.shuffle!r} chooses an order that saves reads, but the sampler has an order of its "
                "own. Leave shuffle out."
            )

    @property
    def per_visit(self) -> int | None:
        return self.shuffle.per_visit if isinstance(self.shuffle, Shuffle) else None

    @classmethod
    def checked(
        cls,
        window: Any,
        batch_size: Any,
        balance: Any = None,
        shuffle: Any = True,
        seed: Any = 0,
        drop_last: Any = False,
        memory: Any = "4GB",
        itemsize: int = 4,
    ) -> "Settings":
        if isinstance(balance, str) and balance == "equal":
            balance = Balance("equal")
        if not isinstance(balance, Balance | None):
            raise ShardwinError(
                f'balance must be "equal", a Balance(ratio=, keep=) or None, not {balance!r}.'
            )
        if drop_last not in (True, False):
            raise ShardwinError(f"drop_last must be True or False, not {drop_last!r}.")
        return cls(
            window if isinstance(window, Window) else Window(window),
            1 if batch_size is None else whole_number("batch_size", batch_size, 1),
            None if balance == Balance() else balance,
            checked_shuffle(shuffle),
            whole_number("seed", seed, 0),
            bool(drop_last),
            parse_bytes("memory", memory),
            itemsize,
        )


@dataclass(frozen=True)
class BatchOptions:
    """The arguments that decide what a batch looks like and where it is made. `single` ones have no batch axis."""

    device: "torch.device"
    buffer: str
    dtype: "torch.dtype"
    normalize: Any
    transform: "Callable[[Any, torch.Generator], Any] | None"
    info: bool
    single: bool

    def __post_init__(self) -> None:
        one_of("buffer", self.buffer, ("auto", "host", "device"))
        if self.buffer == "device" and self.device.type not in ("cpu", "cuda"):
            raise ShardwinError(f'buffer="device" needs a CUDA device, not {self.device}. Use buffer="host".')
        if self.transform is not None and not callable(self.transform):
            raise ShardwinError(
                f"transform must be a function of (batch, generator), not {self.transform!r}."
            )
