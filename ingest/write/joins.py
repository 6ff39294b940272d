"""Whether files may be joined: each series must go on in time or by the files' names, and keep its spelling."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from shardwin.ingest.plan.order import comes_before, unknown_order
from shardwin.store.index import PartIndex
from shardwin.store.overview import plain_time
from shardwin.store.schema import TimeAxis
from shardwin.store.series import ALL, id_key, ids_in

_TO_INSERT = (
    "To add a file that belongs earlier, first `shardwin remove` those after it, if you still have them. Then name it "
    "and them, with --replace."
)


class Clash(NamedTuple):
    """Why two files cannot be joined. `earlier` and `later` are their paths."""

    earlier: str
    later: str
    reason: str


class _PieceEnds(NamedTuple):
    """One file's rows of a series: the `command` that added it, its first and last time, and whether a time repeats."""

    path: str
    name: str
    command: int
    first: Any
    last: Any
    repeats: bool


class SeriesEnds:
    """The last piece of each series, in parts that are given in order."""

    def __init__(self, axis: TimeAxis | None) -> None:
        self.order: tuple[int, ...] = ()
        self.pieces: dict[str, _PieceEnds] = {}
        self._axis = axis

    def follow(self, parts: Iterable[PartIndex], placed: Collection[str] = ()) -> Clash | None:
        """Take these parts in, unless a series does not go on in them.

        The sources that are `placed` have had their place for some time, so their names no longer matter.
        """
        pieces: dict[str, _PieceEnds] = {}
        order = self.order
        for part in parts:
            order = part.order
            for series, piece in _pieces_of(part):
                if before := pieces.get(series) or self.pieces.get(series):
                    reason = None
                    if self._axis:
                        reason = _step_back(series, before, piece, self._axis)
                    elif piece.name not in placed:
                        reason = _out_of_order(before, piece)
                    if reason:
                        return Clash(before.path, piece.path, reason)
                pieces[series] = piece
        self.pieces |= pieces
        self.order = order
        return None


def _step_back(series: str, before: _PieceEnds, piece: _PieceEnds, axis: TimeAxis) -> str | None:
    """Time may stand still at a join where it does so within a file."""
    if piece.first > before.last or (piece.first == before.last and (before.repeats or piece.repeats)):
        return None
    what = "overlaps" if piece.last >= before.first else "steps back"
    advice = _TO_INSERT
    if before.command == piece.command and not comes_before(before.name, piece.name):
        advice = (
            "If the names do not sort by time, ingest the files one by one, in their order, into a new store."
        )
    return (
        f"time {what} at a join of the series {series!r}: {before.path} ends at {plain_time(before.last, axis)}, and "
        f"{piece.path} begins at {plain_time(piece.first, axis)}. Files are joined in the order of their names, and "
        f"an append goes last. Trim one of them, or pass --series if they hold different series. {advice}"
    )


def _out_of_order(before: _PieceEnds, piece: _PieceEnds) -> str | None:
    """A later command says that its files come later, unless their names say otherwise."""
    is_ordered = comes_before(before.name, piece.name)
    if is_ordered is None:
        return unknown_order(before.path, piece.path) if before.command == piece.command else None
    if is_ordered:
        return None
    return (
        f"{piece.path} would be joined after {before.path}, although its name comes first, and there are no times to "
        f"say which is right. If it does come later, rename it. {_TO_INSERT}"
    )


class Spellings:
    """The ids so far. Two that look alike are different series only where one file has both."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_key: dict[str, set[str]] = defaultdict(set)
        self._names: set[str] = set()
        self._add(names)

    def follow(self, parts: Sequence[PartIndex], insisted: Collection[str]) -> Clash | None:
        """Take the ids of these parts in, up to one that is misspelled. The paths in `insisted` may have any."""
        for part in parts:
            for path, pairs in groupby(ids_in(part), lambda pair: pair[0]["path"]):
                own = dict.fromkeys(text or ALL for _, text in pairs)
                new = [name for name in own if name not in self._names]
                for name in new if path not in insisted else ():
                    if others := sorted(self._by_key[id_key(name)] - own.keys()):
                        reason = (
                            f"{path} has the id {name!r}, where an earlier file has {others[0]!r}. If they are one "
                            "series, spell them alike. If they are two, name this file itself and pass --replace."
                        )
                        return Clash(path, path, reason)
                self._add(new)
        return None

    def _add(self, names: Iterable[str]) -> None:
        for name in names:
            self._names.add(name)
            self._by_key[id_key(name)].add(name)


def _pieces_of(part: PartIndex) -> Iterator[tuple[str, _PieceEnds]]:
    for position, (source, text) in enumerate(ids_in(part)):
        first, last, repeats = (0, 0, 0) if part.series_times is None else part.series_times[position]
        yield (
            text or ALL,
            _PieceEnds(source["path"], source["name"], part.order[0], first, last, bool(repeats)),
        )
