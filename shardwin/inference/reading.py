"""Reading new files and data frames as the training data was read: by ingest, into a temporary store."""

import inspect
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from shardwin.corpus.corpus import Corpus
from shardwin.corpus.corpus import open as open_corpus
from shardwin.errors import ShardwinError, ShardwinWarning, listing, printable
from shardwin.inference.matching import are_unnamed, missing_columns
from shardwin.inference.preparation import LABEL_SETTINGS, Preparation
from shardwin.ingest import add_columns, ingest
from shardwin.ingest.discover import exists, find_files, labels_path
from shardwin.ingest.options import Options, Selector
from shardwin.ingest.read.roles import ColumnFinder
from shardwin.ingest.report import Messages
from shardwin.ingest.sources import open_table
from shardwin.ingest.sources.table import Column, SourceError, SourceTable
from shardwin.ingest.sources.urls import locate
from shardwin.ingest.upkeep.common import open_existing
from shardwin.ingest.upkeep.functions import SeriesFunction, StoredSeries
from shardwin.store.label_sets import LABEL_WAYS

_INGEST_KEYWORDS = set(inspect.signature(ingest).parameters) - {"sources", "out", "quiet"}
_OF_TIME = ("time", "time_format", "time_reset", "sort")
_ROLES = ("label", "time", "series", "targets", "mask", "drop")


