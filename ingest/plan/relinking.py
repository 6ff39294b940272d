"""Finding the sources again that a store reads in place, after they have moved."""

from collections.abc import Iterable
from dataclasses import replace

from shardwin.ingest.discover.files import SourceFile
from shardwin.ingest.plan.catalog import Catalog
from shardwin.storage.protocol import Storage
from shardwin.store.index import PartIndex
from shardwin.store.write.writer import StoreWriter


def source_places(storage: Storage, part: PartIndex) -> list[str]:
    """Where the store expects each of the part's sources."""
    return [link.place(storage) for link in part.links] or [record["path"] for record in part.sources]


def find_again(store: StoreWriter, catalog: Catalog, sources: Iterable[SourceFile], root: str) -> int:
    """Commit the new places of those that are unchanged, and return their number.

    Samples are enough to tell, since every read is checked.
    """
    by_name = {source.name: source for source in sources}
    parts = []
    found = 0
    for part in catalog.parts:
        links = list(part.links)
        records = list(part.sources)
        for place, link in enumerate(part.links):
            record = records[place]
            source = by_name.get(record["name"])
            if source is None:
                continue
            is_copy = source.path != record["path"] and source.modified != record["modified"]
            if (is_copy or source.path != link.place(store.storage)) and catalog.looks_like(source, record):
                links[place] = link.placed(source.path, store.storage)
                records[place] = {**record, "path": str(source.path), "modified": source.modified}
                found += links[place] != link
        if tuple(links) != part.links:
            parts.append(replace(part.with_links(links), sources=records))
    if not parts or store.read_only:
        return 0
    store.amend(parts, root=root)
    return found
