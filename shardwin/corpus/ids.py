"""The ids that `ingest --series` gave a store's series."""

from dataclasses import replace

from shardwin.parts.snapshot import Metadata, Snapshot
from shardwin.store.series_table import metadata_of

Id = Metadata
"""The value of each id column, as text."""


def series_ids(snapshot: Snapshot) -> list[Id]:
    """One for each series of the store. It is empty for a series that has none."""
    if snapshot.storage is None:
        return [{} for _ in snapshot.series_names]
    manifest, parts = snapshot.stored_version()
    return metadata_of(snapshot.storage, replace(manifest, metadata=None), parts)
