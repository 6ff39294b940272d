"""Totals over a view, from the index where it covers whole cells and from reads at its edges."""

from functools import partial

import numpy as np

from shardwin.corpus.view import Ints, Spans
from shardwin.store.moments import Moments, merged, moments_of, no_moments
from shardwin.store.read.parts import Part
from shardwin.store.read.snapshot import Snapshot
from shardwin.store.schema import FEATURES, MOMENTS, TARGETS, LabelSet, Schema, label_field
from shardwin.util.threads import ThreadPool

_BLOCKS_PER_READ = 256


def rows_by_class(snapshot: Snapshot, spans: Spans, labels: LabelSet) -> Ints:
    """Return the number of rows of each class id, followed by that of the unlabelled rows."""
    totals = np.zeros(len(labels.classes) + 1, np.int64)
    size = snapshot.schema.chunk_rows
    for number, _, own in spans.by_part(snapshot):
        part = snapshot.parts[number]
        index = snapshot.summaries[number].labels[labels.name]
        if own.lengths.sum() == part.rows:
            totals += index.totals(part.rows, len(labels.classes))
            continue
        covered, whole = own.cover(part.rows, size)
        chunks, classes, counts = index.entries.T.astype(np.int64)
        np.add.at(totals, classes[whole[chunks]], counts[whole[chunks]])
        totals[index.background] += covered.sum() - counts[whole[chunks]].sum()
        for chunk in np.unique(chunks[~whole[chunks] & (covered[chunks] > 0)]).tolist():
            start, stop = chunk * size, min((chunk + 1) * size, part.rows)
            np.add.at(totals, part.read(label_field(labels.name), start, stop)[own.holds(start, stop)], 1)
            totals[index.background] -= covered[chunk]
    return totals


def view_moments(snapshot: Snapshot, spans: Spans) -> Moments:
    """Return the moments of all features, and then all targets, over the spans."""
    total = no_moments(snapshot.schema.value_count)
    with ThreadPool(snapshot.concurrency, "shardwin-stats") as pool:
        for moments in pool.map(partial(_part_moments, snapshot), spans.by_part(snapshot)):
            total = merged(np.stack([total, moments]))
    return total


def series_moments(snapshot: Snapshot, spans: Spans) -> Moments:
    """Return the moments of each series in view, with the shape (5, series, values)."""

    def moments(own: Spans) -> Moments:
        found = [_part_moments(snapshot, in_view) for in_view in own.by_part(snapshot)]
        return found[0] if found else no_moments(snapshot.schema.value_count)

    with ThreadPool(snapshot.concurrency, "shardwin-stats") as pool:
        return np.stack(list(pool.map(moments, spans.each_series())), axis=1)


def _part_moments(snapshot: Snapshot, in_view: tuple[int, slice, Spans]) -> Moments:
    number, _, spans = in_view
    part = snapshot.parts[number]
    if spans.lengths.sum() == part.rows:
        return snapshot.summaries[number].moments
    return moments_in(part, snapshot.schema, spans)


def moments_in(part: Part, schema: Schema, spans: Spans) -> Moments:
    """Return the moments of one part over `spans`, which count in part rows."""
    total = no_moments(schema.value_count)
    covered, whole = spans.cover(part.rows, schema.block_rows)
    for first in range(0, len(whole), _BLOCKS_PER_READ):
        if len(blocks := first + np.flatnonzero(whole[first : first + _BLOCKS_PER_READ])):
            stored = part.read(MOMENTS, int(blocks[0]), int(blocks[-1]) + 1)[blocks - blocks[0]]
            total = merged(np.concatenate([total[None], stored]))
    fields = [FEATURES, TARGETS] if schema.targets else [FEATURES]
    for start in (np.flatnonzero(~whole & (covered > 0)) * schema.block_rows).tolist():
        rows = start + np.flatnonzero(spans.holds(start, start + schema.block_rows))
        edge = [part.read(field, int(rows[0]), int(rows[-1]) + 1)[rows - rows[0]] for field in fields]
        total = merged(np.stack([total, np.hstack([moments_of(some) for some in edge])]))
    return total
