"""A DataLoader that knows its position."""

import uuid
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from shardwin.errors import ShardwinError
from shardwin.resume.launch import starting_group


class WindowLoader(DataLoader[Any]):
    """What `WindowDataset.loader` returns: it counts the batches that reach the training loop.

    `set_epoch`, `state_dict` and `load_state_dict` are the dataset's, and are right however far the workers have
    run ahead.
    """

    dataset: Any

    def __init__(self, dataset: Any, **options: Any) -> None:
        if options.pop("batch_size", None) is not None or not options.get("in_order", True):
            raise ShardwinError(
                "loader() counts the dataset's own batches in order, so it takes no batch_size or in_order."
            )
        super().__init__(dataset, batch_size=None, **options)
        self._persistent_group = uuid.uuid4().hex
        # Lightning tells the epoch to a loader's sampler, and to nothing else.
        self.sampler.set_epoch = dataset.set_epoch  # type: ignore[attr-defined]

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if not self.num_workers:
            return super().__iter__()
        group = self._persistent_group if self.persistent_workers else uuid.uuid4().hex
        batches: Iterator[Any] = self.dataset._lead(group, self.num_workers, lambda: self._start(group))
        return batches

    def set_epoch(self, epoch: int) -> None:
        self.dataset.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return dict(self.dataset.state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.dataset.load_state_dict(state)

    def _start(self, group: str) -> Iterator[Any]:
        with starting_group(group):
            return super().__iter__()
