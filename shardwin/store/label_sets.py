"""What a store knows of the label sets that `relabel` made: how, and which rows they do not cover."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from shardwin.store.index import PartIndex, written_for
from shardwin.store.manifest import Manifest
from shardwin.store.schema import DEFAULT_LABELS, label_field

LABEL_WAYS = ("label", "labels_from", "label_ranges")

RECORDS = "label_sets"
"""The key of `Manifest.ingest` that has a record for each such set, by its name.

A record's "way" has the settings that gave the labels, and is None for a function. "stale" says what has happened to
the series since a function worked them out. "meanings" are those of the sources at the time, for the default set.
A store that `save` wrote has no sources, so there "lacks" lists the rows to be labelled, as series, start and stop.
"""

LACKS = "lacks"
"""The key of a source's record that lists the label sets in which its rows have yet to be labelled."""


def label_records(manifest: Manifest) -> dict[str, Mapping[str, Any]]:
    return dict(manifest.ingest.get(RECORDS, {}))


def with_lacking(part: PartIndex, name: str, sources: Collection[str]) -> PartIndex:
    """Return the part with a note that just these of its sources lack the label set `name`."""
    records = []
    for record in part.sources:
        lacks = {*record.get(LACKS, ())} - {name} | ({name} if record["name"] in sources else set())
        rest = {key: value for key, value in record.items() if key != LACKS}
        records.append(rest | {LACKS: sorted(lacks)} if lacks else rest)
    return replace(part, sources=records)


def lacking_sources(part: PartIndex, name: str) -> set[str]:
    return {record["name"] for record in part.sources if name in record.get(LACKS, ())}


def lacking_in_store(manifest: Manifest, parts: Sequence[PartIndex], name: str) -> list[set[str]]:
    """Return the names of each part's sources that came into the store after the label set was made."""
    found = [lacking_sources(part, name) for part in parts]
    settings = manifest.ingest.get("settings", {})
    is_from_ingest = name == DEFAULT_LABELS and any(map(settings.__contains__, LABEL_WAYS))
    if name in label_records(manifest) or is_from_ingest:
        return found

    # Earlier releases kept no note. A part shows it if it has no label, and `relabel` has been through others.
    def is_relabelled(part: PartIndex) -> bool:
        return written_for(part.arrays[label_field(name)].path.rpartition("/")[2]) > 0

    classes = len(next(each for each in manifest.schema.label_sets if each.name == name).classes)
    for sources, part in zip(found, parts, strict=True) if any(map(is_relabelled, parts)) else ():
        if not is_relabelled(part) and part.labels[name].totals(part.rows, classes)[-1] == part.rows:
            sources.update(record["name"] for record in part.sources)
    return found
