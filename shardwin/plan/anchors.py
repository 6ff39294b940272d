"""Where windows can be, as runs of anchor rows. No list of all windows is ever made.

A window's *anchor* is the row that gives it its class, or else its last row. In a series of 10 rows, windows of 4 rows
with a stride of 2 have the anchors 3, 5, 7 and 9: one run, with first 3 and count 4.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, groupby, islice

import numpy as np
from numpy.typing import NDArray

from shardwin.corpus.times import gap_rows
from shardwin.corpus.view import Spans, View
from shardwin.io.tasks import Runner
from shardwin.plan.geometry import Geometry
from shardwin.plan.rule import WindowRule
from shardwin.store.index import time_steps
from shardwin.store.read.parts import Part
from shardwin.store.read.snapshot import Snapshot
from shardwin.store.schema import TIME
from shardwin.util.arithmetic import Ints, hashed, offsets, owners, ranges

RUNS_AT_ONCE = 2**13

_BYTES_PER_ROW = 128
_MOST_TASK_ROWS = 2**18


@dataclass(frozen=True)
class Anchors:
    """Run i is `counts[i]` corpus rows, `stride` apart, from `firsts[i]` on. Runs rise, and none is empty.

    Anchors are *numbered* from 0 in corpus order. Where windows may be padded, `floors` has the corpus row at which
    the real rows of each run begin. Where the grid moves, each run may lie up to `slack` rows later.
    """

    firsts: Ints
    counts: Ints
    stride: int
    floors: Ints | None = None
    slack: Ints | None = None

    @cached_property
    def numbers(self) -> Ints:
        """The number of each run's first anchor, and then the total."""
        return offsets(self.counts)

    @property
    def total(self) -> int:
        return int(self.numbers[-1])

    def slabs(self) -> Iterator[tuple[slice, Ints, Ints]]:
        """Yield the runs in slabs, with the first and the last row that each run may take, to keep temporary arrays
        small.
        """
        for start in range(0, len(self.firsts), RUNS_AT_ONCE):
            runs = slice(start, start + RUNS_AT_ONCE)
            lasts = self.firsts[runs] + (self.counts[runs] - 1) * self.stride
            yield runs, self.firsts[runs], lasts if self.slack is None else lasts + self.slack[runs]

    def shifted(self, key: int) -> "Anchors":
        """Return the anchors with each run moved by a random number of rows within its slack."""
        if self.slack is None:
            return self
        shifts = (hashed(key, self.firsts) >> np.uint64(1)).view(np.int64) % (self.slack + 1)
        return replace(self, firsts=self.firsts + shifts, slack=None)

    def has(self, rows: Ints) -> NDArray[np.bool_]:
        """Return which rows are anchors, after any shift."""
        runs = self.run_at(rows)
        inside = rows - self.firsts[runs]
        shifts = inside - np.minimum(inside // self.stride, self.counts[runs] - 1) * self.stride
        return np.asarray((inside >= 0) & (shifts <= (0 if self.slack is None else self.slack[runs])))

    def only(self, rows: Ints) -> "Anchors":
        """Return the anchors at some rising rows that it `has`, each as a run of its own."""
        return Anchors(
            rows, np.ones_like(rows), 1, None if self.floors is None else self.floors[self.run_at(rows)]
        )

    def run_at(self, rows: Ints) -> Ints:
        """Return the last run that begins at or before each row."""
        return np.maximum(np.searchsorted(self.firsts, rows, "right") - 1, 0)

    def before(self, rows: Ints) -> Ints:
        """Return how many anchors lie before each row."""
        if not self.total:
            return np.zeros_like(rows)
        run = self.run_at(rows)
        inside: Ints = np.clip(-((self.firsts[run] - rows) // self.stride), 0, self.counts[run])
        return self.numbers[run] + inside

    def run_of(self, numbers: Ints) -> Ints:
        return np.searchsorted(self.numbers, numbers, "right") - 1

    def within(self, starts: Ints, stops: Ints) -> tuple["Anchors", Ints, Ints]:
        """Return the anchors in some rising ranges of rows, how many each range has, and the range of each run."""
        low = self.before(starts)
        high = self.before(stops)
        first = self.run_of(low)
        run_counts = np.where(high > low, self.run_of(high - 1) - first + 1, 0)
        runs = ranges(first, run_counts)
        own = owners(run_counts)
        begin = np.maximum(self.numbers[runs], low[own])
        end = np.minimum(self.numbers[runs + 1], high[own])
        floors = None if self.floors is None else self.floors[runs]
        return Anchors(self.rows(begin, runs), end - begin, self.stride, floors), high - low, own

    def rows(self, numbers: Ints, runs: Ints | None = None) -> Ints:
        runs = self.run_of(numbers) if runs is None else runs
        return self.firsts[runs] + (numbers - self.numbers[runs]) * self.stride


def find_gaps(
    snapshot: Snapshot, spans: Spans, longest: float, runner: Runner, memory: int
) -> Iterator[Ints]:
    """Yield the corpus rows that follow a step longer than `longest` inside one of `spans`, some at a time.

    Only blocks that have such a step are read. Every row may follow a gap, so they are never all held.
    """
    block = snapshot.schema.block_rows
    blocks_at_once = max(memory // _BYTES_PER_ROW // block, 1)
    blocks_per_task = max(min(blocks_at_once // runner.threads, _MOST_TASK_ROWS // block), 1)

    def tasks() -> Iterator[tuple[Part, int, list[tuple[int, int]]]]:
        for part, found in groupby(
            gap_rows(snapshot, spans, longest), lambda rows: snapshot.part_at(rows[0])
        ):
            while ranges := list(islice(found, blocks_per_task)):
                yield snapshot.parts[part], int(snapshot.part_starts[part]), ranges

    def scan(task: tuple[Part, int, list[tuple[int, int]]]) -> Ints:
        return runner.run("shardwin-scan", _scan, *task, longest)

    for rows in runner.spawn_each(scan, tasks(), min(blocks_at_once, runner.threads)):
        span = np.maximum(np.searchsorted(spans.starts, rows, "right") - 1, 0)
        yield rows[(rows > spans.starts[span]) & (rows < spans.stops[span])]


def _scan(part: Part, origin: int, ranges: list[tuple[int, int]], longest: float) -> Ints:
    rows = []
    for start, stop in ranges:
        times = part.read(TIME, start - origin, stop - origin)
        rows.append(start + np.flatnonzero(time_steps(times, times[0]) > longest))
    return np.concatenate(rows)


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
        floors = self.floors
        if self.rule.window.cover:
            # Each range gets a second run, which is its last possible anchor unless the first run ends with that.
            is_short = (highs > lows) & ((highs - 1 - firsts) % geometry.stride > 0)
            firsts = np.column_stack([firsts, highs - 1]).ravel()
            counts = np.column_stack([counts, is_short]).ravel()
            floors = floors.repeat(2)
        used = counts > 0
        return Anchors(
            firsts[used], counts[used], geometry.stride, floors[used] if geometry.padding else None, slack
        )

    def lost(self) -> tuple[Anchors, Anchors]:
        """Return the anchors of the windows that an edge of the view cuts off, and of those that a gap does."""
        geometry = self.rule.geometry
        # A forecast of the view's first rows has its anchor in the context, unless an earlier range has those rows.
        begins = np.maximum(self.floors, self.begins - max(geometry.scored - geometry.anchor, 0))
        begins[1:] = np.maximum(begins[1:], self.ends[:-1])
        # Each range falls into five, any of which may be empty: edge, gap, whole, gap, edge.
        inner_begin = np.clip(self.lows_without_gaps + geometry.anchor, begins, self.ends)
        inner_end = np.clip(self.stops - geometry.after, inner_begin, self.ends)
        whole_begin = np.clip(self.lows + geometry.anchor, inner_begin, inner_end)
        whole_end = np.clip(self.ends - geometry.after, whole_begin, inner_end)
        edges = self._between(np.stack([begins, inner_end]), np.stack([inner_begin, self.ends]))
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
