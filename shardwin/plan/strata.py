"""The strata that an epoch is balanced by. From here on, a window's stratum is called its class."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from shardwin.corpus.keys import metadata_values
from shardwin.corpus.view import View
from shardwin.errors import ShardwinError
from shardwin.plan.balance import By
from shardwin.plan.row_classes import label_classes
from shardwin.plan.rule import WindowRule
from shardwin.plan.window import Label
from shardwin.store.schema import MAX_CLASSES
from shardwin.util.arithmetic import Ints


@dataclass(frozen=True)
class Strata:
    """A window's stratum is the sum of `of_series[its series]` and the class of its rows, which is below `row_classes`.

    `names` has each one's value, or with several things to balance `by`, a tuple of them. Without any it is empty.
    `predicted` says that the strata are just the classes of a Label target.
    """

    names: Sequence[Any]
    row_classes: int
    of_series: Ints | None
    predicted: bool

    def __len__(self) -> int:
        return max(len(self.names), 1)


def spelled(name: Any) -> str:
    """Return a stratum's name as flags take it."""
    return ":".join(map(str, name)) if isinstance(name, tuple) else str(name)


def make_strata(view: View, rule: WindowRule, by: Sequence[By]) -> Strata:
    """Return the strata that an epoch is balanced by.

    `rule` was made with the same `by`. Without it, the strata are the classes of the first Label target.
    """
    balanced = [each for each in rule.row_classes if each.weight]
    of_rows = [each.names for each in balanced]
    row_classes = math.prod(each.size for each in balanced)
    columns = [each for each in by if isinstance(each, str)]
    indexes = view.spans.distinct_series
    keys = _series_keys(view, indexes.tolist(), columns) if columns else [()]
    distinct = list(dict.fromkeys(keys))
    if "series" not in columns:
        distinct.sort(key=lambda key: [(isinstance(value, str), value) for value in key])
    if len(distinct) * row_classes > MAX_CLASSES:
        raise ShardwinError(
            f"by={tuple(by)} makes {len(distinct) * row_classes:,} strata, and the most is {MAX_CLASSES:,}. Balance "
            "by fewer things, or by a metadata column that several series share."
        )
    of_series = None
    if len(distinct) > 1:
        numbers = {key: number * row_classes for number, key in enumerate(distinct)}
        of_series = np.zeros(len(view.snapshot.series_names), np.int64)
        of_series[indexes] = [numbers[key] for key in keys]

    # Numbers run by series first, and names as `by` has them.
    kinds = [not isinstance(each, str) for each in by] or [True] * len(of_rows)
    indexes = np.argsort(kinds, kind="stable").argsort().tolist()
    values = ((*key, *classes) for key, classes in product(distinct, product(*of_rows)))
    names = [
        each[0] if len(each) == 1 else tuple(each[index] for index in indexes) for each in values if each
    ]
    labels = [each for each in rule.targets.values() if isinstance(each, Label)]
    own = [[label_classes(view, label, rule.geometry.x)] for label in labels]
    return Strata(names, row_classes, of_series, not columns and balanced in own)


def _series_keys(view: View, indexes: list[int], columns: list[str]) -> list[tuple[Any, ...]]:
    snapshot = view.snapshot
    sets = {labels.name for labels in snapshot.schema.label_sets}
    values = []
    for column in columns:
        if column == "series":
            values.append([snapshot.series_names[index] for index in indexes])
            continue
        try:
            values.append(
                [value for (value,) in metadata_values(snapshot, indexes, [column], "Balance(by=)")]
            )
        except ShardwinError:
            if column in sets:
                raise ShardwinError(
                    f"{column!r} is a label set. Pass by=sw.Label(name={column!r})."
                ) from None
            if column in (*snapshot.schema.columns, *snapshot.schema.targets):
                raise ShardwinError(
                    f"{column!r} has a value in each row. Pass by=sw.Bins({column!r}, edges)."
                ) from None
            raise
    return list(zip(*values, strict=True))
