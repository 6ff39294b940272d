"""The class runs of groups that have been read, for orders that come back to them."""

from typing import Any

from shardwin.select.anchors import ClassRuns

_ENTRY_BYTES = 600


class KnownRuns:
    """It keeps the first that come, up to about `room` bytes. Groups with many draws tend to come first.

    Any thread may use it. A task in another process gets an empty one.
    """

    def __init__(self, room: int = 0) -> None:
        self._room = room
        self._runs: dict[tuple[int, int], ClassRuns] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return KnownRuns, ()

    def get(self, row: int, groups: int) -> ClassRuns | None:
        """Of so many groups from the corpus row `row` on."""
        return self._runs.get((row, groups))

    def offer(self, row: int, groups: int, runs: ClassRuns) -> None:
        if (size := _ENTRY_BYTES + runs.begins.nbytes + runs.classes.nbytes) <= self._room:
            self._room -= size
            self._runs[row, groups] = runs
