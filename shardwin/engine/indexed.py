"""The windows of a dataset as a map-style torch `Dataset`.

A DataLoader asks for a list of samples, and its collate function stacks them. Our samples are views of one batch, so
stacking would only copy that batch again. The list therefore remembers its batch, and its first sample has a type for
which torch's default collate function is told to return that.
"""

import operator
from collections import UserList
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from shardwin.engine.info import assemble
from shardwin.engine.pipeline import Pipeline
from shardwin.errors import ShardwinError
from shardwin.io.storage import ReadCost
from shardwin.plan.census import Census
from shardwin.plan.locate import KnownClasses, Locator
from shardwin.plan.orders.epoch import Epoch
from shardwin.plan.thinning import Thinning
from shardwin.util.arithmetic import Ints


class _OutOfRange(ShardwinError, IndexError):
    pass


class IndexedWindows(Dataset[Any]):
    """What `WindowDataset.indexed` returns: item i is the window in row i of `windows()`, on the CPU."""

    def __init__(self, pipeline: Pipeline, census: Census) -> None:
        self._pipeline = pipeline
        self._census = census
        self._length = int(census.cells.counts.sum())
        self._locator: Locator | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_locator": None}

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        """Return one window, or for a slice or an array of indexes the batch of them."""
        if isinstance(index, slice):
            index = range(self._length)[index]
        if not np.ndim(index):
            return _unmarked(self.__getitems__([index])[0])
        return _collate(self.__getitems__(index), collate_fn_map=default_collate_fn_map)

    def __getitems__(self, indexes: Sequence[Any]) -> Sequence[Any]:
        """Return the windows of a batch, which are read together."""
        pipeline = self._pipeline
        tensors = pipeline.window_reader.read(*self._locate(self._checked(indexes)))
        if "weight" in tensors:
            tensors["weight"].fill_(1)  # No balance applies here.
        batch = assemble(pipeline.planner.rule, tensors)
        if transform := pipeline.options.transform:
            # As in any map-style dataset, the randomness comes from torch's seed, which each worker has its own of.
            generator = torch.Generator().manual_seed(int(torch.randint(2**62, (), device="cpu")))
            if pipeline.options.single:
                return [transform(sample, generator) for sample in _unbound(batch, len(indexes))]
            batch = transform(batch, generator)
        if type(batch) is tuple:
            return _TupleSamples.of(batch, len(indexes))
        return (
            _TensorSamples(batch, len(indexes))
            if type(batch) is torch.Tensor
            else _unbound(batch, len(indexes))
        )

    def _checked(self, indexes: Sequence[Any]) -> Ints:
        numbers = np.asarray(indexes)
        if numbers.ndim != 1 or numbers.dtype.kind not in "iu":
            raise ShardwinError(f"Windows are indexed by one or more whole numbers, not by {indexes!r}.")
        for extreme in (int(numbers.min()), int(numbers.max())):
            if not -self._length <= extreme < self._length:
                raise _OutOfRange(f"There is no window {extreme:,}, since there are {self._length:,}.")
        return numbers.astype(np.int64) % self._length

    def _locate(self, draws: Ints) -> tuple[Ints, Ints]:
        if self._locator is None:
            census = self._census
            memory = self._pipeline.planner.settings.memory
            thinning = Thinning(census.cells, census.cells.by_class(len(census.strata)), 1.0, 0, 0)
            first_draws = Epoch(thinning, census.groups, None).first_draws
            self._locator = Locator(KnownClasses(census, memory // 16), thinning, first_draws, memory // 16)
        return self._locator.find(draws, ReadCost())


class _FirstTuple(tuple[Any, ...]):
    pass


class _FirstTensor(torch.Tensor):
    # Operations on it give plain tensors.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]


class _TensorSamples(list[Any]):
    """The samples of a batch that is one tensor. It is a real list, since torch.stack takes nothing else."""

    def __init__(self, batch: torch.Tensor, count: int) -> None:
        super().__init__(_unbound(batch, count))
        self[0] = self[0].as_subclass(_FirstTensor)
        self._batch = batch
        self._as_made = tuple(self)

    def unchanged_batch(self) -> Any:
        is_same = len(self) == len(self._as_made) and all(map(operator.is_, self, self._as_made))
        return self._batch if is_same else None


class _TupleSamples(UserList[Any]):
    """The samples of a batch that is a tuple. They cost more to cut than to read, so that waits until they are used."""

    _batch: tuple[Any, ...]
    _count: int

    @classmethod
    def of(cls, batch: tuple[Any, ...], count: int) -> "_TupleSamples":
        samples = cls.__new__(cls)
        samples._batch = batch
        samples._count = count
        return samples

    @cached_property
    def data(self) -> list[Any]:  # type: ignore[override]
        return list(_unbound(self._batch, self._count))

    def __len__(self) -> int:
        return len(self.data) if "data" in vars(self) else self._count

    def __getitem__(self, index: Any) -> Any:
        if index == 0 and "data" not in vars(self):
            return _FirstTuple(_unbound(self._batch, self._count, 1)[0])
        return self.data[index]

    def unchanged_batch(self) -> Any:
        return None if "data" in vars(self) else list(self._batch)


def _unmarked(sample: Any) -> Any:
    if isinstance(sample, _FirstTuple):
        return tuple(sample)
    return sample.as_subclass(torch.Tensor) if isinstance(sample, _FirstTensor) else sample


def _collate(samples: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    """Return the batch that the samples were cut from, unless a collate function has changed the list since."""
    if (
        isinstance(samples, _TensorSamples | _TupleSamples)
        and (batch := samples.unchanged_batch()) is not None
    ):
        return batch
    return collate(list(map(_unmarked, samples)), collate_fn_map=collate_fn_map)


default_collate_fn_map[_FirstTuple] = default_collate_fn_map[_FirstTensor] = _collate


def _unbound(batch: Any, count: int, stop: int | None = None) -> Sequence[Any]:
    """Return the `count` samples of a tensor, or of tuples, lists and dicts of tensors, up to `stop`."""
    if isinstance(batch, torch.Tensor) and batch.shape[:1] == (count,):
        return batch[:stop].unbind()
    if isinstance(batch, Mapping):
        return [
            dict(zip(batch, values, strict=True)) for values in _unbound(tuple(batch.values()), count, stop)
        ]
    if isinstance(batch, tuple | list):
        samples = zip(*(_unbound(item, count, stop) for item in batch), strict=True)
        return list(map(getattr(batch, "_make", type(batch)), samples))
    found = (
        f"tensor of the shape {tuple(batch.shape)}"
        if isinstance(batch, torch.Tensor)
        else type(batch).__name__
    )
    raise ShardwinError(
        f"indexed() cuts a batch of {count:,} into single windows, but the transform returned a {found}. Return "
        "tensors with one item for each window, or leave transform out and use the DataLoader's collate_fn."
    )
