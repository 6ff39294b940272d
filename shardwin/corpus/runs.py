"""Runs of rows with one label. The index gives the chunks of one class, and only the others are read."""

from typing import NamedTuple

import numpy as np

from shardwin.corpus.spans import Ints, Spans
from shardwin.engine.extents import ExtentTable
from shardwin.engine.reading import RowReader
from shardwin.parts.snapshot import Snapshot
from shardwin.store.index import LabelIndex
from shardwin.store.schema import UNLABELED, LabelSet, Schema, label_field
from shardwin.store.shards import ReadCost

_MIXED = UNLABELED - 1
_BLOCKS_PER_READ = 128


class LabelRuns(NamedTuple):
    """In corpus rows and corpus order. `spans` numbers the span that each lies in, and `stops` are exclusive."""

    spans: Ints
    starts: Ints
    stops: Ints
    classes: Ints


def label_runs(snapshot: Snapshot, spans: Spans, labels: LabelSet, wanted: int | None = None) -> LabelRuns:
    """Of the class id `wanted`, or else of every class and of the unlabelled rows. A run ends with its span."""
    found = [np.empty((4, 0), np.int64)]
    reader = RowReader(ExtentTable.of(snapshot))
    for number, which, own in spans.by_part(snapshot):
        part = snapshot.parts[number]
        classes = _chunk_classes(
            snapshot.summaries[number].labels[labels.name], part.rows, snapshot.schema, wanted
        )
        in_view = own.cover(part.rows, snapshot.schema.chunk_rows)[0] > 0
        origin = snapshot.part_starts[number]
        changes, ids = _changes(reader, origin, part.rows, label_field(labels.name), classes, in_view)
        cuts = np.unique(np.concatenate([changes, own.starts, own.stops]))
        starts = cuts[:-1]
        span = np.searchsorted(own.starts, starts, "right") - 1
        ids = ids[np.searchsorted(changes, starts, "right") - 1]
        kept = (span >= 0) & (starts < own.stops[span])
        if wanted is not None:
            kept &= ids == wanted
        found.append(np.stack([span + which.start, starts + origin, cuts[1:] + origin, ids])[:, kept])
    return LabelRuns(*np.hstack(found))


def _chunk_classes(index: LabelIndex, rows: int, schema: Schema, wanted: int | None) -> Ints:
    """The one class of each chunk, or _MIXED. A chunk without the wanted class counts as unlabelled."""
    lengths = np.diff(np.arange(0, rows, schema.chunk_rows), append=rows)
    chunks, ids, counts = index.entries.T.astype(np.int64)
    background_rows = lengths.copy()
    np.subtract.at(background_rows, chunks, counts)
    classes = np.where(background_rows == lengths, index.background, _MIXED)
    whole = counts == lengths[chunks]
    classes[chunks[whole]] = ids[whole]
    if wanted is not None:
        present = (background_rows > 0) & (index.background == wanted)
        present[chunks[ids == wanted]] = True
        classes[~present] = UNLABELED
    return classes


def _changes(
    reader: RowReader, origin: int, part_rows: int, field: str, classes: Ints, in_view: np.ndarray
) -> tuple[Ints, Ints]:
    """The part rows at which the class changes, from row 0, and the class from each of them on."""
    schema = reader.table.schema
    size = schema.block_rows
    chunk_starts = np.arange(len(classes)) * schema.chunk_rows
    blocks = np.unique(chunk_starts[in_view & (classes == _MIXED)] // size)
    unread = ~np.isin(chunk_starts // size, blocks)
    found = [np.stack([chunk_starts[unread], classes[unread]])]
    for first in range(0, len(blocks), _BLOCKS_PER_READ):
        starts = blocks[first : first + _BLOCKS_PER_READ] * size
        ids = reader.read(field, origin + starts, np.minimum(part_rows - starts, size), ReadCost())[:, 0]
        heads = np.union1d(_heads(ids), np.arange(0, len(ids), size))
        found.append(np.stack([starts[heads // size] + heads % size, ids[heads]]))
    points = np.hstack(found)
    rows, ids = points[:, points[0].argsort()]
    heads = _heads(ids)
    return rows[heads], ids[heads]


def _heads(ids: Ints) -> Ints:
    return np.append(0, np.flatnonzero(ids[1:] != ids[:-1]) + 1)
