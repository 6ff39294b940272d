"""What a part that is written again takes over from the old one."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate

from shardwin.errors import DamagedStoreError, listing
from shardwin.ingest.plan.records import Record, same_rows
from shardwin.ingest.tasks import Progress
from shardwin.ingest.upkeep.staleness import without_stale_columns
from shardwin.io.storage import Storage
from shardwin.store.index import PartIndex
from shardwin.store.label_sets import lacking_in_store, with_lacking
from shardwin.store.linked_array import LinkedArray
from shardwin.store.links import joined_spans
from shardwin.store.read.parts import StoredPart
from shardwin.store.schema import FEATURES, Schema, label_field
from shardwin.store.write.amend import carry_columns, carry_labels
from shardwin.store.write.part_writer import PartWriter
from shardwin.store.write.writer import StoreWriter

_COPY_BYTES = 2**22


class OldPart:
    """The part that a task replaces. `series_of` has the indexes of each source's series."""

    def __init__(self, storage: Storage, schema: Schema, index: PartIndex) -> None:
        self._index = index
        self._names = list(index.series_names)
        self._schema = schema
        self._rows = StoredPart(storage, schema, index.arrays, index.rows)
        self._starts = [0, *accumulate(index.series_rows.tolist())]
        self.series_of = index.source_series()

    def spans(self, series: Sequence[int]) -> list[tuple[int, int]]:
        return [(self._starts[position], self._starts[position + 1]) for position in series]

    def copy(self, series: Sequence[int], writer: PartWriter, progress: Progress) -> None:
        """Give `writer` some series of one source as they are stored."""
        schema = self._schema
        row_bytes = schema.spec(FEATURES).row_bytes
        step = schema.chunk_rows * max(_COPY_BYTES // schema.spec(FEATURES).chunk_bytes, 1)
        for position, (start, stop) in zip(series, self.spans(series), strict=True):
            writer.begin_series(self._names[position])
            for first in range(start, stop, step):
                last = min(first + step, stop)
                progress.advance((last - first) * row_bytes)
                writer.append({field: self._rows.read(field, first, last) for field in schema.fields})
        if writer.in_place:
            self._link(series, writer)

    def _link(self, series: Sequence[int], writer: PartWriter) -> None:
        array = self._rows.array(FEATURES)
        assert isinstance(array, LinkedArray)
        stretches = [stretch for span in self.spans(series) for stretch in array.stretches(*span)]
        file = stretches[0][0]
        link = replace(file.link, spans=joined_spans((start, stop) for _, start, stop, _ in stretches))
        writer.link(link.placed(file.url, array.storage), array.entries(file))


def rewritten(
    storage: Storage,
    schema: Schema,
    version: int,
    old: PartIndex,
    dropped: Collection[int],
    in_place: bool,
    progress: Progress,
) -> PartIndex:
    """A task: a new part with all that `old` has but its `dropped` series, to be committed as `version`."""
    part = OldPart(storage, schema, old)
    groups = list(part.series_of.values()) or [range(len(old.series_names))]
    kept = [[position for position in group if position not in dropped] for group in groups]
    records = [
        _without(record, [old.series_names[position] for position in group if position in dropped])
        for record, group, own in zip(old.sources, groups, kept, strict=False)
        if own
    ]
    with PartWriter(storage, schema, in_place=in_place) as writer:
        for series in filter(None, kept):
            part.copy(series, writer, progress)
        new = writer.finish(old.order, records)
    return carry_columns(
        storage, schema, version, old, new, [span for own in kept for span in part.spans(own)]
    )


def _without(record: Record, names: Sequence[str]) -> Record:
    """Return the record with the series that are gone, so that they stay out when the source is read again."""
    if not names:
        return record
    removed = [*record.get("removed", ()), *names]
    return {**record, "series": record["series"] - len(names), "reordered": True, "removed": removed}


def have_same_rows(old: PartIndex, new: PartIndex, fields: list[str]) -> bool:
    same_series = list(old.series_names) == list(new.series_names)
    same_lengths = old.series_rows.tolist() == new.series_rows.tolist()
    return same_series and same_lengths and all(old.arrays[f].digest == new.arrays[f].digest for f in fields)


def fields_but_labels(schema: Schema) -> list[str]:
    return [field for field in schema.fields if not field.startswith(label_field(""))]


def carried(
    store: StoreWriter,
    schema: Schema,
    old: PartIndex,
    new: PartIndex,
    label_sets: Sequence[str],
    doubts: set[str],
) -> PartIndex:
    """Return `new` with what `relabel` gave its unchanged sources, and with the added columns if all are unchanged."""
    is_same = have_same_rows(old, new, fields_but_labels(schema))
    pairs = zip(old.sources, new.sources, strict=True)
    unchanged = {before["name"] for before, after in pairs if is_same or same_rows(before, after)}
    links = zip(old.sources, old.links, new.links, strict=False)
    unchanged -= {record["name"] for record, before, after in links if before.checksum != after.checksum}
    assert store.manifest is not None
    parts = [old, *store.parts.values()]
    for name in label_sets:
        new, labelled = carry_labels(store.storage, schema, store.next_version, old, new, name, unchanged)
        lost = set(new.source_series()) - labelled
        new = with_lacking(new, name, lost | lacking_in_store(store.manifest, parts, name)[0])
        if lost:
            doubts.add(f"Rows lost their labels in {name!r}. Run `shardwin relabel --replace` again.")
    if is_same:
        relabelled = [field for field in schema.fields if not have_same_rows(old, new, [field])]
        kept = next(iter(without_stale_columns(store.manifest, [old], inputs=relabelled)), old)
        with suppress(DamagedStoreError):
            new = carry_columns(store.storage, schema, store.next_version, kept, new, [(0, old.rows)])
    if len(new.columns) < len(old.columns):
        carried_over = {column.name for column in new.columns}
        names = listing(column.name for column in old.columns if column.name not in carried_over)
        doubts.add(f"Rows lost their values of {names}. Run `shardwin add-columns` again.")
    return new
