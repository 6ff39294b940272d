"""The class of every window of some groups, from their labels and their flags of non-finite values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.plan.anchors import Excerpt
from shardwin.plan.arithmetic import Ints, offsets, owners
from shardwin.plan.groups import MIXED, NO_LABEL, NONFINITE, Cells
from shardwin.plan.window import Rows
from shardwin.read.rule import Check, Rule
from shardwin.store import schema as fields
from shardwin.store.shards import ReadCost
from shardwin.store.snapshot import Part


@dataclass(frozen=True)
class Sites:
    """Some groups, with all that a task needs to know of them.

    For each: its part and that part's first corpus row, its own first row, the one class of all its
    windows or MIXED, and whether a value near it may not be finite.
    """

    parts: Sequence[Part]
    origins: Ints
    starts: Ints
    only: Ints
    suspect: NDArray[np.bool_]
    anchors: Excerpt


def classify(rule: Rule, sites: Sites, cost: ReadCost, at_anchor: bool = False) -> tuple[Ints, Ints]:
    """The corpus row and the class of each anchor. Those of unusable windows are negative.

    With `at_anchor` the class is that of the anchor's own row, whatever the label rule.
    """
    rows, bounds = sites.anchors.rows(), offsets(sites.anchors.sizes)
    classes = np.repeat(sites.only, sites.anchors.sizes)
    for site in np.flatnonzero(((sites.only == MIXED) | sites.suspect) & (sites.anchors.sizes > 0)).tolist():
        own, part = slice(bounds[site], bounds[site + 1]), sites.parts[site]
        starts = rows[own] - (sites.origins[site] + rule.geometry.anchor)
        if sites.only[site] == MIXED:
            classes[own] = _labels(rule, part, starts, cost, at_anchor)
        if sites.suspect[site]:
            spoilt = np.any([_spoilt(check, part, starts, cost) for check in rule.checks], axis=0)
            classes[own] += NONFINITE * (spoilt & (classes[own] >= 0))
    return rows, classes


def count_windows(rule: Rule, sites: Sites, groups: Ints, at_anchor: bool) -> Cells:
    """The scan task."""
    classes = classify(rule, sites, ReadCost(), at_anchor)[1]
    return Cells.tally(groups[owners(sites.anchors.sizes)], classes)


def window_times(rule: Rule, sites: Sites, rows: Ints, sizes: Ints, cost: ReadCost) -> NDArray[Any]:
    """The time of the last row of the windows anchored at `rows`, of which each site has `sizes`."""
    times, bounds = rule.schema.spec(fields.TIME).empty(len(rows)), offsets(sizes)
    for site in np.flatnonzero(sizes).tolist():
        own = slice(bounds[site], bounds[site + 1])
        lasts = rows[own] + (rule.geometry.x.last - rule.geometry.anchor - sites.origins[site])
        first = int(lasts.min())
        times[own] = sites.parts[site].read(fields.TIME, first, int(lasts.max()) + 1, cost)[lasts - first]
    return times


def first_nonfinite(rule: Rule, part: Part, start: int) -> tuple[int, int]:
    """The part row and the value column of a non-finite value in the window at the part row `start`."""
    for check in rule.checks:
        rows = check.rows
        bits = part.read(fields.NONFINITE, start + rows.first, start + rows.last + 1)[:: rows.step]
        flags = np.unpackbits(bits & np.frombuffer(check.bits, np.uint8), axis=1, bitorder="little")
        if flags.any():
            row, column = np.argwhere(flags)[0].tolist()
            return start + rows.first + row * rows.step, column
    raise AssertionError("the window is finite")


def _labels(rule: Rule, part: Part, starts: Ints, cost: ReadCost, at_anchor: bool) -> NDArray[Any]:
    assert rule.labels is not None and rule.geometry.y is not None
    pooled = rule.at in ("max", "majority") and not at_anchor
    rows = rule.geometry.y if pooled else Rows(rule.geometry.anchor)
    labels = _read(part, fields.label_field(rule.labels.name), starts, rows, cost)
    if not pooled:
        return labels[starts - int(starts[0])]
    best, most = np.full(len(starts), NO_LABEL), np.ones(len(starts), np.int64)
    for label in np.unique(labels[labels >= 0]).tolist():
        counts = _window_sums(labels == label, starts, rows)
        best[counts >= most] = label
        if rule.at == "majority":
            np.maximum(most, counts, out=most)
    return best


def _spoilt(check: Check, part: Part, starts: Ints, cost: ReadCost) -> NDArray[np.bool_]:
    bits = _read(part, fields.NONFINITE, starts, check.rows, cost)
    return _window_sums(np.any(bits & np.frombuffer(check.bits, np.uint8), axis=1), starts, check.rows) > 0


def _read(part: Part, field: str, starts: Ints, rows: Rows, cost: ReadCost) -> NDArray[Any]:
    return part.read(field, int(starts[0]) + rows.first, int(starts[-1]) + rows.last + 1, cost)


def _window_sums(flags: Any, starts: Ints, rows: Rows) -> Ints:
    """How many of each window's `rows` are flagged. `flags` begins at the first of the first window's."""
    running = np.zeros((len(flags) // rows.step + 2, rows.step), np.int64)
    running.ravel()[rows.step : rows.step + len(flags)] = flags
    totals, places = running.cumsum(0).ravel(), starts - int(starts[0])
    sums: Ints = totals[places + rows.count * rows.step] - totals[places]
    return sums
