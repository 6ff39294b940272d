"""The names of stored series, and a store's table of metadata about them.

The series "file.csv#north,7" has the rows of file.csv whose id columns hold north and 7. The table's rows are matched
with the series when it is read, so a series that is appended later finds its row too.
"""

import csv
import io
import json
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from shardwin.io.storage import MISSING, Storage, unreadable
from shardwin.store.checksum import crc32c, json_checksum
from shardwin.store.damage import Damage, DamagedFileError
from shardwin.store.index import PartIndex
from shardwin.store.manifest import Manifest, TableRecord
from shardwin.store.schema import Schema

Metadata = dict[str, str | int | float]
"""One series' value in each column of metadata."""

ALL = "all"
"""The name of the joined series of files without ids."""

# These only number the series of one file.
_WITHIN_A_FILE = ("{item}", "{list}")

BY_NAME = "series"
BY_FILE = "file"


# What the name of a stored series says: "file.csv#north,7" has the file's rows with the id north, 7.
#
# In a store with joined series, each stored series is a *piece* of the series that its id names.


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


def id_key(value: str) -> str:
    """Return what is equal for "North Mill" and "north_mill", and for "007" and "7", but not for "1_12" and "11_2"."""
    folded = unicodedata.normalize("NFKC", value).casefold()
    return re.sub(r"[-_\s]+", "", re.sub(r"[0-9]+", lambda digits: f"({digits[0].lstrip('0')})", folded))


def natural_rank(name: str) -> tuple[int, ...]:
    """Return whole numbers that sort as people sort names: "2.csv" before "10.csv"."""
    rank: list[int] = []
    for digits, other in re.findall(r"([0-9]+)|(.)", name.casefold(), re.DOTALL):
        rank += (ord("0"), int(digits)) if digits else (1 if other == "/" else ord(other),)
    return (*rank, 0, crc32c(name.encode(errors="surrogateescape")))


def ids_in(part: PartIndex) -> Iterator[tuple[Mapping[str, Any], str]]:
    """Yield the record of the source and the id of each of a part's series. Either is empty where there is none."""
    if not part.sources:
        yield from (({}, "") for _ in part.series_names)
    names = list(part.series_names)
    for source, positions in zip(part.sources, part.source_series().values(), strict=True):
        text = ""
        for name in names[positions.start : positions.stop]:
            rest = name.removeprefix(source["name"])
            # Where time stepped back, a series goes on as "name@row".
            begun, _, row = rest.rpartition("@")
            goes_on = row.isdecimal() and (
                begun == text or source["name"] + begun in source.get("removed", ())
            )
            text = begun if goes_on else rest
            yield source, text[1:]


def names_as_read(part: PartIndex, joined: bool) -> Sequence[str]:
    """Return, for each of a part's series, the name of the series in which readers find its rows."""
    return [text or ALL for _, text in ids_in(part)] if joined else part.series_names


def rows_by_series(schema: Schema, parts: Sequence[PartIndex]) -> dict[str, int]:
    """Return the number of rows of each series as readers see it, in corpus order."""
    rows = Counter[str]()
    for part in parts:
        for name, count in zip(names_as_read(part, schema.joined), part.series_rows.tolist(), strict=True):
            rows[name] += count
    return dict(rows)


def _id_names_of(source: Mapping[str, Any], settings: Mapping[str, Any]) -> Sequence[str]:
    """The sources of early stores do not name their one id column, but the store's settings do."""
    usual = [str(settings["series"])] if isinstance(settings.get("series"), str | int) else []
    names: Sequence[str] = source.get("ids", usual)
    return names


def id_names(manifest: Manifest, parts: Sequence[PartIndex]) -> list[str]:
    """Return the names of the columns that hold ids in any source."""
    settings = manifest.ingest.get("settings", {})
    names = (name for part in parts for source in part.sources for name in _id_names_of(source, settings))
    return [name for name in dict.fromkeys(names) if name not in _WITHIN_A_FILE]


def id_columns(source: Mapping[str, Any], text: str, settings: Mapping[str, Any]) -> Metadata:
    """Return the value of each id column, as text."""
    columns = _id_names_of(source, settings)
    if not text or not columns:
        return {}
    values = split_id(text) if len(columns) > 1 else [text]
    return {
        column: value for column, value in zip(columns, values, strict=True) if column not in _WITHIN_A_FILE
    }


@dataclass(frozen=True)
class SeriesTable:
    """A table of metadata.

    `rows[i]` describes the series that have the values `keys[i]` in `by`, which is BY_NAME, BY_FILE or id columns.
    """

    by: list[str]
    keys: list[list[str]]
    rows: list[Metadata]

    @property
    def checksum(self) -> int:
        return json_checksum(asdict(self))


class SeriesOrigin(NamedTuple):
    """Where a stored series comes from. `name` is the one that readers see, and `file` is the name of its source."""

    name: str
    file: str
    ids: Metadata


def read_table(storage: Storage, record: TableRecord) -> SeriesTable:
    try:
        table = SeriesTable(**json.loads(storage.read(record.key))["attributes"])
        if table.checksum == record.checksum:
            return table
    except (*MISSING, ValueError, KeyError, TypeError):
        pass
    except OSError as error:
        raise unreadable(storage, record.key, error) from error
    advice = "Run its ingest again with --metadata TABLE."
    raise DamagedFileError.of(storage, Damage(record.key, "is missing or altered"), advice)


def origins_of(manifest: Manifest, parts: Sequence[PartIndex]) -> Iterator[SeriesOrigin]:
    settings = manifest.ingest.get("settings", {})
    for part in parts:
        for name, (source, text) in zip(
            names_as_read(part, manifest.schema.joined), ids_in(part), strict=True
        ):
            yield SeriesOrigin(name, source.get("name", ""), id_columns(source, text, settings))


def matched(table: SeriesTable, origins: Sequence[SeriesOrigin]) -> Iterator[int | None]:
    """Return the index of each series' row in the table. A file may be named without its suffix."""
    positions = {tuple(key): position for position, key in enumerate(table.keys)}
    for name, file, ids in origins:
        spellings = ({BY_NAME: name, BY_FILE: each, **ids} for each in (file, posixpath.splitext(file)[0]))
        keys = (tuple(str(own.get(column, "")) for column in table.by) for own in spellings)
        yield next((positions[key] for key in keys if key in positions), None)


def metadata_of(storage: Storage, manifest: Manifest, parts: Sequence[PartIndex]) -> list[Metadata]:
    """Return the ids and the table's row of each series as readers see it.

    A joined series has the values on which all its pieces agree.
    """
    table = read_table(storage, manifest.metadata) if manifest.metadata else SeriesTable([], [], [])
    origins = list(origins_of(manifest, parts))
    by_series: dict[str | int, Metadata] = {}
    for number, (origin, position) in enumerate(zip(origins, matched(table, origins), strict=True)):
        own = origin.ids | ({} if position is None else table.rows[position]) | origin.ids
        series = origin.name if manifest.schema.joined else number
        if (known := by_series.setdefault(series, own)) != own:
            by_series[series] = {column: value for column, value in known.items() if own.get(column) == value}
    return list(by_series.values())
