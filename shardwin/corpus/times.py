"""Times and durations as users give them, and the rows at which times fall."""

import datetime
import math
import numbers
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
from numpy.typing import NDArray

from shardwin.corpus.view import Ints, Spans
from shardwin.errors import ShardwinError
from shardwin.store.index import grid_slices
from shardwin.store.read.parts import Part
from shardwin.store.read.snapshot import Snapshot
from shardwin.store.schema import TIME, TimeAxis

NANOSECOND_YEARS = range(1678, 2262)
"""Dates outside these would wrap around as datetime64[ns]."""

_ReadTimes = Callable[[int, int], NDArray[Any]]

_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "min": 60, "h": 3600, "d": 86_400}
_DURATION = re.compile(rf"\s*(\d+\.?\d*)\s*({'|'.join(_SECONDS)})\s*", re.IGNORECASE)
_YEAR = re.compile(r"\d{4}(-|$)")
_OFFSET = re.compile(r"[T ].*(Z|[+-]\d\d(:?\d\d)?)$")
_EPOCH = datetime.datetime(1970, 1, 1)
_MICROSECOND = datetime.timedelta(microseconds=1)


def time_axis(snapshot: Snapshot, name: str) -> TimeAxis:
    if snapshot.schema.time is None:
        raise ShardwinError(
            f"{name} needs times, and the corpus has none. Give --time to ingest, or time= to from_arrays."
        )
    return snapshot.schema.time


def duration(name: str, value: Any, axis: TimeAxis) -> int | float:
    """Return the duration `value` in the units of the time axis."""
    if axis.kind != "datetime":
        length = _number(name, value, axis)
    elif isinstance(value, datetime.timedelta):
        length = value // _MICROSECOND * 1000
    elif isinstance(value, np.timedelta64) and np.datetime_data(value.dtype)[0] not in ("Y", "M", "generic"):
        length = int(value.astype("m8[ns]").astype(np.int64))
    elif isinstance(value, str) and (match := _DURATION.fullmatch(value)):
        length = round(float(match[1]) * _SECONDS[match[2].lower()] * 1e9)
    else:
        raise ShardwinError(
            f"The times in {axis.name!r} are dates, so {name} must be a timedelta or text such as "
            f'"30s" (units: {", ".join(_SECONDS)}), not {value!r}.'
        )
    if length < 0:
        raise ShardwinError(f"{name} cannot be negative, and is {value!r}.")
    return length


