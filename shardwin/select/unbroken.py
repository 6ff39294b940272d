"""A view's *unbroken* rows, between the edges of its series and its gaps, and the anchors in them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np

from shardwin.arithmetic import Ints
from shardwin.corpus.corpus import View
from shardwin.select.anchors import RUNS_AT_ONCE, Anchors
from shardwin.select.gaps import find_gaps
from shardwin.select.rule import WindowRule
from shardwin.select.window import Geometry
from shardwin.tasks.runner import Runner


@dataclass(frozen=True)
class Unbroken:
    """Ranges of corpus rows from `begins` to `ends`, in series that the view has from `starts` to `stops`.

    In each, windows start at `origins` and at whole strides from there.
    """

    begins: Ints
    ends: Ints
    starts: Ints
    stops: Ints
    origins: Ints
    geometry: Geometry

    def whole(self) -> Anchors:
        """The anchors of whole windows."""
        return self._between(self.begins + self.geometry.anchor, self.ends - self.geometry.after)

    def lost(self) -> tuple[Anchors, Anchors]:
        """The anchors of the windows that an edge of the view cuts off, and of those that a gap does."""
        geometry = self.geometry
        # Each range falls into five, any of which may be empty: edge, gap, whole, gap, edge.
        inner_begin = np.clip(self.starts + geometry.anchor, self.begins, self.ends)
        inner_end = np.clip(self.stops - geometry.after, inner_begin, self.ends)
        whole_begin = np.clip(self.begins + geometry.anchor, inner_begin, inner_end)
        whole_end = np.clip(self.ends - geometry.after, whole_begin, inner_end)
        edges = self._between(np.stack([self.begins, inner_end]), np.stack([inner_begin, self.ends]))
        gaps = self._between(np.stack([inner_begin, whole_end]), np.stack([whole_begin, inner_end]))
        return edges, gaps

    def _between(self, lows: Ints, highs: Ints) -> Anchors:
        """The last axis of both is the ranges."""
        stride = self.geometry.stride
        firsts = lows + (self.origins + self.geometry.anchor - lows) % stride
        counts = (-((firsts - highs) // stride)).T.ravel()
        return Anchors(firsts.T.ravel()[counts > 0], counts[counts > 0], stride)


def unbroken_rows(view: View, rule: WindowRule, runner: Runner, memory: int) -> Iterator[Unbroken]:
    """Some at a time, in corpus order."""
    spans = view.spans if view.spans.lengths.all() else view.spans.take(view.spans.lengths > 0)
    gaps = () if rule.max_gap is None else find_gaps(view, rule.max_gap, runner, memory)
    last = np.empty(0, np.int64)
    for cuts in chain(_merged(spans.starts, gaps), [spans.stops[-1:]]):
        cuts = np.append(last, cuts)
        last = cuts[-1:]
        begins = cuts[:-1]
        span = np.searchsorted(spans.starts, begins, "right") - 1
        stops = spans.stops[span]
        origins = (
            view.snapshot.series_starts[spans.series[span]] if rule.window.offset == "series" else begins
        )
        yield Unbroken(begins, np.minimum(cuts[1:], stops), spans.starts[span], stops, origins, rule.geometry)


def _merged(starts: Ints, gaps: Iterable[Ints]) -> Iterator[Ints]:
    """The rows of both, rising."""
    done = 0
    for rows in (rows for rows in gaps if len(rows)):
        stop = int(np.searchsorted(starts, rows[-1]))
        yield from _in_slabs(np.sort(np.append(starts[done:stop], rows), kind="stable"))
        done = stop
    yield from _in_slabs(starts[done:])


def _in_slabs(rows: Ints) -> Iterator[Ints]:
    return (rows[first : first + RUNS_AT_ONCE] for first in range(0, len(rows), RUNS_AT_ONCE))
