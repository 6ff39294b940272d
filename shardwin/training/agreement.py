"""Checking that the ranks which share an epoch have the same dataset, through the process group's key-value store.

A collective call would hang a rank that iterates alone. So the first rank to arrive leaves its facts under a key, and
each later one compares its own with them. Ranks run one program, so the key is made of the call stack and of how often
that stack has come up. A dataset or a loop that only one rank has then gets a key that no other rank uses.
"""

import hashlib
import json
import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

import torch.distributed

from shardwin.errors import ShardwinError
from shardwin.training.identity import Identity, differences

_PATIENCE_SECONDS = 2.0
_POLL_SECONDS = 0.005

_uses: Counter[str] = Counter()
_lonely_sites: set[str] = set()
"""The loops in which this rank has waited for the others in vain."""
_inherited_group = False


def _after_fork() -> None:
    global _inherited_group
    _inherited_group = torch.distributed.is_available() and torch.distributed.is_initialized()


# A forked child shares its parent's connection to the store, and must not use it.
os.register_at_fork(after_in_child=_after_fork)


def call_site() -> str:
    """Return a digest of the call stack, which is the same on machines that keep the program in other folders."""
    lines = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        lines.append((frame.f_globals.get("__name__"), frame.f_lineno))
        frame = frame.f_back
    return hashlib.sha256(repr(lines).encode()).hexdigest()[:16]


class Agreement:
    """One dataset's checks. `given_rank` is its rank and world size, unless they come from the process group.

    Datasets are compared when they are made, since a plain DataLoader iterates them only in its workers. The error
    waits until a pass begins: ranks may well differ in datasets that they only count or look up.
    """

    def __init__(self, given_rank: tuple[int, int] | None) -> None:
        self._given_rank = given_rank
        self._key = _next_key(f"dataset/{call_site()}")
        self._is_announced = False
        self._has_waited = False
        self._disagreement = ""

    def announce(self, facts: Callable[[], Identity]) -> None:
        """Compare the dataset's facts with the other ranks', once there is a process group."""
        if not self._is_announced and (store := self._store()) is not None:
            self._is_announced = True
            with suppress(torch.distributed.DistError):
                self._disagreement = _compare(store, self._key, facts())

    def require(self, site: str, facts: Callable[[], Identity]) -> None:
        """Raise if another rank has made this dataset otherwise, or has other `facts` for the pass at this `site`.

        A dataset's first pass waits a moment for the other ranks, so that all of them get the error.
        """
        if (store := self._store()) is not None:
            key = _next_key(f"pass/{site}")
            waits = not self._has_waited and site not in _lonely_sites
            self._has_waited = True
            # The store goes with the rank that hosts it, and another rank may have work left.
            with suppress(torch.distributed.DistError):
                found = _compare(store, key, facts()) or self._disagreement
                if found := found or self._await(store, key, site, waits):
                    raise _error(found)
        if self._disagreement:
            raise _error(self._disagreement)

    def _await(self, store: Any, key: str, site: str, waits: bool) -> str:
        """Return a disagreement that another rank has found."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            has_all = not waits or store.add(f"{key}/ranks", 0) >= torch.distributed.get_world_size()
            for each in (f"{self._key}/differs", f"{key}/differs"):
                if store.check([each]):
                    return str(store.get(each).decode())
            if has_all:
                return ""
            if time.monotonic() > deadline:
                _lonely_sites.add(site)
                return ""
            time.sleep(_POLL_SECONDS)

    def _store(self) -> Any:
        """Return the process group's store, or None unless the dataset is shared among just that group's ranks."""
        if _inherited_group or not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return None
        rank = torch.distributed.get_rank(), torch.distributed.get_world_size()
        if rank[1] == 1 or self._given_rank not in (None, rank) or torch.distributed.get_backend() == "fake":
            return None
        return torch.distributed.distributed_c10d._get_default_store()


def _next_key(site: str) -> str:
    """The store can outlive a job that torchrun restarts, so each attempt has keys of its own."""
    _uses[site] += 1
    return f"shardwin/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{site}/{_uses[site]}"


def _compare(store: Any, key: str, facts: Identity) -> str:
    """Return how this rank's facts differ from those of the first rank that came, and tell the others."""
    rank = torch.distributed.get_rank()
    own = json.dumps([rank, facts])
    first, theirs = json.loads(store.compare_set(key, "", own))
    form = f"{{}} is {{!r}} on rank {first} and {{!r}} on rank {rank}"
    if found := differences(theirs, json.loads(own)[1], form):
        store.set(f"{key}/differs", found)
    if store.add(f"{key}/ranks", 1) == torch.distributed.get_world_size():
        store.delete_key(key)
    return found


def _error(found: str) -> ShardwinError:
    return ShardwinError(
        f"The ranks share each epoch, but they disagree, so some windows would come twice and others never: {found}. "
        "Give every rank the same data, arguments, epoch and state. If each rank has data of its own, or one "
        "iterates alone, pass rank=0, world_size=1."
    )
