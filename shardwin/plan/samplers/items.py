"""Iterating a sampler of the caller's own, so that every rank, worker and resumed run gets the same items."""

import copy
import hashlib
import math
import os
from array import array
from collections.abc import Iterable, Iterator, Sized
from itertools import chain, islice
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    WeightedRandomSampler,
)

from shardwin.errors import ShardwinError
from shardwin.util.arithmetic import Ints, key_of

Kind = Literal["number", "name", "numbers", "names"]
"""An item is one window, by its row number or as (series, start); or a whole batch in either of those forms."""

FORMS = (
    "Each item must be a row number of data.windows(), or a pair of arrays (series, start) for a whole batch"
)

_KNOWN_KINDS: dict[Any, Kind] = {
    RandomSampler.__iter__: "number",
    SequentialSampler.__iter__: "number",
    WeightedRandomSampler.__iter__: "number",
    BatchSampler.__iter__: "numbers",
}
_LISTED_BYTES_PER_ITEM = 64
_END = object()


class Items:
    """One iteration over a sampler, which has `length` items and has given `taken`. `digest` is its reader's."""

    def __init__(self, sampler: Any, epoch: int) -> None:
        self.length = len(sampler)
        self.taken = 0
        self.digest = 0
        self.belongs_to = os.getpid(), epoch
        self._array = _as_array(sampler)
        self._iterator: Iterator[Any] = iter(sampler if self._array is None else self._array)

    def peek(self) -> Any:
        """Return the first item without taking it."""
        first = next(self._iterator, _END)
        if first is _END:
            raise self._too_few(0)
        self._iterator = chain([first], self._iterator)
        return first

    def take(self, count: int) -> list[Any]:
        items = list(islice(self._iterator, count))
        self._count(len(items), count)
        return items

    def take_one(self) -> Any:
        item = next(self._iterator, _END)
        self._count(item is not _END, 1)
        return item

    def take_numbers(self, count: int) -> Ints:
        """Return the next items, which must be whole numbers."""
        if self._array is not None:
            self.taken += count
            return self._array[self.taken - count : self.taken].astype(np.int64)
        try:
            numbers = array("q", self.take(count))
        except (TypeError, OverflowError) as error:
            raise ShardwinError(
                f"The sampler began with row numbers, and later gave another item ({error})."
            ) from None
        return np.frombuffer(numbers, np.int64)

    def finish(self) -> None:
        """Run the sampler to its end, which must come where its length says."""
        if self._array is None:
            left = self.length - self.taken
            self._count(sum(1 for _ in islice(self._iterator, left)), left)
            if next(self._iterator, _END) is not _END:
                raise ShardwinError(
                    f"The sampler's len() is {self.length:,}, but it has more items, which would be lost. Make it "
                    "stop there, or mend its __len__."
                )

    def _count(self, got: int, wanted: int) -> None:
        self.taken += got
        if got < wanted:
            raise self._too_few(self.taken)

    def _too_few(self, got: int) -> ShardwinError:
        if not self.length:
            return ShardwinError("The sampler is empty. Give it at least one window.")
        return ShardwinError(
            f"The sampler's len() is {self.length:,}, but it ended after {got:,} items. Mend its __len__, or leave "
            "that out."
        )


class ItemSource:
    """The caller's `sampler`, epoch by epoch. One without a length is listed first, in at most `memory` bytes.

    An iteration that was begun only for a look is kept for the pass, so the sampler runs once for each epoch.
    """

    def __init__(self, sampler: Any, seed: int, memory: int) -> None:
        _refuse_misuse(sampler)
        self._seed = seed
        self._memory = memory
        # An iterator can be gone through only once, so every epoch has its items.
        self._sampler = _listed(sampler, memory) if isinstance(sampler, Iterator) else sampler
        self._kind = _KNOWN_KINDS.get(getattr(type(sampler), "__iter__", None))
        self._told: int | None = None
        self._is_unused = False
        """Whether no iteration has begun since the sampler was told its epoch."""
        self._listing: tuple[int, list[Any]] | None = None
        self._spare: Items | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_spare": None}

    def has_batches(self, epoch: int) -> bool:
        return self.kind(epoch) in ("numbers", "names")

    def kind(self, epoch: int) -> Kind:
        if self._kind is None:
            self._kind = _kind_of(self.first_item(epoch))
        return self._kind

    def first_item(self, epoch: int) -> Any:
        self._spare = self.open(epoch, 0)
        return self._spare.peek()

    def length(self, epoch: int) -> int:
        if epoch != self._told:
            self._tell(epoch)
        if isinstance(self._sampler, Sized):
            return len(self._sampler)
        return len(self._listed(epoch))

    def open(self, epoch: int, taken: int) -> Items:
        """Return an iteration that has given at most `taken` items."""
        spare, self._spare = self._spare, None
        if spare and spare.belongs_to == (os.getpid(), epoch) and spare.taken <= taken:
            return spare
        if epoch != self._told or not self._is_unused:
            self._tell(epoch)
        self._is_unused = False
        if isinstance(self._sampler, Sized):
            return Items(_seeded(self._sampler, self._seed, epoch), epoch)
        return Items(self._listed(epoch), epoch)

    def keep(self, items: Items) -> None:
        self._spare = items

    @property
    def is_known_to_repeat(self) -> bool:
        return isinstance(self._sampler, list | tuple | range | np.ndarray | torch.Tensor) or all(
            type(each).__iter__ in _KNOWN_KINDS for each in _nested(self._sampler)
        )

    def forget(self) -> None:
        """Make the next iteration ask the sampler again."""
        self._spare = self._listing = None

    def _tell(self, epoch: int) -> None:
        if told := next((each for each in _nested(self._sampler) if hasattr(each, "set_epoch")), None):
            told.set_epoch(epoch)
        self._told = epoch
        self._is_unused = True

    def _listed(self, epoch: int) -> list[Any]:
        if self._listing is None or self._listing[0] != epoch:
            self._listing = epoch, _listed(_seeded(self._sampler, self._seed, epoch), self._memory)
        return self._listing[1]


