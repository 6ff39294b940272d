"""Datasets that could be served, but would silently lose windows or scale them by the wrong figures."""

import numpy as np

from shardwin.corpus.stats import Stats, note_numbers, require_fitting
from shardwin.errors import ShardwinError, listing
from shardwin.plan.planner import Planner
from shardwin.plan.rounding import refuse_flattening
from shardwin.plan.row_classes import LabelClasses
from shardwin.plan.rule import value_columns
from shardwin.plan.settings import BatchOptions
from shardwin.plan.window import Values
from shardwin.store.index import PartIndex, written_for
from shardwin.store.read.snapshot import Snapshot
from shardwin.store.schema import DEFAULT_LABELS, label_field

_USUAL_BATCH = 32
"""Stands for the size of the batches that a `DataLoader` makes of single windows."""


def refuse_unsound(planner: Planner, options: BatchOptions) -> None:
    """Raise if the dataset would give a wrong result. Each error says what to change."""
    for labels in planner.rule.row_classes:
        if isinstance(labels, LabelClasses) and not labels.keeps_unlabeled:
            _refuse_rows_added_since(planner, labels.name)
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


def _refuse_rows_added_since(planner: Planner, name: str) -> None:
    """Raise if the view has rows that came into a store after `relabel` made the label set."""
    view = planner.view
    in_view = np.diff(view.spans.rows_before(view.snapshot.part_starts)) > 0
    first_part = 0
    for source in view.sources:
        lacking = _parts_without(source, name)
        if source.manifest and source.manifest.schema.joined:
            # Any series may have a piece of such a part.
            lacking = lacking if planner.census.unlabeled else []
        else:
            lacking = [number for number in lacking if in_view[first_part + number]]
        first_part += len(source.parts)
        if lacking and source.storage:
            indexes = [source.indexes[number] for number in lacking]
            series = dict.fromkeys(each for index in indexes for each in index.series_names)
            raise ShardwinError(
                f"{sum(index.rows for index in indexes):,} rows of {listing(series, 3)} came into the store after the "
                f"label set {name!r} was made, so they have no label in it and would give no window. Run the "
                f"`shardwin relabel` that made it again, with --name {name} --replace. To serve those windows "
                'without a label, pass Label(missing="keep").'
            )


def _parts_without(store: Snapshot, name: str) -> list[int]:
    """Return the numbers of the stored parts that `relabel` has not been through, if it made the label set."""

    def is_relabelled(index: PartIndex) -> bool:
        return written_for(index.arrays[label_field(name)].path.rpartition("/")[2]) > 0

    if not any(map(is_relabelled, store.indexes)) or (name == DEFAULT_LABELS and _ingest_gives_labels(store)):
        return []
    classes = len(store.label_set(name).classes)
    return [
        number
        for number, index in enumerate(store.indexes)
        if not is_relabelled(index) and index.labels[name].totals(index.rows, classes)[-1] == index.rows > 0
    ]


def _ingest_gives_labels(store: Snapshot) -> bool:
    settings = store.manifest.ingest.get("settings", {}) if store.manifest else {}
    return any(way in settings for way in ("label", "labels_from", "label_ranges"))


def _refuse_a_stray_class(planner: Planner, batch_size: int) -> None:
    """Raise if a ratio makes an epoch of less than a batch, only because one class has so few windows."""
    balance = planner.settings.balance
    if not balance or balance.ratio is None or balance.windows is not None:
        return
    drawn = np.flatnonzero(planner.quotas)
    available = planner.available[drawn]
    if planner.windows >= batch_size or available.sum() < max(batch_size, 4 * planner.windows):
        return
    names = [planner.strata.names[index] for index in drawn.tolist()]
    stray = int((available / planner.quotas[drawn]).argmin())
    shares = dict.fromkeys(names, 1) if balance.ratio == "equal" else dict(balance.ratio)
    ratio = repr(shares | {names[stray]: 0}) if len(shares) <= 12 else f"{{..., {names[stray]!r}: 0}}"
    by = ", by=..." * bool(balance.keys)
    raise ShardwinError(
        f"The class {names[stray]!r} has only {available[stray]:,} of the {available.sum():,} windows, so this balance "
        f"makes an epoch of {planner.windows:,}, which is less than a batch. If that label is a mistake, mend it, or "
        f"leave the class out with balance=sw.Balance(ratio={ratio}{by}). To repeat its windows instead, give the "
        "size of an epoch as Balance(..., windows=)."
    )
