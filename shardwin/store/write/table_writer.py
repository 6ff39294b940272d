"""Giving the arrays of a written part their checksum tables. It is safe to do twice, and to interrupt."""

from collections.abc import Callable
from dataclasses import dataclass, field

from shardwin.storage.protocol import Storage
from shardwin.store.audit import scan_array, sound_table
from shardwin.store.checksum_table import TABLE_NAME, table_key
from shardwin.store.damage import Damage, DamagedFileError
from shardwin.store.index import PartIndex
from shardwin.store.schema import Schema
from shardwin.store.shards import part_array


@dataclass
class AddedTables:
    """`problems` are those of the arrays that got no table."""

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
