"""Describing what is wrong with a file of a store, and telling damage from what `gc` has freed."""

import json
import shlex
from contextlib import suppress
from dataclasses import dataclass, field

from shardwin.errors import DamagedStoreError, printable
from shardwin.io.storage import Storage

FROM_A_COPY = "Restore that file from a copy, or ingest the sources again into a new store."

COLLECTED = "versions/collected"
"""A group whose attribute `oldest` is the oldest version that is kept."""


@dataclass(frozen=True)
class Damage:
    """A fault of one file. `content` is what the file should hold, where that follows from the rest of the store.

    For a file that is read in place, `source` is its place among its part's sources, and `key` its path or URL.
    """

    key: str
    problem: str
    content: bytes | None = field(default=None, repr=False)
    source: int | None = None

    def __str__(self) -> str:
        return f"{self.key} {self.problem}"


class DamagedFileError(DamagedStoreError):
    damage: Damage

    @classmethod
    def of(cls, storage: Storage, damage: Damage, advice: str) -> "DamagedFileError":
        error = cls(printable(f"The store {storage.url} is damaged: {damage}. {advice}"))
        error.damage = damage
        return error


def command(name: str, storage: Storage) -> str:
    """A command line that can be pasted into a shell."""
    return f"shardwin {name} {shlex.quote(storage.url)}"


def oldest_kept(storage: Storage) -> int:
    """Return the oldest version that `gc` has kept.

    If its note cannot be read, a freed version still fails at the first file that it lacks.
    """
    with suppress(OSError, ValueError, KeyError, TypeError):
        return int(json.loads(storage.read(f"{COLLECTED}/zarr.json"))["attributes"]["oldest"])
    return 1


def advice_if_collected(storage: Storage) -> str:
    """Return what to tell a reader that misses a file, if `gc` may have freed it."""
    if (oldest := oldest_kept(storage)) == 1:
        return ""
    return f"`shardwin gc` has freed the versions before {oldest}: if this is one of them, open the store again. "
