"""What every kind of part offers."""

from typing import Any, Protocol

from numpy.typing import NDArray

from shardwin.store.shards import ReadCost


class Part(Protocol):
    """The rows of one part, by field and part row. Batches do not come this way, but through `shardwin.engine`."""

    @property
    def rows(self) -> int: ...

    def read(self, field: str, start: int, stop: int, cost: ReadCost | None = None) -> NDArray[Any]:
        """Return rows that the caller must not change. The rows of MOMENTS are blocks."""
