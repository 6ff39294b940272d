"""A dataset of new data, with the training's columns, class ids, window and statistics."""

import copy
import inspect
import os
import shutil
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from shardwin.corpus.arrays import from_arrays
from shardwin.corpus.corpus import Corpus
from shardwin.corpus.stats import Stats, series_numbers
from shardwin.corpus.totals import rows_by_class
from shardwin.corpus.view import View
from shardwin.dataset import WindowDataset
from shardwin.errors import ShardwinError, listing
from shardwin.inference.matching import missing_columns, positions_by_name
from shardwin.inference.preparation import Preparation
from shardwin.inference.reading import NewSources
from shardwin.inference.tables import ColumnSource, GivenRows, is_frame
from shardwin.ingest.labels.classes import Numbering
from shardwin.ingest.upkeep.functions import SeriesFunction
from shardwin.plan.window import Default, Label, Target, Values, Window
from shardwin.store.read.aligned import aligned
from shardwin.store.read.snapshot import Snapshot
from shardwin.store.schema import LabelSet, Schema

_OF_WINDOW = {each.name for each in fields(Window)}
_OF_DATASET = set(inspect.signature(WindowDataset).parameters) - {"corpus", "window"}


class NewDataset(WindowDataset):
    """A dataset that a recipe made. `Predictions` places outputs by the `trained_target`, which new data may lack."""

    trained_target: Any


@dataclass(frozen=True)
class NewData:
    """The arguments of `Recipe.dataset` that say how to read new data."""

    data: Any
    columns: Sequence[Any] | None
    series: str | Sequence[str] | None
    functions: Mapping[str, SeriesFunction] | None
    ingest: Mapping[str, Any]

    @property
    def items(self) -> list[Any]:
        return list(self.data) if isinstance(self.data, list | tuple) and self.data else [self.data]

    @property
    def are_arrays(self) -> bool:
        return all(hasattr(each, "shape") and not is_frame(each) for each in self.items)


def new_dataset(preparation: Preparation, new: NewData, options: Mapping[str, Any]) -> WindowDataset:
    """Return the dataset. `options` are those arguments of `WindowDataset` and `Window` that are to be changed."""
    if unknown := sorted(set(options) - _OF_WINDOW - _OF_DATASET):
        raise ShardwinError(
            f"{listing(unknown)} are no arguments of WindowDataset or of Window. Those of ingest go into ingest={{}}."
        )
    window = replace(preparation.window, **{name: options[name] for name in options if name in _OF_WINDOW})
    asked = preparation.window.target if window.target is Default.TARGET else window.target
    asked = _with_each(asked, lambda each: _with_names(preparation, each))
    values = (each for each in _each_target(asked) if isinstance(each, Values))
    predicted = dict.fromkeys(preparation.stored(name) for each in values for name in each.columns or ())
    optional = [name for name in predicted if name not in preparation.columns]
    with ExitStack() as cleanup:
        corpus = _as_corpus(preparation, new, optional, _each_target(asked), cleanup)
        view = _with_training_columns(preparation, corpus._view, optional)
        target = _with_each(asked, lambda each: _as_served(preparation, view, new, each))
        view = _with_training_classes(preparation, view, _each_target(target))
        arguments: dict[str, Any] = {name: options[name] for name in options if name in _OF_DATASET}
        arguments.setdefault("shuffle", False)
        arguments.setdefault("dtype", preparation.dtype)
        arguments.setdefault("info", window.nan == "mask" or bool(window.min_length))
        if "normalize" not in arguments:
            arguments["normalize"] = _for_series(preparation.normalize, view, new)
        # Arrays have no times, so their rows are taken to follow one another.
        window = replace(window, target=target, max_gap=None if new.are_arrays else window.max_gap)
        dataset = NewDataset(Corpus(view), window, **arguments)
        dataset.trained_target = asked or preparation.window.target
        weakref.finalize(view.snapshot, cleanup.pop_all().close)
    return dataset


