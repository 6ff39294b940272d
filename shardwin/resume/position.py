"""Where the next pass starts, agreed between a process and its DataLoader workers."""

import os
import time
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch.utils.data import get_worker_info

from shardwin.errors import ShardwinError, ShardwinWarning
from shardwin.resume.ranks import rank_pid
from shardwin.resume.state import Cursor
from shardwin.shared import SharedDocument

_STARTS_BEFORE_WARNING = 3
_CREWS_KEPT = 8

_fork_times = {"latest": 0.0, "own": 0.0}
os.register_at_fork(
    before=lambda: _fork_times.update(latest=time.monotonic()),
    after_in_child=lambda: _fork_times.update(own=_fork_times["latest"]),
)


@dataclass(frozen=True)
class Start:
    """A pass's first place. `era` changes whenever that place moves, so a stale pass cannot end the epoch.

    `turn` is the worker from which the DataLoader takes its next batch.
    """

    cursor: Cursor
    era: int
    turn: int = 0


class Ledger:
    """A *crew* is the workers of one pass. The first to arrive fixes where all of them start."""

    def __init__(self, cursor: Cursor, shuffled: bool) -> None:
        self._owner, self._shuffled = str(os.getpid()), shuffled
        self._document = SharedDocument({self._owner: _new_page(cursor.json())})
        self._sent = 0.0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sent": time.monotonic()}

    def start(self) -> Start:
        with self._page() as page:
            return Start(Cursor.parse(page["cursor"]), page["era"])

    def move(self, cursor: Cursor) -> None:
        with self._page() as page:
            _move(page, cursor)

    def set_epoch(self, epoch: int) -> Cursor:
        """A loaded place in this epoch is kept."""
        with self._page() as page:
            old = Cursor.parse(page["cursor"])
            cursor, unused = old if old.epoch == epoch else Cursor(epoch, old.version), not page["starts"]
            _move(page, cursor)
        if old.legs and unused and epoch < old.epoch:
            warnings.warn(
                f"set_epoch({epoch}) discards the place in epoch {old.epoch} that was just loaded. To go on "
                "from there, loop over range(data.epoch, epochs).",
                ShardwinWarning,
                stacklevel=3,
            )
        return cursor

    def begin(self, *, led: bool = False) -> Start:
        """A pass begins in this process. With `led`, the next crew works for it and leaves the end to it."""
        with self._page() as page:
            page.update(led=led, astray=False, starts=page["starts"] + 1)
        self._warn_if_stuck(page)
        return Start(Cursor.parse(page["cursor"]), page["era"])

    def end(self, start: Start) -> None:
        with self._page() as page:
            if page["era"] == start.era:
                _move(page, start.cursor.next_epoch())
                page["ended"] = start.era

    def take_back_end(self, start: Start) -> None:
        """Undo `end`, unless the place has been moved since."""
        with self._page() as page:
            if page.get("ended") == start.era == page["era"] - 1:
                _move(page, start.cursor)

    @property
    def astray(self) -> bool:
        """Whether workers are in a pass whose batches nobody counts."""
        with self._page() as page:
            return bool(page["astray"])

    def enlist(self, restored: Start | None) -> str:
        """In a worker, as a pass is set up: join its crew, and return the crew's name.

        StatefulDataLoader gives each worker the state after its own last batch; the furthest one holds.
        """
        worker = get_worker_info()
        assert worker is not None
        seed, born = worker.seed - worker.id, max(self._sent, _fork_times["own"])
        with self._page() as page:
            waiting = [crew for crew in page["crews"] if _awaits(crew, seed, worker.id, born)]
            crew = waiting[0] if waiting else _new_crew(page, seed, worker.num_workers)
            crew["absent"].remove(worker.id)
            if restored and (not waiting or restored.cursor.progress > Cursor.parse(crew["cursor"]).progress):
                _move(page, restored.cursor)
                crew.update(cursor=page["cursor"], era=page["era"], turn=restored.turn)
            return str(crew["name"])

    def crew_start(self, name: str) -> Start:
        with self._page() as page:
            crew = _crew(page, name)
        return Start(Cursor.parse(crew["cursor"]), crew["era"], crew["turn"])

    def crew_begin(self, name: str, *, complete: bool) -> None:
        """A worker is about to cut its first batch. With `complete`, all of its crew have been started."""
        with self._page() as page:
            crew = _crew(page, name)
            if complete:
                crew["closed"] = crew["closed"] or time.monotonic()
            if first := not crew["led"] and not crew["begun"] and crew["era"] == page["era"]:
                crew["begun"] = page["astray"] = True
                page["starts"] += 1
        if first:
            self._warn_if_stuck(page)

    def crew_end(self, name: str, busy_workers: int) -> None:
        """This worker is handing over its last batch. When all that have any have, the epoch is over."""
        with self._page() as page:
            crew = _crew(page, name)
            crew["done"] += 1
            if crew["done"] >= busy_workers and not crew["led"] and crew["era"] == page["era"]:
                _move(page, Cursor.parse(crew["cursor"]).next_epoch())

    @contextmanager
    def _page(self) -> Iterator[dict[str, Any]]:
        """Ranks that were forked or spawned from one process share the document, so each has its own page."""
        owner = str(rank_pid())
        with self._document.edit() as pages:
            if owner not in pages:
                pages[owner] = _new_page(pages[self._owner]["cursor"])
            self._owner = owner
            yield pages[owner]

    def _warn_if_stuck(self, page: dict[str, Any]) -> None:
        if self._shuffled and page["starts"] == _STARTS_BEFORE_WARNING:
            warnings.warn(
                f"Epoch {page['cursor']['epoch']} is starting for the third time, with the same batches, because "
                "no pass reached its end. If you stop passes early, call set_epoch(n) before each.",
                ShardwinWarning,
                stacklevel=5,
            )


def _new_page(cursor: dict[str, Any]) -> dict[str, Any]:
    return {"cursor": cursor, "era": 0, "starts": 0, "led": False, "astray": False, "crews": []}


def _move(page: dict[str, Any], cursor: Cursor) -> None:
    page.update(cursor=cursor.json(), era=page["era"] + 1, starts=0, astray=False)


def _crew(page: dict[str, Any], name: str) -> dict[str, Any]:
    for crew in page["crews"]:
        if crew["name"] == name:
            found: dict[str, Any] = crew
            return found
    raise ShardwinError(
        f"More than {_CREWS_KEPT} DataLoader passes with workers were begun on one WindowDataset before this "
        "one ended. Give each DataLoader a dataset of its own."
    )


def _new_crew(page: dict[str, Any], seed: int, workers: int) -> dict[str, Any]:
    crew = {"name": uuid.uuid4().hex, "seed": seed, "absent": list(range(workers)), "closed": None}
    crew |= {name: page[name] for name in ("cursor", "era", "led")} | {"turn": 0, "begun": False, "done": 0}
    page.update(crews=[crew, *page["crews"]][:_CREWS_KEPT], led=False)
    return crew


def _awaits(crew: dict[str, Any], seed: int, worker: int, born: float) -> bool:
    """Seeds repeat after torch.manual_seed, and an earlier crew may lack a worker that was ended as it started."""
    return crew["seed"] == seed and worker in crew["absent"] and born <= (crew["closed"] or born)
