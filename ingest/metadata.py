"""The table of --metadata: reading it, and finding the series that each of its rows is about."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardwin.errors import DamagedStoreError, ShardwinError, listing, printable
from shardwin.ingest.labels.classes import class_name
from shardwin.ingest.labels.ranges import spellings
from shardwin.ingest.options import Options
from shardwin.ingest.report import IngestReport
from shardwin.ingest.sources import open_table
from shardwin.ingest.sources.objects import table_of
from shardwin.ingest.sources.table import OTHER, Cells, SourceError, SourceTable, name_key, series_ids, tidy
from shardwin.ingest.sources.urls import locate
from shardwin.ingest.upkeep.common import sorted_parts
from shardwin.store.series import (
    BY_FILE,
    BY_NAME,
    Metadata,
    SeriesOrigin,
    SeriesTable,
    matched,
    origins_of,
    read_table,
)
from shardwin.store.write.writer import StoreWriter

_PADDED = re.compile(r"0\d")


@dataclass(frozen=True)
class GivenTable:
    """A table of metadata as the user gave it. `origin` names it in errors."""

    origin: str
    columns: Mapping[str, list[Any]]

    def error(self, problem: str) -> ShardwinError:
        return ShardwinError(printable(f"{self.origin}: {problem}"))


def read_given_table(given: Any, options: Options) -> GivenTable:
    """Read a table of metadata from a path, or from a table in memory."""
    origin = f"--metadata {given}" if isinstance(given, str) else "metadata"
    try:
        with ExitStack() as stack:
            if isinstance(given, str):
                table = stack.enter_context(
                    open_table(locate(given, options.storage_options), Options(header=1, footer=0))
                )
            else:
                table = table_of(given, Options())
            return GivenTable(origin, _columns_of(table))
    except SourceError as error:
        raise ShardwinError(printable(f"{origin}: {error}")) from None


def attach_table(
    store: StoreWriter, given: GivenTable | None, path: str | None, report: IngestReport
) -> list[str]:
    """Commit `given` as the store's table, if it is news. Returns warnings about series that have no row."""
    manifest = store.manifest
    assert manifest is not None
    if given is None and manifest.metadata is None:
        return []
    origins = list(origins_of(manifest, sorted_parts(store)))
    table = None
    if manifest.metadata:
        with suppress(DamagedStoreError) if given else ExitStack():
            table = read_table(store.storage, manifest.metadata)
    if given and (new := _keyed(given, origins, store)) != table:
        table = new
        if all(index is None for index in matched(table, origins)):
            keys = listing((",".join(key) for key in table.keys), 4)
            names = listing(dict.fromkeys(origin.name for origin in origins), 4)
            raise given.error(
                f"it is about {keys}, and none of them is in the store ({names}). Correct its keys."
            )
        state = {**manifest.ingest, **({"metadata": path} if path else {})}
        store.commit(manifest.schema, [], [], manifest.complete, state, table)
        report.version = manifest.version + 1
    assert table is not None
    indexes = zip(origins, matched(table, origins), strict=True)
    lacking = dict.fromkeys(origin.name for origin, index in indexes if index is None)
    advice = "Add their rows, and pass the table to --metadata again."
    return [f"The metadata has no row for {len(lacking):,} series: {listing(lacking, 4)}. {advice}"] * bool(
        lacking
    )


def _columns_of(table: SourceTable) -> dict[str, list[Any]]:
    if table.misfits:
        raise SourceError(table.misfits[0].reason)
    indexes = [i for i, each in enumerate(table.columns) if not each.name.startswith("__index_level_")]
    columns: dict[str, list[Any]] = {table.columns[i].name: [] for i in indexes}
    if len(columns) < len(indexes):
        raise SourceError(
            f"two of its columns have one name: {listing(table.columns[i].name for i in indexes)}."
        )
    if odd := [table.columns[i].name for i in indexes if table.columns[i].dtype == OTHER]:
        raise SourceError(f"its column {odd[0]!r} holds neither numbers nor text. Leave it out.")
    for batch in table.batches([], indexes):
        for index in indexes:
            columns[table.columns[index].name] += _listed(batch.cells(index))
    return columns


def _listed(cells: Cells) -> list[Any]:
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "Mm":
        return [None if np.isnat(each) else str(each) for each in cells]
    return list(cells.tolist())


def _keyed(given: GivenTable, origins: Sequence[SeriesOrigin], store: StoreWriter) -> SeriesTable:
    ids = dict.fromkeys(column for origin in origins for column in origin.ids)
    known = {name_key(column): column for column in (BY_NAME, BY_FILE, *ids)}
    by = {name: known[name_key(name)] for name in given.columns if name_key(name) in known}
    if not by:
        wanted = listing(dict.fromkeys(known.values()))
        raise given.error(
            f"it needs one of the columns {wanted} to name the series, and has {listing(given.columns)}."
        )
    keys = {column: series_ids(given.columns[name]) for name, column in by.items()}
    if BY_FILE in keys and BY_FILE not in ids:
        keys[BY_FILE] = _source_names(given, keys[BY_FILE], store)
    rows = list(zip(*keys.values(), strict=True))
    firsts: dict[tuple[str, ...], int] = {}
    for number, key in enumerate(rows):
        if "" in key:
            raise given.error(f"row {number} (from 0) has no {listing(keys)}. Fill it in.")
        if (first := firsts.setdefault(key, number)) != number:
            raise given.error(f"rows {first} and {number} (from 0) are both about {listing(key)}. Keep one.")
    values = {name: _typed(cells) for name, cells in given.columns.items() if name not in by}
    records: list[Metadata] = [
        {name: own[number] for name, own in values.items() if own[number] is not None}
        for number in range(len(rows))
    ]
    return SeriesTable(list(keys), list(map(list, rows)), records)


def _source_names(given: GivenTable, files: Sequence[str], store: StoreWriter) -> list[str]:
    """A file may be named by any end of its path. One that the store does not have yet stays as it is written."""
    sources: dict[str, list[str]] = defaultdict(list)
    for record in (record for part in store.parts.values() for record in part.sources):
        for spelling in spellings(record["path"], record["name"]):
            sources[spelling].append(record["name"])
    names = []
    for file in (file.replace("\\", "/").removeprefix("./") for file in files):
        found = sources.get(file, [file])
        if len(found) > 1 and file not in found:
            raise given.error(f"{file!r} could be any of {listing(found)}. Add its folder.")
        names.append(file if file in found else found[0])
    return names


def _typed(cells: Sequence[Any]) -> list[Any]:
    """Text becomes numbers where a whole column is, but codes such as "007" stay text. None is no value."""
    if not any(isinstance(cell, str) for cell in cells):
        return [cell if cell is not None and np.isfinite(cell) else None for cell in cells]
    texts = [tidy(cell or "") for cell in cells]
    numbers = list(map(class_name, texts))
    kinds = set(map(type, numbers)) - {type(None)}
    if not kinds or str in kinds or any(map(_PADDED.match, texts)):
        return [text or None for text in texts]
    return numbers
