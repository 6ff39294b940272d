"""Dates and clock times in text, in their usual spellings."""

import re
from collections.abc import Callable, Iterator
from datetime import UTC, date, datetime, timedelta
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardwin.ingest.sources.numbers import MISSING
from shardwin.ingest.sources.table import CellError, Cells, SourceError, first_true

_DAY = 86_400 * 10**9
_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_ZONE = r"Z|UTC|GMT|(?:UTC|GMT)?[+-]\d\d?(?::?\d\d)?"
_PARTS = (
    r"(?s)^\s*(?P<date>.*?)[T_,\s]*(?:(?P<h>\d\d?):(?P<m>\d\d)(?::(?P<s>\d\d)(?:[.,](?P<f>\d{1,9})\d*)?)?"
    rf"[\s\x{{202f}}]*(?P<half>[AaPp][Mm])?\s*(?P<zone>{_ZONE})?)?\s*$"
)
_NUMERIC = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d)")
_YEAR_FIRST = re.compile(r"(\d{4})([-/.]?)(\d\d?)\2(\d\d?)")
_NAMED = re.compile(r"(?:[a-z]+,? )?(?:(\d\d?)[-. ]+([a-z]{3,})|([a-z]{3,})\.? +(\d\d?))[-., ]+(\d{4}|\d\d)")
_UNKNOWN = "is not a date that shardwin knows. Correct it, or pass --time-format, such as '%d/%m/%Y %H:%M'."


class DateParser:
    """`form` is a strptime format, "dayfirst", "monthfirst" or None."""

    def __init__(self, form: str | None, scan: Callable[[], Iterator[Cells]]) -> None:
        self._format = form if form and "%" in form else None
        self._day_first = {"dayfirst": True, "monthfirst": False}.get(form or "")
        self._scan = scan
        self.notes: list[str] = []

    def parse(self, cells: Cells) -> tuple[NDArray[np.int64], str | None]:
        """Nanoseconds since 1970, in UTC if the cells have offsets; and the zone of the first."""
        cells = cells.fill_null("")
        if self._format:
            return self._by_format(cells, self._format)
        zone = _zone_name(_split(cells[:1])["zone"][0].as_py())
        try:
            return cells.cast(pa.timestamp("ns", zone and "UTC")).cast(pa.int64()).to_numpy(), zone
        except pa.ArrowInvalid:
            return self._by_parts(cells, zone is not None), zone

    def _by_parts(self, cells: Cells, has_zone: bool) -> NDArray[np.int64]:
        import pyarrow.compute as pc

        parts = _split(cells)
        parts["f"] = pc.utf8_rpad(parts["f"], 9, "0")
        h, m, s, f = (pc.utf8_lpad(parts[name], 1, "0").cast(pa.int64()).to_numpy() for name in "hmsf")
        half = _each(parts["half"], lambda text: ["", "a", "p"].index(text[:1].lower()), cells)
        zoned = _each(parts["zone"], bool, cells).astype(bool)
        dated = _each(parts["date"], bool, cells).astype(bool)
        no_date = _each(parts["date"], lambda text: text.lower() in MISSING, cells)
        if (blank := no_date > _each(parts["h"], bool, cells)).any():
            raise CellError(first_true(blank), "the time is missing. Fill it in or remove the row.")
        days = _each(parts["date"], self._days, cells)
        for bad, problem in (
            ((h > np.where(half, 12, 23)) | (m > 59) | (s > 59), "is not a time of day. Correct it."),
            (zoned != has_zone, "has a time zone where other rows do not, or the reverse. Write them alike."),
            (dated != dated[0], "has a date where other rows do not, or the reverse. Write them alike."),
        ):
            if bad.any():
                raise CellError(row := first_true(bad), f"{cells[row].as_py()!r} {problem}")
        h = np.where(half, h % 12 + 12 * (half == 2), h)
        minutes = h * 60 + m - _each(parts["zone"], _offset_minutes, cells)
        return np.asarray(days * _DAY + (minutes * 60 + s) * 10**9 + f)

    def _days(self, text: str) -> int:
        if not text:
            return 0
        if match := _YEAR_FIRST.fullmatch(text):
            year, month, day = int(match[1]), int(match[3]), int(match[4])
        elif (match := _NUMERIC.fullmatch(text)) and (match[2] != "-" or len(match[4]) == 4):
            year, day, month = _year(match[4]), int(match[1]), int(match[3])
            if day != month and not self._is_day_first(text, match[2]):
                day, month = month, day
        elif match := _NAMED.fullmatch(text.lower()):
            name = match[2] or match[3]
            month = next((i for i, full in enumerate(_MONTHS, 1) if full.startswith(name)), 0)
            year, day = _year(match[5]), int(match[1] or match[4])
        else:
            raise ValueError
        if not 1678 <= year <= 2261:
            raise ValueError
        return (date(year, month, day) - date(1970, 1, 1)).days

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
        zones = []

        def nanoseconds(text: str) -> int:
            time = datetime.strptime(text.strip(), form)
            zones.append(time.strftime("%z"))
            if not 1678 <= time.year <= 2261:
                raise ValueError
            since = time.replace(tzinfo=time.tzinfo or UTC) - datetime(1970, 1, 1, tzinfo=UTC)
            return since // timedelta(microseconds=1) * 1000

        values = _each(
            cells, nanoseconds, cells, f"does not match --time-format {form!r}. Correct one of them."
        )
        return values, _zone_name(zones[0])


def _split(cells: Cells) -> dict[str, Cells]:
    import pyarrow.compute as pc

    parts = pc.extract_regex(cells, _PARTS)
    return {field.name: parts.field(field.name) for field in parts.type}


def _each(
    texts: Cells, read: Callable[[str], Any], cells: Cells, problem: str = _UNKNOWN
) -> NDArray[np.int64]:
    """`read` of every text, called once for each that differs."""
    coded = texts.dictionary_encode()
    codes, values = coded.indices.to_numpy(), []
    for code, text in enumerate(coded.dictionary.to_pylist()):
        try:
            values.append(read(text))
        except ValueError:
            row = first_true(codes == code)
            raise CellError(row, f"{cells[row].as_py()[:60]!r} {problem}") from None
    return np.asarray(np.array(values, np.int64)[codes])


def _year(text: str) -> int:
    return int(text) if len(text) == 4 else (int(text) - 1969) % 100 + 1969  # As strptime's %y.


def _offset_minutes(zone: str) -> int:
    match = re.search(r"([+-])(\d\d??):?(\d\d)?$", zone)
    return int(f"{match[1]}1") * (int(match[2]) * 60 + int(match[3] or 0)) if match else 0


def _zone_name(zone: str) -> str | None:
    if not zone:
        return None
    minutes = _offset_minutes(zone)
    return f"{'-+'[minutes > 0]}{abs(minutes) // 60:02}:{abs(minutes) % 60:02}" if minutes else "UTC"
