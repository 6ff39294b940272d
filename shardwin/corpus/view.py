"""A view: the rows and columns of a snapshot that a corpus stands for, as ranges of corpus rows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.errors import ShardwinError, listing, printable
from shardwin.store.read.snapshot import Snapshot

Ints = NDArray[np.int64]

Step = tuple[str, tuple[Any, ...], dict[str, Any], int | None]
"""How a view was made: the method, its arguments, and which of its results was taken."""


@dataclass(frozen=True)
class Spans:
    """Ranges of corpus rows in corpus order, each within one series.

    `stops` are exclusive. A series may have several spans, which touch only at the snapshot's `breaks`.

    With `context`, the `x` of a window may reach back before its span, as far as that row.
    """

    series: Ints
    starts: Ints
    stops: Ints
    context: Ints | None = None

    @classmethod
    def whole(cls, snapshot: Snapshot) -> "Spans":
        starts = snapshot.series_starts
        return cls(np.arange(len(starts) - 1), starts[:-1], starts[1:])

    @classmethod
    def union(cls, *some: "Spans") -> "Spans":
        """The rows that are in any of them. Spans that meet become one."""
        table = np.hstack([np.stack([each.series, each.starts, each.stops, each.floors]) for each in some])
        series, starts, stops, floors = table[:, np.lexsort((table[1], table[0]))]
        begins = np.diff(series, prepend=-1) != 0
        begins[1:] |= starts[1:] > np.maximum.accumulate(stops)[:-1]
        heads = np.flatnonzero(begins)
        joined = cls(series[heads], starts[heads], np.maximum.reduceat(stops, heads))
        return joined.reaching_back(np.minimum.reduceat(floors, heads))

    def __len__(self) -> int:
        return len(self.series)

    @property
    def lengths(self) -> Ints:
        return self.stops - self.starts

    @property
    def floors(self) -> Ints:
        """The first row that a window of each span may take."""
        return self.starts if self.context is None else self.context

    @property
    def series_bounds(self) -> Ints:
        """The first span of each series in view, and then the number of spans."""
        return np.append(np.flatnonzero(np.diff(self.series, prepend=-1)), len(self))

    @property
    def distinct_series(self) -> Ints:
        return self.series[self.series_bounds[:-1]]

    def take(self, which: Any) -> "Spans":
        context = None if self.context is None else self.context[which]
        return Spans(self.series[which], self.starts[which], self.stops[which], context)

    def reaching_back(self, floors: Ints) -> "Spans":
        return replace(self, context=floors if (floors < self.starts).any() else None)

    def between(self, starts: Ints, stops: Ints, floors: Ints | None = None) -> "Spans":
        """Narrower spans of the same series, without those that are left empty. They reach back to `floors`."""
        narrow = Spans(self.series, np.maximum(starts, self.starts), np.minimum(stops, self.stops), floors)
        narrow = narrow.take(narrow.lengths > 0)
        return narrow.reaching_back(narrow.floors)

    def cut_at(self, rows: Ints) -> "Spans":
        """Return the spans cut at those of these rising rows that lie inside one. No window reaches back over a cut."""
        if not len(rows) or not len(self):
            return self
        owners = np.searchsorted(self.starts, rows, "left") - 1
        rows = rows[(owners >= 0) & (rows < self.stops[owners])]
        behind = np.searchsorted(self.starts, rows, "left")
        series = np.insert(self.series, behind, self.series[behind - 1])
        cut = Spans(series, np.insert(self.starts, behind, rows), np.insert(self.stops, behind - 1, rows))
        return cut.reaching_back(np.insert(self.floors, behind, rows))

    def with_context(self, rows: int) -> "Spans":
        """Return the spans of all rows that windows may take if they reach back at most `rows` rows."""
        if self.context is None:
            return self
        return Spans.union(Spans(self.series, np.maximum(self.context, self.starts - rows), self.stops))

    def ranks_in_series(self) -> tuple[Ints, Ints]:
        """Return, for each span, how many rows in view its series has before it, and how many in all."""
        bounds = self.series_bounds
        before = np.append(0, np.cumsum(self.lengths))
        counts = np.diff(bounds)
        return before[:-1] - np.repeat(before[bounds[:-1]], counts), np.repeat(
            np.diff(before[bounds]), counts
        )

    def each_series(self) -> Iterator["Spans"]:
        bounds = self.series_bounds.tolist()
        return (self.take(slice(first, stop)) for first, stop in pairwise(bounds))

    def by_part(self, snapshot: Snapshot) -> Iterator[tuple[int, slice, "Spans"]]:
        """Yield each part that has rows in view: its number, which spans lie in it, and those spans in part rows."""
        parts, firsts = np.unique(snapshot.part_at(self.starts), return_index=True)
        for part, (first, stop) in zip(parts.tolist(), pairwise([*firsts.tolist(), len(self)]), strict=True):
            own = slice(first, stop)
            origin = snapshot.part_starts[part]
            spans = Spans(self.series[own], self.starts[own] - origin, self.stops[own] - origin)
            if spans.lengths.any():
                yield part, own, spans

    def rows_before(self, rows: Ints) -> Ints:
        """Return how many rows in view lie before each of `rows`."""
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


@dataclass(frozen=True)
class View:
    """Some rows of a snapshot. `columns` are indexes among the stored features.

    `gone` are the numbers of the removed series that would be in view. They keep their turn in a split by series.
    """

    snapshot: Snapshot
    spans: Spans
    columns: tuple[int, ...]
    steps: tuple[Step, ...] = ()
    gone: frozenset[int] = frozenset()

    @classmethod
    def whole(cls, snapshot: Snapshot) -> "View":
        spans = Spans.whole(snapshot).cut_at(snapshot.breaks)
        gone = frozenset(each.number for each in snapshot.roster.gone)
        return cls(snapshot, spans, tuple(range(len(snapshot.schema.columns))), gone=gone)

    @property
    def column_names(self) -> tuple[str, ...]:
        return tuple(self.snapshot.schema.columns[column] for column in self.columns)

    @property
    def sources(self) -> list[Snapshot]:
        """The snapshot, or those that `concat` made it of."""
        return list(getattr(self.snapshot, "members", {"": self.snapshot}).values())

    @property
    def origin(self) -> str:
        """In words."""
        snapshot = self.snapshot
        if members := getattr(snapshot, "members", None):
            return listing(members, 5)
        return f"{snapshot.storage.url}, version {snapshot.version}" if snapshot.storage else "arrays"

    def after(self, step: Step, spans: Spans, gone: Iterable[int] | None = None) -> "View":
        """Return the view that a step makes of this one. Without `gone`, the step is a cut in time."""
        gone = self._gone_among(spans) if gone is None else gone
        spans = spans.cut_at(self.snapshot.breaks)
        return replace(self, spans=spans, steps=(*self.steps, step), gone=frozenset(gone))

    def _gone_among(self, spans: Spans) -> list[int]:
        """Return the removed series that are taken to have had rows in these spans, since their neighbours have."""
        if not self.gone:
            return []
        numbers = self.snapshot.series_numbers
        before = np.sort(numbers[self.spans.distinct_series])
        stays = np.isin(before, numbers[spans.series])
        gone = np.array(sorted(self.gone))
        following = np.searchsorted(before, gone)
        return list(
            gone[stays.take(following - 1, mode="clip") & stays.take(following, mode="clip")].tolist()
        )

    def require_joinable(self, other: "View") -> None:
        same_store = self.snapshot.storage and other.snapshot.storage and self.origin == other.origin
        mine, theirs = (view.snapshot.original or view.snapshot for view in (self, other))
        if mine is not theirs and not same_store:
            raise ShardwinError(
                printable(
                    f"a | b joins views of one corpus, but a is of {self.origin} and b of other rows, from "
                    f'{other.origin}. To join corpora, use sw.concat({{"a": a, "b": b}}).'
                )
            )
        if self.columns != other.columns or self.column_names != other.column_names:
            raise ShardwinError(
                f"a | b needs the same columns on both sides, but a has {listing(self.column_names)} and b has "
                f"{listing(other.column_names)}. Make them alike with select(columns=) or rename."
            )