def _as_array(sampler: Any) -> NDArray[Any] | None:
    """Return all items as an array, if that is what the sampler has or makes.

    Two of torch's samplers draw a tensor, and would spend more time on turning it into ints than we do on reading.
    """
    method = getattr(type(sampler), "__iter__", None)
    if method is WeightedRandomSampler.__iter__:
        sampler = torch.multinomial(
            sampler.weights, len(sampler), sampler.replacement, generator=sampler.generator
        )
    elif (
        method is RandomSampler.__iter__
        and not sampler.replacement
        and len(sampler) <= len(sampler.data_source)
    ):
        order = torch.randperm(len(sampler.data_source), generator=sampler.generator, device="cpu")
        sampler = order[: len(sampler)]
    if isinstance(sampler, torch.Tensor):
        return sampler.cpu().numpy()
    return sampler if isinstance(sampler, np.ndarray) else None


def _nested(sampler: Any) -> list[Any]:
    """Return the sampler and those that it wraps, as a BatchSampler does."""
    inner = getattr(sampler, "sampler", None)
    return [sampler] + (_nested(inner) if isinstance(inner, Iterable) and inner is not sampler else [])


def _refuse_misuse(sampler: Any) -> None:
    if isinstance(sampler, type):
        raise ShardwinError(f"sampler must be an instance, and not the class. Pass {sampler.__name__}(...).")
    if (
        not isinstance(sampler, Iterable)
        or isinstance(sampler, str | bytes | dict)
        or hasattr(sampler, "columns")
    ):
        raise ShardwinError(
            f"sampler must be a torch Sampler or a list, not a {type(sampler).__name__}. {FORMS}."
        )
    if any(isinstance(each, DistributedSampler) for each in _nested(sampler)):
        raise ShardwinError(
            "The dataset deals its sampler's batches to the ranks itself. A DistributedSampler would share them out "
            "a second time, so that most are never seen. Leave it out, or give all ranks the same plain sampler."
        )
    if (
        isinstance(sampler, tuple)
        and len(sampler) in (2, 4)
        and np.ndim(sampler[0])
        and not is_pair(sampler[0])
    ):
        raise ShardwinError(
            "sampler is a tuple of arrays. To name single windows pass list(zip(series, start)), and for one batch "
            "[(series, start)]."
        )


def is_pair(item: Any) -> bool:
    """Whether an item is a pair of arrays, of which one may be a single value."""
    has_two = isinstance(item, Sized) and getattr(item, "ndim", 1) > 0 and len(item) == 2
    return has_two and any(np.ndim(each) for each in item)


def windows_in(item: Any) -> int:
    return max(math.prod(np.shape(each)) for each in (item if is_pair(item) else [item]))


def _kind_of(item: Any) -> Kind:
    if is_pair(item):
        return "names"
    if isinstance(item, tuple) and len(item) == 2:
        return "name"
    numbers = np.asarray(item if isinstance(item, Sized) or np.isscalar(item) else None)
    if numbers.dtype.kind not in "iu" or numbers.ndim > 1:
        hint = " For a mask, pass np.flatnonzero(mask)." * (numbers.dtype.kind == "b")
        raise ShardwinError(f"The sampler's first item is {item!r}. {FORMS}.{hint}")
    if numbers.shape == (2,):
        raise ShardwinError(
            f"The sampler's first item, {item!r}, may be two row numbers, or a series and a start. Yield a tuple "
            "for one window as (series, start), or a pair of arrays (series, start) for a batch."
        )
    return "numbers" if numbers.ndim else "number"


def _seeded(sampler: Any, seed: int, epoch: int) -> Any:
    """Return a copy of one of torch's samplers whose generator depends only on the epoch; any other one as it is.

    Without a generator such a sampler draws from the global one, which differs between ranks. A generator that the
    caller gave is copied and not advanced, since a resumed run or a new worker could not know how far it had come.
    """
    if not isinstance(sampler, Sampler) or hasattr(sampler, "set_epoch"):
        return sampler
    if isinstance(sampler, BatchSampler):
        sampler = copy.copy(sampler)
        sampler.sampler = _seeded(sampler.sampler, seed, epoch)
    elif isinstance(given := getattr(sampler, "generator", False), torch.Generator | None):
        generator = torch.Generator(given.device if given else "cpu")
        if given and not epoch:
            generator.set_state(given.get_state())
        else:
            state = hashlib.sha256(given.get_state().numpy().tobytes()).hexdigest() if given else ""
            generator.manual_seed(key_of("sampler", seed, epoch, state))
        sampler = copy.copy(sampler)
        sampler.generator = generator
    return sampler


def _listed(sampler: Iterable[Any], memory: int) -> list[Any]:
    items = []
    held = 0
    for item in sampler:
        if not isinstance(item, int):
            item = copy.deepcopy(item)  # The sampler may fill the same array again.
            held += 16 * windows_in(item)
        items.append(item)
        if (held := held + _LISTED_BYTES_PER_ITEM) > memory:
            raise ShardwinError(
                f"The sampler has no len(), so its items are listed to count them, and after {len(items):,} they "
                "outgrow their share of memory. Give it a __len__, and let it end there."
            )
    return items
