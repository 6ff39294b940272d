"""The stored columns that a target names, and the guard against one that the model can read in `x`."""

from collections.abc import Sequence
from dataclasses import dataclass

from shardwin.corpus.view import View
from shardwin.errors import ShardwinError, listing
from shardwin.plan.window import Values
from shardwin.store.schema import FEATURES, TARGETS, Schema, label_field


@dataclass(frozen=True)
class ColumnMap:
    """Some `columns` of a stored field, and the indexes (`output_columns`) that they have among an output's columns."""

    field: str
    columns: tuple[int, ...]
    output_columns: tuple[int, ...]


def find_columns(schema: Schema, names: Sequence[str], asker: str) -> list[tuple[str, int]]:
    """Return the field and the column of each name of a feature or a stored target."""
    known = {name: (FEATURES, i) for i, name in enumerate(schema.columns)}
    known |= {name: (TARGETS, i) for i, name in enumerate(schema.targets)}
    if unknown := [name for name in names if name not in known]:
        raise ShardwinError(f"{asker} names {listing(unknown)}, but the columns are {listing(known)}.")
    if twice := sorted(set(names) & set(schema.columns) & set(schema.targets)):
        raise ShardwinError(
            f"{asker} names {listing(twice)}, which is both a feature and a stored target. Rename the feature"
            f"{', or leave columns out to get all the stored targets' * (asker == 'Values')}."
        )
    return [known[name] for name in names]


def value_maps(view: View, target: Values, rows_meet: bool) -> tuple[ColumnMap, ...]:
    """Return the stored columns of a `Values` target, unless the model could read them in `x`.

    `rows_meet` says that some of the target's rows are rows of `x`.
    """
    schema = view.snapshot.schema
    found = [(TARGETS, column) for column in range(len(schema.targets))]
    if target.columns is not None:
        found = find_columns(schema, target.columns, "Values")
    if not found:
        raise ShardwinError(
            "Values has no column to predict. Name features, as in Values(['load'], ahead=1), or store "
            "targets with --targets at ingest or targets= in from_arrays."
        )
    in_x = _in_x(view)
    leaked = [in_x[each] for each in found if each in in_x]
    if leaked and rows_meet and not target.allow_overlap:
        raise ShardwinError(
            f"The target {listing(leaked)} would be taken from rows that are also in x, where the model can "
            "read it. Raise ahead, leave the column out with select(columns=), or pass allow_overlap=True."
        )
    column_maps = []
    for field in (TARGETS, FEATURES):
        if indexes := tuple(index for index, each in enumerate(found) if each[0] == field):
            column_maps.append(ColumnMap(field, tuple(found[index][1] for index in indexes), indexes))
    return tuple(column_maps)


def refuse_labels_in_x(view: View, name: str) -> None:
    """Raise if the label set is a column of `x`. Call this for a label that is taken from a row of `x`."""
    if (echo := _in_x(view).get((label_field(name), 0))) is not None:
        raise ShardwinError(
            f"The labels are column {echo!r} of x itself, where the model can read them. Leave that column "
            "out of x, or with select(columns=). If it is meant to be there, pass a copy as labels."
        )


def _in_x(view: View) -> dict[tuple[str, int], str]:
    """Return the name in `x` of each stored column that it shows.

    Labels and targets of arrays may be views of a feature.
    """
    names = dict(zip(view.columns, view.column_names, strict=True))
    echoes = (echo for part in view.snapshot.parts for echo in getattr(part, "echoes", {}).items())
    features = {(FEATURES, column): name for column, name in names.items()}
    return features | {key: names[column] for key, column in echoes if column in names}
