"""Datasets that could be served, but would silently lose windows or scale them by the wrong figures."""

import numpy as np

from shardwin.corpus.outdated import rows_without, stale_since, unfilled_rows
from shardwin.corpus.stats import Stats, note_numbers, require_fitting
from shardwin.corpus.view import View
from shardwin.errors import ShardwinError, listing, printable
from shardwin.plan.planner import Planner
from shardwin.plan.rounding import refuse_flattening
from shardwin.plan.row_classes import BinClasses, LabelClasses
from shardwin.plan.rule import value_columns
from shardwin.plan.settings import BatchOptions
from shardwin.plan.window import Values
from shardwin.store.schema import FEATURES
from shardwin.util.arithmetic import Ints

_USUAL_BATCH = 32
"""Stands for the size of the batches that a `DataLoader` makes of single windows."""

_STRAY_SHARE = 0.05
"""A class with this share of the windows is no stray. If its epoch is short, that is because the corpus is small."""


def refuse_unsound(planner: Planner, options: BatchOptions) -> None:
    """Raise if the dataset would give a wrong result. Each error says what to change."""
    for labels in planner.rule.row_classes:
        if isinstance(labels, LabelClasses):
            _refuse_stale_labels(planner.view, labels.name)
            if not labels.keeps_unlabeled:
                _refuse_rows_added_since(planner.view, labels.name)
        elif isinstance(labels, BinClasses):
            _refuse_unfilled_bins(planner.view, labels)
    _refuse_a_stray_class(planner, _USUAL_BATCH if options.single else planner.settings.batch_size)
    for name, output in planner.rule.outputs.items():
        stats: Stats | None = options.normalize if name == "x" else None
        if isinstance(output.target, Values):
            stats = output.target.normalize
        if stats is not None:
            require_fitting(stats, planner.view, value_columns(planner.rule.schema, output))
            if options.info:
                note_numbers(stats, planner.view)
    refuse_flattening(planner, str(options.dtype).removeprefix("torch."), options.normalize)


def _refuse_stale_labels(view: View, name: str) -> None:
    """Raise if a function worked the labels out from series that have changed since."""
    if change := stale_since(view, name):
        raise ShardwinError(
            printable(f"The labels of {name!r} were worked out before {change}. {_relabel(name)}")
        )


def _refuse_rows_added_since(view: View, name: str) -> None:
    """Raise if the view has rows that came into a store after `relabel` made the label set."""
    if rows := _in_words(view, rows_without(view, name)):
        raise ShardwinError(
            f"{rows} came into the store after the label set {name!r} was made, so they have no label in it and would "
            f'give no window. {_relabel(name)} To serve those windows without a label, pass Label(missing="keep").'
        )


def _refuse_unfilled_bins(view: View, bins: BinClasses) -> None:
    """Raise if the view has rows for which the added column of a `Bins` has yet to be worked out."""
    schema = view.snapshot.schema
    name = (schema.columns if bins.field == FEATURES else schema.targets)[bins.column]
    if rows := _in_words(view, unfilled_rows(view, name)):
        raise ShardwinError(
            f"{rows} have no {name!r} yet, so they are in none of its Bins and would give no window. Run the "
            "`shardwin add-columns` that added it again."
        )


def _in_words(view: View, ranges: Ints) -> str:
    """Say how many rows of these ranges are in view, and in which series. The result is empty if none is."""
    starts, stops = ranges
    rows = view.spans.rows_before(stops) - view.spans.rows_before(starts)
    series = np.unique(view.snapshot.series_at(starts[rows > 0])).tolist()
    names = listing((view.snapshot.series_names[each] for each in series), 3)
    return f"{rows.sum():,} rows of {names}" if series else ""


def _relabel(name: str) -> str:
    return f"Run the `shardwin relabel` that made it again, with --name {name} --replace."


def _refuse_a_stray_class(planner: Planner, batch_size: int) -> None:
    """Raise if a ratio makes an epoch of less than a batch, only because one class has so few windows."""
    balance = planner.settings.balance
    if not balance or balance.ratio is None or balance.windows is not None:
        return
    drawn = np.flatnonzero(planner.quotas)
    available = planner.available[drawn]
    if planner.windows >= batch_size or available.sum() < max(batch_size, 4 * planner.windows):
        return
    stray = int((available / planner.quotas[drawn]).argmin())
    if available[stray] >= _STRAY_SHARE * available.sum():
        return
    names = [planner.strata.names[index] for index in drawn.tolist()]
    shares = dict.fromkeys(names, 1) if balance.ratio == "equal" else dict(balance.ratio)
    ratio = repr(shares | {names[stray]: 0}) if len(shares) <= 12 else f"{{..., {names[stray]!r}: 0}}"
    by = ", by=..." * bool(balance.keys)
    raise ShardwinError(
        f"The class {names[stray]!r} has only {available[stray]:,} of the {available.sum():,} windows, so this balance "
        f"makes an epoch of {planner.windows:,}, which is less than a batch. If that label is a mistake, mend it, or "
        f"leave the class out with balance=sw.Balance(ratio={ratio}{by}). To repeat its windows instead, give the "
        "size of an epoch as Balance(..., windows=). If so short an epoch is meant, pass a smaller batch_size."
    )
