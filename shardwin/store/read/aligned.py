"""The parts of a snapshot as they look in another schema: with other columns, class ids, dtypes and chunks."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.io.storage import ReadCost
from shardwin.store.index import LabelCounter, LabelIndex, PartIndex
from shardwin.store.moments import Moments, merged, moments_of
from shardwin.store.read.parts import Part
from shardwin.store.read.snapshot import Snapshot, Summary
from shardwin.store.roster import Roster, concatenated
from shardwin.store.schema import FEATURES, MASK, MOMENTS, NONFINITE, TARGETS, UNLABELED, Schema, label_field
from shardwin.store.series import Metadata
from shardwin.util.arithmetic import Ints, offsets, ranges, sums_by_pair

MEMBER_COLUMN = "corpus"
"""The metadata column that says which member of a concat a series is of."""


@dataclass(frozen=True)
class AlignedPart:
    """A part seen in another schema than its `own`.

    By field, `columns` picks among the part's own columns, and `ids` renumbers its classes.

    The `columns` of MOMENTS are those of the features and then the targets.
    """

    part: Part
    own: Schema
    schema: Schema
    columns: Mapping[str, list[int]]
    ids: Mapping[str, NDArray[np.int32]]

    @property
    def rows(self) -> int:
        return self.part.rows

    @property
    def echoes(self) -> dict[tuple[str, int], int]:
        """As of an `ArrayPart`."""
        found = {}
        features = self.columns[FEATURES]
        for (field, column), feature in getattr(self.part, "echoes", {}).items():
            columns = self.columns.get(field, [0])
            if column in columns and feature in features:
                found[field, columns.index(column)] = features.index(feature)
        return found

    def read(self, field: str, start: int, stop: int, cost: ReadCost | None = None) -> NDArray[Any]:
        if field == MOMENTS:
            size = self.schema.block_rows
            blocks = [
                self._moments(block * size, min((block + 1) * size, self.rows))
                for block in range(start, stop)
            ]
            return np.stack(blocks)[..., self.columns[field]]
        rows = self.part.read(field, start, stop, cost)
        if field == NONFINITE:
            flags = np.unpackbits(rows, axis=1, bitorder="little")[:, self.columns[MOMENTS]]
            return np.packbits(flags, axis=1, bitorder="little")
        if field in self.ids:
            return self.ids[field].take(rows)
        rows = rows.take(self.columns[field], axis=1) if field in self.columns else rows
        return rows.astype(self.schema.spec(field).dtype, copy=False)

    def keeps(self, field: str) -> bool:
        """Whether the field's rows are the same in both schemas."""
        own = self.own.spec(field)
        if field in self.ids:
            return bool((self.ids[field][:-1] == np.arange(len(self.ids[field]) - 1)).all())
        same_columns = field not in self.columns or self.columns[field] == list(range(own.row_shape[0]))
        return same_columns and own.dtype == self.schema.spec(field).dtype

    def _moments(self, start: int, stop: int) -> Moments:
        """Merge the part's own blocks that these rows cover with the moments of the rows beside those."""
        size = self.own.block_rows
        first = -(-start // size)
        last = -(-stop // size) if stop == self.rows else stop // size
        found = [self.part.read(MOMENTS, first, last)] if first < last else []
        fields = [FEATURES, TARGETS] if self.own.targets else [FEATURES]
        for begin, end in [(start, first * size), (last * size, stop)] if found else [(start, stop)]:
            if begin < end:
                found.append(
                    np.hstack([moments_of(self.part.read(field, begin, end)) for field in fields])[None]
                )
        return merged(np.concatenate(found))


def aligned(snapshot: Snapshot, schema: Schema) -> Iterator[tuple[Part, Summary]]:
    """Yield each part and its summary in `schema`, which has nothing that the snapshot lacks.

    Parts that fit the schema already come as they are.
    """
    own = snapshot.schema
    features = {name: position for position, name in enumerate(own.columns)}
    columns = {
        FEATURES: [features[name] for name in schema.columns],
        TARGETS: [own.targets.index(name) for name in schema.targets],
    }
    columns[MOMENTS] = columns[FEATURES] + [len(features) + column for column in columns[TARGETS]]
    if own.mask_shape == (len(own.columns),) and schema.mask_shape == (len(schema.columns),):
        columns[MASK] = columns[FEATURES]
    ids = {}
    for labels in schema.label_sets:
        numbers = {label: number for number, label in enumerate(labels.classes)}
        new = [numbers[label] for label in snapshot.label_set(labels.name).classes]
        ids[label_field(labels.name)] = np.array([*new, UNLABELED], np.int32)
    parts = [AlignedPart(part, own, schema, columns, ids) for part in snapshot.parts]
    same_grid = (own.chunk_rows, own.block_rows, own.value_count) == (
        schema.chunk_rows,
        schema.block_rows,
        schema.value_count,
    )
    fits = same_grid and all(part.keeps(field) for part in parts[:1] for field in schema.fields)
    for part, summary in zip(parts, snapshot.summaries, strict=True):
        yield (part.part, summary) if fits else (part, _summary(part, summary))


def _summary(part: AlignedPart, summary: Summary) -> PartIndex:
    own = part.own
    schema = part.schema
    times = np.empty((0, 3))
    if schema.time:
        old, new = _overlaps(np.arange(len(summary.times)), own.block_rows, schema.block_rows, part.rows)
        heads = np.flatnonzero(np.diff(new, prepend=-1))
        bounds = (np.minimum, np.maximum, np.maximum)
        times = np.stack(
            [bound.reduceat(summary.times[old, i], heads) for i, bound in enumerate(bounds)], axis=1
        )
    return PartIndex(
        order=(),
        series_names=summary.series_names,
        series_rows=summary.series_rows,
        arrays=summary.arrays,
        labels={
            each.name: _label_index(part, each.name, summary.labels[each.name]) for each in schema.label_sets
        },
        nonfinite_chunks=np.unique(
            _overlaps(summary.nonfinite_chunks, own.chunk_rows, schema.chunk_rows, part.rows)[1]
        ),
        times=times,
        moments=summary.moments[:, part.columns[MOMENTS]],
    )


def _overlaps(cells: Ints, size: int, new_size: int, rows: int) -> tuple[Ints, Ints]:
    """Return each pair of one of `cells` of `size` rows and a cell of `new_size` that shares a row with it."""
    firsts = cells * size // new_size
    counts = (np.minimum((cells + 1) * size, rows) - 1) // new_size + 1 - firsts
    return np.repeat(cells, counts), ranges(firsts, counts)


def _label_index(part: AlignedPart, name: str, index: LabelIndex) -> LabelIndex:
    """Return the label index in the new chunks. If those are no multiple of the old ones, the labels are read again."""
    field = label_field(name)
    size = part.schema.chunk_rows
    if size % part.own.chunk_rows:
        counter = LabelCounter(size)
        for start in range(0, part.rows, part.own.block_rows):
            counter.add(part.read(field, start, min(start + part.own.block_rows, part.rows)))
        return counter.finish()
    chunks, classes, counts = index.entries.T
    ids = part.ids[field]
    entries = sums_by_pair(chunks // (size // part.own.chunk_rows), ids[classes], counts)
    return replace(
        index, background=int(ids[index.background]), entries=np.stack(entries, axis=1).astype(np.int32)
    )


class ConcatSnapshot(Snapshot):
    """The parts of its `members` end to end, in one schema. Its series are named "member/series"."""

    def __init__(self, members: Mapping[str, Snapshot], schema: Schema, metadata: Sequence[Metadata]) -> None:
        self.members = members
        pairs = [pair for snapshot in members.values() for pair in aligned(snapshot, schema)]
        super().__init__(
            schema, [part for part, _ in pairs], [summary for _, summary in pairs], metadata=metadata
        )
        self.complete = all(snapshot.complete for snapshot in members.values())
        self.series_names = [f"{name}/{each}" for name, own in members.items() for each in own.series_names]
        origins = offsets(np.array([own.series_starts[-1] for own in members.values()]))
        self.breaks = np.concatenate([own.breaks + origins[i] for i, own in enumerate(members.values())])

    @cached_property
    def roster(self) -> Roster:
        members = {name: (own.roster, own.series_numbers) for name, own in self.members.items()}
        return concatenated(members, MEMBER_COLUMN)

    @property
    def concurrency(self) -> int:
        return max(snapshot.concurrency for snapshot in self.members.values())

    @property
    def may_be_cached(self) -> bool:
        return all(snapshot.may_be_cached for snapshot in self.members.values())

    def advice_on(self, column: str) -> str:
        return max(snapshot.advice_on(self.stored_name(column)) for snapshot in self.members.values())
