"""How many stored bytes an epoch will read, over all ranks."""

import numpy as np

from shardwin.arithmetic import owners
from shardwin.monitor.first_epoch import FirstEpoch
from shardwin.planner import Planner

_SAMPLED_VISITS = 2048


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
        return round(_rolling_chunks(sample) * chunk_bytes * sample.ranks)
    return round(_bytes_per_window(sample) * sample.windows * sample.ranks)


def _resident_chunks(sample: FirstEpoch) -> float:
    planner = sample.planner
    groups = np.flatnonzero(np.diff(sample.epoch.first_draws))
    begins, ends = planner.chunks_around(*planner.census.end_anchors(groups))
    return 0.0 if planner.sizes.borrowed else min(float((ends - begins).sum()), planner.sizes.view_chunks)


def _rolling_chunks(sample: FirstEpoch) -> float:
    planner = sample.planner
    visits = sample.order.visits(0, sample.windows)
    size = planner.sizes.chunk_rows
    own = -(-np.diff(planner.census.groups.bounds)[visits.groups] // size)
    share = visits.sizes / np.diff(sample.epoch.first_draws)[visits.groups]
    stretch = np.minimum(own * share + 1, own) + planner.sizes.overlap_chunks
    return float(np.minimum(stretch, visits.sizes * (1 + (planner.rule.geometry.reach - 1) / size)).sum())


def _bytes_per_window(sample: FirstEpoch) -> float:
    """Of the first visits, which are like any others: the units that their windows lie in, and their labels."""
    planner = sample.planner
    snapshot = planner.view.snapshot
    visits = sample.order.visits(0, _SAMPLED_VISITS)
    starts, label_bytes = sample.starts(visits.draws())
    starts -= snapshot.part_starts[snapshot.part_at(starts)]
    own = owners(visits.sizes)
    starts = starts[np.lexsort((starts, own))]
    # A visit reads its group's labels again, unless there has been room to keep them.
    mixed = visits.groups[planner.census.task_groups(visits.groups).unknown]
    total = label_bytes * len(mixed) / max(len(np.unique(mixed)), 1)
    for fetch in planner.rule.fetches(with_mask=False):
        unit = min(snapshot.parts[0].unit_rows(fetch.field), planner.sizes.chunk_rows)
        begins = (starts + fetch.first) // unit
        ends = (starts + fetch.last) // unit + 1
        # A unit that the visit's previous window needs too is read once.
        begins[1:] = np.where(own[1:] == own[:-1], np.maximum(begins[1:], ends[:-1]), begins[1:])
        total += (
            int((ends - begins).sum()) * unit / planner.sizes.chunk_rows * _chunk_bytes(planner, fetch.field)
        )
    return total / len(starts)


def _chunk_bytes(planner: Planner, field: str) -> float:
    """The mean, as stored."""
    return sum(part.arrays[field].bytes for part in planner.view.snapshot.summaries) / planner.sizes.chunks
