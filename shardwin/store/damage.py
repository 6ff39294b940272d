"""What is wrong with one file of a store, as a value and as an error."""

import shlex
from dataclasses import dataclass, field

from shardwin.errors import DamagedStoreError, printable
from shardwin.storage.protocol import Storage

FROM_A_COPY = "Restore that file from a copy, or ingest the sources again into a new store."


@dataclass(frozen=True)
class Damage:
    """`content` is what the file should hold, where that follows from the rest of the store.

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
