"""The errors for using the dataset as if it were map-style, where torch's own would not say what to do."""

import sys
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from shardwin.errors import ShardwinError


class _NotIndexed(ShardwinError, NotImplementedError):
    """Frameworks that probe a dataset expect the kind of error that torch raises."""


class _NotReordered(ShardwinError, ValueError):
    pass


class SelfOrdered(IterableDataset[Any]):
    """An iterable dataset that orders its own items."""

    def __getitem__(self, index: Any) -> Any:
        raise _NotIndexed(
            "A WindowDataset is iterated, and has no index. Use next(iter(data)) for a batch, "
            "data.lookup(series, start) for a window, or data.indexed() for a map-style Dataset."
        )

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Return the class. A DataLoader asks for nothing else before it raises its own error, through isinstance."""
        frame = sys._getframe(1).f_back
        if frame is not None and frame.f_code is DataLoader.__init__.__code__:
            given = frame.f_locals
            if given["shuffle"] or given["sampler"] is not None or given["batch_sampler"] is not None:
                raise _NotReordered(
                    "A WindowDataset shuffles and batches its own windows, so it needs no DataLoader: iterate over "
                    "it, or over data.loader(num_workers=...). Give shuffle= or sampler= to the WindowDataset. For a "
                    "map-style Dataset, which a DataLoader can shuffle, use data.indexed()."
                )
        return type(self)
