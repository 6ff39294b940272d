"""How ranks learn of each other: each leaves a note in the store when it ends, and the last one finds them all.

So ranks need no process group, and may even run one after another. Where there is a group, it gives the run a name that
keeps the notes of an interrupted run apart, and each rank waits until the store is complete.
"""

import itertools
import json
import logging
import os
import time
import uuid
from dataclasses import asdict
from typing import Any

import torch.distributed

from shardwin.errors import ShardwinError, listing, printable
from shardwin.inference.placement import Placement
from shardwin.inference.scratch import FOLDER
from shardwin.inference.shares import Share
from shardwin.io.lock import writer_lock
from shardwin.io.storage import MISSING, Storage
from shardwin.plan.planner import Planner
from shardwin.store.checksum import crc32c
from shardwin.store.manifest import read_manifest

log = logging.getLogger("shardwin")

_NOTICE_SECONDS = 60
_LONGEST_PAUSE_SECONDS = 1.0
_ALONE = (
    "All ranks must write to this one folder. If one scores alone, give its dataset rank=0, world_size=1."
)

_runs = itertools.count()


class Meeting:
    """One rank's part in a run of several."""

    def __init__(self, storage: Storage, planner: Planner, rank: int, ranks: int) -> None:
        self._storage = storage
        self._rank = rank
        self._ranks = ranks
        self._run = {"name": "", "ranks": ranks}
        self._patience_seconds = 0.0
        spans = planner.view.spans
        rows = (spans.starts, spans.stops, planner.grid.firsts, planner.grid.counts, planner.quotas)
        self._windows = crc32c(b"".join(each.tobytes() for each in rows))
        distributed = torch.distributed
        has_group = distributed.is_available() and distributed.is_initialized()
        if has_group and (rank, ranks) == (distributed.get_rank(), distributed.get_world_size()):
            store: Any = distributed.distributed_c10d._get_default_store()
            key = f"shardwin/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/predictions/{next(_runs)}"
            self._run["name"] = store.compare_set(key, "", uuid.uuid4().hex).decode()
            self._patience_seconds = store.timeout.total_seconds()

    def leave(self, share: Share, placement: Placement | None) -> None:
        """Leave this rank's note. A rank that was given no output has no `placement`."""
        note = {
            "windows": self._windows,
            "share": asdict(share),
            "placement": placement and asdict(placement),
        }
        self._write(note)

    def give_up(self) -> None:
        self._write({"failed": True})

    def shares(self) -> tuple[list[Share], Placement | None] | None:
        """Return the shares of all ranks and their placement, or None while some are missing."""
        notes = self._notes()
        if len(notes) < self._ranks or any("failed" in note for note in notes.values()):
            return None
        placements = {Placement.from_json(note["placement"]) for note in notes.values() if note["placement"]}
        if len(placements) > 1 or len({note["windows"] for note in notes.values()}) > 1:
            raise ShardwinError(
                f"The ranks that wrote to {printable(self._storage.url)} differ in their windows, or in the shape, the "
                "columns or the combine of their outputs. Delete the folder, and give all ranks the same arguments."
            )
        return [Share(**note["share"]) for note in notes.values()], next(iter(placements), None)

    def wait(self) -> None:
        """In a process group, return once the store is complete. The group's timeout holds for ranks that lag."""
        began = time.monotonic()
        pause = 0.01
        has_spoken = False
        url = printable(self._storage.url)
        while self._run["name"] and not read_manifest(self._storage).complete:
            notes = self._notes()
            if failed := [rank for rank, note in notes.items() if "failed" in note]:
                raise ShardwinError(f"Rank {failed[0]} has failed, so {url} stays incomplete. See its error.")
            if len(notes) == self._ranks:
                # The last rank holds the lock from its note until it has committed, or has died.
                with writer_lock(self._storage, wait=True):
                    if not read_manifest(self._storage).complete:
                        raise ShardwinError(
                            f"The last rank has failed, so {url} stays incomplete. See its error."
                        )
                return
            waited = time.monotonic() - began
            missing = listing(rank for rank in range(self._ranks) if rank not in notes)
            if waited > self._patience_seconds:
                raise ShardwinError(
                    f"The ranks {missing} have not finished {url} in {waited:.0f} s. {_ALONE}"
                )
            if waited > _NOTICE_SECONDS and not has_spoken:
                log.warning(f"Waiting for the ranks {missing} to finish {url}. {_ALONE}")
                has_spoken = True
            time.sleep(pause)
            pause = min(1.2 * pause, _LONGEST_PAUSE_SECONDS)

    def _write(self, note: dict[str, Any]) -> None:
        self._storage.replace(
            f"{FOLDER}/{self._rank}/note.json", json.dumps({"run": self._run, **note}).encode()
        )

    def _notes(self) -> dict[int, dict[str, Any]]:
        """Return the notes of this run so far, in the order of their ranks."""
        notes = {}
        for rank in range(self._ranks):
            try:
                note = json.loads(self._storage.read(f"{FOLDER}/{rank}/note.json"))
            except MISSING:
                continue
            if note["run"] == self._run:
                notes[rank] = note
        return notes
