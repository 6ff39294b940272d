"""A view's series as users see them, and choosing some of its series, columns and rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from shardwin.corpus.keys import as_list, find_names
from shardwin.corpus.metadata import series_metadata
from shardwin.corpus.times import instant, rows_at, time_axis
from shardwin.corpus.view import Spans, Step, View
from shardwin.errors import ShardwinError, whole_number


@dataclass(frozen=True)
class Series:
    """One series, as a view of the corpus sees it. `Corpus.series` lists them.

    Attributes:
        name: Its name in the store; "0", "1" and so on for arrays.
        rows: How many of its rows the view holds.
        index: Its number, as in `info.series`. It keeps that in every view and every later version of the store, so
            the numbers have gaps where series were removed.
        start: The first of its rows that the view holds.
        metadata: Its id columns, and what a table of metadata says of it.
        ranges: The rows that the view holds. There are several after a union, around a fold, and where a file was
            removed from a joined series. No window lies in two.

    Examples:
        >>> sw.from_arrays(np.zeros((100, 3))).split(0.8, 0.2)[1].series
        (Series(name='0', rows=20, index=0, start=80),)
    """

    name: str
    rows: int
    index: int
    start: int
    metadata: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)
    ranges: tuple[range, ...] = field(default=(), repr=False, compare=False)


def series_in_view(view: View) -> Iterator[Series]:
    snapshot = view.snapshot
    spans = view.spans
    ranges: dict[int, list[range]] = {}
    starts = spans.starts - snapshot.series_starts[spans.series]
    for position, start, rows in zip(
        spans.series.tolist(), starts.tolist(), spans.lengths.tolist(), strict=True
    ):
        ranges.setdefault(position, []).append(range(start, start + rows))
    metadata = series_metadata(snapshot)
    numbers = snapshot.series_numbers.tolist()
    for position, own in ranges.items():
        name = snapshot.series_names[position]
        rows = sum(map(len, own))
        yield Series(name, rows, numbers[position], own[0].start, dict(metadata[position]), tuple(own))


def rows_of_series(view: View, series: Any, start: int, stop: int | None) -> Spans:
    """Return the spans of the rows from `start` to `stop` of one series, counted within the view."""
    (position,) = _find_series(view, [series])
    spans = view.spans.take(view.spans.series == position)
    rows = int(spans.lengths.sum())
    stop = rows if stop is None else whole_number("stop", stop, 0)
    if not whole_number("start", start, 0) <= stop <= rows:
        name = view.snapshot.series_names[position]
        raise ShardwinError(f"Cannot read rows {start} to {stop}: series {name!r} has {rows} in this view.")
    origins = spans.starts - spans.ranks_in_series()[0]
    return spans.between(origins + int(start), origins + stop)


def selected(view: View, series: Any, columns: Any, start: Any, stop: Any) -> View:
    """Return the view that `Corpus.select` gives."""
    if series is not None:
        series = as_list(series, len(view.spans.distinct_series))
        view = _with_series(view, series)
    if columns is not None:
        columns = as_list(columns, len(view.columns))
        positions = find_names("column", columns, view.column_names)
        view = replace(view, columns=tuple(view.columns[position] for position in positions))
    spans = view.spans
    if start is not None or stop is not None:
        axis = time_axis(view.snapshot, "select(start=, stop=)")
        first = spans.floors
        last = spans.stops
        if start is not None:
            first = rows_at(view.snapshot, Spans(spans.series, first, last), instant("start", start, axis))
        if stop is not None:
            last = rows_at(view.snapshot, spans, instant("stop", stop, axis))
        spans = spans.between(first, last, floors=first)
        if not len(spans):
            raise ShardwinError(f"No row has a time from {start!r} to {stop!r}. Widen start and stop.")
    step: Step = ("select", (series, columns, start, stop), {}, None)
    return view.after(step, spans)


def _with_series(view: View, wanted: Sequence[Any]) -> View:
    """Narrow a view to some series. One that has been removed may still be named, and keeps its turn in a split."""
    gone = {each.name: each.number for each in view.snapshot.roster.gone if each.number in view.gone}
    wanted = [item.name if isinstance(item, Series) else item for item in wanted]
    named = {gone[item] for item in wanted if isinstance(item, str) and item in gone}
    present = [item for item in wanted if not (isinstance(item, str) and item in gone)]
    positions = _find_series(view, present or wanted)
    spans = view.spans.take(np.isin(view.spans.series, positions))
    return replace(view, spans=spans, gone=frozenset(named or _gone_like(view, set(positions))))


def _gone_like(view: View, chosen: set[int]) -> Iterator[int]:
    """Yield the removed series that the selection of the `chosen` positions would have taken, as far as that shows.

    Where it takes just the series of some folders or files, or with certain values in a metadata column, those are
    the ones that are alike in this.
    """
    others = set(view.spans.distinct_series.tolist()) - chosen
    if not others or not view.gone:
        yield from view.gone
        return
    traits = list(map(_traits, view.snapshot.series_names, series_metadata(view.snapshot)))
    gone = {
        each.number: _traits(each.name, each.metadata)
        for each in view.snapshot.roster.gone
        if each.number in view.gone
    }
    for trait in traits[min(chosen)]:
        values = {traits[position].get(trait) for position in chosen}
        if None not in values and values.isdisjoint(traits[position].get(trait) for position in others):
            yield from (number for number, own in gone.items() if own.get(trait) in values)


def _traits(name: str, metadata: Mapping[str, Any]) -> dict[Any, Any]:
    """Return what a series may be selected by: its metadata, and by their depth its folders and its file."""
    path = name.partition("#")[0].split("/")
    return {**{depth: tuple(path[: depth + 1]) for depth in range(len(path))}, **metadata}


def _find_series(view: View, wanted: Sequence[Any]) -> list[int]:
    """Return the positions of the wanted series in the whole snapshot."""
    positions = view.spans.distinct_series.tolist()
    names = [view.snapshot.series_names[position] for position in positions]
    wanted = [item.name if isinstance(item, Series) else item for item in wanted]
    return [positions[found] for found in find_names("series", wanted, names)]
