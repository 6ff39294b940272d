"""Giving a written part an added column. Its other arrays stay as they are."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from shardwin.storage.protocol import Storage
from shardwin.store.column_sums import ColumnSums
from shardwin.store.index import PartIndex
from shardwin.store.later_arrays import later_path
from shardwin.store.schema import Schema, column_field, moments_field
from shardwin.store.write.label_writer import stored_blocks
from shardwin.store.write.shard_writer import ShardWriter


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
    """`new`, which has these `spans` of the rows of `old`, with the added columns of `old`."""
    for column in old.columns:
        field = column_field(column.name)
        values = (some for span in spans for some in stored_blocks(storage, schema, old, field, *span))
        new = with_column(storage, schema, version, new, column.name, values)
    return new
