"""Cutting a view into views that share no row, and into folds."""

import math
import numbers
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from shardwin.corpus.cuts import Cutter, Gap, warn_of_overlap
from shardwin.corpus.dealing import deal
from shardwin.corpus.times import instant, time_axis, time_of_rank
from shardwin.corpus.view import Ints, Spans, View
from shardwin.errors import ShardwinError, one_of, whole_number
from shardwin.store.overview import plain_time
from shardwin.store.read.snapshot import Snapshot


@dataclass(frozen=True)
class SplitRule:
    """The arguments that `Corpus.split` and `Corpus.kfold` share."""

    by: str | None
    gap: Any
    seed: int
    group: Any
    context: bool

    @property
    def way(self) -> str:
        """`by`, or its default."""
        return ("time" if self.group is None else "series") if self.by is None else self.by

    @property
    def keywords(self) -> dict[str, Any]:
        return dict(vars(self))


class _Side(NamedTuple):
    """One result of a split. `gone` is as in `View.after`."""

    spans: Spans
    gone: frozenset[int] | None = None


def split_view(view: View, fractions: tuple[float, ...], rule: SplitRule, rows: Any, at: Any) -> list[View]:
    if at is not None:
        if fractions or rule.group is not None or rows is not None or rule.by not in (None, "time"):
            raise ShardwinError(
                "at= cuts all series at given times, so it takes no fractions, `by`, group or rows."
            )
        sides = list(map(_Side, _split_at_times(view.snapshot, view.spans, at, rule)))
    elif rows is None:
        sides = _split_by_fractions(view, fractions, rule)
    elif fractions or rule.group is not None or rule.by not in (None, "within"):
        raise ShardwinError("rows= cuts within each series, so it takes no fractions, `by` or group.")
    else:
        sides = list(map(_Side, _split_at_rows(view.snapshot, view.spans, rows, rule.gap, rule.context)))
    keywords = rule.keywords | {"rows": rows, "at": at}
    return [view.after(("split", fractions, keywords, taken), *side) for taken, side in enumerate(sides)]


def fold_views(view: View, count: int, rule: SplitRule, walk_forward: bool) -> list[tuple[View, View]]:
    """Return the training and the validation view of each fold."""
    keywords = rule.keywords | {"walk_forward": walk_forward}

    def made(taken: int, side: _Side) -> View:
        return view.after(("kfold", (count,), keywords, taken), *side)

    folds = enumerate(_folds(view, count, rule, walk_forward))
    return [(made(2 * fold, train), made(2 * fold + 1, val)) for fold, (train, val) in folds]


def _split_by_fractions(view: View, fractions: Sequence[float], rule: SplitRule) -> list[_Side]:
    _check(view.spans, rule)
    valid = all(isinstance(share, numbers.Real) and share > 0 for share in fractions)
    if len(fractions) < 2 or not valid or not math.isclose(sum(fractions), 1, abs_tol=1e-6):
        raise ShardwinError(
            f"split takes two or more positive fractions that add up to 1, such as split(0.8, 0.2), "
            f"not {tuple(fractions)}. For numbers of rows, pass rows=."
        )
    if rule.way == "series":
        dealt = deal(view, fractions, rule.seed, rule.group)
        sides = [_dealt(view, dealt, [side]) for side in range(len(fractions))]
    else:
        filled = view.spans.take(view.spans.lengths > 0)
        cut = Cutter(view.snapshot, filled, rule.way)
        cuts = [cut(share, Gap.of(rule.gap, view.snapshot)) for share in np.cumsum(fractions[:-1]).tolist()]
        sides = list(map(_Side, _between_cuts(filled, cuts, rule.context)))
    for number, side in enumerate(sides):
        if not side.spans.lengths.any():
            remedy = "a smaller gap, or another `by`"
            if rule.way == "series":
                remedy = f"or another seed: the fractions count {_counted(view, rule)}"
            raise ShardwinError(
                f"Splitting {_size(view.spans)} by {rule.way!r} leaves the fraction {fractions[number]} "
                f"(number {number + 1}) empty. Use a larger one, {remedy}."
            )
    if rule.way == "within":
        warn_of_overlap(view.snapshot, pairwise(side.spans for side in sides))
    return sides


