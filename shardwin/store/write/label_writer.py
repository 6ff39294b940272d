"""Giving a written part another label array. The old one stays, for the versions that list it."""

from collections.abc import Iterable, Iterator, Set
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.errors import DamagedStoreError
from shardwin.storage.protocol import Storage
from shardwin.store.index import LabelCounter, PartIndex
from shardwin.store.later_arrays import later_path
from shardwin.store.schema import UNLABELED, Schema, label_field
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
) -> tuple[PartIndex, bool]:
    """`new` with the labels that `old` has for these `sources`, and whether those were all of its sources."""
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
        return with_labels(storage, schema, version, new, name, ids()), carried == set(after)
    except DamagedStoreError:
        return new, False
