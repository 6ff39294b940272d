"""A store's table of metadata. Its rows are matched with the series when it is read, so appended ones find theirs."""

import json
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple

from shardwin.storage.protocol import MISSING, Storage, unreadable
from shardwin.store.checksum import json_checksum
from shardwin.store.damage import Damage, DamagedFileError
from shardwin.store.index import PartIndex
from shardwin.store.manifest import Manifest, TableRecord
from shardwin.store.series import Metadata, id_columns, ids_in, names_as_read

BY_NAME = "series"
BY_FILE = "file"


@dataclass(frozen=True)
class SeriesTable:
    """`rows[i]` is of the series that have the values `keys[i]` in `by`: BY_NAME, BY_FILE or id columns."""

    by: list[str]
    keys: list[list[str]]
    rows: list[Metadata]

    @property
    def checksum(self) -> int:
        return json_checksum(asdict(self))


class SeriesOrigin(NamedTuple):
    """Of a stored series. `name` is the one that readers see, and `file` the name of its source."""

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
    """The place of each one's row in the table. A file may be named without its suffix."""
    places = {tuple(key): place for place, key in enumerate(table.keys)}
    for name, file, ids in origins:
        spellings = ({BY_NAME: name, BY_FILE: each, **ids} for each in (file, posixpath.splitext(file)[0]))
        keys = (tuple(str(own.get(column, "")) for column in table.by) for own in spellings)
        yield next((places[key] for key in keys if key in places), None)


def metadata_of(storage: Storage, manifest: Manifest, parts: Sequence[PartIndex]) -> list[Metadata]:
    """For each series as readers see it: its ids and its row. A joined one has what all its pieces agree on."""
    table = read_table(storage, manifest.metadata) if manifest.metadata else SeriesTable([], [], [])
    origins = list(origins_of(manifest, parts))
    by_series: dict[str | int, Metadata] = {}
    for number, (origin, place) in enumerate(zip(origins, matched(table, origins), strict=True)):
        own = origin.ids | ({} if place is None else table.rows[place]) | origin.ids
        series = origin.name if manifest.schema.joined else number
        if (known := by_series.setdefault(series, own)) != own:
            by_series[series] = {column: value for column, value in known.items() if own.get(column) == value}
    return list(by_series.values())