def _as_corpus(
    preparation: Preparation,
    new: NewData,
    optional: Sequence[str],
    targets: Sequence[Target],
    cleanup: ExitStack,
) -> Corpus:
    """Return new data as a corpus. `optional` are the stored columns that only the `targets` take."""
    if isinstance(new.data, Corpus):
        return new.data if new.columns is None else new.data.rename(list(map(str, new.columns)))
    if new.are_arrays:
        return _of_arrays(preparation, new.items, new.columns, optional, new.functions)
    if new.columns is not None:
        raise ShardwinError(
            "columns= is for arrays and corpora. For files and frames, pass ingest={'rename': ...}."
        )
    folder = Path(tempfile.mkdtemp(prefix="shardwin-"))
    cleanup.callback(_remove, folder, os.getpid())
    # A target that was added is worked out if its functions are at hand.
    known = [name for name in optional if set(preparation.functions_for([name])) <= set(new.functions or ())]
    with_labels = any(isinstance(each, Label) for each in targets)
    sources = NewSources(preparation, folder, [*preparation.columns, *known], with_labels, new.ingest)
    if all(map(is_frame, new.items)):
        return sources.read_frames(new.items, new.functions)
    return sources.read_files(new.data, new.functions)


def _for_series(stats: Stats | None, view: View, new: NewData) -> Stats | None:
    """Return statistics by series under the names of the new series, if the caller has said whose rows those are."""
    if stats is None or stats.series is None:
        return stats
    own = series_numbers(view)
    rows = {name: row for row, name in enumerate(stats.series)}
    if new.series is None and not new.are_arrays and own.keys() <= rows.keys():
        return stats
    names = [new.series] * len(own) if isinstance(new.series, str) else list(new.series or ())
    if len(names) != len(own) or not set(names) <= set(rows):
        raise ShardwinError(
            f"The statistics are by series. Say in series= whose rows each of {listing(own, 3)} has, among "
            f"{listing(rows, 3)}; or pass other statistics as normalize=."
        )
    picked = [rows[name] for name in names]
    figures = {name: getattr(stats, name)[picked] for name in ("count", "mean", "std", "min", "max")}
    return replace(stats, **figures, series=own).matched_to(Corpus(view))


def _remove(folder: Path, owner: int) -> None:
    """Delete a temporary store, unless this process is only a fork of the one that made it."""
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


def _each_target(target: Any) -> list[Target]:
    return list(target.values()) if isinstance(target, Mapping) else [target] * (target is not None)


def _with_each(target: Any, change: Any) -> Any:
    """Return a window's target with `change` applied to each of its parts. Those that become None are left out."""
    if isinstance(target, Mapping):
        return {key: changed for key, each in target.items() if (changed := change(each))} or None
    return target and change(target)


def _with_names(preparation: Preparation, target: Target) -> Target:
    """Return a target that names the training's stored targets, if it stands for all of them."""
    if isinstance(target, Values) and target.columns is None:
        return replace(target, columns=list(map(preparation.shown, preparation.schema.as_read().targets)))
    return target


def _as_served(preparation: Preparation, view: View, new: NewData, target: Target) -> Target | None:
    """Return a target for new data, or None if that lacks it. Times and metadata are inputs, and so must be there."""
    schema = view.snapshot.schema
    if isinstance(target, Label):
        return target if _own_labels(preparation, schema, target) else None
    if not isinstance(target, Values):
        return target
    if not set(target.columns or ()) <= {*schema.columns, *schema.targets}:
        return None
    return replace(target, normalize=_for_series(target.normalize, view, new))


def _own_labels(preparation: Preparation, schema: Schema, target: Label) -> LabelSet | None:
    name = target.name or next((labels.name for labels in preparation.schema.label_sets), None)
    return next((labels for labels in schema.label_sets if name in (None, labels.name)), None)


def _of_arrays(
    preparation: Preparation,
    arrays: Sequence[Any],
    columns: Sequence[Any] | None,
    optional: Sequence[str],
    functions: Mapping[str, SeriesFunction] | None,
) -> Corpus:
    series = [GivenRows(each, columns) for each in arrays]
    sources = [ColumnSource(preparation, rows.names, rows.width, optional) for rows in series]
    values = [source.values(rows, 0, functions) for source, rows in zip(sources, series, strict=True)]
    dtype = np.result_type(*values)
    return from_arrays([each.astype(dtype, copy=False) for each in values], columns=sources[0].columns)


