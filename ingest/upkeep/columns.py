"""Adding features and targets to a store, from functions of its series. No stored column is written again."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from dataclasses import replace as replaced
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.errors import ShardwinError, ShardwinWarning, listing, printable
from shardwin.ingest.discover import PathLike
from shardwin.ingest.report import Messages, counted
from shardwin.ingest.sources.table import SourceError, changed_by_cast, first_true
from shardwin.ingest.tasks import Progress, open_runner, results_of
from shardwin.ingest.upkeep.common import (
    commit_by_commit,
    open_existing,
    require_complete,
    sorted_parts,
)
from shardwin.ingest.upkeep.functions import (
    SeriesFunction,
    SeriesJob,
    Spooled,
    StoredSeries,
    results_for,
    series_by_part,
    spool,
)
from shardwin.ingest.upkeep.upgrade import upgrade_first
from shardwin.io.storage import Storage
from shardwin.io.tasks import Runner
from shardwin.store.index import PartIndex
from shardwin.store.read.snapshot import Snapshot, snapshot_of
from shardwin.store.schema import FEATURES, TARGETS, AddedColumn, Schema, column_field
from shardwin.store.write.amend import with_column
from shardwin.store.write.writer import StoreWriter

PartValues = Callable[[], Iterable[NDArray[Any]]]
"""Gives a column's values for all rows of a stored part."""


