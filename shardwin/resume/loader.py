"""A DataLoader that knows its place."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader

from shardwin.errors import ShardwinError

if TYPE_CHECKING:
    from shardwin.dataset import WindowDataset


class WindowLoader(DataLoader[Any]):
    """Counts the batches that reach the training loop, however far the workers have run ahead."""

    dataset: "WindowDataset"

    def __init__(self, dataset: "WindowDataset", **options: Any) -> None:
        if options.pop("batch_size", None) is not None or not options.get("in_order", True):
            raise ShardwinError(
                "loader() counts the dataset's own batches in order, so it takes no batch_size or in_order."
            )
        super().__init__(dataset, batch_size=None, **options)
        # Lightning tells the epoch to a loader's sampler, and to nothing else.
        self.sampler.set_epoch = dataset.set_epoch  # type: ignore[attr-defined]

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if not self.num_workers:
            return super().__iter__()
        return self.dataset._lead(self.num_workers, super().__iter__)

    def set_epoch(self, epoch: int) -> None:
        self.dataset.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return self.dataset.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.dataset.load_state_dict(state)
