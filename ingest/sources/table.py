"""What every source looks like to ingest: named columns, read in batches of rows."""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_COLUMNS = 100_000
MAX_NESTING = 32
BATCH_BYTES = 2**22

TEXT = "text"
DATETIME = "datetime"
OTHER = "other"

Cells = Any
"""One column of a batch: a NumPy array of numbers or datetimes, or an Arrow array of strings."""


class SourceError(Exception):
    """What is wrong with one source. Whoever catches it adds the file's name."""


class CellError(SourceError):
    """A bad value. `row` counts in the batch, and `column` among those asked for."""

    def __init__(self, row: int, problem: str, column: int = 0) -> None:
        super().__init__(problem)
        self.row = int(row)
        self.column = int(column)


@dataclass(frozen=True)
class Column:
    """`dtype` is a NumPy name, TEXT, DATETIME or OTHER. `key` is the array that holds the column.

    An `index` column numbers or names the rows, and is no feature unless it is asked for.
    """

    name: str
    dtype: str
    key: str | None = None
    index: bool = False
    zone: str | None = None


@dataclass(frozen=True)
class Misfit:
    """An array that cannot be columns of the table. One that `matters` is not passed over unasked."""

    key: str
    reason: str
    matters: bool


class Batch(ABC):
    rows: int

    @abstractmethod
    def cells(self, column: int) -> Cells: ...

    @abstractmethod
    def numbers(self, columns: Sequence[int]) -> NDArray[Any]:
        """(rows, columns), in a dtype that holds them all, with NaN where a value is missing."""


class SourceTable(ABC):
    """`rows` is an estimate for text. `notes` say what was inferred, and may grow while batches are read."""

    columns: Sequence[Column]
    rows: int
    is_text = False
    decimal: str | None = None

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.misfits: list[Misfit] = []

    def note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    @abstractmethod
    def batches(self, numbers: Sequence[int], cells: Sequence[int]) -> Iterator[Batch]:
        """From the first row on, with the columns that will be asked for in each way. None is empty."""


def check_width(columns: int, advice: str = "") -> None:
    if columns > MAX_COLUMNS:
        raise SourceError(f"it has {columns:,} columns, and the limit is {MAX_COLUMNS:,}.{advice}")


def batch_rows(row_bytes: int) -> int:
    """A power of two, so that batches end where chunks do."""
    return 1 << min(max(BATCH_BYTES // max(row_bytes, 1), 1).bit_length() - 1, 18)


def tidy(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip().strip("\ufeff\u200b")


def name_key(name: str) -> str:
    """Equal for names that differ only in case, spacing or the marks between words."""
    return re.sub(r"[\s_]+|(?<=\w)-(?=\w)", "", unicodedata.normalize("NFKC", name).casefold())


def first_true(flags: NDArray[np.bool_]) -> int:
    return int(np.argmax(flags))


def changed_by_cast(values: NDArray[Any], stored: NDArray[Any]) -> NDArray[np.bool_]:
    """A cast between signed and unsigned comes back unchanged, so the signs are compared too."""
    changed = (stored.astype(values.dtype) != values) | ((stored < 0) != (values < 0))
    return np.asarray(changed & ~(np.isnan(values) & np.isnan(stored)))


def distinct(cells: Cells) -> tuple[list[Any], NDArray[Any]]:
    """The different values, and each row's place among them. A missing text counts as an empty one."""
    if not isinstance(cells, np.ndarray):
        coded = cells.fill_null("").dictionary_encode()
        return coded.dictionary.to_pylist(), coded.indices.to_numpy()
    # Labels and ids come in long runs, so only the first of each run is sorted.
    cells = np.ascontiguousarray(cells)
    values = np.unique(cells[np.flatnonzero(np.append(True, cells[1:] != cells[:-1]))])
    return values.tolist(), np.asarray(np.searchsorted(values, cells))


def parse_each(texts: Cells, parse: Callable[[str], Any], dtype: Any, shown: Cells = None) -> NDArray[Any]:
    """Calls `parse` once for each different text. Its ValueError reads on from the cell, or that in `shown`."""
    different, codes = distinct(texts)
    values = np.empty(len(different), dtype)
    for code, text in enumerate(different):
        try:
            values[code] = parse(text)
        except ValueError as error:
            row = first_true(codes == code)
            cell = text if shown is None else shown[row].as_py()
            raise CellError(row, f"{cell[:60]!r} {error}") from None
    return np.asarray(values[codes])


def series_ids(values: Sequence[Any]) -> list[str]:
    """As text, so that 7, 7.0 and " 7" are one id."""
    values = [int(v) if isinstance(v, float) and v.is_integer() else v for v in values]
    texts = ["" if value is None or value != value else tidy(str(value)) for value in values]
    return [text.removesuffix(".0") if text.removesuffix(".0").isdigit() else text for text in texts]
