"""What every kind of part offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, Protocol

from numpy.typing import NDArray

from shardwin.store.bulk import ArrayRead, read_many
from shardwin.store.shards import ReadCost


class Part(Protocol):
    """The rows of one part, by field and part row."""

    @property
    def rows(self) -> int: ...

    def read(self, field: str, start: int, stop: int, cost: ReadCost | None = None) -> NDArray[Any]:
        """Rows that the caller must not change. Those of MOMENTS are blocks."""

    def read_into(self, field: str, start: int, stop: int, out: NDArray[Any], cost: ReadCost) -> None:
        """Fill the C-contiguous `out`. `stop` may lie in the last chunk's padding, whose content is unspecified."""

    def unit_rows(self, field: str) -> int:
        """A read costs as much as the whole *units* that it touches. They divide a chunk, or are whole chunks."""


class PartInStore(ABC):
    """A `Part` whose rows come from a store's arrays, so that the reads of many can be made in one go."""

    rows: int

    @abstractmethod
    def read(self, field: str, start: int, stop: int, cost: ReadCost | None = None) -> NDArray[Any]: ...

    @abstractmethod
    def unit_rows(self, field: str) -> int: ...

    @abstractmethod
    def array_reads(self, field: str, start: int, stop: int, out: NDArray[Any]) -> Iterable[ArrayRead]:
        """What is left to do for `read_into`, once they have all been taken."""

    @property
    @abstractmethod
    def for_single_windows(self) -> "PartInStore":
        """Balanced windows come from the same few rows again and again, which the page cache may be able to keep."""

    def read_into(self, field: str, start: int, stop: int, out: NDArray[Any], cost: ReadCost) -> None:
        read_many(list(self.array_reads(field, start, stop, out)), cost)