def _with_training_columns(preparation: Preparation, view: View, optional: Sequence[str]) -> View:
    """Return the view with the columns of `x` in their order, and with the training's names for all that it has."""
    snapshot = view.snapshot
    schema = snapshot.schema
    width = len(schema.columns)
    is_renamed = snapshot.original is not None
    found = positions_by_name(preparation, view.column_names, is_renamed)
    others = [name for position, name in enumerate(view.column_names) if position not in found.values()]
    if lacking := [name for name in preparation.columns if name not in found]:
        error = missing_columns("The corpus", lacking, others)
        if added := preparation.functions_for(lacking):
            raise ShardwinError(
                f"{error} Training had {listing(added)} from add_columns, so run that on this store too."
            )
        raise error
    names = [*schema.columns, *schema.targets]
    indexes = {name: view.columns[position] for name, position in found.items()}
    for name in optional:
        spelled = next((each for each in (preparation.shown(name), name) if each in names), None)
        if spelled and names.index(spelled) not in indexes.values():
            indexes.setdefault(name, names.index(spelled))
    shown = {index: preparation.shown(name) for name, index in indexes.items()}
    taken = set(shown.values())
    names = [
        shown.get(index, f"{name} (unused)" if name in taken else name) for index, name in enumerate(names)
    ]
    renamed = snapshot.renamed(names[:width], names[width:])
    return replace(view, snapshot=renamed, columns=tuple(indexes[name] for name in preparation.columns))


def _with_training_classes(preparation: Preparation, view: View, targets: Sequence[Target]) -> View:
    """Return the view with the training's class ids, and in the dtypes that decide how its values are scaled."""
    snapshot = view.snapshot
    trained = preparation.schema.as_read()
    used = [_own_labels(preparation, snapshot.schema, each) for each in targets if isinstance(each, Label)]
    default = [labels.name for labels in trained.label_sets[:1]]
    own = sorted(snapshot.schema.label_sets, key=lambda labels: labels.name not in default)
    pairs = [_matched_classes(view, labels, trained, labels in used) for labels in own]
    respelled = copy.copy(snapshot)
    respelled.schema = replace(snapshot.schema, label_sets=tuple(spelled for spelled, _ in pairs))
    schema = replace(
        respelled.schema,
        label_sets=tuple(numbered for _, numbered in pairs),
        dtype=_as_in_training(snapshot.schema.dtype, trained.dtype),
        target_dtype=_as_in_training(snapshot.schema.target_dtype, trained.target_dtype),
    )
    return replace(view, snapshot=_in_schema(respelled, schema))


def _matched_classes(
    view: View, labels: LabelSet, trained: Schema, is_target: bool
) -> tuple[LabelSet, LabelSet]:
    """Return a label set with its classes spelled as in training, and the set whose ids are the training's.

    A class that training lacked comes last. In a target it is an error, if the view has a row of it.
    """
    known = next((each for each in trained.label_sets if each.name == labels.name), labels)
    numbering = Numbering(known.classes)
    ids = [numbering.find(name) for name in labels.classes]
    unknown = [name for name, number in zip(labels.classes, ids, strict=True) if number is None]
    rows = rows_by_class(view.snapshot, view.spans, labels) if unknown and is_target else None
    if rows is not None and (new := [name for name in unknown if rows[labels.classes.index(name)]]):
        raise ShardwinError(
            f"The data has the labels {listing(new)}, but the training classes are {listing(known.classes)}. To score "
            f"it without a y, pass target=None. For files, ingest={{'unlabeled': [{listing(new)}]}} leaves out "
            "only those."
        )
    spelled = [
        name if number is None else known.classes[number]
        for name, number in zip(labels.classes, ids, strict=True)
    ]
    return replace(labels, classes=tuple(spelled)), replace(known, classes=(*known.classes, *unknown))


def _as_in_training(own: str, trained: str) -> str:
    """Values are read in the training's dtype where that changes none of them, or rounds them as ingest does."""
    return trained if trained == "float32" or np.can_cast(own, trained) else own


def _in_schema(snapshot: Snapshot, schema: Schema) -> Snapshot:
    other = copy.copy(snapshot)
    other.schema = schema
    other.parts, other.summaries = map(list, zip(*aligned(snapshot, schema), strict=True))
    return other
