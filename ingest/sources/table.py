"""What every source looks like to ingest, which is named columns that are read in batches, and its errors."""

import errno
import os
import re
import tempfile
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime, time
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.errors import ShardwinError
from shardwin.store.write.shard_writer import ONE_THREAD

MAX_COLUMNS = 100_000
MAX_NESTING = 32
MAX_WHOLE_BYTES = 2**31
BATCH_BYTES = 2**22

TEXT = "text"
DATETIME = "datetime"
DURATION = "duration"
OTHER = "other"
NOT_NUMBERS = {TEXT: "text", DATETIME: "dates", DURATION: "durations", OTHER: "neither numbers nor text"}

Cells = Any
"""One column of a batch: a NumPy array of numbers, datetimes or durations, or an Arrow array of strings."""

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_TOO_BUSY = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN)


@dataclass(frozen=True)
class Column:
    """One column of a source.

    `dtype` is a NumPy name, or one of NOT_NUMBERS. `key` is the array that holds the column.

    An `index` column numbers or names the rows, and is no feature unless it is asked for. An `implied` one is not
    among the file's own columns, as a folder's name is not: it has no position either. `unit` and `calendar` are
    as the file states them, and so is `time_axis`: the axis of its array that time runs along. `filler` stands where
    nothing was written, but is not declared to mean no value. A `constant` column has one value for each series.
    """

    name: str
    dtype: str
    key: str | None = None
    index: bool = False
    zone: str | None = None
    implied: bool = False
    unit: str | None = None
    calendar: str | None = None
    time_axis: int | None = None
    filler: float | None = None
    constant: bool = False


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
        """Return (rows, columns) in a dtype that holds them all, with NaN where a value is missing."""


Derive = Callable[[range, list[Cells]], Cells]
"""A function that makes a column's cells from a batch's rows and the cells of other columns."""


class SourceTable(ABC):
    """A source as named columns.

    `rows` is an estimate for text. `notes` say what was inferred, and `warnings` what may be wrong.
    """

    columns: list[Column]
    rows: int
    is_text = False
    decimal: str | None = None
    id_column: int | None = None  # It tells apart the series of --series-from.
    step_column: int | None = None  # It numbers the rows of each of those series.
    freq: str | int | None = None  # The step between those rows, or the column that has it.
    rate: float | None = None  # The rows per second that the file states.
    frame_rate: float | None = (
        None  # WFDB's annotations count at this rate, which a signal's is a multiple of.
    )
    begins: Callable[[], datetime | time] | None = None  # Gives the start that the file's header states.
    advice = ""  # For whoever names a column that is not there.
    threads = ONE_THREAD  # Those that may share the work of reading it.

    # These are set while batches are read, and the notes and warnings may grow then.
    has_empty_rows = False
    empty_row: int | None = None  # The first row that moves up, since an empty one was skipped unasked.

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.warnings: set[str] = set()
        self.misfits: list[Misfit] = []
        self.left_out: list[str] = []  # The groups, frames or sheets that --drop names.
        self.renamed: set[str] = set()  # The old names in --rename that it had.
        self._derived: dict[int, tuple[Derive, Sequence[int]]] = {}

    def note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def add(self, column: Column, derive: Derive, needs: Sequence[int] = ()) -> int:
        """Append an implied column, which costs nothing unless it is read. Return its index."""
        self.columns = [*self.columns, replace(column, implied=True)]
        self._derived[len(self.columns) - 1] = derive, needs
        return len(self.columns) - 1

    def set_rate(self, rate: float) -> None:
        """Give the rows a time, which is the seconds since the first."""
        if not 0 < rate < np.inf:
            raise SourceError(f"it states a sampling rate of {rate}. Correct its header.")
        self.rate = float(rate)
        self.note(f"The sampling rate is {rate:g} Hz.")
        self.add(Column("time", "float64", index=True, unit="s"), lambda rows, _: numbered(rows) / rate)

    def batches(self, numbers: Sequence[int], cells: Sequence[int]) -> Iterator[Batch]:
        """Yield batches from the first row on, with the columns that will be asked for in each way.

        No batch is empty.
        """
        derived = [column for column in (*numbers, *cells) if column in self._derived]
        own_numbers = [column for column in numbers if column not in self._derived]
        own_cells = [own for column in cells for own in self._inputs(column)]
        first = 0
        with blaming_the_file():
            for batch in self._batches(own_numbers, own_cells or [0] * (not own_numbers)):
                yield _DerivedBatch(batch, first, self._derived) if derived else batch
                first += batch.rows

    @abstractmethod
    def _batches(self, numbers: Sequence[int], cells: Sequence[int]) -> Iterator[Batch]:
        """Yield batches of the columns that the file itself holds, of which at least one is asked for."""

    def _inputs(self, column: int) -> list[int]:
        if column not in self._derived:
            return [column]
        return [own for needed in self._derived[column][1] for own in self._inputs(needed)]


class _DerivedBatch(Batch):
    def __init__(self, own: Batch, first: int, derived: Mapping[int, tuple[Derive, Sequence[int]]]) -> None:
        self.rows = own.rows
        self._own = own
        self._first = first
        self._derived = derived

    def cells(self, column: int) -> Cells:
        if column not in self._derived:
            return self._own.cells(column)
        derive, needs = self._derived[column]
        return derive(range(self._first, self._first + self.rows), [self.cells(each) for each in needs])

    def numbers(self, columns: Sequence[int]) -> NDArray[Any]:
        if self._derived.keys().isdisjoint(columns):
            return self._own.numbers(columns)
        return np.column_stack([self._column(column, position) for position, column in enumerate(columns)])

    def _column(self, column: int, position: int) -> NDArray[Any]:
        try:
            return np.asarray(self.cells(column)) if column in self._derived else self._own.numbers([column])
        except CellError as error:
            raise CellError(error.row, str(error), position) from None


