"""A time column as 64-bit values: nanoseconds since 1970, or plain numbers."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardwin.ingest.sources.cf import TimeOrigin, epoch_of
from shardwin.ingest.sources.dates import NO_TIME, OUTSIDE_THE_YEARS, DateParser
from shardwin.ingest.sources.numbers import is_number, parse_numbers
from shardwin.ingest.sources.table import (
    DATETIME,
    CellError,
    Cells,
    Column,
    SourceError,
    changed_by_cast,
    first_true,
)
from shardwin.store.schema import TimeAxis

_EPOCH_UNITS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_EXCEL_1970 = 25_569
_EXCEL_2100 = 73_051
_OUT_OF_RANGE = f"the time {OUTSIDE_THE_YEARS} Correct it, or check --time-format."
_ANY_UNIT = "Pass --time-format epoch, which tells each count's unit by its size"

# A count of seconds since 1970 in this range is a date from 2001 to 2039, and in any other unit it is none.
_RECENT_SECONDS = (1e9, 2.2e9)
# From 1973 to 2261, the counts of no two units overlap.
_TELLING_SECONDS = (1e8, 9.2e9)

# In text, smaller whole numbers may turn fractional further down, and float64 holds them exactly.
_SURELY_WHOLE_FROM = 10**11


class TimeParser:
    """A parser of one file's times. `scan` reads the whole column again, to find the order of day and month.

    `seeming_unit` is set where the times stay plain numbers, but look like counts since 1970.
    """

    def __init__(
        self,
        column: Column,
        form: str | None,
        decimal: str | None,
        scan: Callable[[], Iterable[Cells]],
        years_from: int | None = None,
    ) -> None:
        self._column = column
        self._form = form
        self._decimal = decimal
        self._dates = DateParser(form, scan, years_from)
        self.seeming_unit: str | None = None
        self.warnings: set[str] = set()
        self._has_begun = False
        self._epoch: TimeOrigin | None = None
        try:
            self._epoch = None if form else epoch_of(column)
        except ValueError as error:
            self.warnings.add(f"The times in {column.name!r} stay plain numbers: {error}")

    @property
    def notes(self) -> list[str]:
        return self._dates.notes

    def parse(self, cells: Cells) -> tuple[NDArray[Any], TimeAxis]:
        """The values, and the axis that suits them."""
        name = self._column.name
        is_text = not isinstance(cells, np.ndarray)
        if self._form and "%" in self._form and (is_text or cells.dtype.kind not in "Mm"):
            cells = cells if is_text else pa.array(cells).cast(pa.string())
            is_text = True
        elif is_text and self._column.dtype != DATETIME and is_number(cells[0].as_py() or ""):
            cells = self._numbers(cells)
        self._check_form(cells)
        if not isinstance(cells, np.ndarray):
            values, zone = self._dates.parse(cells)
            return values, TimeAxis(name, "datetime", zone)
        if (missing := ~np.isfinite(cells)).any():
            raise CellError(first_true(missing), NO_TIME)
        if cells.dtype.kind == "M":
            return _nanoseconds(cells), TimeAxis(name, "datetime", self._column.zone)
        if cells.dtype.kind == "m":  # Like a bare clock time, a duration counts from the start of 1970.
            return _nanoseconds(np.datetime64(0, "D") + cells), TimeAxis(name, "datetime")
        if self._epoch:
            return _since(self._epoch, cells), TimeAxis(name, "datetime", self._epoch.zone)
        if self._form == "epoch":
            return _in_any_unit(cells), TimeAxis(name, "datetime", "UTC")
        if self._form in _EPOCH_UNITS:
            self._check_stated_unit(cells[0])
            return _since_1970(cells, _EPOCH_UNITS[self._form]), TimeAxis(name, "datetime", "UTC")
        if self._form == "excel":
            milliseconds = np.rint((cells.astype(np.float64) - _EXCEL_1970) * 86_400_000)
            return _since_1970(milliseconds, 10**6), TimeAxis(name, "datetime")
        self._check_serials(cells)
        whole = cells.dtype.kind in "iub" and (not is_text or np.abs(cells).max() >= _SURELY_WHOLE_FROM)
        return cells, TimeAxis(name, "int" if whole else "float")

    def on_axis(self, cells: Cells, axis: TimeAxis) -> NDArray[Any]:
        if self._epoch and axis.kind != "datetime":
            self._epoch = None
            self.warnings.add(
                f"The store's times are plain numbers, so those in {self._column.name!r} are not read as "
                f"{self._column.unit!r}. For dates, ingest into a new store."
            )
        values, own = self.parse(cells)
        if time_family(own) != time_family(axis):
            raise SourceError(
                f"{own.name!r} holds {time_family(own)}, but the store's times are {time_family(axis)}. "
                "Write them alike, or pass --time-format."
            )
        with np.errstate(invalid="ignore"):
            stored = values.astype(axis.dtype)
            changed = changed_by_cast(values, stored)
        if changed.any():
            row = first_true(changed)
            raise CellError(row, f"{values[row]} does not fit the {axis.dtype} of the store's other times.")
        return stored

    def check_unit(self, usual: str | None) -> None:
        """Raise if the plain times read so far count since 1970 in another unit than those of the other files."""
        if usual and self.seeming_unit not in (None, usual):
            raise SourceError(
                f"its times look like counts of {self.seeming_unit} since 1970, and those of the other files like "
                f"counts of {usual}. {_ANY_UNIT}, and use a new store."
            )

    def _check_stated_unit(self, count: Any) -> None:
        """Exchanges change their unit from one day's file to the next, and a finer unit would give dates in 1970."""
        unit = None if self._has_begun else _recent_unit(count)
        self._has_begun = True
        if unit not in (None, self._form):
            raise CellError(
                0,
                f"{count} looks like a count of {unit} since 1970, and --time-format says {self._form}. {_ANY_UNIT}; "
                "or leave the flag out, to keep plain numbers.",
            )

    def _check_serials(self, numbers: NDArray[Any]) -> None:
        """A spreadsheet that saves dates without their format writes its count of days."""
        if self._has_begun:
            return
        self._has_begun = True
        self.seeming_unit = _recent_unit(numbers[0])
        name = self._column.name
        if (
            not self._form
            and not self._column.unit
            and numbers.min() > _EXCEL_1970
            and numbers.max() < _EXCEL_2100
        ):
            doubt = f"The times in {name!r} stay numbers. If they are a spreadsheet's dates, pass --time-format excel."
            if re.search(r"(?i)date|datum|day|stamp|when", name):
                self.warnings.add(doubt)
            else:
                self.notes.append(doubt)

    def _check_form(self, cells: Cells) -> None:
        is_text = not isinstance(cells, np.ndarray)
        is_count = not is_text and cells.dtype.kind not in "Mm"
        if self._form and not (is_count if self._form in (*_EPOCH_UNITS, "epoch", "excel") else is_text):
            holds = "plain numbers" if is_count else "dates"
            self.warnings.add(
                f"--time-format {self._form} does nothing to the {holds} in {self._column.name!r}."
            )

    def _numbers(self, cells: Cells) -> NDArray[Any]:
        import pyarrow.compute as pc

        try:  # Through float64, nanoseconds would lose their last digits.
            whole = pc.utf8_trim_whitespace(cells).cast(pa.int64())
        except pa.ArrowInvalid:
            return parse_numbers(cells, self._decimal)
        return np.asarray(whole.to_numpy(zero_copy_only=False))


