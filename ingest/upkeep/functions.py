"""A user's function of a series: what it is given, and what it may return."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.errors import ShardwinError, listing, printable
from shardwin.ingest.read.casts import flattened_by_cast
from shardwin.ingest.sources.table import SourceError, changed_by_cast, first_true
from shardwin.store.read.parts import Part
from shardwin.store.read.snapshot import Snapshot
from shardwin.store.schema import (
    FEATURES,
    TARGETS,
    TIME,
    UNLABELED,
    ClassName,
    Schema,
    column_field,
    label_field,
)
from shardwin.store.series import names_as_read
from shardwin.store.write.amend import BLOCK_ROWS
from shardwin.util.arithmetic import offsets

_SLAB_BYTES = 2**23
_ROWS_THAT_SHOW_STEPS = 8


@dataclass(frozen=True)
class StoredSeries:
    """What a function is given. Each method reads rows `start` to `stop`, by default all.

    `inputs` collects the fields of the columns and the label sets that have been read. `_holes` are the rows
    before which a file was removed.
    """

    name: str
    rows: int
    columns: tuple[str, ...]
    _part: Part = field(repr=False)
    _first: int = field(repr=False)
    _schema: Schema = field(repr=False)
    _unfilled: Set[str] = field(repr=False)
    inputs: set[str] = field(default_factory=set, repr=False)
    _holes: tuple[int, ...] = field(default=(), repr=False)

    @property
    def has_time(self) -> bool:
        return self._schema.time is not None

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        """Return the features of some rows, with the shape (rows, features)."""
        self._use(self.columns)
        return self._read(FEATURES, start, stop)

    def targets(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        self._use(self._schema.targets)
        return self._read(TARGETS, start, stop)

    def column(self, name: str | int, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        """Return one feature, by name or position, or one target, by name. The others take no memory."""
        values = (*self.columns, *self._schema.targets)
        if isinstance(name, int | np.integer) and -len(self.columns) <= name < len(self.columns):
            name = self.columns[name]
        if not isinstance(name, str) or name not in values:
            raise ShardwinError(f"There is no column {name!r}; there are {listing(values)}.")
        self._use([name])
        own, names = (FEATURES, self.columns) if name in self.columns else (TARGETS, self._schema.targets)
        spec = self._schema.spec(own)
        rows = range(self.rows)[start:stop]
        out = np.empty(len(rows), spec.dtype)
        step = max(_SLAB_BYTES // spec.row_bytes, 1)
        for done in range(0, len(rows), step):
            some = rows[done : done + step]
            out[done : done + step] = self._read(own, some.start, some.stop)[:, names.index(name)]
        return out

    def time(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        """datetime64 (in UTC if the store has a zone), or plain numbers."""
        times = self._read(TIME, start, stop)
        axis = self._schema.time
        return times.view("M8[ns]") if axis and axis.kind == "datetime" else times

    def labels(self, name: str | None = None, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        """Return the labels of a label set, by default the first, as written. No label is NaN, or None among text."""
        sets = self._schema.label_sets
        found = next((each for each in sets if name in (None, each.name)), None)
        if found is None:
            there = listing(each.name for each in sets) or "none"
            raise ShardwinError(f"There is no label set {name or 'default'!r}; the store has {there}.")
        self.inputs.add(label_field(found.name))
        ids = self._read(label_field(found.name), start, stop)
        if any(isinstance(each, str) for each in found.classes):
            return np.array([*found.classes, None], object).take(ids)
        return np.array([*found.classes, *[np.nan] * bool((ids == UNLABELED).any())]).take(ids)

    def _read(self, name: str, start: int, stop: int | None) -> NDArray[Any]:
        if name not in self._schema.fields:
            raise ShardwinError(f"The store has no {name}. Do without it, or ingest a new store that has it.")
        rows = range(self._first, self._first + self.rows)[start:stop]
        return self._part.read(name, rows.start, rows.stop)

    def _use(self, columns: Sequence[str]) -> None:
        """Note that these columns are read, and raise if some rows lack one."""
        self.inputs.update(map(column_field, columns))
        if lacking := [name for name in columns if name in self._unfilled]:
            raise ShardwinError(
                printable(
                    f"Some rows of {self.name!r} have no {listing(lacking)} yet. Run the `shardwin add-columns` "
                    "that added them again first, or read only other columns, with series.column(name)."
                )
            )


SeriesFunction = Callable[[StoredSeries], Any]


def series_in(
    part: Part,
    schema: Schema,
    names: Sequence[str],
    rows: NDArray[np.int64],
    unfilled: Mapping[str, Set[str]] | None = None,
) -> list[StoredSeries]:
    """Return the series of one part.

    `unfilled` has, by the name of a series, the added columns that some of its rows lack.
    """
    positions = zip(names, rows.tolist(), offsets(rows).tolist(), strict=False)
    return [
        StoredSeries(
            name, count, schema.columns, part, first, schema, (unfilled or {}).get(name, frozenset())
        )
        for name, count, first in positions
    ]


def series_by_part(snapshot: Snapshot) -> list[list[StoredSeries]]:
    """Return the series of each part that readers see."""
    assert snapshot.manifest is not None
    schema = snapshot.manifest.schema
    unfilled: dict[str, set[str]] = defaultdict(set)
    for index in snapshot.indexes:
        lacking = {column.name for column in schema.added if column_field(column.name) not in index.arrays}
        for name in names_as_read(index, schema.joined) if lacking else ():
            unfilled[name] |= lacking
    holes: dict[str, tuple[int, ...]] = defaultdict(tuple)
    for position, row in zip(
        snapshot.series_at(snapshot.breaks).tolist(), snapshot.breaks.tolist(), strict=True
    ):
        holes[snapshot.series_names[position]] += (row - int(snapshot.series_starts[position]),)
    return [
        [
            replace(each, _holes=holes[each.name]) if each.name in holes else each
            for each in series_in(part, snapshot.schema, summary.series_names, summary.series_rows, unfilled)
        ]
        for part, summary in zip(snapshot.parts, snapshot.summaries, strict=True)
    ]


def results_for(function: SeriesFunction, series: StoredSeries, noun: str) -> Iterator[NDArray[Any]]:
    """Yield the function's value for each row, a few rows at a time.

    It gets each stretch between holes as a series of its own, so that no value is worked out across one. A function
    that only looks values up by their row says so with the attribute `takes_whole_series`.
    """
    holes = () if getattr(function, "takes_whole_series", False) else series._holes
    for start, stop in pairwise([0, *sorted({*holes} - {0, series.rows}), series.rows]):
        stretch = replace(series, rows=stop - start, _first=series._first + start, _holes=())
        yield from _checked_results(function, stretch, noun)


def _checked_results(function: SeriesFunction, series: StoredSeries, noun: str) -> Iterator[NDArray[Any]]:
    """Yield what the function returns or yields. Raise unless that is one value for each row."""
    wanted = f"the function must return {series.rows} {noun}, one a row"
    done = 0
    try:
        result = function(series)
        in_pieces = isinstance(result, Iterator)
        for piece in result if in_pieces else [result]:
            values = _as_array(piece)
            if values.ndim != 1 or (not in_pieces and len(values) != series.rows):
                raise SourceError(f"{wanted}, not shape {values.shape}.")
            done += len(values)
            if done > series.rows:
                raise SourceError(f"{wanted}, and yields more.")
            yield from (values[start : start + BLOCK_ROWS] for start in range(0, len(values), BLOCK_ROWS))
    except Exception as error:
        if not isinstance(error, SourceError | ShardwinError):
            error.add_note(printable(f"The function was given the series {series.name!r}."))
        raise
    if done < series.rows:
        raise SourceError(f"{wanted}, and yields {done}.")


def _as_array(values: Any) -> NDArray[Any]:
    if np.ma.is_masked(values):
        values = values.astype(np.float64).filled(np.nan)
    return np.asarray(values.detach() if hasattr(values, "detach") else values)


SeriesJob = Callable[[StoredSeries], tuple[Iterator[NDArray[Any]], Mapping[int, ClassName]]]
"""Gives a series' rows of a field and, once those have been taken, the label that each id among them stands for."""


