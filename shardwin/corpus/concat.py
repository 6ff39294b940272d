"""Several corpora as one."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from shardwin.corpus.corpus import Corpus
from shardwin.corpus.metadata import series_metadata
from shardwin.corpus.view import Spans, View
from shardwin.errors import ShardwinError, ShardwinWarning, listing, printable
from shardwin.store.read.aligned import MEMBER_COLUMN, ConcatSnapshot
from shardwin.store.schema import MAX_CLASSES, LabelSet, Schema, TimeAxis


def concat(corpora: Mapping[str, Corpus]) -> Corpus:
    """Join corpora or views into one, without a copy. Each series gets the metadata column "corpus".

    Features, targets and classes are matched by name. Stores and arrays of any dtypes can be mixed.

    Args:
        corpora: A name for each. All must have the same feature columns in view.

    Returns:
        A corpus whose series are named "name/series". It has the labels, targets, times and mask that all have.
        `info.series` has each series' `index`, which need not be its position in `series`. The series keep those
        numbers, and their sides of a split, when a store among the corpora grows or loses series.

    Examples:
        >>> both = sw.concat({"lab": sw.from_arrays(np.zeros((50, 3))), "field": sw.from_arrays(np.ones((900, 3)))})
        >>> mixture = sw.Balance(ratio={"lab": 1, "field": 9}, by="corpus", windows=1000)
        >>> sw.WindowDataset(both, 16, 10, balance=mixture).counts().kept
        [900, 100]
    """
    items = list(corpora.items()) if isinstance(corpora, Mapping) else []
    if not items or not all(isinstance(name, str) and isinstance(each, Corpus) for name, each in items):
        raise ShardwinError(
            f'concat takes a dict from names to corpora, as in {{"a": a, "b": b}}, not {corpora!r}.'
        )
    views = {name: corpus._view for name, corpus in items}
    for name, view in views.items():
        if any(MEMBER_COLUMN in record for record in series_metadata(view.snapshot)):
            raise ShardwinError(
                f"{name!r} has the metadata column {MEMBER_COLUMN!r} already, which concat would overwrite. Join all "
                "corpora in one call, or give that column another name."
            )
    columns = _columns_in_view(views)
    schema = _common_schema({name: view.snapshot.schema for name, view in views.items()})
    members = {name: view.snapshot for name, view in views.items()}
    metadata = [
        {**record, MEMBER_COLUMN: name} for name, own in members.items() for record in series_metadata(own)
    ]
    snapshot = ConcatSnapshot(members, schema, metadata)
    spans = []
    series = 0
    for view in views.values():
        row = snapshot.series_starts[series]
        own = view.spans
        spans.append(Spans(own.series + series, own.starts + row, own.stops + row, own.floors + row))
        series += len(view.snapshot.series_names)
    # The roster lists the members' removed series in turn.
    in_view = (each.number in view.gone for view in views.values() for each in view.snapshot.roster.gone)
    gone = frozenset(each.number for each in compress(snapshot.roster.gone, in_view))
    whole = Spans.union(*spans).cut_at(snapshot.breaks)
    return Corpus(View(snapshot, whole, tuple(map(schema.columns.index, columns)), gone=gone))


def _columns_in_view(views: Mapping[str, View]) -> tuple[str, ...]:
    names = [view.column_names for view in views.values()]
    common = _in_all(names)
    for name, own in zip(views, names, strict=True):
        if extra := sorted(set(own) - set(common), key=own.index):
            remedy = "They have none in common, so name the columns alike with `rename`."
            if common:
                remedy = (
                    f"Narrow each to the {len(common):,} that all have, with select(columns=[{listing(common)}]), "
                    "or name them alike with `rename`."
                )
            raise ShardwinError(
                f"The corpora have different columns: not all have {listing(extra)} of {name!r}. {remedy}"
            )
    return common


def _common_schema(by_name: Mapping[str, Schema]) -> Schema:
    schemas = list(by_name.values())
    first = schemas[0]
    columns = _in_all([schema.columns for schema in schemas])
    labels = [{each.name: each for each in schema.label_sets} for schema in schemas]
    chunk_rows = max(schema.chunk_rows for schema in schemas)
    blocks = {schema.block_rows for schema in schemas if schema.chunk_rows == chunk_rows}
    masks = {schema.mask_shape for schema in schemas}
    if all(schema.mask_shape == (len(schema.columns),) for schema in schemas):
        masks = {(len(columns),)}
    common = replace(
        first,
        columns=columns,
        dtype=np.result_type(*(schema.dtype for schema in schemas)).name,
        chunk_rows=chunk_rows,
        block_rows=max(blocks),
        label_sets=tuple(
            _joined_labels([own[name] for own in labels]) for name in _in_all(list(map(list, labels)))
        ),
        targets=_in_all([schema.targets for schema in schemas]),
        target_dtype=np.result_type(*(schema.target_dtype for schema in schemas)).name,
        mask_shape=masks.pop() if len(masks) == 1 else None,
        time=_joined_axis([schema.time for schema in schemas]),
    )
    for name, schema in by_name.items():
        if lost := _lost(schema, common):
            warnings.warn(
                printable(
                    f"concat keeps only what all corpora have alike, and so leaves out {lost} of {name!r}."
                ),
                ShardwinWarning,
                stacklevel=3,
            )
    return common


def _in_all(lists: Sequence[Sequence[str]]) -> tuple[str, ...]:
    """Return the names that every list has, in the order of the first list."""
    common = set(lists[0]).intersection(*lists[1:])
    return tuple(name for name in lists[0] if name in common)


def _joined_labels(sets: Sequence[LabelSet]) -> LabelSet:
    """Classes that each corpus has sorted stay sorted. They are ranked if every corpus's own order is kept."""

    def sort_key(label: Any) -> tuple[bool, Any]:
        return isinstance(label, str), label

    classes = list(dict.fromkeys(label for each in sets for label in each.classes))
    if all(list(each.classes) == sorted(each.classes, key=sort_key) for each in sets):
        classes.sort(key=sort_key)
    if len(classes) > MAX_CLASSES:
        raise ShardwinError(
            f"Together the corpora have {len(classes):,} classes, and the most is {MAX_CLASSES:,}."
        )
    ids = {label: number for number, label in enumerate(classes)}
    ranked = all(
        each.ranked and list(each.classes) == sorted(each.classes, key=ids.__getitem__) for each in sets
    )
    return LabelSet(sets[0].name, tuple(classes), ranked)


def _joined_axis(axes: Sequence[TimeAxis | None]) -> TimeAxis | None:
    """Times in different zones are all UTC underneath. Those without a zone cannot be set beside them."""
    known = [axis for axis in axes if axis]
    if len(known) < len(axes) or len({(axis.kind, axis.zone is None) for axis in known}) > 1:
        return None
    return known[0] if len({axis.zone for axis in known}) == 1 else replace(known[0], zone="UTC")


def _lost(schema: Schema, common: Schema) -> str:
    kept = {labels.name for labels in common.label_sets}
    lost = [f"the labels {labels.name!r}" for labels in schema.label_sets if labels.name not in kept]
    if targets := [name for name in schema.targets if name not in common.targets]:
        lost.append(f"the targets {listing(targets)}")
    if schema.mask_shape is not None and common.mask_shape is None:
        lost.append("the mask")
    if schema.time and not common.time:
        lost.append("the times")
    elif schema.time and common.time and schema.time.zone != common.time.zone:
        lost.append(f"the zone {schema.time.zone} (times are in UTC)")
    return " and ".join(lost)
