"""Running any loader ahead of the training loop, and its batches onto a device."""

import weakref
from collections.abc import Generator, Iterable, Iterator
from copy import deepcopy
from typing import Any

from shardwin.background import Background
from shardwin.dataset import WindowDataset
from shardwin.device import cuda
from shardwin.device.transfer import Courier, courier_to
from shardwin.errors import ShardwinError, whole_number
from shardwin.threads import closing_at_exit

_PATIENCE_SECONDS = 10


class Prefetcher:
    """Keeps `depth` batches of `loader` ready on `device`: tensors, or tuples, lists and dicts of them.

    On CUDA the copies run on a side stream, and each batch is safe to use on the stream that is current when
    it is taken. On "cpu" the loader only runs in the background; to other devices copies are plain.
    """

    def __init__(self, loader: Iterable[Any], device: Any, depth: int = 2) -> None:
        self.loader, self._device = loader, cuda.parse_device(device)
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
        """The loader's state as it was after the last batch that was taken from here."""
        return deepcopy(self._stateful().state_dict() if self._state is None else self._state)

    def load_state_dict(self, state: Any) -> None:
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
        courier = courier_to(self._device)
        # Made here, because a DataLoader forks its workers and draws its seed in the thread that asks.
        items = _sent(self.loader, iter(self.loader), courier)
        background = Background(items, self._depth, "shardwin-prefetch", courier.adopt).start()
        taken = 0

        def close() -> None:
            background.close(_PATIENCE_SECONDS)  # A loader that never returns must not hang the exit as well.
            dataset = getattr(self.loader, "dataset", self.loader)
            if background.made > taken and isinstance(dataset, WindowDataset):
                dataset._take_back_end()

        with closing_at_exit(close):
            for sent, self._state in background:
                taken += 1
                yield courier.receive(sent)
                del sent
        self._state = None


def _sent(loader: Any, batches: Iterator[Any], courier: Courier) -> Iterator[tuple[Any, Any]]:
    stateful = hasattr(loader, "state_dict")
    try:
        for batch in batches:
            yield courier.send(batch), deepcopy(loader.state_dict()) if stateful else None
            del batch
    finally:
        if batches is not loader and hasattr(batches, "close"):
            batches.close()
