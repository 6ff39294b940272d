"""Where a view is cut in time: at a share of its rows, with a gap beside the cut.

A cut is a corpus row for each span. It may lie outside the span, which is then wholly on one side.
"""

import math
import numbers
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardwin.corpus.spans import Ints, Spans
from shardwin.corpus.times import duration, rows_at, time_axis, time_of_rank
from shardwin.errors import ShardwinWarning, whole_number
from shardwin.parts.snapshot import Snapshot
from shardwin.store.schema import TIME


@dataclass(frozen=True)
class Gap:
    """In `rows`, or as a `pause` in time. A negative one lies before its cut."""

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
                'order. If they ran side by side, use by="within" or by="series".',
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
        snapshot = self._snapshot
        spans = self._spans
        total = int(spans.lengths.sum())
        rank = round(total * share)
        if rank >= total:
            return spans.stops, spans.stops
        when = time_of_rank(snapshot, spans, rank)
        cuts = rows_at(snapshot, spans, when)
        if not gap.rows:
            return cuts, rows_at(snapshot, spans, when + gap.pause) if gap.pause else cuts
        if not 0 <= rank + gap.rows < total:
            return cuts, spans.stops if gap.rows > 0 else spans.starts
        # The gap lies beside the cut in every series that is cut, and runs on into the next where one ends.
        onward = rows_at(snapshot, spans, time_of_rank(snapshot, spans, rank + gap.rows))
        if gap.rows > 0:
            return cuts, np.maximum(onward, cuts + gap.rows * (cuts > spans.starts))
        return cuts, np.minimum(onward, cuts + gap.rows * (cuts < spans.stops))
