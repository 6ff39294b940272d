"""Sources with the same contents under different names, whose rows are in the store twice."""

from collections.abc import Collection, Iterable

from shardwin.ingest.plan.records import Record, same_as_original
from shardwin.store.index import PartIndex

_SHOWN = 4


def twin_warnings(parts: Iterable[PartIndex], ingested: Collection[str]) -> list[str]:
    """About those among the paths that were just `ingested`."""
    records = [record for part in sorted(parts, key=lambda part: part.order) for record in part.sources]
    firsts: dict[tuple[int, int, int], Record] = {}
    pairs: list[str] = []
    for record in sorted(records, key=lambda record: record["path"] in ingested):
        first = firsts.setdefault((record["size"], record["digest"], record["meaning"]), record)
        suspect = first is not record and record["path"] in ingested and len(pairs) <= _SHOWN
        # Among many files of one size, some digests are equal by chance.
        if suspect and same_as_original(record["path"], first) is not False:
            pairs.append(f"{record['name']!r} and {first['name']!r}")
    if not pairs:
        return []
    shown = "; ".join(pairs[:_SHOWN]) + "; and more" * (len(pairs) > _SHOWN)
    return [
        f"Some sources have the same contents, so their rows are in the store twice: {shown}. "
        "To train on one of each, leave the other out with `corpus.select(series=...)`."
    ]