def common_axis(axes: list[TimeAxis]) -> TimeAxis:
    """Return one axis for files whose times may be whole in some and fractional in others, or differ in offset."""
    families = [time_family(axis) for axis in axes]
    alike = [axis for axis in axes if time_family(axis) == max(families, key=families.count)]
    if len({axis.zone for axis in alike}) > 1:
        return replace(alike[0], zone="UTC")
    return next((axis for axis in alike if axis.kind == "float"), alike[0])


def time_family(axis: TimeAxis) -> str:
    if axis.kind != "datetime":
        return "plain numbers"
    return "dates with a time zone" if axis.zone else "dates without a time zone"


def _recent_unit(count: Any) -> str | None:
    low, high = _RECENT_SECONDS
    return next(
        (name for name, unit in _EPOCH_UNITS.items() if low <= float(count) * unit / 1e9 < high), None
    )


def _in_any_unit(counts: NDArray[Any]) -> NDArray[np.int64]:
    low, high = _TELLING_SECONDS
    times = np.zeros(len(counts), np.int64)
    for unit in _EPOCH_UNITS.values():
        seconds = counts.astype(np.float64) * (unit / 1e9)
        in_unit = (seconds >= low) & (seconds < high)
        times[in_unit] = _since_1970(counts[in_unit], unit)
    if not times.all():
        row = first_true(times == 0)
        remedy = "Name the unit: --time-format s, ms, us or ns."
        raise CellError(row, f"{counts[row]} is no date from 1973 to 2261 in any unit. {remedy}")
    return times


def _nanoseconds(times: NDArray[Any]) -> NDArray[np.int64]:
    years = times.astype("M8[Y]").astype(np.int64) + 1970
    if (outside := (years < 1678) | (years > 2261)).any():
        raise CellError(first_true(outside), _OUT_OF_RANGE)
    return times.astype("M8[ns]").view(np.int64)


def _since(epoch: TimeOrigin, counts: NDArray[Any]) -> NDArray[np.int64]:
    """The epoch itself may lie far outside the years that nanoseconds can hold."""
    if (outside := np.abs(counts.astype(np.float64) * epoch.unit + float(epoch.start)) > 9.2e18).any():
        raise CellError(first_true(outside), _OUT_OF_RANGE)
    wide = counts.astype(np.float64 if counts.dtype.kind == "f" else np.int64)
    first = int(wide[0])
    return _since_1970(wide - first, epoch.unit, checked=False) + (epoch.start + first * epoch.unit)


def _since_1970(counts: NDArray[Any], unit: int, checked: bool = True) -> NDArray[np.int64]:
    if checked and (outside := np.abs(counts.astype(np.float64)) * unit > 9.2e18).any():
        row = first_true(outside)
        raise CellError(row, _OUT_OF_RANGE + f" {_ANY_UNIT}." * bool(_recent_unit(counts[row])))
    if counts.dtype.kind != "f":
        return counts.astype(np.int64) * unit
    fraction, whole = np.modf(counts.astype(np.float64))
    # Today's dates have no digits below microseconds in a float64.
    step = min(unit, 1000)
    return np.asarray(
        whole.astype(np.int64) * unit + np.rint(fraction * (unit // step)).astype(np.int64) * step
    )
