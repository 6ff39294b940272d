"""Cutting a view into views that share no row."""

import hashlib
import math
import numbers
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardwin.corpus.ids import Id, series_ids
from shardwin.corpus.spans import Ints, Spans
from shardwin.corpus.times import duration, rows_at, time_axis, time_of_rank
from shardwin.errors import ShardwinError, ShardwinWarning, listing, one_of, printable, whole_number
from shardwin.parts.snapshot import Snapshot
from shardwin.store.schema import TIME


def split_spans(
    snapshot: Snapshot, spans: Spans, fractions: Sequence[float], by: str, gap: Any, seed: int, group: Any
) -> list[Spans]:
    one_of("by", by, ("time", "within", "series"))
    if group is not None and by != "series":
        raise ShardwinError(
            f"group= deals out whole series, and by={by!r} cuts them. Leave out one of the two."
        )
    whole_number("seed", seed, 0)
    valid = all(isinstance(share, numbers.Real) and share > 0 for share in fractions)
    if len(fractions) < 2 or not valid or not math.isclose(sum(fractions), 1, abs_tol=1e-6):
        raise ShardwinError(
            f"split takes two or more positive fractions that add up to 1, such as split(0.8, 0.2), "
            f"not {tuple(fractions)}."
        )
    if not spans.lengths.any():
        raise ShardwinError("The corpus has no rows to split.")
    views = _by_series(snapshot, spans, fractions, gap, seed, group) if by == "series" else None
    views = views or _by_cuts(snapshot, spans.take(spans.lengths > 0), fractions, by, gap)
    for number, view in enumerate(views):
        if not view.lengths.any():
            remedy = 'another seed, or by="within"' if by == "series" else "a smaller gap, or another `by`"
            remedy = f"or another seed: the fractions count the values of {group!r}" if group else remedy
            raise ShardwinError(
                f"Splitting {spans.lengths.sum():,} rows of {len(spans):,} series by {by!r} leaves the "
                f"fraction {fractions[number]} (number {number + 1}) empty. Use a larger one, {remedy}."
            )
    return views


def _by_series(
    snapshot: Snapshot, spans: Spans, fractions: Sequence[float], gap: Any, seed: int, group: Any
) -> list[Spans]:
    """Deal the series in order, at random among the views that are owed one, so later ones move none.

    With `group`, the first series of each group is dealt, and the others follow it.
    """
    if gap:
        raise ShardwinError('gap has no meaning with by="series", which cuts no series. Leave it out.')
    indexes = spans.series.tolist()
    all_ids = series_ids(snapshot)
    ids = [all_ids[series] for series in indexes]
    keys = indexes if group is None else _group_keys(group, ids, [snapshot.series_names[i] for i in indexes])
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
        _warn_of_shared_ids(ids, chosen)
    return [spans.take(np.equal(chosen, view)) for view in range(len(fractions))]


def _group_keys(group: Any, ids: Sequence[Id], names: Sequence[str]) -> list[Any]:
    columns = list(group) if isinstance(group, list | tuple) else [group]
    if not columns or not all(isinstance(column, str) for column in columns):
        raise ShardwinError(f"group is the name of an id column, or a list of them, not {group!r}.")
    keys = []
    for name, own in zip(names, ids, strict=True):
        values = {column.casefold(): value for column, value in own.items()}
        if any(column.casefold() not in values for column in columns):
            has = f"Its ids are {listing(own)}." if own else "Ingest the files with that column in --series."
            raise ShardwinError(printable(f"group={group!r} is no id of the series {name!r}. {has}"))
        keys.append(tuple(values[column.casefold()] for column in columns))
    return keys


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


def _by_cuts(snapshot: Snapshot, spans: Spans, fractions: Sequence[float], by: str, gap: Any) -> list[Spans]:
    in_rows = isinstance(gap, numbers.Integral) and not isinstance(gap, np.timedelta64)
    rows = whole_number("gap", gap, 0) if in_rows else 0
    pause = 0 if in_rows else duration("gap", gap, time_axis(snapshot, "A gap that is not a number of rows"))
    if snapshot.schema.time and snapshot.schema.time.kind == "int":
        pause = math.ceil(pause)  # Added to a float, large integer times would lose their last digits.
    if by == "time" and snapshot.schema.time is None and len(spans) > 1:
        warnings.warn(
            'The corpus has no times, so split(by="time") takes the series to follow one another in their '
            'order. If they ran side by side, use by="within" or by="series".',
            ShardwinWarning,
            stacklevel=4,
        )
    cut = _cut_within if by == "within" else _cut_at_time if snapshot.schema.time else _cut_in_order
    views = []
    starts = spans.starts
    for share in np.cumsum(fractions[:-1]).tolist():
        stops, resumes = cut(snapshot, spans, share, rows, pause)
        views.append(spans.between(starts, stops))
        starts = resumes
    return [*views, spans.between(starts, spans.stops)]


def _cut_within(snapshot: Snapshot, spans: Spans, share: float, rows: int, pause: float) -> tuple[Ints, Ints]:
    """Like the other cuts: the row of each span where the earlier view stops, and where the later starts."""
    cuts = spans.starts + np.rint(spans.lengths * share).astype(np.int64)
    if not pause:
        return cuts, cuts + rows
    firsts = [snapshot.read(TIME, row, row + 1)[0] for row in np.minimum(cuts, spans.stops - 1).tolist()]
    return cuts, np.maximum(cuts, rows_at(snapshot, spans, np.array(firsts) + pause))


def _cut_in_order(
    snapshot: Snapshot, spans: Spans, share: float, rows: int, pause: float
) -> tuple[Ints, Ints]:
    cuts = spans.starts + round(int(spans.lengths.sum()) * share) - spans.rows_before(spans.starts)
    return cuts, cuts + rows


def _cut_at_time(
    snapshot: Snapshot, spans: Spans, share: float, rows: int, pause: float
) -> tuple[Ints, Ints]:
    total = int(spans.lengths.sum())
    rank = round(total * share)
    if rank + rows >= total:
        return spans.stops, spans.stops
    when = time_of_rank(snapshot, spans, rank)
    cuts = rows_at(snapshot, spans, when)
    if not rows:
        return cuts, rows_at(snapshot, spans, when + pause) if pause else cuts
    # The gap follows the cut in every series that is cut, and runs on into the next where one ends.
    onward = rows_at(snapshot, spans, time_of_rank(snapshot, spans, rank + rows))
    return cuts, np.maximum(onward, cuts + rows * (cuts > spans.starts))
