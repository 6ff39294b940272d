"""Which DataLoader started this worker.

A DataLoader tells its workers nothing that sets them apart from another's: even their seeds can repeat. But it
starts them one after another from one thread. So each thread counts the processes that it starts, and a worker's
count less its id is the same for all of one DataLoader.
"""

import os
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import context
from typing import Any, NamedTuple

from shardwin.processes import rank_pid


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
