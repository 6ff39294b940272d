"""A part's zarr.json. It repeats what the index knows and the part's arrays do not show."""

from collections.abc import Mapping
from typing import Any

from shardwin.store.checksum import json_checksum
from shardwin.store.index import PartIndex
from shardwin.store.metadata import group_metadata
from shardwin.store.schema import label_field


def part_metadata(part: PartIndex) -> bytes:
    """`labels` tells other Zarr readers which array holds each label set."""
    shown = {
        "series": list(part.series_names),
        "series_rows": part.series_rows.tolist(),
        "labels": {name: part.arrays[label_field(name)].path.rpartition("/")[2] for name in part.labels},
    }
    record = {
        "order": list(part.order),
        "arrays": {field: array.as_json() for field, array in part.arrays.items()},
        "sources": list(part.sources),
    }
    return group_metadata(shown | {"shardwin": record | {"checksum": json_checksum(shown | record)}})


def part_record(document: Mapping[str, Any]) -> dict[str, Any] | None:
    """The attributes of a part's group as one flat record, or None if they are unsound.

    Those that the first release wrote have no checksum, `order`, `arrays` and `sources`.
    """
    try:
        attributes = document["attributes"]
        record = {name: attributes[name] for name in ("series", "series_rows", "labels")}
        if "shardwin" in attributes:
            record |= attributes["shardwin"]
            return record if record.pop("checksum") == json_checksum(record) else None
        return record if len(record["series"]) == len(record["series_rows"]) else None
    except (KeyError, TypeError, ValueError):
        return None
