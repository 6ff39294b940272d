"""Adding to a part that is already written: another label array, an added column, or checksum tables.

The part's other arrays stay as they are, for the versions that list them.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.errors import DamagedStoreError
from shardwin.io.storage import Storage
from shardwin.store.audit import scan_array, sound_table
from shardwin.store.checksum_table import TABLE_NAME, table_key
from shardwin.store.damage import Damage, DamagedFileError
from shardwin.store.index import LabelCounter, PartIndex, later_path
from shardwin.store.reindex import ColumnSums
from shardwin.store.schema import UNLABELED, Schema, column_field, label_field, moments_field
from shardwin.store.shards import part_array
from shardwin.store.write.shard_writer import ShardWriter

BLOCK_ROWS = 2**18


def with_labels(
    storage: Storage, schema: Schema, version: int, part: PartIndex, name: str, ids: Iterable[NDArray[Any]]
) -> PartIndex:
    """The part with `ids` as its label set `name`, to be committed as `version`."""
    field = label_field(name)
    path = later_path(part, "labels", version)
    counter = LabelCounter(schema.chunk_rows, schema.joined)
    rows = 0
    with ShardWriter(storage, path, schema, field) as writer:
        for some in ids:
            writer.append(some)
            counter.add(some)
            rows += len(some)
        if rows != part.rows:
            raise AssertionError(f"{rows} labels for a part of {part.rows} rows")
        record = writer.finish()
    return replace(
        part, arrays={**part.arrays, field: record}, labels={**part.labels, name: counter.finish()}
    )


def stored_blocks(
    storage: Storage, schema: Schema, part: PartIndex, field: str, start: int = 0, stop: int | None = None
) -> Iterator[NDArray[Any]]:
    array = part_array(storage, schema, field, part.arrays[field], part.rows)
    stop = part.rows if stop is None else stop
    for first in range(start, stop, BLOCK_ROWS):
        yield array.read(first, min(first + BLOCK_ROWS, stop))


def carry_labels(
    storage: Storage,
    schema: Schema,
    version: int,
    old: PartIndex,
    new: PartIndex,
    name: str,
    sources: Set[str],
) -> tuple[PartIndex, set[str]]:
    """Return `new` with the labels that `old` has for these `sources`, and the sources that have got them."""
    before = old.source_rows()
    after = new.source_rows()
    carried = {
        each for each in sources if before[each][1] - before[each][0] == after[each][1] - after[each][0]
    }

    def ids() -> Iterator[NDArray[Any]]:
        for source, (start, stop) in after.items():
            if source in carried:
                yield from stored_blocks(storage, schema, old, label_field(name), *before[source])
            else:
                for first in range(start, stop, BLOCK_ROWS):
                    yield np.full(min(BLOCK_ROWS, stop - first), UNLABELED, np.int32)

    try:
        return with_labels(storage, schema, version, new, name, ids()), carried
    except DamagedStoreError:
        return new, set()


def with_column(
    storage: Storage, schema: Schema, version: int, part: PartIndex, name: str, values: Iterable[NDArray[Any]]
) -> PartIndex:
    """The part with `values`, in the column's dtype, as its column `name`, to be committed as `version`."""
    sums = ColumnSums(schema, name)
    arrays = dict(part.arrays)
    with ShardWriter(storage, later_path(part, "column", version), schema, column_field(name)) as writer:
        for some in values:
            writer.append(some)
            sums.add(some)
        if sums.rows != part.rows:
            raise AssertionError(f"{sums.rows} values for a part of {part.rows} rows")
        arrays[column_field(name)] = writer.finish()
    with ShardWriter(storage, later_path(part, "moments", version), schema, moments_field(name)) as writer:
        writer.append(sums.by_block())
        arrays[moments_field(name)] = writer.finish()
    indexes = {column.name: column for column in part.columns} | {name: sums.finish()}
    columns = tuple(indexes[column.name] for column in schema.added if column.name in indexes)
    return replace(part, arrays=arrays, columns=columns)


def carry_columns(
    storage: Storage,
    schema: Schema,
    version: int,
    old: PartIndex,
    new: PartIndex,
    spans: Sequence[tuple[int, int]],
) -> PartIndex:
    """Return `new`, which has these `spans` of the rows of `old`, with the added columns of `old`."""
    for column in old.columns:
        field = column_field(column.name)
        values = (some for span in spans for some in stored_blocks(storage, schema, old, field, *span))
        new = with_column(storage, schema, version, new, column.name, values)
    return new


@dataclass
class AddedTables:
    """How many checksum tables a part was given, and the `problems` of the arrays that got none."""

    count: int = 0
    problems: list[Damage] = field(default_factory=list)


def add_tables(
    storage: Storage, schema: Schema, part: PartIndex, advance: Callable[[float], None]
) -> AddedTables:
    """A table that is sealed with the index's digest is right, whoever wrote it, and so is kept."""
    added = AddedTables()
    for name, record in part.arrays.items():
        if record.links:  # Only stores of format 2 have these, and `repair` mends their tables.
            continue
        array = part_array(storage, schema, name, record, part.rows)
        if sound_table(array):
            advance(record.bytes)
            continue
        try:
            table = scan_array(array.unchecked(), record, advance)
        except DamagedFileError as error:
            added.problems.append(error.damage)
            continue
        for leftover in storage.list(record.path):
            if leftover.startswith(f"{TABLE_NAME}."):  # The draft of a killed run.
                storage.delete(f"{record.path}/{leftover}")
        storage.replace(table_key(record.path), table)
        added.count += 1
    return added
