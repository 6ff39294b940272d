"""A DataLoader that knows its position, and how a worker finds out which DataLoader started it."""

import os
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import context
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from shardwin.errors import ShardwinError
from shardwin.training.agreement import call_site
from shardwin.util.processes import rank_pid

# Which DataLoader started this worker.
#
# A DataLoader tells its workers nothing that sets them apart from another's: even their seeds can repeat. But it
# starts them one after another from one thread. So each thread counts the processes that it starts, and a worker's
# count less its id is the same for all of one DataLoader.


class _Launch(NamedTuple):
    """One start of a process. `group` is a name that the starting thread has chosen."""

    parent: int
    thread: str
    number: int
    group: str | None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.name = uuid.uuid4().hex
        self.forks = 0
        self.group: str | None = None


_thread = _Thread()
_forked_as: _Launch | None = None


def _before_fork() -> None:
    _thread.forks += 1


def _after_fork() -> None:
    global _forked_as
    _forked_as = _Launch(os.getppid(), _thread.name, _thread.forks, _thread.group)
    _thread.group = None


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)


@contextmanager
def starting_group(name: str) -> Iterator[None]:
    """Make the workers that this thread starts in the block members of the group `name`."""
    _thread.group = name
    try:
        yield
    finally:
        _thread.group = None


class Launches:
    """A counter of spawned workers that travels with a dataset.

    Each such worker gets a pickle of it, which counts them.
    """

    def __init__(self, spawned_as: _Launch | None = None) -> None:
        self._spawned_as = spawned_as
        self._spawns: dict[str, int] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        if context.get_spawning_popen() is None:
            return Launches, ()
        number = self._spawns[_thread.name] = self._spawns.get(_thread.name, 0) + 1
        return Launches, (_Launch(os.getpid(), f"spawned-{_thread.name}", number, _thread.group),)

    def group_name(self, worker_id: int) -> str:
        """Return the name that all workers of this worker's DataLoader share.

        A dataset that was made in the worker has a group of its own.
        """
        for launch in (self._spawned_as, _forked_as):
            if launch and launch.parent == rank_pid():
                return launch.group or f"{launch.thread}-{launch.number - worker_id}"
        return str(os.getpid())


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
        batches: Iterator[Any] = self.dataset._lead(
            group, self.num_workers, lambda: self._start(group), call_site()
        )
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
