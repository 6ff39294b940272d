"""What a corpus stands for, as the loader needs it."""

from dataclasses import dataclass, replace
from typing import Any

from shardwin.corpus.spans import Spans
from shardwin.errors import ShardwinError, listing, printable
from shardwin.parts.snapshot import Snapshot

Step = tuple[str, tuple[Any, ...], dict[str, Any], int | None]
"""How a view was made: the method, its arguments, and which of its results was taken."""


@dataclass(frozen=True)
class View:
    """Some rows of a snapshot. `columns` are places among the stored features."""

    snapshot: Snapshot
    spans: Spans
    columns: tuple[int, ...]
    steps: tuple[Step, ...] = ()

    @classmethod
    def whole(cls, snapshot: Snapshot) -> "View":
        return cls(snapshot, Spans.whole(snapshot), tuple(range(len(snapshot.schema.columns))))

    @property
    def column_names(self) -> tuple[str, ...]:
        return tuple(self.snapshot.schema.columns[column] for column in self.columns)

    @property
    def sources(self) -> list[Snapshot]:
        """The snapshot, or those that `concat` made it of."""
        return list(getattr(self.snapshot, "members", {"": self.snapshot}).values())

    @property
    def origin(self) -> str:
        """In words."""
        snapshot = self.snapshot
        if members := getattr(snapshot, "members", None):
            return listing(members, 5)
        return f"{snapshot.storage.url}, version {snapshot.version}" if snapshot.storage else "arrays"

    def after(self, step: Step, spans: Spans) -> "View":
        return replace(self, spans=spans, steps=(*self.steps, step))

    def require_joinable(self, other: "View") -> None:
        same_store = self.snapshot.storage and other.snapshot.storage and self.origin == other.origin
        if self.snapshot is not other.snapshot and not same_store:
            raise ShardwinError(
                printable(
                    f"a | b joins views of one corpus, but a is of {self.origin} and b of other rows, from "
                    f'{other.origin}. To join corpora, use sw.concat({{"a": a, "b": b}}).'
                )
            )
        if self.columns != other.columns:
            raise ShardwinError(
                f"a | b needs the same columns on both sides, but a has {listing(self.column_names)} and b has "
                f"{listing(other.column_names)}. Make them alike with select(columns=)."
            )
