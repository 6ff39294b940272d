"""Dealing out whole series to the sides of a split, so that no later change of a store moves one.

The series are dealt in the order of their numbers, each at random among the sides that are owed one. So later ones
move none. Those that have been removed are dealt too, in their turn. The first series of a group or of an id is dealt,
and the others follow it.
"""

import hashlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from shardwin.corpus.keys import metadata_values, of_one_kind, spelled
from shardwin.corpus.metadata import series_metadata
from shardwin.corpus.twins import refuse_twins_on_two_sides
from shardwin.corpus.view import View
from shardwin.errors import ShardwinError, printable
from shardwin.store.read.aligned import MEMBER_COLUMN
from shardwin.store.roster import Roster, RosterEntry, numbers_in
from shardwin.store.series import id_key


class _Dealer:
    """Deals so that each side always has about its share."""

    def __init__(self, fractions: Sequence[float]) -> None:
        self._fractions = fractions
        self._owed = [0.0] * len(fractions)
        self.dealt = 0

    def next_side(self, salt: str) -> int:
        self._owed = [debt + share for debt, share in zip(self._owed, self._fractions, strict=True)]
        side = _draw([max(debt, 0) ** 2 for debt in self._owed], salt)
        self._owed[side] -= 1
        self.dealt += 1
        return side


def _draw(odds: Sequence[float], salt: str) -> int:
    """Draw by a hash, since NumPy's generators may change and a split must not."""
    bounds = np.cumsum(odds)
    digest = hashlib.sha256(salt.encode(errors="surrogatepass")).digest()
    return int(np.searchsorted(bounds, int.from_bytes(digest[:6]) / 2**48 * bounds[-1], "right"))


def deal(view: View, fractions: Sequence[float], seed: int, group: Any) -> dict[int, int]:
    """Return the side of each series in view, and of each removed one that would be, by its number.

    `group` is as in `Corpus.split`.
    """
    roster = view.snapshot.roster
    present, gone = _entries(view, with_metadata=bool(group or roster.ids or roster.concatenated))
    groups = dict(_by_ids(present + gone, roster) if group is None else _by_group(view, present, gone, group))
    alone = set(numbers_in(roster.inherited).tolist()) if group is None else set()
    entries = sorted((each for each in present + gone if each.number in groups), key=lambda each: each.number)
    next_side = _dealing(roster, fractions, seed)
    side_of_key: dict[Hashable, int] = {}
    sides = {}
    for entry in entries:
        key = groups[entry.number] or roster.continues.get(entry.name, entry.name)
        if key in side_of_key and entry.number not in alone:
            sides[entry.number] = side_of_key[key]
        else:
            sides[entry.number] = next_side(entry, groups[entry.number])
            side_of_key.setdefault(key, sides[entry.number])
    if alone:
        _refuse_ids_on_two_sides(present, sides, roster)
    if group is not False:
        refuse_twins_on_two_sides(view, sides, group is not None)
    return sides


def _dealing(
    roster: Roster, fractions: Sequence[float], seed: int
) -> Callable[[RosterEntry, tuple[Any, ...]], int]:
    """Return the function that deals the next series, which is the first of its group.

    Nothing says in which order the members of a concat grew. So each member deals its later series by itself, and
    a later group, which may turn up in any member, goes where its value alone says.
    """
    common = _Dealer(fractions)
    by_member: dict[Any, _Dealer] = {}

    def next_side(entry: RosterEntry, group: tuple[Any, ...]) -> int:
        if not roster.concatenated or entry.number < roster.founding:
            return common.next_side(f"{seed}/{entry.number}")
        if group:
            # The count differs in a second split of one side, where the first one's draws would not be uniform.
            return _draw(fractions, f"{seed}/{common.dealt}/{[spelled(value) for value in group]}")
        member = entry.metadata.get(MEMBER_COLUMN)
        dealer = by_member.setdefault(member, _Dealer(fractions))
        return dealer.next_side(f"{seed}/{member}/{dealer.dealt}")

    return next_side


def _entries(view: View, with_metadata: bool) -> tuple[list[RosterEntry], list[RosterEntry]]:
    """Return the series in view, and the removed ones that would be."""
    snapshot = view.snapshot
    positions = view.spans.distinct_series.tolist()
    metadata = series_metadata(snapshot) if with_metadata else None
    present = [
        RosterEntry(number, snapshot.series_names[position], metadata[position] if metadata else {})
        for position, number in zip(positions, snapshot.series_numbers[positions].tolist(), strict=True)
    ]
    return present, [each for each in snapshot.roster.gone if each.number in view.gone]


def _by_ids(entries: Sequence[RosterEntry], roster: Roster) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """Yield each number with its series' id, which is empty where it has none. Look-alike ids are one."""
    columns = {column.casefold() for column in roster.ids}
    for number, _, metadata in entries:
        own = [(name.casefold(), id_key(spelled(value))) for name, value in metadata.items()]
        yield number, tuple(sorted(pair for pair in own if pair[0] in columns))


def _by_group(
    view: View, present: Sequence[RosterEntry], gone: Sequence[RosterEntry], group: Any
) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """Yield each number with its series' values of `group`.

    A series that was removed before the store had these columns was in no such split, and is left out.
    """
    if group is False:
        yield from ((each.number, ()) for each in (*present, *gone))
        return
    columns = list(group) if isinstance(group, list | tuple) else [group]
    if not columns or not all(isinstance(column, str) for column in columns):
        raise ShardwinError(
            f"group is the name of a metadata or id column, or a list of them, not {group!r}."
        )
    positions = view.spans.distinct_series.tolist()
    rows = metadata_values(view.snapshot, positions, columns, f"group={group!r}")
    numbers = [each.number for each in present]
    for number, _, metadata in gone:
        folded = {name.casefold(): value for name, value in metadata.items()}
        if all(column.casefold() in folded for column in columns):
            rows.append(tuple(metadata.get(column, folded[column.casefold()]) for column in columns))
            numbers.append(number)
    roster = view.snapshot.roster
    # An earlier release told look-alike ids apart, and its stores keep their split.
    ids = set() if roster.inherited else set(map(str.casefold, roster.ids))
    for number, row in zip(numbers, of_one_kind(rows), strict=True):
        pairs = zip(columns, row, strict=True)
        yield (
            number,
            tuple(id_key(spelled(value)) if name.casefold() in ids else value for name, value in pairs),
        )


def _refuse_ids_on_two_sides(present: Sequence[RosterEntry], sides: dict[int, int], roster: Roster) -> None:
    """Raise rather than change the split that an earlier release gave, or let it leak."""
    side_of_id: dict[Hashable, int] = {}
    for number, _, metadata in present:
        own = {column: metadata[column] for column in roster.ids if column in metadata}
        if own and side_of_id.setdefault(tuple(own.items()), sides[number]) != sides[number]:
            shared = ", ".join(f"{column} {value!r}" for column, value in own.items())
            group = next(iter(own)) if len(own) == 1 else list(own)
            raise ShardwinError(
                printable(
                    f"The rows of {shared} lie in several series, and the split that an earlier release made of "
                    f"this store puts them on both sides. To keep each id on one side, pass group={group!r}, and "
                    "train anew. To keep the earlier split, pass group=False."
                )
            )