def instant(name: str, value: Any, axis: TimeAxis) -> int | float:
    """Return the moment `value` on the time axis.

    A date without a zone is in the corpus's zone. A datetime64 is UTC, as in NumPy.
    """
    if axis.kind != "datetime":
        number = _number(name, value, axis)
        return math.ceil(number) if axis.kind == "int" else number
    try:
        if isinstance(value, np.datetime64):
            return _nanoseconds(value)
        text = value.isoformat() if isinstance(value, datetime.date) else value.strip()
        if not _YEAR.match(text):  # To NumPy, "20240517" is a year.
            raise ValueError(text)
        offset = _OFFSET.search(text)
        local = _nanoseconds(np.datetime64(text[: offset.start(1)].rstrip() if offset else text))
        zone = zone_named(offset[1] if offset else axis.zone)
    except (ValueError, AttributeError, TypeError):
        raise ShardwinError(
            f'The times in {axis.name!r} are dates, so {name} must be one, such as "2024-05-17 08:00", '
            f"not {value!r}."
        ) from None
    if offset and axis.zone is None:
        raise ShardwinError(
            f"{name} has a time zone, but the times in {axis.name!r} have none. Leave it out."
        )
    shift = zone.utcoffset(_EPOCH + local // 1000 * _MICROSECOND) or datetime.timedelta()
    return local - shift // _MICROSECOND * 1000


def rows_at(snapshot: Snapshot, spans: Spans, when: Any) -> Ints:
    """Return each span's first corpus row whose time is not before `when`, which is one time or one per span."""
    rows = spans.starts.copy()
    when = np.broadcast_to(when, len(spans))
    for span, start, stop, low, high, times in _segments(snapshot, spans):
        if high < when[span]:
            rows[span] += stop - start
        elif low < when[span]:
            rows[span] += np.count_nonzero(times(start, stop) < when[span])
    return rows


def time_of_rank(snapshot: Snapshot, spans: Spans, rank: int) -> Any:
    """The time of the row that is number `rank` when the view is sorted by time."""
    segments = list(_segments(snapshot, spans))
    _, starts, stops, lows, highs = (np.array(column) for column in list(zip(*segments, strict=True))[:5])

    def quantile(bounds: NDArray[Any]) -> Any:
        order = bounds.argsort()
        return bounds[order[np.searchsorted(np.cumsum((stops - starts)[order]), rank, "right")]]

    earliest, latest = quantile(lows), quantile(highs)
    near = [segments[i] for i in np.flatnonzero((highs >= earliest) & (lows <= latest))]
    rank -= int((stops - starts)[highs < earliest].sum())
    return np.partition(np.concatenate([times(a, b) for _, a, b, _, _, times in near]), rank)[rank]


def gap_rows(snapshot: Snapshot, spans: Spans, longest: int | float) -> Iterator[tuple[int, int]]:
    """Ranges of corpus rows, each in one part, outside which no step is longer than `longest`."""
    size = snapshot.schema.block_rows
    for part, _, own in spans.by_part(snapshot):
        rows = snapshot.parts[part].rows
        origin = int(snapshot.part_starts[part])
        suspect = (snapshot.summaries[part].times[:, 2] > longest) & (own.cover(rows, size)[0] > 0)
        for block in np.flatnonzero(suspect).tolist():
            yield origin + max(block * size - 1, 0), origin + min((block + 1) * size, rows)


def _segments(snapshot: Snapshot, spans: Spans) -> Iterator[tuple[int, int, int, Any, Any, _ReadTimes]]:
    """Yield each meeting of a span and a block: the span, its part rows there, bounds on their times, and a reader."""
    size = snapshot.schema.block_rows
    for part, which, own in spans.by_part(snapshot):
        ranges = snapshot.summaries[part].times.tolist()
        times = _time_reader(snapshot.parts[part], size)
        bounds = zip(own.starts.tolist(), own.stops.tolist(), strict=True)
        for span, (start, stop) in enumerate(bounds, which.start):
            for block, rows in grid_slices(start, stop - start, size):
                low, high, _ = ranges[block]
                yield span, start + rows.start, start + rows.stop, low, high, times


def _time_reader(part: Part, size: int) -> _ReadTimes:
    """Reads times within a block of `size` rows. It keeps the last block, which many short series may share."""

    @lru_cache(maxsize=1)
    def block(number: int) -> NDArray[Any]:
        return part.read(TIME, number * size, min((number + 1) * size, part.rows))

    return lambda start, stop: block(start // size)[start % size :][: stop - start]


def _number(name: str, value: Any, axis: TimeAxis) -> int | float:
    plain = isinstance(value, numbers.Real) and not isinstance(value, bool | np.timedelta64)
    if not plain or not math.isfinite(value):
        raise ShardwinError(
            f"The times in {axis.name!r} are plain numbers, so {name} must be a number in their unit, "
            f"not {value!r}."
        )
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def _nanoseconds(moment: np.datetime64) -> int:
    if np.isnat(moment):
        raise ValueError(moment)
    year = int(moment.astype("M8[Y]").astype(np.int64)) + 1970
    if year not in NANOSECOND_YEARS:
        return (2**63 - 10**15) * (1 if year > 1970 else -1)
    return int(moment.astype("M8[ns]").astype(np.int64))


def zone_named(name: str | None) -> datetime.tzinfo:
    if name is None or name in ("Z", "UTC"):
        return datetime.UTC
    if name[0] in "+-":
        return datetime.datetime.fromisoformat(f"2000-01-01T00:00{name}").tzinfo or datetime.UTC
    return ZoneInfo(name)
