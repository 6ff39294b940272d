"""The CF conventions, by which NetCDF, HDF5 and Zarr attributes say what an array's numbers stand for."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.ingest.sources.dates import offset_minutes, zone_name
from shardwin.ingest.sources.lazy import Array, LazyArray
from shardwin.ingest.sources.table import Column

ATTRIBUTES = (
    *("_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned"),
    *("valid_range", "valid_min", "valid_max", "units", "calendar", "bounds", "coordinates"),
)

DEFAULT_FILLS = {
    "int16": -32767,
    "uint16": 2**16 - 1,
    "int32": -(2**31) + 1,
    "uint32": 2**32 - 1,
    "int64": -(2**63) + 2,
    "uint64": 2**64 - 2,
    "float32": 9.969209968386869e36,
    "float64": 9.969209968386869e36,
}
"""What NetCDF leaves where nothing was written, unless the variable has a _FillValue.

Bytes have too few values to spare one, so NetCDF's guide tells readers to assume none for them.
"""

DEFAULT_FILL = "default fill"
"""The key under which a variable's attributes hold its entry of DEFAULT_FILLS, if it is NetCDF's."""

_DAY = 86_400 * 10**9
_NANOSECONDS = {
    **dict.fromkeys(("day", "d"), _DAY),
    **dict.fromkeys(("hour", "hr", "h"), 3600 * 10**9),
    **dict.fromkeys(("minute", "min"), 60 * 10**9),
    **dict.fromkeys(("second", "sec", "s"), 10**9),
    **dict.fromkeys(("millisecond", "msec", "ms"), 10**6),
    **dict.fromkeys(("microsecond", "usec", "us"), 10**3),
    **dict.fromkeys(("nanosecond", "ns"), 1),
}
_SINCE = re.compile(
    r"(?P<unit>\w+) +since +(?P<year>\d{1,4})-(?P<month>\d\d?)-(?P<day>\d\d?)"
    r"(?:[ T]+(?P<h>\d\d?)(?::(?P<m>\d\d?)(?::(?P<s>\d\d?(?:\.\d*)?))?)?)?"
    r" *(?P<zone>Z|UTC|GMT|[+-]\d\d?(?::?\d\d)?)?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class TimeOrigin:
    """Times count `unit` nanoseconds each, from `start` nanoseconds after 1970."""

    unit: int
    start: int
    zone: str | None


def counts_time(column: Column) -> bool:
    return " since " in (column.unit or "").lower()


def epoch_of(column: Column) -> TimeOrigin | None:
    """Return the origin of a unit such as "days since 2000-01-01", or None for another kind of unit.

    A ValueError says why such a unit gives no dates.
    """
    if not counts_time(column):
        return None
    match = _SINCE.fullmatch((column.unit or "").strip())
    name = match["unit"].lower() if match else ""
    unit = _NANOSECONDS.get(name) or _NANOSECONDS.get(name.removesuffix("s"))
    calendar = (column.calendar or "standard").lower()
    if not match or not unit:
        raise ValueError(f"{column.unit!r} does not count a fixed length of time from a date.")
    if calendar not in ("standard", "gregorian", "proleptic_gregorian"):
        raise ValueError(f"the calendar {column.calendar!r} has other days than the real one.")
    day = date(int(match["year"]), int(match["month"]), int(match["day"]))
    days = (day - date(1970, 1, 1)).days
    if day < date(1582, 10, 15) and calendar != "proleptic_gregorian":  # It is a Julian date.
        year = day.year - (day.month < 3)
        days += year // 100 - year // 400 - 2
    zone = match["zone"] or ""
    minutes = int(match["h"] or 0) * 60 + int(match["m"] or 0) - offset_minutes(zone)
    start = days * _DAY + int((minutes * 60 + Decimal(match["s"] or 0)) * 10**9)
    # CF's times are in UTC whether they say so or not, so the files of one set must not differ by saying it.
    return TimeOrigin(unit, start, zone_name(zone) if offset_minutes(zone) else None)


def decoded_arrays(
    found: Mapping[str, Array | str],
    attributes: Mapping[str, Mapping[str, Any]],
    dimensions: Mapping[str, Sequence[str]],
) -> dict[str, Array | str]:
    """Return each array as its attributes say to read it.

    `dimensions` has the key of the array along each of its axes.

    An array that lies along itself is a coordinate, and so is one that another's `coordinates` names. Coordinates
    and their bounds are indexes. The attributes with the key "" are the file's own, unless an array has that key.
    """
    indexes = {key for key, axes in dimensions.items() if list(axes) == [key]}
    for key, own in attributes.items():
        for name in f"{text_of(own.get('bounds')) or ''} {text_of(own.get('coordinates')) or ''}".split():
            beside = key[: key.rfind("/") + 1] + name
            indexes.add(beside if beside in found else name.lstrip("/"))
    columns = {key: _column(attributes.get(key, {}), key in indexes) for key in found}
    times = {
        key for key, column in columns.items() if counts_time(column) or key.rpartition("/")[2] == "time"
    }
    times |= {dimensions[key][0] for key in times & indexes if len(dimensions.get(key, ())) == 1}
    arrays = dict(found)
    for key, array in found.items():
        if not isinstance(array, str):
            axis = next((axis for axis, along in enumerate(dimensions.get(key, ())) if along in times), None)
            arrays[key] = _decoded(array, attributes.get(key, {}), replace(columns[key], time_axis=axis))
    return arrays


def _column(attributes: Mapping[str, Any], index: bool) -> Column:
    unit = text_of(attributes.get("units"))
    return Column("", "", index=index, unit=unit, calendar=text_of(attributes.get("calendar")))


def text_of(attribute: Any) -> str | None:
    if isinstance(attribute, np.ndarray) and attribute.size == 1:
        attribute = attribute.item()
    if isinstance(attribute, bytes):
        attribute = attribute.decode(errors="replace")
    return attribute.strip() or None if isinstance(attribute, str) else None


def _decoded(array: Array, attributes: Mapping[str, Any], column: Column) -> Array | str:
    chunks = getattr(array, "chunks", None)
    if array.dtype.kind not in "iuf":
        return LazyArray(array.shape, array.dtype, array.__getitem__, column, chunks)
    try:
        marks = _as_stored(attributes, array.dtype)
        scale = _numbers(attributes, "scale_factor")
        offset = _numbers(attributes, "add_offset")
    except ValueError as error:
        return f"has a fill value, scale or offset that is no number ({error}). Correct its attributes."
    if max(len(scale), len(offset)) > 1:
        return "has several scales or offsets, where CF allows one. Save it unpacked."
    unsigned = array.dtype.kind == "i" and text_of(attributes.get("_Unsigned")) == "true"
    stored = np.dtype(f"u{array.dtype.itemsize}") if unsigned else array.dtype
    factors = [each for each in (scale, offset) if len(each)]
    dtype = np.result_type(stored, np.float32, *factors) if factors or len(marks) else stored
    dtype = stored if stored.kind == "f" and not factors else dtype
    # Few arrays of whole numbers hold the default fill or an invalid value, so these do not make them floats.
    if DEFAULT_FILL in attributes and "_FillValue" not in attributes and not unsigned:
        marks = np.append(marks, np.array(attributes[DEFAULT_FILL], array.dtype))
    low, high = _valid_range({} if counts_time(column) else attributes, stored, scale, offset)

    def read(rows: Any) -> NDArray[Any]:
        raw = np.asarray(array[rows])
        absent = np.isin(raw, marks) if len(marks) else np.False_
        values = raw.astype(stored, copy=False)
        if low > -np.inf or high < np.inf:
            absent = absent | (values < low) | (values > high)
        if factors or absent.any():  # Otherwise whole numbers stay whole, and long ones keep their digits.
            values = values.astype(dtype if dtype.kind == "f" else np.result_type(dtype, np.float32))
            values *= scale[0] if len(scale) else 1
            values += offset[0] if len(offset) else 0
            values[absent] = np.nan
        return values

    # As xarray does, this takes the fill value of HDF5 or Zarr itself for a number.
    filler = getattr(array, "fillvalue", None) or getattr(array, "fill_value", None)
    if filler and np.isfinite(filler) and not factors and filler not in marks:
        column = replace(column, filler=np.asarray(filler).item())
    return LazyArray(array.shape, dtype, read, column, chunks)


def _valid_range(
    attributes: Mapping[str, Any], stored: np.dtype[Any], scale: NDArray[Any], offset: NDArray[Any]
) -> tuple[Any, Any]:
    """Return the least and the greatest valid number, as stored. Limits that make no sense count for nothing."""
    both, least, most = (
        np.asarray(attributes.get(name, ())).ravel() for name in ("valid_range", "valid_min", "valid_max")
    )
    given = [both[:1], both[1:]] if len(both) == 2 else [least, most]
    limits = [
        _limit(limit[0], stored) if len(limit) == 1 and limit.dtype.kind in "iuf" else unlimited
        for limit, unlimited in zip(given, (-np.inf, np.inf), strict=True)
    ]
    if not limits[0] <= limits[1]:
        return -np.inf, np.inf
    finite = [limit for limit in limits if abs(limit) < np.inf]
    if (
        stored.kind != "f"
        and (len(scale) or len(offset))
        and all(isinstance(limit, float) for limit in finite)
    ):
        # CF wants packed limits, but reanalyses state floats in the units of the unpacked values.
        with np.errstate(all="ignore"):
            packed = np.rint((np.array(limits) - offset.sum()) / scale.prod())
        held = np.iinfo(stored)
        can_be_packed = all(limit % 1 == 0 and held.min <= limit <= held.max for limit in finite)
        if not can_be_packed or (np.abs(packed[np.isfinite(packed)]) <= 1.01 * held.max).all():
            return packed.min(), packed.max()
    return limits[0], limits[1]


def _limit(limit: Any, stored: np.dtype[Any]) -> Any:
    """Return a limit as the values are compared with it: rounded as they are, or unsigned as they are."""
    if stored.kind == "f":
        with np.errstate(over="ignore"):
            return stored.type(limit)
    if stored.kind == "u" and limit.dtype.kind == "i" and limit.itemsize == stored.itemsize:
        return int(limit) % 2 ** (8 * stored.itemsize)
    return limit.item()


def _numbers(attributes: Mapping[str, Any], name: str) -> NDArray[Any]:
    values = np.asarray(attributes.get(name, ())).reshape(-1)
    return values if values.dtype.kind in "iuf" else values.astype(np.float64)


def _as_stored(attributes: Mapping[str, Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """The marks of missing values in the array's own dtype: -999.9 is another number in float32 than in float64."""
    marks = [mark for name in ("_FillValue", "missing_value") for mark in _numbers(attributes, name).tolist()]
    if dtype.kind == "f":
        return np.array([mark for mark in marks if abs(mark) <= float(np.finfo(dtype).max)], dtype)
    limits = np.iinfo(dtype)
    return np.array([mark for mark in marks if limits.min <= mark <= limits.max and mark % 1 == 0], dtype)
