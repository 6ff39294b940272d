"""Finding the series, the columns and the metadata that a caller names."""

import numbers
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from shardwin.corpus.metadata import series_metadata
from shardwin.errors import ShardwinError, listing, printable
from shardwin.store.read.snapshot import Snapshot


def metadata_values(
    snapshot: Snapshot, indexes: Iterable[int], columns: Sequence[str], asker: str
) -> list[tuple[Any, ...]]:
    """Return each series' values in some metadata columns, whose case need not match. `asker` is named in errors."""
    metadata = series_metadata(snapshot)
    found = []
    for index in indexes:
        own = metadata[index]
        folded = {column.casefold(): value for column, value in own.items()}
        if missing := [column for column in columns if column.casefold() not in folded]:
            has = f"It has {listing(own)}." if own else "It has no metadata."
            if any(missing[0].casefold() in map(str.casefold, other) for other in metadata):
                has = "Its cell is empty, or differs between its joined files."
            raise ShardwinError(
                printable(
                    f"{asker} needs {missing[0]!r} of each series, and {snapshot.series_names[index]!r} lacks it. "
                    f"{has} Give it with --metadata or --series at ingest, or with metadata= in from_arrays."
                )
            )
        found.append(tuple(own.get(column, folded[column.casefold()]) for column in columns))
    return of_one_kind(found)


def of_one_kind(rows: Sequence[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    """Return numbers as text where their column also has them as text: the subjects 3 and "3" are one."""
    columns = []
    for values in zip(*rows, strict=True):
        texts = {value for value in values if isinstance(value, str)}
        columns.append([spelled(value) if spelled(value) in texts else value for value in values])
    return list(zip(*columns, strict=True))


def spelled(value: Any) -> str:
    """Return a value of metadata as text, which is the same for 3, 3.0 and "3"."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def find_names(kind: str, wanted: Sequence[Any], names: Sequence[str]) -> list[int]:
    """Return the index of each wanted item, given by name or by position, among `names`."""
    by_name = {name: position for position, name in enumerate(names)}
    positions = []
    for item in map(_plain, wanted):
        if isinstance(item, str) and item in by_name:
            positions.append(by_name[item])
        elif (
            isinstance(item, numbers.Integral)
            and not isinstance(item, bool)
            and -len(names) <= int(item) < len(names)
        ):
            positions.append(int(item) % len(names))
        else:
            raise ShardwinError(f"There is no {kind} {item!r}. The {len(names):,} here are {listing(names)}.")
    if not positions or len(set(positions)) < len(positions):
        raise ShardwinError(f"Name at least one {kind}, and each only once, not [{listing(wanted)}].")
    return positions


def new_names(given: Any, names: Sequence[str], visible: Sequence[int], features: int) -> list[str]:
    """Return `names`, which are those of the features and then the targets, as `Corpus.rename` changes them.

    `visible` are the indexes of the view's features, and `features` is the number of stored ones. A feature that is
    out of view gives up its name to one that is renamed, and gets a trailing underscore.
    """
    in_view = [*visible, *range(features, len(names))]
    if isinstance(given, Mapping):
        positions = find_names("column", list(given), [names[index] for index in in_view]) if given else []
        changes = {in_view[position]: name for position, name in zip(positions, given.values(), strict=True)}
    elif isinstance(_plain(given), list | tuple) and len(given) == len(visible):
        changes = dict(zip(visible, _plain(given), strict=True))
    else:
        raise ShardwinError(
            f'rename takes a dict such as {{"old": "new"}}, or a list with a name for each of the {len(visible):,} '
            f"features, not {given!r}."
        )
    if odd := [name for name in changes.values() if not isinstance(name, str) or not name]:
        raise ShardwinError(f"A column's new name must be text that is not empty, not {odd[0]!r}.")
    result = [changes.get(index, name) for index, name in enumerate(names)]
    counts = Counter(result[index] for index in in_view)
    if twice := [name for index, name in changes.items() if counts[name] > 1 and name != names[index]]:
        raise ShardwinError(
            f"Two columns would be called {twice[0]!r}. Rename the other one in the same call."
        )
    for index in set(range(features)).difference(visible):
        if result[index] in changes.values():
            while result.count(result[index]) > 1:
                result[index] += "_"
    return result


def _plain(value: Any) -> Any:
    """An array, a tensor or a column of a data frame as Python's own lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def as_list(wanted: Any, count: int) -> list[Any]:
    if isinstance(wanted, slice):
        return list(range(count)[wanted])
    wanted = _plain(wanted)
    single = isinstance(wanted, str | numbers.Integral) or not isinstance(wanted, Iterable)
    items = [wanted] if single else list(wanted)
    if single or not items or not all(isinstance(_plain(item), bool) for item in items):
        return items
    if len(items) != count:
        raise ShardwinError(
            f"A mask needs one True or False for each of the {count:,} here, not {len(items):,}."
        )
    return [position for position, chosen in enumerate(items) if chosen]
