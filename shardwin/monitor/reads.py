"""How many stored bytes an epoch will read, over all ranks."""

import numpy as np

from shardwin.arithmetic import Ints, owners
from shardwin.monitor.first_epoch import FirstEpoch
from shardwin.order.base import Visits
from shardwin.planner import Planner

_SAMPLED_VISITS = 2048
_SAMPLED_LONG_VISITS = 512


def bytes_to_read(sample: FirstEpoch) -> int:
    planner = sample.planner
    chunk_bytes = sum(_chunk_bytes(planner, fetch.field) for fetch in planner.rule.fetches(with_mask=False))
    if sample.layout.resident:
        return round(
            _resident_chunks(sample) * chunk_bytes * (sample.ranks if planner.settings.shuffle else 1)
        )
    if not sample.windows:
        return 0
    if sample.layout.whole_chunks:
        visits = sample.order.visits(0, sample.windows)
        which = np.unique(np.linspace(0, len(visits) - 1, _SAMPLED_LONG_VISITS).astype(np.int64))
        return round(_bytes_of(sample, visits, which) / len(which) * len(visits) * sample.ranks)
    # There may be too many to list, but the first are like any others.
    visits = sample.order.visits(0, _SAMPLED_VISITS)
    per_window = _bytes_of(sample, visits, np.arange(len(visits))) / int(visits.sizes.sum())
    return round(per_window * sample.windows * sample.ranks)


def _resident_chunks(sample: FirstEpoch) -> float:
    planner = sample.planner
    groups = np.flatnonzero(np.diff(sample.epoch.first_draws))
    begins, ends = planner.chunks_around(*planner.census.end_anchors(groups))
    return 0.0 if planner.sizes.borrowed else min(float((ends - begins).sum()), planner.sizes.view_chunks)


def _bytes_of(sample: FirstEpoch, visits: Visits, which: Ints) -> float:
    """Of some visits: the units that their windows lie in, and their labels."""
    planner = sample.planner
    snapshot = planner.view.snapshot
    groups = visits.groups[which]
    starts, label_bytes = sample.starts(visits.draws_of(which))
    starts -= snapshot.part_starts[snapshot.part_at(starts + planner.rule.geometry.anchor)]
    own = owners(visits.sizes[which])
    starts = starts[np.lexsort((starts, own))]
    # A visit reads its group's labels again, unless there has been room to keep them.
    mixed = groups[planner.census.task_groups(groups).unknown]
    total = label_bytes * len(mixed) / max(len(np.unique(mixed)), 1)
    for fetch in planner.rule.fetches(with_mask=False):
        unit = planner.sizes.chunk_rows
        if not sample.layout.whole_chunks:
            unit = min(snapshot.parts[0].unit_rows(fetch.field), unit)
        begins = (starts + fetch.first) // unit
        ends = (starts + fetch.last) // unit + 1
        # A unit that the visit's previous window needs too is read once.
        begins[1:] = np.where(own[1:] == own[:-1], np.maximum(begins[1:], ends[:-1]), begins[1:])
        total += (
            int((ends - begins).sum()) * unit / planner.sizes.chunk_rows * _chunk_bytes(planner, fetch.field)
        )
    return total


def _chunk_bytes(planner: Planner, field: str) -> float:
    """The mean, as stored."""
    return sum(part.arrays[field].bytes for part in planner.view.snapshot.summaries) / planner.sizes.chunks
