"""Running any loader ahead of the training loop, and its batches onto a device."""

import os
import weakref
from collections.abc import Generator, Iterable, Iterator
from copy import deepcopy
from typing import Any

from shardwin.dataset import WindowDataset
from shardwin.engine import cuda
from shardwin.engine.transfer import Transfer, transfer_to
from shardwin.errors import ShardwinError, whole_number
from shardwin.training.position import Pass
from shardwin.util.threads import Background, closing_at_exit

_PATIENCE_SECONDS = 10


class Prefetcher:
    """Runs any loader ahead of the training loop, in a thread, and moves its batches to a device.

    On CUDA the copies run on a side stream, and each batch is safe to use on the stream that is current when
    it is taken. On "cpu" the loader only runs in the background; to other devices, such as "mps", the thread
    that takes a batch copies it.

    Args:
        loader: An iterable of tensors, or of tuples, lists and dicts of them. They keep their shapes and
            memory formats. A `PackedSequence` keeps its `batch_sizes` on the CPU.
        device: Where the tensors go, such as "cuda".
        depth: How many batches are kept ready.

    Examples:
        >>> data = sw.WindowDataset(sw.open("corpus.zarr"), window=64, batch_size=32)
        >>> with sw.Prefetcher(data.loader(), "cpu") as loader:
        ...     for x, y in loader:
        ...         state = loader.state_dict()
    """

    def __init__(self, loader: Iterable[Any], device: Any, depth: int = 2) -> None:
        self.loader = loader
        self._device = cuda.parse_device(device)
        self._depth = whole_number("depth", depth, 1)
        self._pass: weakref.ref[Generator[Any]] | None = None
        self._state: Any = None

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        self.close()
        self._state = None
        batches = self._batches()
        self._pass = weakref.ref(batches)
        return batches

    def __enter__(self) -> "Prefetcher":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def state_dict(self) -> Any:
        """Return the loader's state as it was after the last batch that was taken from here."""
        return deepcopy(self._stateful().state_dict() if self._state is None else self._state)

    def load_state_dict(self, state: Any) -> None:
        """End the current pass, and give the loader a `state` from `state_dict`."""
        self.close()
        self._state = None
        self._stateful().load_state_dict(state)

    def close(self) -> None:
        """End the current pass and its thread. A new pass can follow."""
        if self._pass and (batches := self._pass()):
            batches.close()

    def _stateful(self) -> Any:
        if not hasattr(self.loader, "state_dict"):
            raise ShardwinError(
                f"A {type(self.loader).__name__} has no state to save. Prefetch a loader that has state_dict, "
                "such as WindowDataset.loader()."
            )
        return self.loader

    def _batches(self) -> Generator[Any]:
        cuda.refuse_worker(self._device)
        transfer = transfer_to(self._device)
        # Made here, because a DataLoader forks its workers and draws its seed in the thread that asks.
        source = _Source(self.loader, iter(self.loader), transfer)
        background = Background(source.items(), self._depth, "shardwin-prefetch", transfer.adopt).start()
        taken = None
        pid = os.getpid()

        def close() -> None:
            background.close(_PATIENCE_SECONDS)  # A loader that never returns must not hang the exit as well.
            transfer.release()
            source.take_back(taken)

        with closing_at_exit(close):
            for sent, self._state, number in background:
                taken = number
                yield transfer.receive(sent)
                del sent
                if os.getpid() != pid:
                    raise ShardwinError(
                        "This pass of a Prefetcher began before a fork, and its thread stayed in the parent. "
                        "Iterate over the Prefetcher anew in this process."
                    )
        self._state = None


class _Source:
    """One pass of a loader. If it is over a WindowDataset, that learns afterwards how far training really came."""

    def __init__(self, loader: Any, batches: Iterator[Any], transfer: Transfer) -> None:
        self._loader = loader
        self._batches = batches
        self._transfer = transfer
        dataset = getattr(loader, "dataset", loader)
        self._tracker = dataset._rank_tracker if isinstance(dataset, WindowDataset) else None
        self._pass: Pass | None = None

    def items(self) -> Iterator[tuple[Any, Any, int | None]]:
        """Yield each batch on its way to the device, the loader's state after it, and its number in the dataset."""
        stateful = hasattr(self._loader, "state_dict")
        try:
            for batch in self._batches:
                self._pass = self._tracker.own_pass() if self._tracker else None
                state = deepcopy(self._loader.state_dict()) if stateful else None
                yield self._transfer.send(batch), state, self._pass.number if self._pass else None
                del batch
        finally:
            if self._batches is not self._loader and hasattr(self._batches, "close"):
                self._batches.close()
            del self._batches  # A DataLoader's iterator has no close.

    def take_back(self, number: int | None) -> None:
        if self._tracker and self._pass:
            self._tracker.take_back(self._pass, number)