def numbered(rows: range) -> NDArray[np.int64]:
    return np.arange(rows.start, rows.stop)


def check_width(columns: int, advice: str = "") -> None:
    if columns > MAX_COLUMNS:
        raise SourceError(f"it has {columns:,} columns, and the limit is {MAX_COLUMNS:,}.{advice}")


def check_size(path: str, remedy: str) -> None:
    """Raise if a file is too large for a format whose library reads it all at once."""
    if os.path.getsize(path) > MAX_WHOLE_BYTES:
        raise SourceError(
            f"its format is read in one piece, for which the limit is {MAX_WHOLE_BYTES >> 30} GiB. {remedy}"
        )


def batch_rows(row_bytes: int) -> int:
    """A power of two, so that batches end where chunks do."""
    return 1 << min(max(BATCH_BYTES // max(row_bytes, 1), 1).bit_length() - 1, 18)


def tidy(text: str) -> str:
    """Return a text without the marks that editors leave around it, or the NULs that pad it to a fixed width."""
    return unicodedata.normalize("NFC", text).strip().strip("\ufeff\u200b\0").strip()


@lru_cache(maxsize=4096)
def name_key(name: str) -> str:
    """Equal for names that differ only in case, spacing or the marks between words."""
    return re.sub(r"[\s_]+|(?<=\w)-(?=\w)", "", unicodedata.normalize("NFKC", name).casefold())


def position_in(selector: str | int, count: int) -> int | None:
    """Return the index among `count` columns that a selector such as 2 or "-1" stands for, if it is a position."""
    is_position = re.fullmatch(r"-?\d{1,9}", str(selector).strip()) and -count <= int(selector) < count
    return int(selector) % count if is_position else None


def first_true(flags: NDArray[np.bool_]) -> int:
    return int(np.argmax(flags))


def changed_by_cast(values: NDArray[Any], stored: NDArray[Any]) -> NDArray[np.bool_]:
    """A cast between signed and unsigned comes back unchanged, so the signs are compared too."""
    changed = (stored.astype(values.dtype) != values) | ((stored < 0) != (values < 0))
    return np.asarray(changed & ~(np.isnan(values) & np.isnan(stored)))


def as_numpy(numbers: Any) -> NDArray[Any]:
    """Convert an Arrow array. Its own `to_numpy` first imports pandas if it can, which takes a third of a second."""
    return np.asarray(
        numbers.to_numpy(zero_copy_only=False) if numbers.null_count else np.from_dlpack(numbers)
    )


def distinct(cells: Cells) -> tuple[list[Any], NDArray[Any]]:
    """The different values, and each row's index among them. A missing text counts as an empty one."""
    if not isinstance(cells, np.ndarray):
        coded = (cells.fill_null("") if cells.null_count else cells).dictionary_encode()
        return coded.dictionary.to_pylist(), as_numpy(coded.indices)
    # Labels and ids come in long runs, so only the first of each run is sorted.
    cells = np.ascontiguousarray(cells)
    later = cells[1:]
    firsts = later[later != cells[:-1]]
    values = np.unique(np.concatenate([cells[:1], firsts])) if len(firsts) else cells[:1]
    return values.tolist(), np.asarray(values.searchsorted(cells))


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
    """Return ids as text, so that 7, 7.0 and " 7" are one id."""
    values = [int(v) if isinstance(v, float) and v.is_integer() else v for v in values]
    texts = ["" if value is None or value != value else tidy(str(value)) for value in values]
    return [text.removesuffix(".0") if text.removesuffix(".0").isdigit() else text for text in texts]


class SourceError(Exception):
    """What is wrong with one source. Whoever catches it adds the file's name."""


class CellError(SourceError):
    """A bad value. `row` counts in the batch, and `column` among those asked for."""

    def __init__(self, row: int, problem: str, column: int = 0) -> None:
        super().__init__(problem)
        self.row = int(row)
        self.column = int(column)


@contextmanager
def explaining_the_system() -> Iterator[None]:
    """Turn the system's errors in the block into errors about the source. Any other exception passes."""
    try:
        yield
    except MemoryError as error:
        raise SourceError(
            "memory ran out while it was read. Pass fewer --threads, or split the file."
        ) from error
    except OSError as error:
        reason = error.strerror or error
        if error.errno in _NO_ROOM:
            folder = tempfile.gettempdir()
            raise SourceError(f"it needs room in {folder} ({reason}). Make some, or set TMPDIR.") from error
        remedy = "Pass fewer --threads" if error.errno in _TOO_BUSY else "Check or copy it again"
        raise SourceError(f"it cannot be read ({reason}). {remedy}.") from error


@contextmanager
def blaming_the_file() -> Iterator[None]:
    """Turn any exception in the block into an error about the source, since parsers raise all kinds."""
    try:
        with explaining_the_system():
            yield
    except (SourceError, ShardwinError, Warning):
        raise
    except ImportError as error:
        raise SourceError(
            f"the library that reads it does not load ({error}). Install that again."
        ) from error
    except NotImplementedError as error:
        raise SourceError(
            f"it uses what its library cannot read ({error}). Pass a --reader for it."
        ) from error
    except Exception as error:
        problem = f"{type(error).__name__}: {str(error)[:200]}"
        raise SourceError(f"it is damaged or cut short ({problem}). Copy or save it again.") from error


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """Turn a failed import in the block into an error that names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise SourceError(f"reading it needs {error.name}: pip install 'shardwin[{extra}]'.") from None
