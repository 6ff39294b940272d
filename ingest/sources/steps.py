"""The times of a series that has only a start and a frequency, spelled as in pandas or in a .tsf file."""

import re
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardwin.ingest.sources.dates import OUTSIDE_THE_YEARS
from shardwin.ingest.sources.table import CellError, Cells, distinct, first_true

_SECOND = 10**9
_DAY = 86_400 * _SECOND
_LATEST = 9.2e18

# Each step is so many of NumPy's units, or of "B", the days from Monday to Friday. The first spellings are pandas's,
# whose case matters. The others are words, which may be plural.
_STEPS = {
    ("ns", 1): ("ns N", "nanosecond"),
    ("ns", 10**3): ("us U", "microsecond"),
    ("ns", 10**6): ("ms L", "millisecond"),
    ("ns", _SECOND): ("s S", "second secondly sec"),
    ("ns", 60 * _SECOND): ("T", "minute minutely min"),
    ("ns", 1800 * _SECOND): ("", "half_hourly"),
    ("ns", 3600 * _SECOND): ("h H", "hour hourly"),
    ("D", 1): ("D d", "day daily"),
    ("D", 7): ("W w", "week weekly"),
    ("B", 1): ("B", ""),
    ("M", 1): ("M ME MS", "month monthly"),
    ("M", 3): ("Q QE QS", "quarter quarterly"),
    ("M", 12): ("A AS Y YE YS", "year yearly"),
}


@lru_cache(maxsize=64)
def parse_freq(text: str) -> tuple[str, int]:
    """Return the unit of a step such as "15min" or "W-SUN", and how many of it. A ValueError reads on from the text."""
    match = re.fullmatch(r"([1-9]\d{0,8})?[ _]?([A-Za-z_]+)(?:-[A-Za-z]{3})?", text.strip())
    for (unit, size), (codes, words) in _STEPS.items():
        if match and (match[2] in codes.split() or match[2].lower().removesuffix("s") in words.split()):
            return unit, size * int(match[1] or 1)
    raise ValueError(
        "is no step that shardwin knows. Pass --freq with one such as 10s, 15min, h, D, B, W, M, Q or Y."
    )


def stepped(
    starts: NDArray[np.int64], steps: NDArray[Any], freq: str | Cells, zone: str | None
) -> NDArray[np.int64]:
    """Return, for each row, its series' start moved on by its number of steps. Times are nanoseconds since 1970."""
    texts, codes = ([freq], np.zeros(len(starts), int)) if isinstance(freq, str) else distinct(freq)
    times = np.empty_like(starts)
    for code, text in enumerate(texts):
        rows = np.flatnonzero(codes == code)
        try:
            unit, size = parse_freq(str(text))
            times[rows] = _moved(starts[rows], steps[rows], unit, size, zone)
        except ValueError as error:
            raise CellError(rows[0], f"the frequency {text!r} {error}") from None
        except CellError as error:
            raise CellError(rows[error.row], str(error)) from None
    return times


def _moved(starts: NDArray[np.int64], steps: NDArray[Any], unit: str, size: int, zone: str | None) -> Any:
    import pyarrow.compute as pc

    if unit == "ns":
        _check_years(starts + steps * float(size))
        return starts + steps * size
    # Days and months go by the calendar on the wall, so they keep their hour when the clocks change.
    if zone:
        starts = pc.local_timestamp(pa.array(starts, pa.timestamp("ns", zone))).cast(pa.int64()).to_numpy()
    days, clocks = np.divmod(starts, _DAY)
    days = _days_moved(days.astype("M8[D]"), steps * size, unit).astype(np.int64)
    _check_years(days * float(_DAY))
    times = days * _DAY + clocks
    if not zone:
        return times
    local = pa.array(times, pa.timestamp("ns"))
    return (
        pc.assume_timezone(local, zone, ambiguous="earliest", nonexistent="latest")
        .cast(pa.int64())
        .to_numpy()
    )


def _days_moved(days: NDArray[Any], counts: NDArray[Any], unit: str) -> Any:
    """A start on a month's last day stays on the last, and no other day moves past its month's end."""
    if unit == "D":
        return days + counts.astype("m8[D]")
    if unit == "B":
        return np.busday_offset(days, counts, roll="forward")
    day = np.timedelta64(1, "D")
    months = days.astype("M8[M]")
    is_last = (days + day).astype("M8[M]") != months
    later = months + counts.astype("m8[M]")
    ends = (later + np.timedelta64(1, "M")).astype("M8[D]") - day
    return np.where(is_last, ends, np.minimum(later + (days - months), ends))


def _check_years(times: NDArray[Any]) -> None:
    if (outside := times > _LATEST).any():
        problem = (
            f"the time {OUTSIDE_THE_YEARS} Check --freq, or name the start in --drop to go on without times."
        )
        raise CellError(first_true(outside), problem)
