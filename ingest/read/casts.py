"""A batch's numbers in the store's dtype. No value changes unseen."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.errors import ShardwinError
from shardwin.ingest.options import Options
from shardwin.ingest.sources.table import Batch, CellError, SourceTable, changed_by_cast, first_true

_LONG = frozenset({"int64", "uint64"})
# Rounding is judged by this many runs of rows, spread over each batch.
_WATCHED_RUNS = 16
_RUN_ROWS = 32
_NOISE = 1e-13  # A relative difference in the last digits of a float64 is no variation.


class NeedsFloat64(ShardwinError):
    """A new store's dtype cannot hold some row, so the ingest must begin again with float64."""


class Caster:
    """The cast of one table's numbers to the store's dtype. `warnings` grow as it is used."""

    def __init__(self, table: SourceTable, options: Options) -> None:
        self._table = table
        self._may_round = table.is_text or bool(options.dtype)
        self._is_chosen = bool(options.dtype)
        self._may_widen = options.is_new_store and not options.dtype and not options.in_place
        self._missing = options.missing_numbers
        self._fillers = {
            i: each.filler
            for i, each in enumerate(table.columns)
            if each.filler and each.filler not in self._missing
        }
        self.warnings: set[str] = set()
        if options.missing_words and not table.is_text:
            self.warnings.add(
                f"--missing {options.missing_words[0]!r} does nothing, since only text has words."
            )

    def cast(self, batch: Batch, columns: Sequence[int], dtype: str) -> NDArray[Any]:
        kinds = [self._table.columns[column].dtype for column in columns]
        if len(set(kinds)) == 1 or (_LONG.isdisjoint(kinds) and not self._missing):
            return self._cast_alike(batch, columns, dtype)
        # Together they would pass through float64, which rounds 64-bit integers before any check, and in which
        # a float32 is no longer the number that --missing names.
        stored = np.empty((batch.rows, len(columns)), dtype)
        for kind in dict.fromkeys(kinds):
            indexes = [index for index, other in enumerate(kinds) if other == kind]
            try:
                stored[:, indexes] = self._cast_alike(batch, [columns[index] for index in indexes], dtype)
            except CellError as error:
                raise CellError(error.row, str(error), indexes[error.column]) from None
        return stored

    def needs_float64(self, batch: Batch, columns: Sequence[int]) -> bool:
        """Whether float32 would flatten one of these columns of text, or change a whole number in it."""
        values = self._cast_alike(batch, columns, "float64")
        with np.errstate(over="ignore", invalid="ignore"):
            stored = values.astype(np.float32)
            return bool(
                flattened_by_cast(values, stored).any() or _changed_whole_numbers(values, stored).any()
            )

    def _cast_alike(self, batch: Batch, columns: Sequence[int], dtype: str) -> NDArray[Any]:
        values = batch.numbers(columns)
        if self._fillers:
            self._look_for_fillers(values, columns)
        if not self._missing or dtype == "bool":
            return self._checked(values, columns, dtype)
        with np.errstate(over="ignore"):
            absent = np.zeros(values.shape, bool)
            for mark in self._marks(values.dtype):
                absent |= values == mark
        if not absent.any():
            return self._checked(values, columns, dtype)
        if np.dtype(dtype).kind != "f":
            row, index = np.argwhere(absent)[0]
            remedy = "Ingest into a new store with --dtype float32."
            raise CellError(row, f"it is missing, and the store's {dtype} has no NaN. {remedy}", index)
        stored = self._checked(np.where(absent, values.dtype.type(0), values), columns, dtype)
        stored[absent] = np.nan
        return stored

    def _look_for_fillers(self, values: NDArray[Any], columns: Sequence[int]) -> None:
        fillers = np.array([self._fillers.get(column, np.nan) for column in columns])
        for index in np.flatnonzero((values == fillers).any(0))[:1]:
            name = self._table.columns[columns[index]].name
            filler = self._fillers[columns[index]]
            self.warnings.add(
                f"Column {name!r} holds {filler}, the fill value of its array. If that means no value, "
                f"pass --missing {filler}."
            )

    def _marks(self, dtype: np.dtype[Any]) -> list[int | float]:
        """Return the marks of missing values that the dtype can roughly hold.

        A larger one must not become an infinity.
        """
        limit = float(np.finfo(dtype).max) if dtype.kind == "f" else 2.0**64
        return [mark for mark in self._missing if abs(mark) <= limit * (1 + 1e-7) or abs(mark) == np.inf]

    def _checked(self, values: NDArray[Any], columns: Sequence[int], dtype: str) -> NDArray[Any]:
        if self._table.is_text and dtype in (*_LONG, "float64"):
            self._check_digits(values, columns, dtype)
        if values.dtype == dtype:
            return values
        with np.errstate(over="ignore", invalid="ignore"):
            stored = values.astype(dtype, order="C")
            if not _holds_all(stored.dtype, values.dtype):
                self._check_cast(values, stored, columns)
        return stored

    def _check_digits(self, values: NDArray[Any], columns: Sequence[int], dtype: str) -> None:
        """Text is parsed as float64, so longer whole numbers come rounded, and no cast shows it."""
        long = (np.abs(values) >= 2.0**53) & (np.abs(values) <= 2.0**64)
        if dtype in _LONG and long.any():
            row, index = np.unravel_index(first_true(long), long.shape)
            problem = "in text, whole numbers from 2^53 on lose digits. Save the file as Parquet or .npy."
            raise CellError(int(row), problem, int(index))
        for index in np.flatnonzero(long.any(0))[:5]:
            self.warnings.add(
                f"Whole numbers in column {self._table.columns[columns[index]].name!r} may lose digits in "
                "float64. Pass --time or --drop if it is no feature."
            )

    def _check_cast(self, values: NDArray[Any], stored: NDArray[Any], columns: Sequence[int]) -> None:
        if stored.dtype.kind == "f" and self._may_round:
            self._check_rounding(values, stored, columns)
            bad = np.isinf(stored)
            if bad.any():
                bad &= np.isfinite(values)
        else:
            bad = changed_by_cast(values, stored)
            if stored.dtype.kind in "iu" and values.dtype.kind == "f":
                self._widen_for(np.isnan(values).any(0), columns, "has missing values")
        if bad.any():
            row, index = np.unravel_index(first_true(bad), bad.shape)
            remedy = "Ingest into a new store with --dtype float64, or float32 to round."
            if stored.dtype.kind == "f" and not self._may_round and np.isfinite(stored[row, index]):
                # The first release did not remember --dtype, and a store does not always show that it had one.
                remedy = (
                    f"Pass --dtype {stored.dtype} to round it, as for a store that was made with that flag. "
                    "To keep it exact, ingest into a new store with --dtype float64."
                )
            problem = f"does not fit the store's {stored.dtype}. {remedy}"
            problem = "is not 0 or 1, as a mask must be. Correct it." if stored.dtype == bool else problem
            raise CellError(int(row), f"{values[row, index]} {problem}", int(index))

    def _check_rounding(self, values: NDArray[Any], stored: NDArray[Any], columns: Sequence[int]) -> None:
        flat = (
            flattened_by_cast(values, stored) if stored.dtype == np.float32 else np.zeros(len(columns), bool)
        )
        lossy = flat | _changed_whole_numbers(values, stored)
        self._widen_for(lossy, columns, f"would lose digits in {stored.dtype}")
        if flat.any() and not self._is_chosen:
            raise CellError(
                0,
                f"the store's {stored.dtype} would round away the steps between its numbers. Ingest into a new "
                f"store with --dtype float64, or pass --dtype {stored.dtype} to round them all the same.",
                first_true(flat),
            )
        for index in np.flatnonzero(lossy & ~np.isinf(stored).any(0))[:5] if lossy.any() else ():
            self.warnings.add(
                f"Numbers in column {self._table.columns[columns[index]].name!r} lose digits in {stored.dtype}. "
                "To keep them, ingest into a new store with --dtype float64."
            )

    def _widen_for(self, flags: NDArray[Any], columns: Sequence[int], reason: str) -> None:
        if self._may_widen and flags.any():
            raise NeedsFloat64(f"Column {self._table.columns[columns[first_true(flags)]].name!r} {reason}.")


