"""Cutting a view into views that share no row, and into folds."""

import hashlib
import math
import numbers
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from shardwin.corpus.keys import metadata_values
from shardwin.corpus.metadata import Id, series_ids
from shardwin.corpus.times import duration, instant, rows_at, time_axis, time_of_rank
from shardwin.corpus.view import Ints, Spans
from shardwin.errors import ShardwinError, ShardwinWarning, one_of, printable, whole_number
from shardwin.store.overview import plain_time
from shardwin.store.read.snapshot import Snapshot
from shardwin.store.schema import TIME

# Where a view is cut in time: at a share of its rows, with a gap beside the cut.
#
# A cut is a corpus row for each span. It may lie outside the span, which is then wholly on one side.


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


def split_spans(
    snapshot: Snapshot,
    spans: Spans,
    fractions: Sequence[float],
    by: str,
    gap: Any,
    seed: int,
    group: Any,
    context: bool,
) -> list[Spans]:
    _check(spans, by, gap, seed, group, context)
    valid = all(isinstance(share, numbers.Real) and share > 0 for share in fractions)
    if len(fractions) < 2 or not valid or not math.isclose(sum(fractions), 1, abs_tol=1e-6):
        raise ShardwinError(
            f"split takes two or more positive fractions that add up to 1, such as split(0.8, 0.2), "
            f"not {tuple(fractions)}. For numbers of rows, pass rows=."
        )
    if by == "series":
        chosen = _deal(snapshot, spans, fractions, seed, group)
        views = [spans.take(chosen == view) for view in range(len(fractions))]
    else:
        filled = spans.take(spans.lengths > 0)
        cut = Cutter(snapshot, filled, by)
        cuts = [cut(share, Gap.of(gap, snapshot)) for share in np.cumsum(fractions[:-1]).tolist()]
        views = _between_cuts(filled, cuts, context)
    for number, view in enumerate(views):
        if not view.lengths.any():
            remedy = 'another seed, or by="within"' if by == "series" else "a smaller gap, or another `by`"
            remedy = f"or another seed: the fractions count the values of {group!r}" if group else remedy
            raise ShardwinError(
                f"Splitting {_size(spans)} by {by!r} leaves the fraction {fractions[number]} "
                f"(number {number + 1}) empty. Use a larger one, {remedy}."
            )
    return views


def split_at_times(snapshot: Snapshot, spans: Spans, at: Any, gap: Any, context: bool) -> list[Spans]:
    """Cut all series at the same moments. A row that has the time of a cut comes after it."""
    axis = time_axis(snapshot, "split(at=)")
    given = list(at) if np.ndim(at) else [at]
    moments = [instant("each of at", each, axis) for each in given]
    if not moments or any(later <= earlier for earlier, later in pairwise(moments)):
        raise ShardwinError(f"at lists one or more times to cut at, each later than the last, not {at!r}.")
    _check(spans, "time", gap, 0, None, context)
    spans = spans.take(spans.lengths > 0)
    cut = Cutter(snapshot, spans, "time")
    views = _between_cuts(spans, [cut.at(moment, Gap.of(gap, snapshot)) for moment in moments], context)
    for number, view in enumerate(views):
        if not len(view):
            where = f"from {given[number - 1]!r} on" if number else f"before {given[0]!r}"
            where += f" and before {given[number]!r}" if 0 < number < len(given) else ""
            first, last = (time_of_rank(snapshot, spans, rank) for rank in (0, int(spans.lengths.sum()) - 1))
            remedy = "Move the cut, or shorten the gap" if gap else "Move the cut"
            raise ShardwinError(
                f"No row is left {where}. The times run from {plain_time(first, axis)} to "
                f"{plain_time(last, axis)}{' UTC' if axis.zone else ''}. {remedy}."
            )
    return views


def split_at_rows(snapshot: Snapshot, spans: Spans, sizes: Any, gap: Any, context: bool) -> list[Spans]:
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
    return views


