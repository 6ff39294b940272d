"""A view's *unbroken* rows, between the edges of its series and its gaps, and the anchors in them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np

from shardwin.arithmetic import Ints
from shardwin.corpus.view import View
from shardwin.select.anchors import RUNS_AT_ONCE, Anchors
from shardwin.select.gaps import find_gaps
from shardwin.select.geometry import Geometry
from shardwin.select.rule import WindowRule
from shardwin.tasks.runner import Runner


@dataclass(frozen=True)
class Unbroken:
    """Ranges of corpus rows from `begins` to `ends`, in spans of the view that end at `stops`.

    The first window of each may start at `lows`, and could at `lows_without_gaps`. Its real rows lie from `floors` on.
    Windows start at whole strides from `origins`.
    """

    begins: Ints
    ends: Ints
    stops: Ints
    floors: Ints
    lows: Ints
    lows_without_gaps: Ints
    origins: Ints
    rule: WindowRule

    def whole(self) -> Anchors:
        """Return the anchors of whole windows."""
        geometry = self.rule.geometry
        lows = self.lows + geometry.anchor
        highs = self.ends - geometry.after
        firsts, counts = self._on_grid(lows, highs)
        slack = None
        if self.rule.window.offset == "random":
            # Every shift must leave as many windows, and every row must be within reach of some shift.
            counts = np.maximum((highs - lows) // geometry.stride, counts > 0)
            slack = (highs - 1 - lows - (counts - 1) * geometry.stride)[counts > 0]
        floors = self.floors[counts > 0] if geometry.padding else None
        return Anchors(firsts[counts > 0], counts[counts > 0], geometry.stride, floors, slack)

    def lost(self) -> tuple[Anchors, Anchors]:
        """Return the anchors of the windows that an edge of the view cuts off, and of those that a gap does."""
        geometry = self.rule.geometry
        # Each range falls into five, any of which may be empty: edge, gap, whole, gap, edge.
        inner_begin = np.clip(self.lows_without_gaps + geometry.anchor, self.begins, self.ends)
        inner_end = np.clip(self.stops - geometry.after, inner_begin, self.ends)
        whole_begin = np.clip(self.lows + geometry.anchor, inner_begin, inner_end)
        whole_end = np.clip(self.ends - geometry.after, whole_begin, inner_end)
        edges = self._between(np.stack([self.begins, inner_end]), np.stack([inner_begin, self.ends]))
        gaps = self._between(np.stack([inner_begin, whole_end]), np.stack([whole_begin, inner_end]))
        return edges, gaps

    def _between(self, lows: Ints, highs: Ints) -> Anchors:
        """Return the anchors between each low and each high row. The last axis of both counts the ranges."""
        firsts, counts = (each.T.ravel() for each in self._on_grid(lows, highs))
        return Anchors(firsts[counts > 0], counts[counts > 0], self.rule.geometry.stride)

    def _on_grid(self, lows: Ints, highs: Ints) -> tuple[Ints, Ints]:
        """Return the first anchor from each low row on, and how many lie before the high one."""
        geometry = self.rule.geometry
        firsts = lows + (self.origins + geometry.anchor - lows) % geometry.stride
        return firsts, -((firsts - highs) // geometry.stride)


def earliest_starts(begins: Ints, floors: Ints, geometry: Geometry) -> Ints:
    """Return where the first window starts whose targets lie from `begins` on, and whose real rows from `floors` on."""
    padded = floors - geometry.padding
    if (floors == begins).all():
        return padded
    return np.where(floors < begins, np.maximum(padded, begins - geometry.scored), padded)


def unbroken_rows(view: View, rule: WindowRule, runner: Runner, memory: int) -> Iterator[Unbroken]:
    """Yield the view's ranges between edges and gaps, some at a time and in corpus order."""
    spans = view.spans if view.spans.lengths.all() else view.spans.take(view.spans.lengths > 0)
    geometry = rule.geometry
    gaps: Iterable[Ints] = ()
    if rule.max_gap is not None:
        gaps = find_gaps(view.snapshot, spans.with_context(geometry.reach), rule.max_gap, runner, memory)
    last = np.empty((2, 0), np.int64)
    for some in chain(_cuts(spans.starts, gaps), [np.array([spans.stops[-1:], [0]])]):
        cuts = np.hstack([last, some])
        last = cuts[:, -1:]
        # A gap in the context lies in no span, and begins no range.
        span = np.searchsorted(spans.starts, cuts[0, :-1], "right") - 1
        inside = np.flatnonzero((span >= 0) & (cuts[0, :-1] < np.minimum(spans.stops[span], cuts[0, 1:])))
        own = spans.take(span[inside])
        begins, latest_gaps = cuts[:, inside]
        floors = np.maximum(own.floors, latest_gaps)
        lows = earliest_starts(begins, floors, geometry)
        yield Unbroken(
            begins=begins,
            ends=np.minimum(cuts[0, inside + 1], own.stops),
            stops=own.stops,
            floors=floors,
            lows=lows,
            lows_without_gaps=earliest_starts(own.starts, own.floors, geometry),
            origins=view.snapshot.series_starts[own.series] if rule.window.offset == "series" else lows,
            rule=rule,
        )


def _cuts(starts: Ints, gaps: Iterable[Ints]) -> Iterator[Ints]:
    """Yield the rows at which a span or a gap begins, sorted, and under each the latest gap so far."""
    done = 0
    seen = np.zeros(1, np.int64)
    for rows in (rows for rows in gaps if len(rows)):
        stop = int(np.searchsorted(starts, rows[-1], "right"))
        seen = np.append(seen[-1], rows)
        yield from _in_slabs(np.sort(np.append(starts[done:stop], rows), kind="stable"), seen)
        done = stop
    yield from _in_slabs(starts[done:], seen)


def _in_slabs(rows: Ints, gaps: Ints) -> Iterator[Ints]:
    for first in range(0, len(rows), RUNS_AT_ONCE):
        some = rows[first : first + RUNS_AT_ONCE]
        yield np.stack([some, gaps[np.searchsorted(gaps, some, "right") - 1]])
