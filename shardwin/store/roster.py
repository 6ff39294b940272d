"""The roster: the number that each series keeps for good, and what a store remembers of those that are gone.

A split by series goes through the numbers in order, and deals the series that are gone as well. So nothing that is
done to a store later moves a series to another side.
"""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from shardwin.util.arithmetic import Ints, ranges

Runs = tuple[tuple[int, int], ...]
"""Numbers, as the first and the length of each run of consecutive ones: ((0, 2), (5, 1)) is 0, 1, 5."""


class RosterEntry(NamedTuple):
    """What a split needs to know of a series."""

    number: int
    name: str
    metadata: Mapping[str, Any]


@dataclass(frozen=True)
class Hole:
    """Some joined `series` lack the rows that were removed from behind the source `after`. None is all series.

    If the whole of a `source` was removed, the hole closes when that comes back.
    """

    after: str
    source: str | None
    series: Sequence[str] | None


@dataclass(frozen=True)
class Roster:
    """The numbers of the series of one snapshot.

    Attributes:
        runs: The numbers of the series, in corpus order. Series beyond these get the next unused numbers.
        count: The numbers below it are given for good. An unfinished ingest may still change the others.
        founding: The numbers below it were given by the first ingest. It is 0 until that has finished.
        inherited: The series that a release without rosters had. It dealt them one by one, whatever their ids.
        ids: The metadata columns that are ids.
        gone: The series that have been removed.
        holes: Where joined series have lost rows.
        continues: By name, the series that `save` cut off another at a hole, and the name of that other.
        concatenated: Whether `concat` made it. Its members then grow in no known order.
    """

    runs: Runs = ()
    count: int = 0
    founding: int = 0
    inherited: Runs = ()
    ids: tuple[str, ...] = ()
    gone: tuple[RosterEntry, ...] = ()
    holes: tuple[Hole, ...] = ()
    continues: Mapping[str, str] = field(default_factory=dict)
    concatenated: bool = False

    @classmethod
    def by_position(cls, count: int, inherited: bool = False) -> "Roster":
        """Return the roster of arrays, or of a store that has none."""
        runs = ((0, count),) * bool(count)
        return cls(runs, count, count, runs if inherited else ())

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Roster":
        def runs(name: str) -> Runs:
            return tuple((_natural(first), _natural(length)) for first, length in fields.get(name, ()))

        return cls(
            runs("runs"),
            _natural(fields.get("count", 0)),
            _natural(fields.get("founding", 0)),
            runs("inherited"),
            tuple(fields.get("ids", ())),
            tuple(
                RosterEntry(_natural(number), name, dict(own)) for number, name, own in fields.get("gone", ())
            ),
            tuple(Hole(**hole) for hole in fields.get("holes", ())),
            dict(fields.get("continues", {})),
            bool(fields.get("concatenated")),
        )

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value}

    def numbers(self, series: int) -> Ints:
        """Return the number of each of a snapshot's `series`, in corpus order."""
        listed = numbers_in(self.runs)[:series]
        unused = max(self.count, int(listed.max(initial=-1)) + 1)
        return np.append(listed, unused + np.arange(series - len(listed)))


def numbers_in(runs: Runs) -> Ints:
    return ranges(*np.array(runs, np.int64).reshape(-1, 2).T)


def runs_of(numbers: Sequence[int] | Ints) -> Runs:
    array = np.asarray(numbers, np.int64)
    heads = np.flatnonzero(np.diff(array, prepend=-2) != 1)
    return tuple(zip(array[heads].tolist(), np.diff(heads, append=len(array)).tolist(), strict=True))


def concatenated(members: Mapping[str, tuple[Roster, Ints]], column: str) -> Roster:
    """Return the roster of a concat from each member's roster and numbers. The metadata `column` names the member.

    The founding series of all members are numbered in turn. The later ones are interleaved, so that no number depends
    on how far another member has grown. Members that were founded with 3 and 2 series number them 0, 1, 2 and 3, 4.
    The first then goes on with 5, 7, 9 and the second with 6, 8, 10.
    """
    founding = [roster.founding or len(numbers) for roster, numbers in members.values()]
    present, inherited, gone_numbers = [], [], []
    gone: list[RosterEntry] = []
    continues: dict[str, str] = {}
    for position, (name, (roster, numbers)) in enumerate(members.items()):
        present.append(_in_concat(numbers, position, founding))
        inherited.append(_in_concat(numbers_in(roster.inherited), position, founding))
        own = np.array([each.number for each in roster.gone], np.int64)
        gone_numbers.append(_in_concat(own, position, founding))
        for number, each in zip(gone_numbers[-1].tolist(), roster.gone, strict=True):
            gone.append(RosterEntry(number, f"{name}/{each.name}", {**each.metadata, column: name}))
        continues |= {f"{name}/{piece}": f"{name}/{whole}" for piece, whole in roster.continues.items()}
    roster = Roster(
        runs=runs_of(np.concatenate(present)),
        founding=sum(founding),
        inherited=runs_of(np.concatenate(inherited)),
        ids=tuple(dict.fromkeys(name for own, _ in members.values() for name in own.ids)),
        gone=tuple(gone),
        continues=continues,
        concatenated=True,
    )
    greatest = int(np.concatenate(present + gone_numbers).max(initial=-1))
    return replace(roster, count=max(greatest + 1, roster.founding))


def _in_concat(numbers: Ints, member: int, founding: Sequence[int]) -> Ints:
    later = sum(founding) + (numbers - founding[member]) * len(founding) + member
    return np.where(numbers < founding[member], numbers + sum(founding[:member]), later)


def _natural(value: Any) -> int:
    if not 0 <= operator.index(value) < 2**40:
        raise ValueError("a series' number is impossible")
    return int(value)
