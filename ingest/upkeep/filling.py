"""Writing the values of added columns into the parts of a store, and committing them."""

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from numpy.typing import NDArray

from shardwin.ingest.tasks import Progress, results_of
from shardwin.ingest.upkeep.common import commit_by_commit, sorted_parts
from shardwin.ingest.upkeep.from_corpus import CorpusColumn
from shardwin.ingest.upkeep.functions import (
    SeriesFunction,
    SeriesJob,
    StoredSeries,
    checked_values,
    series_by_part,
)
from shardwin.ingest.upkeep.spool import Spooled, StoredValues, spool
from shardwin.ingest.upkeep.staleness import RECORDS, column_records, without_stale_columns
from shardwin.io.storage import Storage
from shardwin.io.tasks import Runner
from shardwin.store.index import PartIndex
from shardwin.store.read.snapshot import Snapshot, snapshot_of
from shardwin.store.schema import AddedColumn, Schema, column_field
from shardwin.store.write.amend import with_column
from shardwin.store.write.writer import StoreWriter


@dataclass(frozen=True)
class _PartValues:
    """The values of a column for all rows of a stored part. A `job` works out those of whole series."""

    pieces: Sequence[StoredSeries] | Sequence[Spooled]
    job: SeriesJob

    def blocks(self) -> Iterator[NDArray[Any]]:
        for piece in self.pieces:
            yield from piece.blocks() if isinstance(piece, Spooled) else self.job(piece)[0]

    def inputs(self) -> set[str]:
        """Return the fields that the function has read, once all blocks have been taken."""
        return set().union(*(piece.inputs for piece in self.pieces))


@dataclass(frozen=True)
class Filling:
    """The filling in of some columns whose functions see the same ones.

    `schema` has all columns that the call adds. Those named in `replacing` get new values in every row.
    """

    store: StoreWriter
    runner: Runner
    schema: Schema
    functions: Mapping[AddedColumn, SeriesFunction]
    replacing: Set[str]
    quiet: bool

    def run(self) -> dict[str, int]:
        """Fill in the columns, and return the number of rows of each part that was given values, by its path."""
        parts = sorted_parts(self.store)
        values = {column.name: self._values(column, parts) for column in self.functions}
        wanted = [part for part in parts if any(part.path in own for own in values.values())]
        # After a kill nothing would tell old values from new ones, so wherever some may be replaced, all are at once.
        at_once = self.schema.joined or not self.replacing.isdisjoint(values)
        for some in [wanted] if at_once and wanted else commit_by_commit(wanted):
            self._commit(some, values)
        return {part.path: part.rows for part in wanted}

    def _values(self, column: AddedColumn, parts: Sequence[PartIndex]) -> dict[str, _PartValues]:
        """Return the values of a column by the path of each part that is to get it."""
        field = column_field(column.name)
        paths = {part.path for part in parts if column.name in self.replacing or field not in part.arrays}
        job = partial(_of_series, self.functions[column], column.name, self.schema.spec(field).dtype)
        seen = self._snapshot(parts, column.sees)
        if not self.schema.joined:
            pairs = zip(seen.indexes, series_by_part(seen), strict=True)
            return {index.path: _PartValues(series, job) for index, series in pairs if index.path in paths}
        stored: dict[str, StoredValues] = {
            series.name: partial(replace(series, _unfilled=frozenset()).column, column.name)
            for some in series_by_part(self._snapshot(parts, len(self.schema.added)))
            for series in some
        }
        spooled = spool(self.runner, seen, self.schema, field, paths, job, self.quiet, stored)
        return {path: _PartValues(pieces, job) for path, pieces in spooled.items()}

    def _snapshot(self, parts: Sequence[PartIndex], added: int) -> Snapshot:
        """Return the store with only its first `added` added columns."""
        assert self.store.manifest is not None
        schema = replace(self.schema, added=self.schema.added[:added])
        return snapshot_of(self.store.storage, replace(self.store.manifest, schema=schema), parts)

    def _commit(self, parts: Sequence[PartIndex], values: Mapping[str, Mapping[str, _PartValues]]) -> None:
        store = self.store
        manifest = store.manifest
        assert manifest is not None
        is_new = any(column not in manifest.schema.added for column in self.functions)
        schema = self.schema if is_new else manifest.schema
        owns = [{name: own[part.path] for name, own in values.items() if part.path in own} for part in parts]
        fill = partial(_fill, store.storage, schema, store.next_version)
        tasks = [partial(fill, part, own) for part, own in zip(parts, owns, strict=True)]
        sizes = [4 * part.rows * len(own) for part, own in zip(parts, owns, strict=True)]
        files = [len(part.sources) for part in parts]
        results = results_of(self.runner, "columns", tasks, sizes, quiet=self.quiet, files=files)
        filled = {part.path: part for part, _ in results}
        replaced = [column_field(name) for name in values if name in self.replacing]
        filled |= {
            part.path: part for part in without_stale_columns(manifest, filled.values(), inputs=replaced)
        }
        records = column_records(manifest)
        for column, function in self.functions.items():
            reads = {field for _, inputs in results for field in inputs.get(column.name, ())}
            reads -= set(
                map(column_field, (*schema.columns, *schema.targets))
            )  # The sources' own never change.
            if column.name in records and column.name not in self.replacing:
                reads |= set(records[column.name]["reads"])
            ahead = {"ahead": function.ahead} if isinstance(function, CorpusColumn) else {}
            if values[column.name]:
                records[column.name] = {"reads": sorted(reads), **ahead}
        store.amend(list(filled.values()), schema, **{RECORDS: records})


def _fill(
    storage: Storage,
    schema: Schema,
    version: int,
    part: PartIndex,
    columns: Mapping[str, _PartValues],
    progress: Progress,
) -> tuple[PartIndex, dict[str, set[str]]]:
    """The task. Return the part with these columns, and the fields that each one's function has read."""

    def watched(values: _PartValues) -> Iterator[NDArray[Any]]:
        for some in values.blocks():
            progress.advance(4 * len(some))
            yield some

    for name, values in columns.items():
        part = with_column(storage, schema, version, part, name, watched(values))
    return part, {name: values.inputs() for name, values in columns.items()}


def _of_series(
    function: SeriesFunction, name: str, dtype: str, series: StoredSeries
) -> tuple[Iterator[NDArray[Any]], Mapping[int, Any]]:
    """A `SeriesJob`."""
    return checked_values(function, name, dtype, series), {}
