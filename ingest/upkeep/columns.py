"""Adding features and targets to a store, from functions of its series or from predictions."""

import warnings
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace as replaced
from itertools import groupby
from typing import Any

import numpy as np

from shardwin.corpus.corpus import Corpus
from shardwin.errors import ShardwinError, ShardwinWarning, listing, printable
from shardwin.ingest.discover import PathLike
from shardwin.ingest.report import Messages, counted
from shardwin.ingest.tasks import open_runner
from shardwin.ingest.upkeep.common import (
    open_existing,
    require_complete,
    sorted_parts,
)
from shardwin.ingest.upkeep.filling import Filling
from shardwin.ingest.upkeep.from_corpus import CorpusColumn
from shardwin.ingest.upkeep.functions import SeriesFunction
from shardwin.ingest.upkeep.staleness import readers_of
from shardwin.ingest.upkeep.upgrade import upgrade_first
from shardwin.store.index import PartIndex
from shardwin.store.manifest import Manifest
from shardwin.store.read.snapshot import snapshot_of
from shardwin.store.schema import FEATURES, TARGETS, AddedColumn, Schema, column_field


def add_columns(
    store: PathLike,
    *,
    features: Mapping[str, SeriesFunction | Corpus] | None = None,
    targets: Mapping[str, SeriesFunction | Corpus] | None = None,
    replace: bool = False,
    threads: int | None = None,
    client: Any = None,
    storage_options: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> int:
    """Add features or targets to a store. No stored column is written again.

    A function is run for the series in which some rows lack its column. So the same call fills in appended rows, brings
    the earlier rows of a joined series up to date, and finishes an interrupted call. A function always sees the
    columns that the store had when its own was first added.

    Args:
        store: The store's folder or URL.
        features: By the name of each new feature, a function that returns a number for each row of a series, or
            yields them in pieces. The series has `name`, `rows`, `columns`, `read(start, stop)` for (rows, features),
            `column(name)`, `targets()`, `time()` and `labels(name)`. Several threads call it. In place of a function,
            a corpus of one column that `Predictions` wrote. It replaces the column, with NaN where it has no row.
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
    given = _functions({FEATURES: features, TARGETS: targets})
    with open_existing(store, storage_options) as (writer, manifest), open_runner(threads, client) as runner:
        require_complete(manifest)
        manifest = upgrade_first(writer, runner, quiet)
        parts = sorted_parts(writer)
        schema = _with_columns(manifest.schema, given, parts)
        own = [column for column in schema.added if (column.name, column.field) in given]
        functions: dict[AddedColumn, SeriesFunction] = {}
        for column in own:
            function = given[column.name, column.field]
            if isinstance(function, Corpus):
                function = CorpusColumn(
                    column.name, function._view, snapshot_of(writer.storage, manifest, parts)
                )
            functions[column] = function
        replacing = {each.name for each in own if replace or isinstance(functions[each], CorpusColumn)}
        filled: dict[str, int] = {}
        # The columns of each earlier call are filled in first, since the later ones may read them.
        for _, group in groupby(own, lambda column: column.sees):
            stage = {column: functions[column] for column in group}
            filled |= Filling(writer, runner, schema, stage, replacing, quiet).run()
        version = writer.next_version - 1
    _warn_of_readers(manifest, replacing, {column.name for column in own})
    names = listing(column.name for column in own)
    rows = sum(filled.values())
    done = f"Filled in {names} for {counted(rows, 'row')}: version {version}."
    Messages([], quiet).say(
        done if rows else f"All rows have {names}. To work them out again, pass --replace."
    )
    return rows


def _warn_of_readers(manifest: Manifest, replacing: Set[str], filled: Set[str]) -> None:
    if lost := [name for name in readers_of(manifest, map(column_field, replacing)) if name not in filled]:
        notice = (
            f"The values of {listing(lost, 4)} were worked out from {listing(sorted(replacing), 4)}, and are gone. "
            "Run the `shardwin add-columns` that added them again."
        )
        warnings.warn(printable(notice), ShardwinWarning, stacklevel=3)


def _functions(given: Mapping[str, Any]) -> dict[tuple[str, str], SeriesFunction | Corpus]:
    """Check the functions, and return them by name and field."""
    found = {}
    for field, functions in given.items():
        if functions is not None and not isinstance(functions, Mapping):
            raise ShardwinError(
                f"{field} is a dict from each new column's name to its function, not {functions!r}."
            )
        for name, function in (functions or {}).items():
            if (
                not isinstance(name, str)
                or not name
                or not (callable(function) or isinstance(function, Corpus))
            ):
                raise ShardwinError(
                    f"{field} needs names and functions or corpora, not {name!r} and {function!r}."
                )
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
