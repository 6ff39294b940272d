"""The parts of a snapshot as they look in another schema: other columns, class ids, dtypes and chunks."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from shardwin.arithmetic import Ints, ranges, sums_by_pair
from shardwin.parts.aligned_part import AlignedPart
from shardwin.parts.snapshot import Part, Snapshot, Summary
from shardwin.store.index import LabelCounter, LabelIndex, PartIndex
from shardwin.store.schema import FEATURES, MASK, MOMENTS, TARGETS, UNLABELED, Schema, label_field


def aligned(snapshot: Snapshot, schema: Schema) -> Iterator[tuple[Part, Summary]]:
    """`schema` has nothing that the snapshot lacks. Parts that fit it already come as they are."""
    own = snapshot.schema
    features = {name: place for place, name in enumerate(own.columns)}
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
    """Each pair of one of `cells` of `size` rows and a cell of `new_size` that shares a row with it."""
    firsts = cells * size // new_size
    counts = (np.minimum((cells + 1) * size, rows) - 1) // new_size + 1 - firsts
    return np.repeat(cells, counts), ranges(firsts, counts)


def _label_index(part: AlignedPart, name: str, index: LabelIndex) -> LabelIndex:
    """Where the old chunks do not add up to the new ones, the labels are counted again."""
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