def add_columns(
    store: PathLike,
    *,
    features: Mapping[str, SeriesFunction] | None = None,
    targets: Mapping[str, SeriesFunction] | None = None,
    replace: bool = False,
    threads: int | None = None,
    client: Any = None,
    storage_options: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> int:
    """Add features or targets to a store. No stored column is written again.

    Only rows that lack a column are given it. So the same call fills in appended rows, and finishes an interrupted
    one. A function always sees the columns that the store had when its own was first added.

    Args:
        store: The store's folder or URL.
        features: By the name of each new feature, a function that returns a number for each row of a series, or
            yields them in pieces. The series has `name`, `rows`, `columns`, `read(start, stop)` for (rows, features),
            `column(name)`, `targets()`, `time()` and `labels(name)`. Several threads call it.
        targets: The same for new targets.
        replace: Whether to work out all rows again, also those that have the columns.
        threads: Tasks at a time. By default one more than there are cores, up to 8.
        client: A `distributed.Client` to run the tasks on.
        storage_options: Settings for all URLs, such as {"region": "eu-west-1"}.
        quiet: Whether to print nothing.

    Returns:
        The number of rows that were given values.

    Examples:
        >>> add_columns("pumps.zarr", features={"sum": lambda series: series.read().sum(1)}, quiet=True)
        2
    """
    functions = _functions({FEATURES: features, TARGETS: targets})
    with open_existing(store, storage_options) as (writer, manifest), open_runner(threads, client) as runner:
        require_complete(manifest)
        manifest = upgrade_first(writer, runner, quiet)
        schema = _with_columns(manifest.schema, functions, sorted_parts(writer))
        own = [column for column in schema.added if (column.name, column.field) in functions]
        if replace:
            _warn_of_readers(schema, own)
        filled: dict[str, int] = {}
        # The columns of each earlier call are filled in first, since the later ones may read them.
        for _, group in groupby(own, lambda column: column.sees):
            stage = {column: functions[column.name, column.field] for column in group}
            filled |= _Filling(writer, runner, schema, stage, replace, quiet).run()
        version = writer.next_version - 1
    names = listing(column.name for column in own)
    rows = sum(filled.values())
    done = f"Filled in {names} for {counted(rows, 'row')}: version {version}."
    Messages([], quiet).say(
        done if rows else f"All rows have {names}. To work them out again, pass --replace."
    )
    return rows


def _warn_of_readers(schema: Schema, replacing: Sequence[AddedColumn]) -> None:
    first = schema.added.index(replacing[0])
    if later := [each.name for each in schema.added if each.sees > first and each not in replacing]:
        doubt = (
            f"The values of {listing(later, 4)} stay as they are. If their functions read "
            f"{listing((each.name for each in replacing), 4)}, work them out again with --replace too."
        )
        warnings.warn(printable(doubt), ShardwinWarning, stacklevel=3)


def _functions(given: Mapping[str, Any]) -> dict[tuple[str, str], SeriesFunction]:
    """Check the functions, and return them by name and field."""
    found = {}
    for field, functions in given.items():
        if functions is not None and not isinstance(functions, Mapping):
            raise ShardwinError(
                f"{field} is a dict from each new column's name to its function, not {functions!r}."
            )
        for name, function in (functions or {}).items():
            if not isinstance(name, str) or not name or not callable(function):
                raise ShardwinError(f"{field} needs names and functions, not {name!r} and {function!r}.")
            found[name, field] = function
    if not found:
        raise ShardwinError("Name a column to add, in --features or --targets.")
    return found


def _with_columns(schema: Schema, wanted: Iterable[tuple[str, str]], parts: Sequence[PartIndex]) -> Schema:
    added = {column.name: column for column in schema.added}
    for name, field in wanted:
        if name in (*schema.columns, *schema.targets):
            raise ShardwinError(
                f"The column {name!r} came from the sources, and cannot be replaced. Choose another name."
            )
        if added.setdefault(name, AddedColumn(name, field, len(schema.added))).field != field:
            raise ShardwinError(
                f"{name!r} is among the {added[name].field}, and cannot be among the {field} too."
            )
        values = slice(len(schema.columns)) if field == FEATURES else slice(len(schema.columns), None)
        # The count, the least and the greatest of each stored column.
        figures = (
            part.moments[[0, 3, 4], values]
            for part in parts
            if np.dtype(schema.spec(field).dtype).kind != "f"
        )
        if any((np.abs(some[1:, some[0] > 0]) >= 2**53).any() for some in figures):
            raise ShardwinError(
                f"Beside {name!r} the store's {field} would be read as float64, in which some lose digits. "
                f"Add it to the {TARGETS if field == FEATURES else FEATURES}."
            )
    return replaced(schema, added=tuple(added.values()))


@dataclass(frozen=True)
class _Filling:
    """The filling in of some columns whose functions see the same ones. `schema` has all columns that the call adds."""

    store: StoreWriter
    runner: Runner
    schema: Schema
    functions: Mapping[AddedColumn, SeriesFunction]
    replace: bool
    quiet: bool

    def run(self) -> dict[str, int]:
        """Fill in the columns, and return the number of rows of each part that was given values, by its path."""
        storage = self.store.storage
        manifest = self.store.manifest
        assert manifest is not None
        parts = sorted_parts(self.store)
        seen = replaced(self.schema, added=self.schema.added[: next(iter(self.functions)).sees])
        snapshot = snapshot_of(storage, replaced(manifest, schema=seen), parts)
        values = {column.name: self._values(column, snapshot) for column in self.functions}
        wanted = [part for part in parts if any(part.path in own for own in values.values())]
        is_new = any(column not in manifest.schema.added for column in self.functions)
        schema = self.schema if is_new else manifest.schema
        # Nothing would tell old values from new ones after a kill, so those are replaced all at once.
        for some in [wanted] if self.replace else commit_by_commit(wanted):
            version = self.store.next_version
            owns = [
                {name: own[part.path] for name, own in values.items() if part.path in own} for part in some
            ]
            tasks = [partial(_fill, storage, schema, version, *pair) for pair in zip(some, owns, strict=True)]
            sizes = [4 * part.rows * len(own) for part, own in zip(some, owns, strict=True)]
            files = [len(part.sources) for part in some]
            self.store.amend(
                results_of(self.runner, "columns", tasks, sizes, quiet=self.quiet, files=files), schema
            )
        return {part.path: part.rows for part in wanted}

    def _values(self, column: AddedColumn, snapshot: Snapshot) -> dict[str, PartValues]:
        """Return the values of a column by the path of each part that is to get it."""
        field = column_field(column.name)
        paths = {index.path for index in snapshot.indexes if self.replace or field not in index.arrays}
        job = partial(_of_series, self.functions[column], column.name, self.schema.spec(field).dtype)
        if self.schema.joined:
            spooled = spool(self.runner, snapshot, self.schema, field, paths, job, self.quiet)
            return {path: partial(_from_spool, pieces) for path, pieces in spooled.items()}
        pairs = zip(snapshot.indexes, series_by_part(snapshot), strict=True)
        return {index.path: partial(_of_each, job, series) for index, series in pairs if index.path in paths}


def _fill(
    storage: Storage,
    schema: Schema,
    version: int,
    part: PartIndex,
    columns: Mapping[str, PartValues],
    progress: Progress,
) -> PartIndex:
    """The task."""

    def watched(values: PartValues) -> Iterator[NDArray[Any]]:
        for some in values():
            progress.advance(4 * len(some))
            yield some

    for name, values in columns.items():
        part = with_column(storage, schema, version, part, name, watched(values))
    return part


def _of_each(job: SeriesJob, series: Sequence[StoredSeries]) -> Iterator[NDArray[Any]]:
    return (values for each in series for values in job(each)[0])


def _from_spool(pieces: Sequence[Spooled]) -> Iterator[NDArray[Any]]:
    return (values for piece in pieces for values in piece.blocks())


def _of_series(
    function: SeriesFunction, name: str, dtype: str, series: StoredSeries
) -> tuple[Iterator[NDArray[Any]], Mapping[int, Any]]:
    """A `SeriesJob`."""
    return _checked(function, name, dtype, series), {}


def _checked(function: SeriesFunction, name: str, dtype: str, series: StoredSeries) -> Iterator[NDArray[Any]]:
    """Fractions may be rounded, but no value overflows and no whole number changes."""
    done = 0
    try:
        for values in results_for(function, series, "numbers"):
            if values.dtype.kind not in "biuf":
                raise SourceError(
                    f"the function must return numbers, not {values.dtype}. For classes, use `relabel`."
                )
            with np.errstate(over="ignore", invalid="ignore"):
                stored = values.astype(dtype)
                lost = (
                    np.isinf(stored) & np.isfinite(values)
                    if values.dtype.kind == "f"
                    else changed_by_cast(values, stored)
                )
            if lost.any():
                row = first_true(lost)
                remedy = "Scale it, or return floats to have it rounded."
                raise SourceError(
                    f"row {done + row} (from 0): {values[row]} does not fit the store's {dtype}. {remedy}"
                )
            done += len(values)
            yield stored
    except SourceError as error:
        raise ShardwinError(printable(f"The column {name!r} of {series.name}: {error}")) from None
