"""One source as blocks of checked rows, in the store's columns and dtypes."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.ingest.discover.files import SourceFile
from shardwin.ingest.labels.classes import LabelEncoder, Labels
from shardwin.ingest.labels.labelers import Labeler, open_labeler
from shardwin.ingest.options import Options
from shardwin.ingest.read.roles import find_roles, in_order
from shardwin.ingest.sources import open_table
from shardwin.ingest.sources.table import (
    Batch,
    CellError,
    Cells,
    SourceError,
    SourceTable,
    changed_by_cast,
    distinct,
    first_true,
    name_key,
    series_ids,
)
from shardwin.ingest.sources.times import TimeParser
from shardwin.ingest.tasks import Progress
from shardwin.store.schema import DEFAULT_LABELS, FEATURES, MASK, TARGETS, TIME, Schema, TimeAxis, label_field

Fields = dict[str, NDArray[Any]]

_LONG = frozenset({"int64", "uint64"})


@dataclass(frozen=True)
class Block:
    """Consecutive rows of a file from row `first` on. `ids` is each row's id, with --series."""

    first: int
    fields: Fields
    ids: NDArray[Any] | None


class SourceReader:
    """One pass over a source. `warnings` and `notes` are complete when the pass is."""

    def __init__(
        self,
        source: SourceFile,
        options: Options,
        table: SourceTable,
        stack: ExitStack,
        progress: Progress | None,
    ) -> None:
        self.table = table
        self.roles = find_roles(table, options)
        self.warnings: set[str] = set()
        self.first = 0
        self._source = source
        self._options = options
        self._stack = stack
        self._progress = progress
        self._spellings: dict[str, str] = {}
        self._labeler: Labeler | None = None
        self.time_parser = None
        if self.roles.time is not None:
            column = table.columns[self.roles.time]
            self.time_parser = TimeParser(column, options.time_format, table.decimal, self._all_times)

    @property
    def notes(self) -> list[str]:
        return self.table.notes + (self.time_parser.notes if self.time_parser else [])

    def batches(self, with_numbers: bool = True) -> Iterator[Batch]:
        # Without numbers, one column still counts the rows, and shows the text parser which lines are data.
        counting = self.roles.features[:1] if self.table.is_text or not self.roles.cells else []
        numbers = self.roles.numbers if with_numbers else counting
        for batch in self.table.batches(numbers, self.roles.cells):
            if self._progress:
                self._progress.advance(self._source.size * min(batch.rows / self.table.rows, 1))
            yield batch
            self.first += batch.rows
        if not self.first:
            raise SourceError("it has no rows.")
        if self._labeler:
            self._labeler.check_end(self.first)

    def blocks(self, schema: Schema, encoder: LabelEncoder) -> Iterator[Block]:
        """The label sets that came from `relabel` are left to the caller."""
        self._match(schema)
        for batch in self.batches():
            fields = {FEATURES: self.numbers(batch, self.roles.features, schema.dtype)}
            if schema.targets:
                fields[TARGETS] = self.numbers(batch, self.roles.targets, schema.target_dtype)
            if schema.mask_shape is not None:
                fields[MASK] = self.numbers(batch, self.roles.mask, "bool").reshape(-1, *schema.mask_shape)
            times = self.times(batch, schema.time)
            ids = self.ids(batch)
            if times is not None:
                fields[TIME] = times
            if self._options.has_labels:
                with self.at([self.roles.label]):
                    labels = self.labels(batch, schema.time, times, ids)
                    fields[label_field(DEFAULT_LABELS)] = encoder.encode(labels)
            yield Block(self.first, fields, ids)

    def all_labels(self, axis: TimeAxis | None) -> Iterator[Labels]:
        for batch in self.batches(with_numbers=False):
            by_ranges = self._source.ranges is not None
            times, ids = (self.times(batch, axis), self.ids(batch)) if by_ranges else (None, None)
            with self.at([self.roles.label]):
                labels = self.labels(batch, axis, times, ids)
            yield labels

    def labels(self, batch: Batch, axis: TimeAxis | None, times: Any, ids: Any) -> Labels:
        if self.roles.label is not None:
            return Labels.of(batch.cells(self.roles.label))
        self._labeler = self._labeler or open_labeler(self._source, self._options, axis, self._stack)
        return self._labeler.take(self.first, batch.rows, times, ids)

    def times(self, batch: Batch, axis: TimeAxis | None) -> NDArray[Any] | None:
        if axis is None or self.time_parser is None or self.roles.time is None:
            return None
        with self.at([self.roles.time]):
            return self.time_parser.on_axis(batch.cells(self.roles.time), axis)

    def ids(self, batch: Batch) -> NDArray[Any] | None:
        if self.roles.series is None:
            return None
        values, codes = distinct(batch.cells(self.roles.series))
        names = series_ids(values)
        if "" in names:
            with self.at([self.roles.series]):
                raise CellError(
                    first_true(codes == names.index("")), "the series' id is missing. Fill it in."
                )
        for name in names:
            if (first := self._spellings.setdefault(name_key(name).rstrip(".\0"), name)) != name:
                self.table.note(f"The ids {first!r} and {name!r} look alike, but are different series.")
                break
        return np.array(names, object).take(codes)

    def numbers(self, batch: Batch, columns: Sequence[int], dtype: str) -> NDArray[Any]:
        kinds = [self.table.columns[column].dtype for column in columns]
        if _LONG.isdisjoint(kinds) or len(set(kinds)) == 1:
            return self._cast(batch, columns, dtype)
        # Together they would pass through float64, which rounds 64-bit integers before any check.
        stored = np.empty((batch.rows, len(columns)), dtype)
        for kind in dict.fromkeys(kinds):
            places = [place for place, other in enumerate(kinds) if other == kind]
            stored[:, places] = self._cast(batch, [columns[place] for place in places], dtype)
        return stored

    def _cast(self, batch: Batch, columns: Sequence[int], dtype: str) -> NDArray[Any]:
        with self.at(columns):
            values = batch.numbers(columns)
            if self.table.is_text and dtype in (*_LONG, "float64"):
                self._check_digits(values, columns, dtype)
            if values.dtype == dtype:
                return values
            with np.errstate(over="ignore", invalid="ignore"):
                stored = values.astype(dtype, order="C")
                if not _holds_all(stored.dtype, values.dtype):
                    self._check_cast(values, stored, columns)
            return stored

    @contextmanager
    def at(self, columns: Sequence[int | None]) -> Iterator[None]:
        """Turns a place in the current batch into one in the file."""
        try:
            yield
        except CellError as error:
            column = columns[error.column]
            name = "" if column is None else f", column {self.table.columns[column].name!r}"
            raise SourceError(f"data row {self.first + error.row} (from 0){name}: {error}") from None

    def _check_digits(self, values: NDArray[Any], columns: Sequence[int], dtype: str) -> None:
        """Text is parsed as float64, so longer whole numbers come rounded, and no cast shows it."""
        long = (np.abs(values) >= 2.0**53) & (np.abs(values) <= 2.0**64)
        if dtype in _LONG and long.any():
            row, place = np.unravel_index(first_true(long), long.shape)
            problem = "in text, whole numbers from 2^53 on lose digits. Save the file as Parquet or .npy."
            raise CellError(int(row), problem, int(place))
        for place in np.flatnonzero(long.any(0))[:5]:
            self.warnings.add(
                f"Whole numbers in column {self.table.columns[columns[place]].name!r} may lose digits in "
                "float64. Pass --time or --drop if it is no feature."
            )

    def _check_cast(self, values: NDArray[Any], stored: NDArray[Any], columns: Sequence[int]) -> None:
        if stored.dtype.kind == "f" and (self.table.is_text or self._options.dtype):
            # Rounding is expected here, so only overflow is an error.
            limit = 2 ** (np.finfo(stored.dtype).nmant + 1)
            if not (large := np.abs(stored) >= limit).any():
                return
            bad = np.isinf(stored) & np.isfinite(values)
            rounded = large & (stored != values) & (np.rint(values) == values) & (np.abs(stored) < 2.0**63)
            for place in np.flatnonzero(rounded.any(0))[:5]:
                self.warnings.add(
                    f"Whole numbers in column {self.table.columns[columns[place]].name!r} lose digits in "
                    f"{stored.dtype}. Pass --dtype float64, or --time or --drop if it is no feature."
                )
        else:
            bad = changed_by_cast(values, stored)
        if bad.any():
            row, place = np.unravel_index(first_true(bad), bad.shape)
            remedy = "Ingest into a new store with --dtype float64, or float32 to round."
            problem = f"does not fit the store's {stored.dtype}. {remedy}"
            problem = "is not 0 or 1, as a mask must be. Correct it." if stored.dtype == bool else problem
            raise CellError(int(row), f"{values[row, place]} {problem}", int(place))

    def _match(self, schema: Schema) -> None:
        roles = self.roles
        flags = 0 if schema.mask_shape is None else int(np.prod(schema.mask_shape))
        roles.features = in_order(self.table, roles.features, schema.columns, "feature", self._options)
        roles.targets = in_order(self.table, roles.targets, schema.targets, "target", self._options)
        if len(roles.mask) != flags:
            raise SourceError(
                f"it has {len(roles.mask)} mask columns where the store has {flags}. Check --mask."
            )
        if (roles.time is None) != (schema.time is None):
            has = (
                "has a time column, and it has none" if schema.time else "has no time column, and it has one"
            )
            raise SourceError(f"the store {has}. Check --time.")

    def _all_times(self) -> Iterator[Cells]:
        assert self.roles.time is not None
        for batch in self.table.batches([], [self.roles.time]):
            yield batch.cells(self.roles.time)


@contextmanager
def open_reader(
    source: SourceFile, options: Options, progress: Progress | None = None
) -> Iterator[SourceReader]:
    with open_table(source.path, options) as table, ExitStack() as stack:
        yield SourceReader(source, options, table, stack, progress)


def _holds_all(wide: np.dtype[Any], narrow: np.dtype[Any]) -> bool:
    """NumPy calls int64 to float64 safe, though it rounds."""
    return np.can_cast(narrow, wide) and (narrow.kind == wide.kind or narrow.itemsize < wide.itemsize)
