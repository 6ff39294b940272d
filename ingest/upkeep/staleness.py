"""What each added column was worked out from, and taking its values away when that changes.

A part without a column's values is simply not filled in yet: a window that needs them is an error, and the same
`add_columns` works them out again.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

from shardwin.store.index import PartIndex
from shardwin.store.manifest import Manifest
from shardwin.store.schema import AddedColumn, column_field, label_field, moments_field
from shardwin.store.series import names_as_read

RECORDS = "columns"
"""The key of `Manifest.ingest` that has a record for each added column, by its name.

A record's "reads" are the fields of the added columns and the label sets that the function has read. The "ahead" of a
column of predictions says how many rows after its window's last row each one lies.
"""


def column_records(manifest: Manifest) -> dict[str, Mapping[str, Any]]:
    return dict(manifest.ingest.get(RECORDS, {}))


def inputs_of(manifest: Manifest, column: AddedColumn) -> set[str]:
    """Return the fields that a column's function reads. Earlier releases kept no record, so theirs may read any."""
    if record := column_records(manifest).get(column.name):
        return set(record["reads"])
    schema = manifest.schema
    earlier = {column_field(each.name) for each in schema.added[: column.sees]}
    return earlier | {label_field(labels.name) for labels in schema.label_sets}


def readers_of(manifest: Manifest, fields: Iterable[str]) -> list[str]:
    """Return the names of the added columns that depend on any of these fields, directly or through other columns."""
    changed = set(fields)
    names = []
    for column in manifest.schema.added:
        if inputs_of(manifest, column) & changed:
            names.append(column.name)
            changed.add(column_field(column.name))
    return names


def without_stale_columns(
    manifest: Manifest,
    parts: Iterable[PartIndex],
    *,
    series: Collection[str] = (),
    inputs: Iterable[str] = (),
) -> list[PartIndex]:
    """Return those of `parts` whose added columns a change has made stale, without these columns.

    `series` are the joined series whose rows have changed, and `inputs` the fields that have new values.
    """
    changed = set(series)
    readers = readers_of(manifest, inputs)
    found = []
    for part in parts:
        names = [column.name for column in part.columns]
        if changed.isdisjoint(names_as_read(part, joined=True) if changed and names else ()):
            names = [name for name in names if name in readers]
        if names:
            found.append(without_columns(part, names))
    return found


def without_columns(part: PartIndex, names: Collection[str]) -> PartIndex:
    fields = {field(name) for name in names for field in (column_field, moments_field)}
    return replace(
        part,
        arrays={field: record for field, record in part.arrays.items() if field not in fields},
        columns=tuple(column for column in part.columns if column.name not in names),
    )
