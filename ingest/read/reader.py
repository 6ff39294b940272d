"""One source as blocks of checked rows, in the store's columns and dtypes."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.ingest.discover import SourceFile
from shardwin.ingest.labels.classes import LabelEncoder, Labels
from shardwin.ingest.labels.labelers import Labeler, open_labeler
from shardwin.ingest.options import Options
from shardwin.ingest.read.casts import Caster
from shardwin.ingest.read.ids import Ids
from shardwin.ingest.read.in_place import SourceLinker
from shardwin.ingest.read.roles import find_roles, in_order, name_as_stored
from shardwin.ingest.report import about
from shardwin.ingest.sources import open_table
from shardwin.ingest.sources.steps import stepped
from shardwin.ingest.sources.table import (
    NOT_NUMBERS,
    Batch,
    CellError,
    Cells,
    SourceError,
    SourceTable,
)
from shardwin.ingest.sources.times import TimeParser
from shardwin.ingest.tasks import Progress
from shardwin.store.schema import DEFAULT_LABELS, FEATURES, MASK, TARGETS, TIME, Schema, TimeAxis, label_field

Fields = dict[str, NDArray[Any]]

ONE_COLUMN = ("value",)
"""The features of a store whose series are the columns of its sources."""


@dataclass(frozen=True)
class Block:
    """Consecutive rows of a file from row `first` on. `ids` is each row's id, if it has several series.

    `columns` are the file's own names for the features, and an id is made of `id_columns` values.
    """

    first: int
    fields: Fields
    ids: NDArray[Any] | None
    columns: Sequence[str] = ()
    id_columns: int = 0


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
        self._caster = Caster(table, options)
        self._ids = Ids(table, self.roles, options)
        self.first = 0
        self._source = source
        self._options = options
        self._splits_columns = options.series_from == "columns"
        self._stack = stack
        self._progress = progress
        self._labeler: Labeler | None = None
        self.linker: SourceLinker | None = None
        self.time_parser = None
        if self.roles.time is not None:
            column = table.columns[self.roles.time]
            self.time_parser = TimeParser(
                column, options.time_format, table.decimal, self._all_times, options.years_from
            )

    @property
    def notes(self) -> list[str]:
        return self.table.notes + (self.time_parser.notes if self.time_parser else [])

    @property
    def warnings(self) -> set[str]:
        own = self.table.warnings | (self._labeler.warnings if self._labeler else set())
        times = self.time_parser.warnings if self.time_parser else set()
        return {about(self._source.name, doubt) for doubt in own} | times | self._caster.warnings

    @property
    def facts(self) -> dict[str, Any]:
        """What the store keeps of what the source states, beside its rows."""
        columns = self.table.columns
        facts = {
            "units": {columns[i].name: columns[i].unit for i in self.roles.numbers if columns[i].unit},
            "rate": self.table.rate,
            "ids": [columns[i].name for i in self.roles.series] + ["{column}"] * self._splits_columns,
            "renamed": sorted(self.table.renamed),
            "time_unit": self.time_parser and self.time_parser.seeming_unit,
            "skips_empty_rows": self.table.empty_row is not None,
        }
        return {name: value for name, value in facts.items() if value}

    def batches(self, with_numbers: bool = True) -> Iterator[Batch]:
        # Without numbers, one column still counts the rows, and shows the text parser which lines are data.
        counting = self.roles.features[:1] if self.table.is_text or not self.roles.cells else []
        numbers = self.roles.numbers if with_numbers else counting
        for batch in self.table.batches(numbers, [*self.roles.cells, *self._ids.suspects]):
            self._check_empty_rows()
            self._ids.watch(batch)
            if self._progress:
                self._progress.advance(self._source.size * min(batch.rows / self.table.rows, 1))
            yield batch
            self.first += batch.rows
        if not self.first:
            raise SourceError("it has no rows.")
        if self._labeler:
            try:
                self._labeler.check_end(self.first)
            except SourceError as error:
                advice = " If its empty rows count, pass --empty-rows keep." * self.table.has_empty_rows
                raise SourceError(f"{error}{advice}") from None

    def blocks(self, schema: Schema, encoder: LabelEncoder) -> Iterator[Block]:
        """The label sets that came from `relabel` are left to the caller."""
        self._match(schema)
        if self._options.in_place:
            self.linker = SourceLinker(self.table, self.roles.features, schema, self._options)
        names = [self.table.columns[i].name for i in self.roles.features]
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
                if not self.first:
                    self._ids.look_among(batch, fields[FEATURES], self.roles.features, times)
            if self._options.has_labels:
                with self.at([self.roles.label]):
                    labels = self.labels(batch, schema.time, times, ids)
                    fields[label_field(DEFAULT_LABELS)] = encoder.encode(labels)
            yield Block(self.first, fields, ids, names, len(self.roles.series))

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
        self._labeler = self._labeler or open_labeler(
            self._source, self._options, axis, self._stack, self.table
        )
        return self._labeler.take(self.first, batch.rows, times, ids)

    def times(self, batch: Batch, axis: TimeAxis | None) -> NDArray[Any] | None:
        if axis is None or self.time_parser is None or self.roles.time is None:
            return None
        with self.at([self.roles.time]):
            times = self.time_parser.on_axis(batch.cells(self.roles.time), axis)
            self.time_parser.check_unit(self._options.count_unit)
            if not self.roles.steps:
                return times
            if axis.kind != "datetime":
                raise SourceError(
                    "the starts of its series are plain numbers. Pass --time-format to make them dates."
                )
            steps, *stated = map(batch.cells, self.roles.steps)
            return stepped(
                times, steps, stated[0] if stated else self._options.freq or self.table.freq, axis.zone
            )

    def ids(self, batch: Batch) -> NDArray[Any] | None:
        if not self.roles.series:
            return None
        with self.at(self.roles.series):
            return self._ids.of(batch)

    def numbers(self, batch: Batch, columns: Sequence[int], dtype: str) -> NDArray[Any]:
        with self.at(columns):
            return self._caster.cast(batch, columns, dtype)

    def natural_dtype(self, columns: Sequence[int], first: Batch) -> str:
        """Return the dtype that these columns are stored in, unless --dtype names another."""
        if not columns:
            return "float32"
        if self.table.is_text:
            with self.at(columns):
                return "float64" if self._caster.needs_float64(first, columns) else "float32"
        kinds = {self.table.columns[i].dtype for i in columns}
        dtype = np.result_type(*kinds)
        if self._options.missing and dtype.kind != "f":
            dtype = np.result_type(dtype, np.float32)
        return "uint8" if dtype.kind == "b" else dtype.name

    @contextmanager
    def at(self, columns: Sequence[int | None]) -> Iterator[None]:
        """Turn the row and column of an error in the current batch into those in the file."""
        try:
            yield
        except CellError as error:
            column = columns[error.column]
            name = "" if column is None else f", column {self.table.columns[column].name!r}"
            hint = ""
            if self.table.is_text and not self.first + error.row:
                hint = " If that line only describes the columns, name the first line of data in --rows-from."
            raise SourceError(f"data row {self.first + error.row} (from 0){name}: {error}{hint}") from None

    def _check_empty_rows(self) -> None:
        """An empty row is a missing row to some programs, and no row to others."""
        row = self.table.empty_row
        if row is None:
            return
        remedy = (
            "Pass --empty-rows keep if they are missing values, or --empty-rows skip if they are no rows."
        )
        ranges = self._source.ranges
        by_ranges = ranges and ranges.by_rows and any(each.last >= row for each in ranges.ranges)
        if by_ranges or self._options.label_every:
            raise SourceError(
                f"it has empty rows, from data row {row} (from 0) on, and its labels go by the rows' numbers. {remedy}"
            )
        if self.roles.time is None:
            self.table.warnings.add(f"empty rows are skipped, so the rows from {row} on move up. {remedy}")

    def _match(self, schema: Schema) -> None:
        roles = self.roles
        flags = 0 if schema.mask_shape is None else int(np.prod(schema.mask_shape))
        if self._options.time is None and schema.time is None:
            roles.time = None
        # An index is a feature in a store that has it as one.
        lacking = set(schema.columns) - {self.table.columns[i].name for i in roles.features}
        for i in roles.indexes:
            column = self.table.columns[i]
            if column.name in lacking and column.dtype not in NOT_NUMBERS and not self.table.is_text:
                roles.features.append(i)
        if not self._splits_columns:
            name_as_stored(self.table, roles.features, schema.columns, roles)
            roles.features = in_order(self.table, roles.features, schema.columns, "feature", self._options)
        elif len(schema.columns) > 1:
            raise SourceError(
                f"--series-from columns gives series of one feature, and the store has {len(schema.columns)}. "
                "Use a new store."
            )
        name_as_stored(self.table, roles.targets, schema.targets, roles)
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
