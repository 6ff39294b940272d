"""What a part that is written again takes over from the old one."""

from itertools import accumulate

from shardwin.ingest.plan.records import Record, same_rows
from shardwin.ingest.tasks import Progress
from shardwin.parts.snapshot import StoredPart
from shardwin.storage.protocol import Storage
from shardwin.store.index import PartIndex
from shardwin.store.schema import FEATURES, Schema
from shardwin.store.write.part_writer import PartWriter

_COPY_BYTES = 2**22


class OldPart:
    """The part that a task replaces."""

    def __init__(self, storage: Storage, schema: Schema, index: PartIndex) -> None:
        self._index = index
        self._schema = schema
        self._rows = StoredPart(storage, schema, index.arrays, index.rows)
        self._series = index.source_series()
        self._starts = [0, *accumulate(index.series_rows.tolist())]

    def copy(self, record: Record, writer: PartWriter, progress: Progress) -> None:
        """Give `writer` the series of one source as they are stored."""
        schema = self._schema
        step = schema.chunk_rows * max(_COPY_BYTES // schema.spec(FEATURES).chunk_bytes, 1)
        for series in self._series[record["name"]]:
            stop = self._starts[series + 1]
            writer.begin_series(self._index.series_names[series])
            for first in range(self._starts[series], stop, step):
                progress.advance(0)
                last = min(first + step, stop)
                writer.append({field: self._rows.read(field, first, last) for field in schema.fields})


def have_same_rows(old: PartIndex, new: PartIndex, fields: list[str]) -> bool:
    same_series = list(old.series_names) == list(new.series_names)
    same_lengths = old.series_rows.tolist() == new.series_rows.tolist()
    return same_series and same_lengths and all(old.arrays[f].digest == new.arrays[f].digest for f in fields)


def unchanged_sources(old: PartIndex, new: PartIndex, fields: list[str]) -> set[str]:
    """The names of those that gave the same rows both times. `fields` are the ones that are not labels."""
    everything = have_same_rows(old, new, fields)
    pairs = zip(old.sources, new.sources, strict=True)
    return {before["name"] for before, after in pairs if everything or same_rows(before, after)}