def _split_at_times(snapshot: Snapshot, spans: Spans, at: Any, rule: SplitRule) -> list[Spans]:
    """Cut all series at the same moments. A row that has the time of a cut comes after it."""
    axis = time_axis(snapshot, "split(at=)")
    given = list(at) if np.ndim(at) else [at]
    moments = [instant("each of at", each, axis) for each in given]
    if not moments or any(later <= earlier for earlier, later in pairwise(moments)):
        raise ShardwinError(f"at lists one or more times to cut at, each later than the last, not {at!r}.")
    _check(spans, rule)
    gap = Gap.of(rule.gap, snapshot)
    spans = spans.take(spans.lengths > 0)
    cut = Cutter(snapshot, spans, "time")
    views = _between_cuts(spans, [cut.at(moment, gap) for moment in moments], rule.context)
    for number, view in enumerate(views):
        if not len(view):
            where = f"from {given[number - 1]!r} on" if number else f"before {given[0]!r}"
            where += f" and before {given[number]!r}" if 0 < number < len(given) else ""
            first, last = (time_of_rank(snapshot, spans, rank) for rank in (0, int(spans.lengths.sum()) - 1))
            remedy = "Move the cut, or shorten the gap" if rule.gap else "Move the cut"
            raise ShardwinError(
                f"No row is left {where}. The times run from {plain_time(first, axis)} to "
                f"{plain_time(last, axis)}{' UTC' if axis.zone else ''}. {remedy}."
            )
    return views


def _split_at_rows(snapshot: Snapshot, spans: Spans, sizes: Any, gap: Any, context: bool) -> list[Spans]:
    """Cut each series into views of the given numbers of rows.

    Each series gives each view its number of rows. The one size that is None takes what is left.
    """
    listed = list(sizes) if isinstance(sizes, list | tuple | np.ndarray) else []
    if len(listed) < 2 or sum(size is None for size in listed) > 1:
        raise ShardwinError(
            "rows lists how many rows of each series go to each of two or more views, of which one may be None "
            f"for the rest, such as rows=(8640, 2880) or rows=(None, 48); not {sizes!r}."
        )
    listed = [None if size is None else whole_number("Each of rows", size, 1) for size in listed]
    gap = whole_number("With rows=, gap counts rows too, and", gap, 0)
    fixed = sum(size or 0 for size in listed) + gap * (len(listed) - 1)
    before, totals = spans.ranks_in_series()
    needed = fixed + (None in listed)
    if len(short := np.flatnonzero(totals < needed)):
        name = snapshot.series_names[spans.series[short[0]]]
        raise ShardwinError(
            f"rows={tuple(listed)} takes {needed:,} rows of each series, but {name!r} "
            f"has {totals[short[0]]:,} here. Each number is the size of a view. Lower them, or leave short series "
            "out with select(series=)."
        )
    views = []
    starts = spans.starts - before
    for size in listed:
        stops = starts + (totals - fixed if size is None else size)
        views.append(spans.between(starts, stops, spans.floors if context else None))
        starts = stops + gap
    warn_of_overlap(snapshot, pairwise(views))
    return views


