"""Dates and clock times in text, in their usual spellings.

Arrow reads ISO 8601. In other spellings Arrow splits off the clock, and each different date is read
once. Parsers that guess a format, such as dateutil's, would swap day and month or fill in what is missing.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cached_property, lru_cache

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardwin.ingest.sources.numbers import MISSING
from shardwin.ingest.sources.table import CellError, Cells, SourceError, first_true, parse_each

NO_TIME = "the time is missing. Fill it in or remove the row."
OUTSIDE_THE_YEARS = "is not a date that a store can hold: it lies outside the years 1678 to 2261."

ORDERS = {"dayfirst": "dmy", "monthfirst": "mdy", "yearfirst": "ymd"}
"""The order of day, month and year that each of these values of --time-format stands for."""

_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_ZONE = r"Z|UTC|GMT|(?:UTC|GMT)?[+-]\d\d?(?::?\d\d)?"
_PARTS = (
    r"(?s)^\s*(?P<date>.*?)[T_,\s]*(?:(?P<h>\d\d?):(?P<m>\d\d?)(?::(?P<s>\d\d?)(?:[.,](?P<f>\d{1,9})\d*)?)?"
    rf"[\s\x{{202f}}]*(?P<half>[AaPp][Mm])?\s*(?P<zone>{_ZONE})?)?\s*$"
)
# After a date, 09.30.00 is a clock. With two parts it could also be a decimal number of hours.
_ODD_CLOCK = r"(\d,?[T_\s]+\d\d?)[.-](\d\d)[.-](\d\d)\b"
_NUMERIC = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d?)")
_DOTTED_CLOCK = re.compile(r"([01]?\d|2[0-3])\.[0-5]\d\.[0-5]\d")
_PERIOD = re.compile(r"(\d{4})[- ]?(?:q(?P<quarter>[1-4])|m(?P<month>\d\d?))")
_DAYS = re.compile(r"(-?\d{1,5}) days?(?: \+)?")
_WEEKDAY = re.compile(r"^[a-z]+,? (?=.*[a-z])")
_UNKNOWN = "is not a date that shardwin knows. Correct it, or pass --time-format, such as '%d/%m/%Y %H:%M'."
_FIRSTS = {order: name.removesuffix("first") for name, order in ORDERS.items()}
_DIGITS = {"%Y": 4, "%j": 3, **dict.fromkeys(("%y", "%m", "%d", "%H", "%I", "%M", "%S"), 2)}
_UNIX_ERA_FROM = 69  # As POSIX has it, two digits from here on are a year of the 1900s.


class DateParser:
    """A parser of dates in text. `form` is a strptime format, a key of ORDERS or None.

    `scan` reads the whole column again. Years of two digits lie in the hundred years from `years_from` on.
    """

    def __init__(
        self, form: str | None, scan: Callable[[], Iterable[Cells]], years_from: int | None = None
    ) -> None:
        self._format = form if form and "%" in form else None
        self._order = ORDERS.get(form or "")
        self._scan = scan
        self._years_from = years_from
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
        if period := _PERIOD.fullmatch(text.lower()):  # 2024Q3 and 2024M07 begin on the first of July.
            month = period["month"] or str(3 * int(period["quarter"]) - 2)
            return self._day_of([period[1], month, "1"], "ymd")
        # "Friday, 1 March 2024" becomes 1, m3, 2024, since strptime's own month names follow the locale.
        words = list(map(_plain_word, re.split(r"[-/., ]+", _WEEKDAY.sub("", text.lower()))))
        if len(words) == 1 and len(words[0]) == 8:
            return self._day_of([words[0][:4], words[0][4:6], words[0][6:]], "ymd")
        if len(words) == 2 and (_is_long_year(words[0]) or _is_long_year(words[1])):
            if re.fullmatch(r"\d+[ .,]+\d+", text):  # Two columns of a time, or a decimal number.
                raise ValueError(_UNKNOWN)
            return self._day_of([*words, "1"], "ymd" if _is_long_year(words[0]) else "myd")
        return self._day_of(words, self._order_of(text, words))

    def _order_of(self, text: str, words: Sequence[str]) -> str:
        if len(words) != 3:
            raise ValueError(_UNKNOWN)
        if _is_long_year(words[0]):
            return "ymd"
        if words[0].startswith("m"):
            return "mdy"
        if words[1].startswith("m"):
            if self._order == "ymd" and not _is_long_year(words[2]):
                return "ymd"
            if not _is_long_year(words[2]) and not self._order and ("/" in text or self._steps_by_years):
                raise ValueError(f"could have the day or the year first. {_name_the_order(['dmy', 'ymd'])}")
            return "dmy"
        if not _NUMERIC.fullmatch(text):
            raise ValueError(_UNKNOWN)
        if self._order is None:
            self._refuse_clocks(text)
            self._order = self._only_order(text)
        return self._order

    @cached_property
    def _steps_by_years(self) -> bool:
        """Whether dates such as 24-Mar-05, which nearly always begin with the day, seem to begin with the year.

        They do if they are in turn when read so, and their last number changes more often than their first.
        """
        seen: dict[tuple[int, ...], None] = {}
        for cells in self._scan():
            for text in _split(cells.fill_null(""))["date"].unique().to_pylist():
                words = [_plain_word(word).lstrip("m") for word in re.split(r"[-/., ]+", text.lower())]
                if len(words) == 3 and all(map(str.isdecimal, words)):
                    seen[tuple(map(int, words))] = None
        dates = list(seen)
        is_in_turn = sorted(dates) in (dates, dates[::-1])
        return is_in_turn and len({date[2] for date in dates}) > len({date[0] for date in dates})

    def _refuse_clocks(self, example: str) -> None:
        """Raise if every cell could be a clock time with dots, as 09.10.05 could."""
        texts = (text or "" for cells in self._scan() for text in cells.unique().to_pylist())
        if _DOTTED_CLOCK.fullmatch(example) and all(_DOTTED_CLOCK.fullmatch(text.strip()) for text in texts):
            raise SourceError(
                f"its times, such as {example!r}, could be clock times or dates. Pass --time-format '%H.%M.%S', or "
                "else --time-format dayfirst."
            )

    def _only_order(self, example: str) -> str:
        """Return the one order that fits the file's dates, or raise.

        24/03/05 may have the day or the year first. A later 31/03/99 rules out the year, and so does a step from
        31/03/05 to 01/04/05, which would turn time back.
        """
        orders = _orders_that_fit(example)
        dates = {example: None}
        for cells in self._scan() if len(orders) > 1 else ():
            for text in _split(cells.fill_null(""))["date"].unique().to_pylist():
                # A date that fits none of them is reported when its row is read.
                orders = [order for order in _orders_that_fit(text) if order in orders] or orders
                dates[text] = None
            if len(orders) == 1:
                break
        if not orders:
            raise ValueError(_UNKNOWN)
        if "." in example and "dmy" in orders and "mdy" in orders:  # Hardly anyone writes 12.31.2024.
            orders.remove("mdy")
        in_turn = [order for order in orders if _is_in_turn(dates, order)]
        if in_turn and "ymd" in orders and "ymd" not in in_turn:
            orders.remove("ymd")
        if any(len({_fields(text, order) for order in orders}) > 1 for text in dates):
            firsts = " or the ".join(_FIRSTS[order] for order in orders)
            raise SourceError(
                f"its dates, such as {example!r}, could have the {firsts} first, all through the file. "
                f"{_name_the_order(orders)}"
            )
        self.notes.append(f"Dates have the {_FIRSTS[orders[0]]} first.")
        return orders[0]

    def _day_of(self, words: Sequence[str], order: str) -> int:
        year, month, day = (words[order.index(letter)] for letter in "ymd")
        month = month.removeprefix("m")
        if len(year) not in (2, 4) or not all(map(str.isdecimal, (year, month, day))):
            raise ValueError(_UNKNOWN)
        full_year = int(year) if len(year) == 4 else self._full_year(int(year))
        try:
            time = datetime(full_year, int(month), int(day))
        except (ValueError, OverflowError):
            raise ValueError(_UNKNOWN) from None
        return _since_1970(time)

    def _full_year(self, digits: int) -> int:
        """Return the year that two digits stand for. Without --years-from, it lies between 1969 and next year."""
        if self._years_from is not None:
            return self._years_from + (digits - self._years_from) % 100
        if digits >= _UNIX_ERA_FROM:
            return 1900 + digits
        if 2000 + digits > datetime.now(UTC).year + 1:
            raise ValueError(
                f"could be in the year {1900 + digits} or {2000 + digits}. Name the file's earliest year, as in "
                f"--years-from {1900 + digits} or --years-from 2000."
            )
        return 2000 + digits

    def _by_format(self, cells: Cells, form: str) -> tuple[NDArray[np.int64], str | None]:
        values = parse_each(cells, lambda text: _since_1970(self._formatted(text, form)), np.int64)
        return values, zone_name(self._formatted(cells[0].as_py(), form).strftime("%z"))

    def _formatted(self, text: str, form: str) -> datetime:
        text, days = _with_leading_zeros(text.strip(), form)
        try:
            time = datetime.strptime(text, form)
        except ValueError:
            raise ValueError(f"does not match --time-format {form!r}. Correct one of them.") from None
        if "%y" in form:
            time = time.replace(year=self._full_year(time.year % 100))
        return time + timedelta(days) if days else time


def _name_the_order(orders: Sequence[str]) -> str:
    return "Pass " + " or ".join(f"--time-format {_FIRSTS[order]}first" for order in orders) + "."


def _is_long_year(word: str) -> bool:
    return len(word) == 4 and word.isdecimal()


def _fields(text: str, order: str) -> tuple[int, int, int] | None:
    """Return the year, month and day of a date such as 24/03/05, or None if it is no date in this order."""
    if match := _NUMERIC.fullmatch(text):
        year, month, day = (match.group(1, 3, 4)[order.index(letter)] for letter in "ymd")
        with suppress(ValueError):
            datetime(int(year) % 400 + 2000, int(month), int(day))  # The calendar repeats after 400 years.
            return (int(year), int(month), int(day)) if len(year) > 1 else None
    return None


def _is_in_turn(dates: Iterable[str], order: str) -> bool:
    """Whether the dates only rise or only fall when they are read in this order."""
    days = [fields for text in dates if (fields := _fields(text, order))]
    days = [((year - _UNIX_ERA_FROM) % 100 if year < 100 else year, month, day) for year, month, day in days]
    return sorted(days) in (days, days[::-1])


def _orders_that_fit(text: str) -> list[str]:
    return [order for order in ORDERS.values() if _fields(text, order)]


def _with_leading_zeros(text: str, form: str) -> tuple[str, int]:
    """Return the text with the zeros that a number has lost, and 1 if its hour 24 was moved to the next day.

    For "%H%M", strptime would read 110 as 11:00. It is 0110.
    """
    pattern, runs = _runs_of_digits(form)
    match = pattern.fullmatch(text) if runs else None
    if not match:
        return text, 0
    days = 0
    for group, run in reversed(list(enumerate(runs, 1))):
        digits = match[group].zfill(sum(_DIGITS[directive] for directive in re.findall("%.", run)))
        if run.startswith("%H") and digits.rstrip("0") == "24":
            digits = "0" * len(digits)
            days = 1
        text = text[: match.start(group)] + digits + text[match.end(group) :]
    return text, days


@lru_cache(maxsize=16)
def _runs_of_digits(form: str) -> tuple[re.Pattern[str], list[str]]:
    """Return a pattern with a group for each run of numbers that nothing separates in a format, and those runs."""
    pattern = ""
    runs = []
    for piece in re.findall(r"(?s)(?:%[YjymdHIMSf])+|%.|\s+|.", form):
        directives = re.findall("%.", piece)
        if len(directives) > 1 and "%f" not in directives:
            pattern += r"(\d+)"
            runs.append(piece)
        elif directives:
            pattern += r"\d+" if directives[0] in (*_DIGITS, "%f") else ".+?"
        else:
            pattern += r"\s+" if piece.isspace() else re.escape(piece)
    return re.compile(pattern, re.IGNORECASE), runs


def _split(cells: Cells) -> dict[str, Cells]:
    import pyarrow.compute as pc

    parts = pc.extract_regex(cells, _PARTS)
    if not parts.field("h")[0].as_py():
        parts = pc.extract_regex(pc.replace_substring_regex(cells, _ODD_CLOCK, r"\1:\2:\3"), _PARTS)
    return {field.name: parts.field(field.name) for field in parts.type}


def _since_1970(time: datetime) -> int:
    """Return the nanoseconds since 1970."""
    if not 1678 <= time.year <= 2261:
        raise ValueError(f"{OUTSIDE_THE_YEARS} Correct it, or remove the row.")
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
