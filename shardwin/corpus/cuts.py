"""Where a view is cut in time, and the gap beside the cut.

A cut is a corpus row for each span. It may lie outside the span, which is then wholly on one side.
"""

import math
import numbers
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.corpus.frames import stored_times
from shardwin.corpus.times import duration, rows_at, time_axis, time_of_rank
from shardwin.corpus.view import Ints, Spans
from shardwin.errors import ShardwinWarning, printable, whole_number
from shardwin.store.overview import plain_time
from shardwin.store.read.snapshot import Snapshot
from shardwin.store.schema import TIME


@dataclass(frozen=True)
class Gap:
    """What is left out beside a cut: some `rows`, or a `pause` in time. A negative gap lies before its cut."""

    rows: int = 0
    pause: float = 0

    @classmethod
    def of(cls, gap: Any, snapshot: Snapshot) -> "Gap":
        if isinstance(gap, numbers.Integral) and not isinstance(gap, np.timedelta64):
            return cls(rows=whole_number("gap", gap, 0))
        axis = time_axis(snapshot, "A gap that is not a number of rows")
        pause = duration("gap", gap, axis)
        # Added to a float, large integer times would lose their last digits.
        return cls(pause=math.ceil(pause) if axis.kind == "int" else pause)

    def __neg__(self) -> "Gap":
        return Gap(-self.rows, -self.pause)


class Cutter:
    """Cuts spans, none of which is empty, `by` "time" or "within"."""

    def __init__(self, snapshot: Snapshot, spans: Spans, by: str) -> None:
        self._snapshot = snapshot
        self._spans = spans
        self._by = by
        if by == "time" and snapshot.schema.time is None and len(spans.distinct_series) > 1:
            warnings.warn(
                'The corpus has no times, so split(by="time") takes the series to follow one another in their '
                'order. If they ran side by side, that leaks the future: give them times, or use by="series".',
                ShardwinWarning,
                stacklevel=5,
            )

    def __call__(self, share: float, gap: Gap) -> tuple[Ints, Ints]:
        """The cut after this share of the rows, and the other end of its gap."""
        if self._by == "within":
            return self._within(share, gap)
        if self._snapshot.schema.time:
            return self._at_time(share, gap)
        spans = self._spans
        cuts = spans.starts + round(int(spans.lengths.sum()) * share) - spans.rows_before(spans.starts)
        return cuts, cuts + gap.rows

    def _within(self, share: float, gap: Gap) -> tuple[Ints, Ints]:
        spans = self._spans
        before, totals = spans.ranks_in_series()
        ranks = np.rint(totals * share).astype(np.int64)
        cuts = spans.starts + ranks - before
        if not gap.pause:
            return cuts, cuts + gap.rows
        # The gap counts from the time of each series' first row after the cut, or else of its last.
        rows = cuts - (ranks == totals)
        rows = rows[(rows >= spans.starts) & (rows < spans.stops)]
        times = np.array([self._snapshot.read(TIME, row, row + 1)[0] for row in rows.tolist()])
        ends = rows_at(self._snapshot, spans, np.repeat(times + gap.pause, np.diff(spans.series_bounds)))
        return cuts, np.maximum(cuts, ends) if gap.pause > 0 else np.minimum(cuts, ends)

    def _at_time(self, share: float, gap: Gap) -> tuple[Ints, Ints]:
        spans = self._spans
        total = int(spans.lengths.sum())
        rank = round(total * share)
        if rank >= total:
            return spans.stops, spans.stops
        return self.at(time_of_rank(self._snapshot, spans, rank), gap, rank)

    def at(self, when: Any, gap: Gap, rank: int | None = None) -> tuple[Ints, Ints]:
        """Return the cut at a time, and the other end of its gap. `rank` rows come before the gap begins."""
        snapshot = self._snapshot
        spans = self._spans
        total = int(spans.lengths.sum())
        cuts = rows_at(snapshot, spans, when)
        rank = int((cuts - spans.starts).sum()) if rank is None else rank
        if not gap.rows:
            return cuts, rows_at(snapshot, spans, when + gap.pause) if gap.pause else cuts
        if not 0 <= rank + gap.rows < total:
            return cuts, spans.stops if gap.rows > 0 else spans.starts
        # The gap lies beside the cut in every series that is cut, and runs on into the next where one ends.
        onward = rows_at(snapshot, spans, time_of_rank(snapshot, spans, rank + gap.rows))
        if gap.rows > 0:
            return cuts, np.maximum(onward, cuts + gap.rows * (cuts > spans.starts))
        return cuts, np.minimum(onward, cuts + gap.rows * (cuts < spans.stops))


def warn_of_overlap(snapshot: Snapshot, cuts: Iterable[tuple[Spans, Spans]]) -> None:
    """Warn if one series' rows before a cut are from the time of another's rows after it.

    Each of the `cuts` comes as the rows before it and those after it.
    """
    axis = snapshot.schema.time
    if axis is None or len(snapshot.series_names) < 2:
        return
    for earlier, later in cuts:
        begins, ends = _first_and_last_times(snapshot, earlier)
        resumes, stops = _first_and_last_times(snapshot, later)
        # For each later stretch: how many earlier ones have begun by its end, and when the last of those ends.
        order = begins.argsort()
        begun = np.searchsorted(begins[order], stops, "right")
        latest = np.maximum.accumulate(ends[order])[begun - 1]
        if len(leaks := np.flatnonzero((begun > 0) & (latest > resumes))):
            leak = leaks[0]
            one = snapshot.series_names[later.distinct_series[leak]]
            other = snapshot.series_names[earlier.distinct_series[np.argmax(ends == latest[leak])]]
            message = (
                f"The times overlap across this cut: {one!r} is after it from {plain_time(resumes[leak], axis)} on, "
                f"but {other!r} is before it until {plain_time(latest[leak], axis)}. If the series ran side by side, "
                'a model learns the future of one from the other. Cut all at one moment, with by="time" or at=.'
            )
            warnings.warn(printable(message), ShardwinWarning, stacklevel=5)
            return


def _first_and_last_times(snapshot: Snapshot, spans: Spans) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the time of each series' first row in these spans, and that of its last."""
    bounds = spans.series_bounds
    rows = np.column_stack([spans.starts[bounds[:-1]], spans.stops[bounds[1:] - 1] - 1])
    times = stored_times(snapshot, rows.ravel())
    return times[0::2], times[1::2]
