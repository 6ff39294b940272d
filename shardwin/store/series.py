"""What the name of a stored series says: "file.csv#north,7" has the file's rows with the id north, 7.

In a store with joined series, each stored series is a *piece* of the series that its id names.
"""

import csv
import io
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardwin.store.index import PartIndex
from shardwin.store.schema import Schema

Metadata = dict[str, str | int | float]
"""Of one series: its value in each column."""

ALL = "all"
"""The name of the joined series of files without ids."""

# These only number the series of one file.
_WITHIN_A_FILE = ("{item}", "{list}")


def joined_id(values: Sequence[str]) -> str:
    """A single value as it is, and several as a line of CSV."""
    if len(values) == 1:
        return values[0]
    line = io.StringIO()
    csv.writer(line).writerow(values)
    return line.getvalue().removesuffix("\r\n")


def split_id(text: str) -> list[str]:
    """The values of an id of several."""
    return next(csv.reader([text]))


def ids_in(part: PartIndex) -> Iterator[tuple[Mapping[str, Any], str]]:
    """For each of its series: the record of its source, and its id. Either is empty where there is none."""
    if not part.sources:
        yield from (({}, "") for _ in part.series_names)
    names = list(part.series_names)
    for source, places in zip(part.sources, part.source_series().values(), strict=True):
        text = ""
        for name in names[places.start : places.stop]:
            rest = name.removeprefix(source["name"])
            # Where time stepped back, a series goes on as "name@row".
            begun, _, row = rest.rpartition("@")
            goes_on = row.isdecimal() and (
                begun == text or source["name"] + begun in source.get("removed", ())
            )
            text = begun if goes_on else rest
            yield source, text[1:]


def names_as_read(part: PartIndex, joined: bool) -> Sequence[str]:
    """For each of its series, the name of the series that readers find those rows in."""
    return [text or ALL for _, text in ids_in(part)] if joined else part.series_names


def rows_by_series(schema: Schema, parts: Sequence[PartIndex]) -> dict[str, int]:
    """As readers see them, in their order."""
    rows = Counter[str]()
    for part in parts:
        for name, count in zip(names_as_read(part, schema.joined), part.series_rows.tolist(), strict=True):
            rows[name] += count
    return dict(rows)


def id_columns(source: Mapping[str, Any], text: str, settings: Mapping[str, Any]) -> Metadata:
    """The value of each id column, as text."""
    # The sources of early stores do not name their one id column, but the store's settings do.
    usual = [str(settings["series"])] if isinstance(settings.get("series"), str | int) else []
    columns = source.get("ids", usual)
    if not text or not columns:
        return {}
    values = split_id(text) if len(columns) > 1 else [text]
    return {
        column: value for column, value in zip(columns, values, strict=True) if column not in _WITHIN_A_FILE
    }