def _changed_whole_numbers(values: NDArray[Any], stored: NDArray[Any]) -> NDArray[np.bool_]:
    """Return a flag for each column in which the cast changed a count, or made a number infinite."""
    large = np.abs(stored) >= 2 ** (np.finfo(stored.dtype).nmant + 1)
    if not large.any():
        return np.zeros(values.shape[1], bool)
    is_count = (np.rint(values) == values) & (np.abs(stored) < 2.0**63)
    return np.asarray((large & (stored != values) & (is_count | np.isinf(stored))).any(0))


def flattened_by_cast(values: NDArray[Any], stored: NDArray[Any]) -> NDArray[np.bool_]:
    """Return a flag for each column whose variation the cast has destroyed, as that of a meter's readings.

    Either the steps from row to row are hardly larger than the rounding, or many different values have become
    equal. The second also finds meters whose rows are interleaved, and one that drops to zero now and then.
    """
    runs = 1
    if len(values) > _WATCHED_RUNS * _RUN_ROWS:
        runs = _WATCHED_RUNS
        starts = np.linspace(0, len(values) - _RUN_ROWS, runs).astype(int)
        rows = (starts[:, None] + np.arange(_RUN_ROWS)).ravel()
        values = values[rows]
        stored = stored[rows]
    values = values.astype(np.float64)
    in_runs = values.reshape(runs, -1, values.shape[1])
    steps = np.fmax.reduce(np.abs(np.diff(in_runs, axis=1)), (0, 1), initial=0)
    errors = np.fmax.reduce(np.abs(values - stored), 0, initial=0)
    is_real = steps > _NOISE * np.fmax.reduce(np.abs(stored), 0, initial=0)
    tolerance = np.where(errors > 0.5, 1e-4, 0.1)  # Where whole units are lost, less is too much.
    blurred = is_real & np.isfinite(errors) & (errors > tolerance * steps)

    ordered = np.sort(values, axis=0)
    rounded = ordered.astype(stored.dtype)
    differ = np.diff(ordered, axis=0) > _NOISE * np.abs(ordered[1:])
    merged = (differ & (rounded[1:] == rounded[:-1])).sum(0)
    # Values that close in on a limit, as a filter's output does, merge too, but they vanish beside the others.
    is_coarse = errors > 1e-3
    return np.asarray(blurred | (is_coarse & (merged > 1) & (4 * merged > differ.sum(0))))


def _holds_all(wide: np.dtype[Any], narrow: np.dtype[Any]) -> bool:
    """NumPy calls int64 to float64 safe, though it rounds."""
    return np.can_cast(narrow, wide) and (narrow.kind == wide.kind or narrow.itemsize < wide.itemsize)
