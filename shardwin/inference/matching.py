"""Finding the training columns among those of new data: by name, or where either has no names, by their number."""

from collections.abc import Callable, Sequence

from shardwin.errors import ShardwinError, listing
from shardwin.inference.preparation import Preparation
from shardwin.ingest.sources.table import name_key


def are_unnamed(names: Sequence[str]) -> bool:
    return all(name.isdecimal() for name in names)


def positions_by_width(preparation: Preparation, width: int) -> dict[str, int]:
    """Return the position of each stored column in an array without names."""
    schema = preparation.schema
    orders = {
        schema.columns: "the sources",
        schema.as_read().columns: "the store" if schema.added else "the sources",
    }
    orders.setdefault(preparation.columns, "x")
    fitting = [order for order in orders if len(order) == width]
    if len(fitting) == 1:
        return {name: position for position, name in enumerate(fitting[0])}
    choices = "; or ".join(
        f"the {len(order):,} of {whose}: {listing(order, 6)}" for order, whose in orders.items()
    )
    problem = "which could be" if fitting else "but they must be"
    raise ShardwinError(
        f"The data has {width:,} columns without the training's names, {problem} {choices}. Rows go along the first "
        "axis. Say which column is which with columns=."
    )


def positions_by_name(
    preparation: Preparation, names: Sequence[str], in_view: bool = False
) -> dict[str, int]:
    """Return the position of each stored column that is among `names`.

    As in ingest, case and spacing need not match. A column that the training view has renamed is found by either
    name, and where those clash, by the stored one unless the names are known to be those `in_view`.
    """
    schema = preparation.schema.as_read()
    stored = (*schema.columns, *schema.targets)
    if _go_by_width(preparation, names):
        return positions_by_width(preparation, len(names))
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise ShardwinError(f"Two columns of the data are called {twice!r}. Rename one.")
    found: dict[str, int] = {}
    free = dict(enumerate(names))
    spellings: list[Callable[[str], str]] = [preparation.shown, str] if in_view else [str, preparation.shown]
    keys: list[Callable[[str], str]] = [str, name_key]
    for key in keys:
        for spelling in spellings:
            positions = {key(name): position for position, name in free.items()}
            for name in stored:
                if name not in found and (position := positions.pop(key(spelling(name)), None)) is not None:
                    found[name] = position
                    del free[position]
    return found


def _go_by_width(preparation: Preparation, names: Sequence[str]) -> bool:
    """Whether the data or the training has only the names "0", "1" and so on, which then say nothing of the other."""
    schema = preparation.schema
    if list(names) == list(map(str, range(len(names)))):
        return set(names) not in (set(schema.columns), set(preparation.columns))
    known = {*schema.columns, *map(preparation.shown, schema.columns)}
    return are_unnamed(schema.columns) and known.isdisjoint(names)


def missing_columns(where: str, lacking: Sequence[str], others: Sequence[str]) -> ShardwinError:
    """Return the error for data that lacks some training columns. `others` are its columns that training had not."""
    new = f" It has {listing(others)}, which the training data had not." if others else ""
    remedy = "Rename those that are the same, and add the others" if others else "Add them"
    return ShardwinError(f"{where} lacks the training columns {listing(lacking)}.{new} {remedy}.")
