"""Noting in a store where its sources lie now."""

from dataclasses import replace

from shardwin.ingest.plan.plan import IngestPlan
from shardwin.store.write.writer import StoreWriter


def record_moves(store: StoreWriter, plan: IngestPlan) -> None:
    """Commit the new paths of the sources that have moved, unless the store has them."""
    places = {name: {"path": str(each.path), "modified": each.modified} for name, each in plan.moved.items()}
    parts = []
    for part in store.parts.values() if places else ():
        records = [{**record, **places.get(record["name"], {})} for record in part.sources]
        if records != list(part.sources):
            parts.append(replace(part, sources=records))
    if parts:
        store.amend(parts, root=plan.root)


def reuses_a_path(store: StoreWriter, plan: IngestPlan) -> bool:
    """Whether a new source lies where the store still has one that has moved. No two may ever have one path."""
    records = (record for part in store.parts.values() for record in part.sources)
    left = {record["path"] for record in records if record["name"] in plan.moved}
    return any(source.path in left for source in plan.sources)
