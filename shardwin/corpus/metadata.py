"""What is known of each series as a whole, such as its id, its subject or its site."""

from collections.abc import Mapping, Sequence
from typing import Any

from shardwin.errors import ShardwinError, listing
from shardwin.store.read.snapshot import Snapshot
from shardwin.store.series import Metadata, metadata_of


def series_metadata(snapshot: Snapshot) -> Sequence[Metadata]:
    """Return the metadata of each series of the snapshot. A series lacks the columns in which it has no value."""
    if snapshot.metadata is None and snapshot.storage and snapshot.manifest:
        snapshot.metadata = metadata_of(snapshot.storage, snapshot.manifest, snapshot.indexes)
    return [{} for _ in snapshot.series_names] if snapshot.metadata is None else snapshot.metadata


def given_metadata(table: Any, series: int) -> list[Metadata]:
    """The `metadata` of `from_arrays`: a dict of columns, a data frame, or a dict for each series."""
    if hasattr(table, "keys"):
        columns = {name: _column(name, table[name], series) for name in table}
        table = [{name: values[i] for name, values in columns.items()} for i in range(series)]
    if (
        not isinstance(table, Sequence)
        or len(table) != series
        or not all(isinstance(r, Mapping) for r in table)
    ):
        raise ShardwinError(
            f"metadata must be a data frame, a dict of columns, or a dict for each of the {series:,} series."
        )
    return [_record(position, record) for position, record in enumerate(table)]


def _column(name: str, values: Any, series: int) -> list[Any]:
    if isinstance(values, str) or not hasattr(values, "__len__") or len(values) != series:
        raise ShardwinError(f"metadata[{name!r}] must list one value for each of the {series:,} series.")
    return list(values)


def _record(position: int, given: Mapping[Any, Any]) -> Metadata:
    record = {}
    for name, value in given.items():
        plain = value.item() if hasattr(value, "item") else value
        if plain is None or type(plain).__name__ == "NAType" or plain != plain:
            continue
        if not isinstance(plain, str | int | float):
            raise ShardwinError(
                f"The metadata of series {position} has {listing([value])} for {name!r}. Give text or a number."
            )
        record[str(name)] = plain
    return record
