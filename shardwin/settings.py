"""A dataset's arguments, checked."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from shardwin.errors import ShardwinError, one_of, whole_number
from shardwin.select.balance import Balance
from shardwin.select.window import Window
from shardwin.units import parse_bytes

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Settings:
    """The arguments that decide which windows come in which order. `memory` is in bytes; `itemsize` is of `x`."""

    window: Window
    batch_size: int
    balance: Balance | None
    shuffle: bool
    seed: int
    drop_last: bool
    memory: int
    itemsize: int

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
        for name, flag in (("shuffle", shuffle), ("drop_last", drop_last)):
            if flag not in (True, False):
                raise ShardwinError(f"{name} must be True or False, not {flag!r}.")
        return cls(
            window if isinstance(window, Window) else Window(window),
            1 if batch_size is None else whole_number("batch_size", batch_size, 1),
            None if balance == Balance() else balance,
            bool(shuffle),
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
