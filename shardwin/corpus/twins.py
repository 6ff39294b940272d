"""The guard against a split that puts a file on one side and its copy on another."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from itertools import combinations

import numpy as np

from shardwin.corpus.view import View
from shardwin.errors import ShardwinError, printable
from shardwin.store.read.snapshot import Snapshot
from shardwin.store.schema import FEATURES

_COMPARED_ROWS = 256
_COMPARED_SERIES = 4


def refuse_twins_on_two_sides(view: View, sides: Mapping[int, int], is_grouped: bool) -> None:
    """Raise if series from files with the same contents are on different `sides`, which are by series number."""
    snapshot = view.snapshot
    numbers = snapshot.series_numbers.tolist()
    in_view = set(view.spans.distinct_series.tolist())
    by_contents: dict[Hashable, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for position, contents in _contents(view):
        if position in in_view:
            by_contents[contents][sides[numbers[position]]].append(position)
    for by_side in by_contents.values():
        # Digests can be equal by chance, so the rows decide. A few series of each side are enough for that.
        for one_side, other_side in combinations(by_side.values(), 2):
            for first in one_side[:_COMPARED_SERIES]:
                for second in other_side[:_COMPARED_SERIES]:
                    if _have_the_same_rows(snapshot, first, second):
                        raise _error(snapshot.series_names[first], snapshot.series_names[second], is_grouped)


def _contents(view: View) -> Iterator[tuple[int, Hashable]]:
    """Yield the position of each series that is from one file, with the file's size and digest and its index there."""
    offset = 0
    for source in view.sources:
        is_joined = source.manifest and source.manifest.schema.joined
        first = offset
        for part in () if is_joined else source.indexes:
            for record, positions in zip(part.sources, part.source_series().values(), strict=True):
                for index, position in enumerate(positions if record.get("digest") else ()):
                    yield first + position, (record["size"], record["digest"], index)
            first += len(part.series_rows)
        offset += len(source.series_names)


def _have_the_same_rows(snapshot: Snapshot, first: int, second: int) -> bool:
    """Whether two series begin and end alike. Rows that never change are those of any sensor at rest."""
    ends = []
    for position in (first, second):
        start, stop = snapshot.series_starts[position : position + 2].tolist()
        count = min(stop - start, _COMPARED_ROWS)
        ends.append(
            np.concatenate([snapshot.read(FEATURES, row, row + count) for row in (start, stop - count)])
        )
    is_at_rest = np.array_equal(ends[0][1:], ends[0][:-1], equal_nan=True)
    return not is_at_rest and np.array_equal(ends[0], ends[1], equal_nan=True)


def _error(first: str, second: str, is_grouped: bool) -> ShardwinError:
    anyway = "" if is_grouped else " If they are two recordings all the same, pass group=False."
    return ShardwinError(
        printable(
            f"The series {first!r} and {second!r} are from files with the same contents, and this split puts them on "
            f"different sides, so a model would be scored on rows that it was trained on. Take one of them out with "
            f"`shardwin remove`, which moves no other series.{anyway}"
        )
    )
