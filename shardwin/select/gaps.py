"""Finding the gaps in time that windows must not cross."""

from itertools import groupby

import numpy as np

from shardwin.arithmetic import Ints
from shardwin.corpus.corpus import View
from shardwin.corpus.times import gap_rows
from shardwin.parts.snapshot import Part
from shardwin.store.index import time_steps
from shardwin.store.schema import TIME
from shardwin.tasks.runner import Runner


def find_gaps(view: View, longest: float, runner: Runner) -> Ints:
    """The corpus rows in view that follow a step longer than `longest`. Only blocks that have one are read."""
    snapshot = view.snapshot
    spans = view.spans
    futures = []
    for part, found in groupby(gap_rows(snapshot, spans, longest), lambda rows: snapshot.part_at(rows[0])):
        origin = int(snapshot.part_starts[part])
        futures.append(
            runner.submit("shardwin-scan", _scan, snapshot.parts[part], origin, list(found), longest)
        )
    rows: Ints = np.concatenate([np.empty(0, np.int64), *(future.result() for future in futures)])
    return rows.compress(spans.rows_before(rows + 1) - spans.rows_before(rows - 1) == 2)


def _scan(part: Part, origin: int, ranges: list[tuple[int, int]], longest: float) -> Ints:
    rows = []
    for start, stop in ranges:
        times = part.read(TIME, start - origin, stop - origin)
        rows.append(start + np.flatnonzero(time_steps(times, times[0]) > longest))
    return np.concatenate(rows)