def _folds(view: View, count: int, rule: SplitRule, walk_forward: bool) -> list[tuple[_Side, _Side]]:
    snapshot = view.snapshot
    _check(view.spans, rule)
    count = whole_number("k", count, 1 if walk_forward else 2)
    if rule.way == "series" and walk_forward:
        raise ShardwinError('walk_forward follows time, so it needs by="time" or by="within", and no group.')
    if rule.way == "series":
        dealt = deal(view, [1 / count] * count, rule.seed, rule.group)
        every = set(range(count))
        folds = [(_dealt(view, dealt, every - {fold}), _dealt(view, dealt, [fold])) for fold in range(count)]
    else:
        spans = view.spans.take(view.spans.lengths > 0)
        gap = Gap.of(rule.gap, snapshot)
        cut = Cutter(snapshot, spans, rule.way)
        found = _folds_in_time(cut, spans, count, gap, walk_forward, rule.context)
        folds = [(_Side(train), _Side(val)) for train, val in found]
    if not all(side.spans.lengths.any() for fold in folds for side in fold):
        remedy = f": each fold needs one of {_counted(view, rule)}" if rule.way == "series" else " or gap"
        raise ShardwinError(
            f"Cutting {_size(view.spans)} into {count} folds by {rule.way!r} leaves one side of a fold empty. "
            f"Lower k{remedy}."
        )
    if rule.way == "within":
        blocks = [folds[0][0].spans] * walk_forward + [val.spans for _, val in folds]
        warn_of_overlap(snapshot, pairwise(blocks))
    return folds


def _check(spans: Spans, rule: SplitRule) -> None:
    one_of("by", rule.way, ("time", "within", "series"))
    if rule.group is not None and rule.way != "series":
        raise ShardwinError(
            f"group= deals out whole series, and by={rule.way!r} cuts them. Leave out one of the two."
        )
    whole_number("seed", rule.seed, 0)
    if not spans.lengths.any():
        raise ShardwinError("The corpus has no rows to split.")
    for name, value in (("gap", rule.gap), ("context", rule.context)):
        if value and rule.way == "series":
            raise ShardwinError(
                f'{name} has no meaning with by="series", which cuts no series. Leave it out.'
            )


def _counted(view: View, rule: SplitRule) -> str:
    """Say what a split by series deals out."""
    what = f"the values of {rule.group!r}" if rule.group else "the series"
    what += ", with those that were removed" * bool(view.gone)
    if rule.group is None and view.snapshot.roster.ids:
        what += ". The series with one id count as one, unless you pass group=False"
    return what


def _size(spans: Spans) -> str:
    return f"{spans.lengths.sum():,} rows of {len(spans.distinct_series):,} series"


def _dealt(view: View, sides: Mapping[int, int], wanted: Collection[int]) -> _Side:
    """Return the series that were dealt to the `wanted` sides."""
    numbers = [number for number, side in sides.items() if side in wanted]
    spans = view.spans.take(np.isin(view.snapshot.series_numbers[view.spans.series], numbers))
    return _Side(spans, view.gone.intersection(numbers))


def _between_cuts(spans: Spans, cuts: Iterable[tuple[Ints, Ints]], context: bool) -> list[Spans]:
    """Return the views before, between and after some cuts, each of which comes with the end of its gap."""
    floors = spans.floors if context else None
    views = []
    starts = spans.starts
    for stops, resumes in cuts:
        views.append(spans.between(starts, stops, floors))
        starts = resumes
    return [*views, spans.between(starts, spans.stops, floors)]


def _folds_in_time(
    cut: Cutter, spans: Spans, count: int, gap: Gap, walk_forward: bool, context: bool
) -> list[tuple[Spans, Spans]]:
    """The gap is taken from the training rows, so that the validation blocks leave out none."""
    blocks = count + walk_forward
    folds = []
    for block in range(walk_forward, blocks):
        starts, before = cut(block / blocks, -gap) if block else (spans.starts, spans.starts)
        stops, after = cut((block + 1) / blocks, gap) if block + 1 < blocks else (spans.stops, spans.stops)
        train = spans.between(spans.starts, before)
        if not walk_forward:
            train = Spans.union(train, spans.between(after, spans.stops))
        folds.append((train, spans.between(starts, stops, spans.floors if context else None)))
    return folds
