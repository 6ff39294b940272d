"""Dates and clock times in text, in their usual spellings.

Arrow reads ISO 8601. In other spellings Arrow splits off the clock, and `strptime` reads each different date
once. Parsers that guess a format, such as dateutil's, would swap day and month or fill in what is missing.
"""

import re
from collections.abc import Callable, Iterable
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardwin.ingest.sources.numbers import MISSING
from shardwin.ingest.sources.table import CellError, Cells, SourceError, first_true, parse_each

NO_TIME = "the time is missing. Fill it in or remove the row."

_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_ZONE = r"Z|UTC|GMT|(?:UTC|GMT)?[+-]\d\d?(?::?\d\d)?"
_PARTS = (
    r"(?s)^\s*(?P<date>.*?)[T_,\s]*(?:(?P<h>\d\d?):(?P<m>\d\d)(?::(?P<s>\d\d)(?:[.,](?P<f>\d{1,9})\d*)?)?"
    rf"[\s\x{{202f}}]*(?P<half>[AaPp][Mm])?\s*(?P<zone>{_ZONE})?)?\s*$"
)
_NUMERIC = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d)")
_DAYS = re.compile(r"(-?\d{1,5}) days?(?: \+)?")
_WEEKDAY = re.compile(r"^[a-z]+,? (?=.*[a-z])")
_UNKNOWN = "is not a date that shardwin knows. Correct it, or pass --time-format, such as '%d/%m/%Y %H:%M'."


class DateParser:
    """A parser of dates in text. `form` is a strptime format, "dayfirst", "monthfirst" or None."""

    def __init__(self, form: str | None, scan: Callable[[], Iterable[Cells]]) -> None:
        self._format = form if form and "%" in form else None
        self._day_first = {"dayfirst": True, "monthfirst": False}.get(form or "")
        self._scan = scan
        self.notes: list[str] = []

    def parse(self, cells: Cells) -> tuple[NDArray[np.int64], str | None]:
        """Nanoseconds since 1970, in UTC if the cells have offsets; and the zone of the first."""
        cells = cells.fill_null("")
        if self._format:
            return self._by_format(cells, self._format)
        zone = zone_name(_split(cells[:1])["zone"][0].as_py())
        try:
            return cells.cast(pa.timestamp("ns", zone and "UTC")).cast(pa.int64()).to_numpy(), zone
        except pa.ArrowInvalid:
            return self._by_parts(cells, zone is not None), zone

    def _by_parts(self, cells: Cells, has_zone: bool) -> NDArray[np.int64]:
        import pyarrow.compute as pc

        parts = _split(cells)
        parts["f"] = pc.utf8_rpad(parts["f"], 9, "0")
        h, m, s, f = (pc.utf8_lpad(parts[name], 1, "0").cast(pa.int64()).to_numpy() for name in "hmsf")
        half = parse_each(parts["half"], lambda text: ["", "a", "p"].index(text[:1].lower()), np.int64)
        zoned, dated, clocked = (parse_each(parts[name], bool, bool) for name in ("zone", "date", "h"))
        if (blank := parse_each(parts["date"], lambda text: text.lower() in MISSING, bool) & ~clocked).any():
            raise CellError(first_true(blank), NO_TIME)
        midnights = parse_each(parts["date"], self._midnight, np.int64, cells)
        # Without a date it may be a duration, and 24:00 ends a day.
        last_hour = np.where(half, 12, np.where(dated, 23 + (m + s + f == 0), 99))
        for bad, problem in (
            ((h > last_hour) | (m > 59) | (s > 59), "is not a time of day. Correct it."),
            (zoned != has_zone, "has a time zone where other rows do not, or the reverse. Write them alike."),
            (dated != dated[0], "has a date where other rows do not, or the reverse. Write them alike."),
        ):
            if bad.any():
                raise CellError(row := first_true(bad), f"{cells[row].as_py()!r} {problem}")
        h = np.where(half, h % 12 + 12 * (half == 2), h)
        minutes = h * 60 + m - parse_each(parts["zone"], offset_minutes, np.int64)
        return np.asarray(midnights + (minutes * 60 + s) * 10**9 + f)

    def _midnight(self, text: str) -> int:
        if not text:  # A bare clock time.
            return 0
        if days := _DAYS.fullmatch(text):  # A duration, as pandas and Python write it.
            return int(days[1]) * 86_400 * 10**9
        # "Friday, 1 March 2024" becomes "1 m3 2024", since strptime's own month names follow the locale.
        words = " ".join(map(_plain_word, re.split(r"[-/., ]+", _WEEKDAY.sub("", text.lower()))))
        year = "%Y" if re.search(r"\d{4}", words) else "%y"
        if (match := _NUMERIC.fullmatch(text)) and (match[2] != "-" or year == "%Y"):  # 01-02-03 is anything.
            day_first = int(match[1]) == int(match[3]) or self._is_day_first(text, match[2])
            form = f"%d %m {year}" if day_first else f"%m %d {year}"
        elif "m" in words and ("/" not in text or year == "%Y"):  # 05/Mar/13 may begin with the year.
            form = f"m%m %d {year}" if words.startswith("m") else f"%d m%m {year}"
        else:
            form = "%Y %m %d" if " " in words else "%Y%m%d"
        return _strptime(words, form, _UNKNOWN)

    def _is_day_first(self, example: str, mark: str) -> bool:
        if self._day_first is None:
            self._day_first = self._evidence()
            if self._day_first is None and mark != ".":  # Nobody writes the month first with dots.
                raise SourceError(
                    f"its dates, such as {example!r}, could have the day or the month first, all through the "
                    "file. Pass --time-format dayfirst or --time-format monthfirst."
                )
            self._day_first = self._day_first is not False
            self.notes.append(f"Dates have the {'day' if self._day_first else 'month'} first.")
        return self._day_first

    def _evidence(self) -> bool | None:
        for cells in self._scan():
            for text in _split(cells.fill_null(""))["date"].unique().to_pylist():
                if (match := _NUMERIC.fullmatch(text)) and max(int(match[1]), int(match[3])) > 12:
                    return int(match[1]) > 12
        return None

    def _by_format(self, cells: Cells, form: str) -> tuple[NDArray[np.int64], str | None]:
        problem = f"does not match --time-format {form!r}. Correct one of them."
        values = parse_each(cells, lambda text: _strptime(text.strip(), form, problem), np.int64)
        return values, zone_name(datetime.strptime(cells[0].as_py().strip(), form).strftime("%z"))


