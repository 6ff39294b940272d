"""Where the next pass starts, agreed between a process and its DataLoader workers."""

import os
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch.utils.data import get_worker_info

from shardwin.errors import ShardwinError, ShardwinWarning
from shardwin.stream.checkpoint import Cursor
from shardwin.stream.ranks import rank_pid
from shardwin.stream.shared import SharedDocument

_STARTS_BEFORE_WARNING = 3
_CREWS_KEPT = 4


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

    def start(self) -> Start:
        with self._page() as page:
            return Start(Cursor.parse(page["cursor"]), page["era"])

    def move(self, cursor: Cursor) -> None:
        with self._page() as page:
            _move(page, cursor)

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
        seed = worker.seed - worker.id
        with self._page() as page:
            crews = page["crews"]
            crew = next((c for c in crews if c["seed"] == seed and worker.id in c["absent"]), None)
            if new := crew is None:
                crew = {"name": uuid.uuid4().hex, "seed": seed, "absent": list(range(worker.num_workers))}
                crew |= {
                    "cursor": page["cursor"],
                    "era": page["era"],
                    "turn": 0,
                    "led": page["led"],
                    "done": 0,
                }
                page.update(crews=[crew, *crews][:_CREWS_KEPT], led=False)
            assert crew is not None
            crew["absent"].remove(worker.id)
            if restored and (new or restored.cursor.progress > Cursor.parse(crew["cursor"]).progress):
                _move(page, restored.cursor)
                crew.update(cursor=page["cursor"], era=page["era"], turn=restored.turn)
            return str(crew["name"])

    def crew_start(self, name: str, *, beginning: bool = False) -> Start:
        """With `beginning`, this worker is about to cut its first batch."""
        with self._page() as page:
            crew = _crew(page, name)
            first = beginning and not crew["led"] and not crew.get("begun") and crew["era"] == page["era"]
            if first:
                crew["begun"] = page["astray"] = True
                page["starts"] += 1
        if first:
            self._warn_if_stuck(page)
        return Start(Cursor.parse(crew["cursor"]), crew["era"], crew["turn"])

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