class NewSources:
    """Reads sources into the empty `folder`. `given` are the caller's keywords of `ingest`, which come first.

    `wanted` are the stored columns that a window takes, and `with_labels` says whether it takes labels.
    """

    def __init__(
        self,
        preparation: Preparation,
        folder: Path,
        wanted: Sequence[str],
        with_labels: bool,
        given: Mapping[str, Any],
    ) -> None:
        if unknown := sorted(set(given) - _INGEST_KEYWORDS):
            raise ShardwinError(
                f"ingest= takes keywords of shardwin.ingest.ingest, and {listing(unknown)} are none."
            )
        schema = preparation.schema
        self._preparation = preparation
        self._folder = folder
        self._store = folder / "new.zarr"
        self._wanted = wanted
        self._with_labels = with_labels
        self._given = dict(given)
        self._functions = preparation.functions_for(wanted)
        self._features = [name for name in schema.columns if self._functions or name in wanted]
        self._targets = [name for name in schema.targets if self._functions or name in wanted]
        settings = preparation.options.remembered()
        self._settings = {name: value for name, value in settings.items() if name in _INGEST_KEYWORDS}
        # Other tables and files would silently get the background label from the training's ranges.
        self._settings.pop("label_ranges", None)
        if not preparation.settings:
            self._settings |= {"label": "label"} if schema.label_sets else {}
            self._settings |= {"time": schema.time.name} if schema.time else {}

    def read_frames(self, frames: Sequence[Any], functions: Mapping[str, SeriesFunction] | None) -> Corpus:
        """Read each frame as a source of its own, named "0", "1" and so on."""
        paths = [self._folder / str(number) for number in range(len(frames))]
        for path in paths:
            path.write_text(path.name)
        self._leave_out(["transpose", "label_every", "labels_from"])
        if self._settings.get("series_from") != "columns":
            self._leave_out(["series_from"])
        self._given["reader"] = lambda path: frames[int(os.path.basename(path))]
        return self.read_files(paths, functions, "The data")

    def read_files(
        self, sources: Any, functions: Mapping[str, SeriesFunction] | None, where: str = ""
    ) -> Corpus:
        self._preparation.require_functions(self._functions, functions)
        if "reader" in self._settings and not self._given.get("reader"):
            raise ShardwinError(
                f"The training files were read by the function {self._settings['reader']!r}, and a recipe holds no "
                "code. Pass it again as reader=."
            )
        sources = list(sources) if isinstance(sources, Iterator) else sources
        if any(self._given.get(name) is not None for name in LABEL_WAYS):
            self._leave_out(LABEL_WAYS)
        with warnings.catch_warnings(action="ignore", category=ShardwinWarning):  # Ingest repeats them.
            options = self._options()
            paths = find_files(sources, str(self._store), options, Messages([], True))[0]
        if "labels_from" in self._settings and not exists(labels_path(paths[0], options) or ""):
            self._leave_out(LABEL_SETTINGS)
        with _opened(paths[0], options, where) as table:
            self._fit_settings(table, where or printable(paths[0]))
            width = len(table.columns)
            has_names = not all(map(_is_numbered, _own_columns(table).values()))
        # Columns without names would be taken from the wrong places of a wider source.
        for path in [] if has_names else paths[1:]:
            with _opened(path, options, where) as table:
                if len(table.columns) != width:
                    raise SourceError(
                        f"it has {len(table.columns):,} columns, and {paths[0]} has {width:,}. Give each kind of "
                        "source a dataset of its own."
                    )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"(.*: )?--\S+ (\S+ )?does nothing", ShardwinWarning)
            joins = {"join_series": self._preparation.schema.joined}
            ingest(sources, self._store, quiet=True, **{**joins, **self._settings, **self._given})
        self._name_columns()
        self._add_columns(functions or {})
        return open_corpus(self._store)

    def _options(self) -> Options:
        keywords = self._settings | self._given
        return Options.of(
            **{name: keywords[name] for name in keywords if name in Options.__dataclass_fields__}
        )

    def _leave_out(self, names: Sequence[str]) -> None:
        self._settings = {name: value for name, value in self._settings.items() if name not in names}

    def _fit_settings(self, table: SourceTable, where: str) -> None:
        """Check the first source's columns, name its features, and leave out the roles that it has no column for."""
        finder = ColumnFinder(table)
        options = self._options()
        # Where each column is a series of its own, any columns will do.
        are_series = options.series_from == "columns"
        features = {} if are_series else self._find_features(table, finder, options)
        taken = set(features.values())
        # A role that was given by position may now point at a feature, as "the last column" does without labels.
        roles = {
            role: [set(_each_piece(finder, each)) - taken for each in options.listed(role)] for role in _ROLES
        }
        self._leave_out_roles({role for role, found in roles.items() if not all(found)}, options)
        # Other formats keep their own dtype, as in training. Text becomes float32 unless it needs more.
        dtype = self._preparation.schema.dtype
        if "dtype" in self._preparation.settings or (table.is_text and dtype == "float64"):
            self._settings["dtype"] = dtype
        if are_series:
            return
        targets = {name: set(finder.find(name)) - taken for name in self._preparation.schema.targets}
        known = taken.union(*targets.values(), *(found for some in roles.values() for found in some))
        chosen = [index for each in options.features for index in finder.find(each)] or _own_columns(table)
        self._check_columns(where, features, [table.columns[index] for index in chosen if index not in known])
        self._leave_out(["drop", "targets"])
        if self._targets and all(targets[name] for name in self._targets):
            self._settings["targets"] = self._targets
        self._given.pop("features", None)
        indexes = [features[name] for name in self._features]
        names = [table.columns[index].name for index in indexes]
        self._settings["features"] = indexes if _are_positions(options.features) else names

    def _leave_out_roles(self, absent: Set[str], options: Options) -> None:
        # Labels that no target takes are kept to plot beside, unless only a position says that they are labels.
        is_doubtful = not self._with_labels and _are_positions(options.listed("label"))
        if is_doubtful or ("label" in absent and options.background is None):
            self._leave_out(LABEL_SETTINGS)
        if "time" in absent:
            self._leave_out(_OF_TIME)
        self._leave_out(list(absent - {"label", "drop"}))

    def _find_features(self, table: SourceTable, finder: ColumnFinder, options: Options) -> dict[str, int]:
        """Return the column of each training feature that the source has."""
        names = self._preparation.schema.columns
        own = _own_columns(table)
        if _are_positions(options.features) or "features" in self._given:
            chosen = finder.many("features", options.features)
            if len(chosen) != len(names):
                raise SourceError(
                    f"features= names {len(chosen):,} columns, and training had {len(names):,}."
                )
            return dict(zip(names, chosen, strict=True))
        if len(own) == len(names) and are_unnamed([column.name for column in own.values()]):
            # The source has just the features, though in training they may have lain after the labels.
            return dict(zip(names, own, strict=True))
        found = {name: finder.find(name) or finder.find(self._preparation.shown(name)) for name in names}
        return {name: indexes[0] for name, indexes in found.items() if len(indexes) == 1}

    def _check_columns(self, where: str, features: Mapping[str, int], new: Sequence[Column]) -> None:
        if lacking := [name for name in self._features if name not in features]:
            raise missing_columns(where, lacking, [column.name for column in new])
        problem = f"{where} has the columns {listing(column.name for column in new)}, which training had not."
        if any(map(_is_numbered, new)) or (new and are_unnamed(list(features))):
            raise ShardwinError(f"{problem} Say which are the features, with ingest={{'features': [...]}}.")
        if new:
            warnings.warn(printable(f"{problem} They are left out."), ShardwinWarning, stacklevel=7)

    def _name_columns(self) -> None:
        """Give the store the training's very names, which functions ask for."""
        with open_existing(self._store, None) as (writer, manifest):
            targets = (
                self._targets if self._settings.get("targets") is self._targets else manifest.schema.targets
            )
            schema = replace(manifest.schema, columns=tuple(self._features), targets=tuple(targets))
            if not targets:  # An added target gets this dtype.
                schema = replace(schema, target_dtype=self._preparation.schema.target_dtype)
            if schema != manifest.schema:
                writer.amend([], schema)

    def _add_columns(self, functions: Mapping[str, SeriesFunction]) -> None:
        """Add the columns in the calls that first added them, so that each function sees what it saw then."""
        added = self._preparation.schema.added
        last = max((i + 1 for i, column in enumerate(added) if column.name in self._functions), default=0)
        for _, stage in groupby(added[:last], lambda column: column.sees):
            fields: dict[str, Any] = {}
            for column in stage:
                is_needed = column.name in self._functions
                fields.setdefault(column.field, {})[column.name] = (
                    functions[column.name] if is_needed else _unused
                )
            add_columns(self._store, quiet=True, **fields)


@contextmanager
def _opened(path: str, options: Options, where: str) -> Iterator[SourceTable]:
    try:
        with open_table(locate(path, options.storage_options), options) as table:
            yield table
    except SourceError as error:
        raise ShardwinError(printable(f"{where or path}: {error}")) from None


def _own_columns(table: SourceTable) -> dict[int, Column]:
    """Return, by their indexes, the columns that are features unless they are given another role."""
    return {
        index: column for index, column in enumerate(table.columns) if not (column.index or column.implied)
    }


def _is_numbered(column: Column) -> bool:
    """Whether a column's name is only its position in the file, or in one of the file's arrays."""
    return column.name.removeprefix(f"{column.key}.").isdecimal()


def _are_positions(selectors: Sequence[Selector]) -> bool:
    return bool(selectors) and all(str(each).lstrip("-").isdecimal() for each in selectors)


def _each_piece(finder: ColumnFinder, selector: Selector) -> list[int]:
    """Return the columns of a selector, which may be several, as in "Date,Time"."""
    return finder.find(selector) or [
        index for piece in str(selector).split(",") for index in finder.find(piece)
    ]


def _unused(series: StoredSeries) -> Any:
    return np.broadcast_to(np.float32(np.nan), series.rows)