def fold_spans(
    snapshot: Snapshot,
    spans: Spans,
    count: int,
    by: str,
    gap: Any,
    seed: int,
    group: Any,
    context: bool,
    walk_forward: bool,
) -> list[tuple[Spans, Spans]]:
    """The training and the validation rows of each fold."""
    _check(spans, by, gap, seed, group, context)
    count = whole_number("k", count, 1 if walk_forward else 2)
    if by == "series" and walk_forward:
        raise ShardwinError('walk_forward follows time, so it needs by="time" or by="within", and no group.')
    if by == "series":
        chosen = _deal(snapshot, spans, [1 / count] * count, seed, group)
        folds = [(spans.take(chosen != fold), spans.take(chosen == fold)) for fold in range(count)]
    else:
        spans = spans.take(spans.lengths > 0)
        folds = _folds_in_time(snapshot, spans, count, by, Gap.of(gap, snapshot), walk_forward, context)
    if not all(side.lengths.any() for fold in folds for side in fold):
        counted = f"values of {group!r}" if group else "series"
        remedy = f": each fold needs one of the {counted}" if by == "series" else " or gap"
        raise ShardwinError(
            f"Cutting {_size(spans)} into {count} folds by {by!r} leaves one side of a fold empty. Lower k{remedy}."
        )
    return folds


def _check(spans: Spans, by: str, gap: Any, seed: int, group: Any, context: bool) -> None:
    one_of("by", by, ("time", "within", "series"))
    if group is not None and by != "series":
        raise ShardwinError(
            f"group= deals out whole series, and by={by!r} cuts them. Leave out one of the two."
        )
    whole_number("seed", seed, 0)
    if not spans.lengths.any():
        raise ShardwinError("The corpus has no rows to split.")
    for name, value in (("gap", gap), ("context", context)):
        if value and by == "series":
            raise ShardwinError(
                f'{name} has no meaning with by="series", which cuts no series. Leave it out.'
            )


def _size(spans: Spans) -> str:
    return f"{spans.lengths.sum():,} rows of {len(spans.distinct_series):,} series"


def _deal(snapshot: Snapshot, spans: Spans, fractions: Sequence[float], seed: int, group: Any) -> Ints:
    """The view of each span. Series are dealt in order, at random among the views that are owed one.

    So later ones move none. With `group`, the first series of each group is dealt, and the others follow it.
    """
    indexes = spans.series.tolist()
    keys = indexes if group is None else _group_keys(snapshot, indexes, group)
    owed = [0.0] * len(fractions)
    views: dict[Any, int] = {}
    for series, key in zip(indexes, keys, strict=True):
        if key in views:
            continue
        owed = [debt + share for debt, share in zip(owed, fractions, strict=True)]
        odds = np.cumsum([max(debt, 0) ** 2 for debt in owed])
        # A hash, since NumPy's generators may change and a split must not.
        digest = hashlib.sha256(f"{seed}/{series}".encode()).digest()
        views[key] = int(np.searchsorted(odds, int.from_bytes(digest[:6]) / 2**48 * odds[-1], "right"))
        owed[views[key]] -= 1
    chosen = [views[key] for key in keys]
    if group is None:
        ids = series_ids(snapshot)
        _warn_of_shared_ids([ids[series] for series in indexes], chosen)
    return np.array(chosen)


def _group_keys(snapshot: Snapshot, indexes: Sequence[int], group: Any) -> list[Any]:
    columns = list(group) if isinstance(group, list | tuple) else [group]
    if not columns or not all(isinstance(column, str) for column in columns):
        raise ShardwinError(
            f"group is the name of a metadata or id column, or a list of them, not {group!r}."
        )
    return metadata_values(snapshot, indexes, columns, f"group={group!r}")


def _warn_of_shared_ids(ids: Sequence[Id], chosen: Sequence[int]) -> None:
    views: dict[tuple[str, ...], int] = {}
    for own, view in zip(ids, chosen, strict=True):
        if own and views.setdefault(tuple(map(str, own.values())), view) != view:
            group = next(iter(own)) if len(own) == 1 else list(own)
            shared = ", ".join(f"{column} {value!r}" for column, value in own.items())
            warnings.warn(
                printable(
                    f"The rows of {shared} lie in several series, which land on both sides of the split. "
                    f"To keep each id on one side, pass group={group!r}."
                ),
                ShardwinWarning,
                stacklevel=5,
            )
            return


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
    snapshot: Snapshot, spans: Spans, count: int, by: str, gap: Gap, walk_forward: bool, context: bool
) -> list[tuple[Spans, Spans]]:
    """The gap is taken from the training rows, so that the validation blocks leave out none."""
    cut = Cutter(snapshot, spans, by)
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
