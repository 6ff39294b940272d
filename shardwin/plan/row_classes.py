"""What in its rows gives a window its class: a label, or the bin of a value."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.corpus.view import View
from shardwin.errors import ShardwinError, listing
from shardwin.plan.balance import Bins, By
from shardwin.plan.geometry import Rows, rows_of
from shardwin.plan.groups import NO_LABEL
from shardwin.plan.values import find_columns
from shardwin.plan.window import Label, Target, Values
from shardwin.store.schema import ClassName, label_field


@dataclass(frozen=True)
class RowClasses:
    """One of `names` for each window, from its `rows`.

    A window's class is the sum over several of these, each times its `weight`. One of weight 0 need only exist.
    """

    rows: Rows
    names: tuple[ClassName | None, ...]
    weight: int = field(default=0, compare=False, kw_only=True)

    @property
    def size(self) -> int:
        return max(len(self.names), 1)


@dataclass(frozen=True)
class LabelClasses(RowClasses):
    """Classes from the label set `name`. The `rule` "max", "majority" or "latest" makes one label of several rows.

    If windows without a label are kept, the last of the `names` is None, and stands for them.
    """

    name: str
    rule: str | None

    @property
    def field(self) -> str:
        return label_field(self.name)

    @property
    def keeps_unlabeled(self) -> bool:
        return self.names[-1:] == (None,)

    def of(self, labels: NDArray[Any]) -> NDArray[Any]:
        """Return the class that each label stands for."""
        return np.where(labels < 0, np.int32(self.size - 1), labels) if self.keeps_unlabeled else labels


@dataclass(frozen=True)
class BinClasses(RowClasses):
    """Classes from the value of one `column` of a stored `field`, by the bin that it falls in."""

    field: str
    column: int
    edges: tuple[float, ...]

    def of(self, values: NDArray[Any]) -> NDArray[Any]:
        """Return the bin of each value.

        The edges are rounded as the values were, so that a stored 0.7 lies on the edge 0.7.
        """
        with np.errstate(over="ignore"):
            edges = np.array(self.edges, values.dtype if values.dtype.kind == "f" else np.float64)
        return np.where(np.isfinite(values), np.searchsorted(edges, values, "right"), NO_LABEL)


def choose_row_classes(
    view: View, x: Rows, targets: Iterable[Target], by: Sequence[By]
) -> dict[LabelClasses | BinClasses, Label | Bins]:
    """Return what decides a window's class, each with the argument that asked for it.

    That is whatever is balanced by, and any target's labels that some rows lack.
    """
    labels = [target for target in targets if isinstance(target, Label)]
    balanced = [each for each in by or labels[:1] if not isinstance(each, str)]
    found = [
        label_classes(view, e, x) if isinstance(e, Label) else _bin_classes(view, e, x, targets)
        for e in balanced
    ]
    if len(set(found)) < len(found):
        raise ShardwinError(f"by={tuple(by)} names the same thing twice. Leave one out.")
    weighted = {
        replace(each, weight=math.prod(later.size for later in found[position + 1 :])): balanced[position]
        for position, each in enumerate(found)
    }
    for label in labels:
        needed = label_classes(view, label, x)
        if needed not in weighted and label.missing == "drop" and _has_unlabeled_rows(view, needed.name):
            weighted[needed] = label
    return weighted


def label_classes(view: View, label: Label, x: Rows) -> LabelClasses:
    labels = view.snapshot.label_set(label.name)
    if label.at == "max" and not labels.ranked:
        raise ShardwinError(
            f'Label(at="max") takes the highest class, but {listing(labels.classes)} were numbered by '
            "sorting, or joined from corpora that order them differently. Give each corpus the same order, with "
            "--classes at ingest or classes= in from_arrays."
        )
    rows = rows_of(label, x)
    may_lack = (label.at == "each" or label.missing == "keep") and _has_unlabeled_rows(view, labels.name)
    names = (*labels.classes, None) if may_lack and label.missing == "keep" else labels.classes
    if label.at in ("max", "majority"):
        return LabelClasses(rows, names, labels.name, label.at)
    if label.at == "each" and may_lack:
        return LabelClasses(rows, names, labels.name, "latest")
    return LabelClasses(Rows(rows.last), names, labels.name, None)


def _has_unlabeled_rows(view: View, name: str) -> bool:
    indexes = (summary.labels[name] for summary in view.snapshot.summaries)
    return any(index.background < 0 or (index.entries[:, 1] < 0).any() for index in indexes)


def _bin_classes(view: View, bins: Bins, x: Rows, targets: Iterable[Target]) -> BinClasses:
    schema = view.snapshot.schema
    ((field, column),) = find_columns(schema, [bins.column], "Bins")
    ahead = bins.ahead
    if ahead is None:
        values = (each for each in targets if isinstance(each, Values))
        predicted = (each for each in values if bins.column in (each.columns or schema.targets))
        ahead = next((_first_ahead(each) for each in predicted), _ahead_of_scores(view, bins.column))
    return BinClasses(
        Rows(x.last + ahead), tuple(range(len(bins.edges) + 1)), field, column, tuple(bins.edges)
    )


def _ahead_of_scores(view: View, column: str) -> int:
    """Return how far after its window's last row a value lies, if `add_columns` took the column from predictions."""
    manifest = view.sources[0].manifest
    records = manifest.ingest.get("columns", {}) if manifest else {}
    return int(records.get(view.snapshot.stored_name(column), {}).get("ahead", 0))


def _first_ahead(target: Values) -> int:
    """Return how far after the window the target's first row beyond it lies, or else its last row."""
    if target.steps == "each":
        return target.ahead
    return min(max(target.ahead, 1), target.ahead + (target.steps or 1) - 1)
