"""The ids that `ingest --series` gave a store's series. A series' name holds them: "file.csv#north,7"."""

import csv
import io
import re
from collections.abc import Iterator, Sequence

from shardwin.parts.snapshot import Metadata, Snapshot
from shardwin.store.index import PartIndex
from shardwin.store.manifest import read_manifest

Id = Metadata
"""The value of each id column, as text."""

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


def series_ids(snapshot: Snapshot) -> list[Id]:
    """One for each series of the store. It is empty for a series that has none."""
    if snapshot.storage is None or not any("#" in name for name in snapshot.series_names):
        return [{} for _ in snapshot.series_names]
    settings = read_manifest(snapshot.storage, snapshot.version).ingest.get("settings", {})
    # The sources of early stores do not name their one id column, but the store's settings do.
    usual = [str(settings["series"])] if isinstance(settings.get("series"), str | int) else []
    return [
        each for part in snapshot.summaries if isinstance(part, PartIndex) for each in _ids_in(part, usual)
    ]


def _ids_in(part: PartIndex, usual: Sequence[str]) -> Iterator[Id]:
    if not part.sources:
        yield from ({} for _ in part.series_names)
    first = 0
    for source in part.sources:
        columns = source.get("ids", usual)
        text = ""
        for name in part.series_names[first : first + source["series"]]:
            rest = name.removeprefix(source["name"])
            # Where time stepped back, a series goes on as "name@row".
            if not re.fullmatch(rf"{re.escape(text)}@\d+", rest):
                text = rest
            values = split_id(text[1:]) if len(columns) > 1 else [text[1:]]
            pairs = zip(columns, values, strict=True) if text else ()
            yield {column: value for column, value in pairs if column not in _WITHIN_A_FILE}
        first += source["series"]