def _split(cells: Cells) -> dict[str, Cells]:
    import pyarrow.compute as pc

    parts = pc.extract_regex(cells, _PARTS)
    return {field.name: parts.field(field.name) for field in parts.type}


def _strptime(text: str, form: str, problem: str) -> int:
    """Nanoseconds since 1970."""
    try:
        time = datetime.strptime(text, form)
    except ValueError:
        raise ValueError(problem) from None
    if not 1678 <= time.year <= 2261:
        raise ValueError(problem)
    since = time.replace(tzinfo=time.tzinfo or UTC) - datetime(1970, 1, 1, tzinfo=UTC)
    return since // timedelta(microseconds=1) * 1000


def _plain_word(word: str) -> str:
    """Digits of any script in ASCII, and a month's name, cut to three letters or more, as "m" and its number."""
    if word.isdecimal():
        return str(int(word)).zfill(len(word))
    return next(
        (f"m{i}" for i, name in enumerate(_MONTHS, 1) if len(word) > 2 and name.startswith(word)), "?"
    )


def offset_minutes(zone: str) -> int:
    match = re.search(r"([+-])(\d\d??):?(\d\d)?$", zone)
    return int(f"{match[1]}1") * (int(match[2]) * 60 + int(match[3] or 0)) if match else 0


def zone_name(zone: str) -> str | None:
    if not zone:
        return None
    minutes = offset_minutes(zone)
    return f"{'-+'[minutes > 0]}{abs(minutes) // 60:02}:{abs(minutes) % 60:02}" if minutes else "UTC"