def checked_values(
    function: SeriesFunction, name: str, dtype: str, series: StoredSeries, may_flatten: bool = False
) -> Iterator[NDArray[Any]]:
    """Yield the function's results as the added column `name` stores them.

    Fractions may be rounded, but no value overflows and no whole number changes. Nor may the rounding wipe out their
    variation, unless `may_flatten`.
    """
    done = 0
    try:
        for values in results_for(function, series, "numbers"):
            if values.dtype.kind not in "biuf":
                raise SourceError(
                    f"the function must return numbers, not {values.dtype}. For classes, use `relabel`."
                )
            with np.errstate(over="ignore", invalid="ignore"):
                stored = values.astype(dtype)
                lost = (
                    np.isinf(stored) & np.isfinite(values)
                    if values.dtype.kind == "f"
                    else changed_by_cast(values, stored)
                )
            if lost.any():
                row = first_true(lost)
                remedy = "Scale it, or return floats to have it rounded."
                raise SourceError(
                    f"row {done + row} (from 0): {values[row]} does not fit the store's {dtype}. {remedy}"
                )
            # Whoever has chosen 16 bits expects coarse rounding.
            is_rounded = values.dtype == np.float64 and stored.dtype == np.float32
            if is_rounded and not may_flatten and _is_flattened(values, stored):
                raise SourceError(
                    f"the store's {dtype} would round away the steps between its values, such as {values[0]}. Subtract "
                    f"their offset in the function, or ingest into a new store with --dtype float64. If the steps do "
                    f"not matter, return the values as {dtype}."
                )
            done += len(values)
            yield stored
    except SourceError as error:
        raise ShardwinError(printable(f"The column {name!r} of {series.name}: {error}")) from None


def _is_flattened(values: NDArray[Any], stored: NDArray[Any]) -> bool:
    """Whether ingest would refuse to round a column so."""
    with np.errstate(over="ignore", invalid="ignore"):
        return len(values) >= _ROWS_THAT_SHOW_STEPS and bool(
            flattened_by_cast(values[:, None], stored[:, None])[0]
        )
