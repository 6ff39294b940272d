"""The rows of a view: at most one run of corpus rows from each series."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.parts.snapshot import Snapshot

Ints = NDArray[np.int64]


@dataclass(frozen=True)
class Spans:
    """In corpus order. `stops` are exclusive."""

    series: Ints
    starts: Ints
    stops: Ints

    @classmethod
    def whole(cls, snapshot: Snapshot) -> "Spans":
        starts = snapshot.series_starts
        return cls(np.arange(len(starts) - 1), starts[:-1], starts[1:])

    def __len__(self) -> int:
        return len(self.series)

    @property
    def lengths(self) -> Ints:
        return self.stops - self.starts

    def take(self, which: Any) -> "Spans":
        return Spans(self.series[which], self.starts[which], self.stops[which])

    def between(self, starts: Ints, stops: Ints) -> "Spans":
        """Narrower spans of the same series, without those that are left empty."""
        narrow = Spans(self.series, np.maximum(starts, self.starts), np.minimum(stops, self.stops))
        return narrow.take(narrow.lengths > 0)

    def by_part(self, snapshot: Snapshot) -> Iterator[tuple[int, slice, "Spans"]]:
        """For each part with rows in view: its number, which spans are its own, and those in part rows."""
        cuts = np.searchsorted(self.starts, snapshot.part_starts)
        for part in np.flatnonzero(np.diff(cuts)).tolist():
            own = slice(cuts[part], cuts[part + 1])
            origin = snapshot.part_starts[part]
            spans = Spans(self.series[own], self.starts[own] - origin, self.stops[own] - origin)
            if spans.lengths.any():
                yield part, own, spans

    def rows_before(self, rows: Ints) -> Ints:
        """How many rows in view lie before each of `rows`."""
        span = np.maximum(np.searchsorted(self.starts, rows, "right") - 1, 0)
        lengths = self.lengths
        inside: Ints = np.clip(rows - self.starts[span], 0, lengths[span])
        return inside + (np.cumsum(lengths) - lengths)[span]

    def holds(self, start: int, stop: int) -> NDArray[np.bool_]:
        return np.diff(self.rows_before(np.arange(start, stop + 1))) > 0

    def cover(self, rows: int, size: int) -> tuple[Ints, NDArray[np.bool_]]:
        """Cut `rows` rows into cells of `size`: each cell's rows in view, and whether those are all of it."""
        bounds = np.append(np.arange(0, rows, size), rows)
        covered = np.diff(self.rows_before(bounds))
        return covered, covered == np.diff(bounds)
