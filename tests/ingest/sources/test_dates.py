"""Dates in other spellings than ISO 8601."""

import numpy as np
import pyarrow as pa
import pytest

from shardwin.ingest.sources.dates import DateParser
from shardwin.ingest.sources.table import CellError
from tests.ingest.helpers import commanded, ingested, nanoseconds, refusal, write


def parsed(text):
    cells = pa.array([text])
    return DateParser(None, lambda: [cells]).parse(cells)[0].view("M8[ns]")[0]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Sept. 3, 2024", "2024-09-03"),
        ("Tues 3. Febr 08", "2008-02-03"),
        ("2024-02", "2024-02-01"),
        ("Mar 2024", "2024-03-01"),
        ("03/2024", "2024-03-01"),
        ("2024M07", "2024-07-01"),
        ("2024-Q3", "2024-07-01"),
        ("25/03/2031 9.30.00", "2031-03-25T09:30"),
        ("2031-03-25 09.30.00.25", "2031-03-25T09:30:00.25"),
        ("2031-03-25_09-30-00", "2031-03-25T09:30"),
        ("2024-3-5 9:5:7", "2024-03-05T09:05:07"),
        ("99/03/05", "1999-03-05"),
        ("3-MAY-69", "1969-05-03"),
        ("1/Feb/2024", "2024-02-01"),
        ("2024.3.1", "2024-03-01"),
        ("20240301 1:05 pm", "2024-03-01T13:05"),
        ("3/3/03", "2003-03-03"),
        ("\uff12\uff10\uff12\uff14/\uff10\uff13/\uff10\uff11", "2024-03-01"),
    ],
)
def test_spellings(text, expected):
    assert parsed(text) == np.datetime64(expected)


@pytest.mark.parametrize("text", ["1 Mar", "1 marraskuu 2024", "1 2 2024", "2024.03"])
def test_nothing_is_guessed_or_filled_in(text):
    with pytest.raises(CellError, match="not a date"):
        parsed(text)


def with_times(folder, cells, name="a.csv"):
    return write(folder / name, "t,v\n" + "".join(f"{cell},1.5\n" for cell in cells))


@pytest.mark.parametrize(
    ("cells", "advice", "first"),
    [
        (["24/03/05", "24/03/06"], "--time-format yearfirst", "2024-03-05"),
        (["24.03.05", "24.03.06"], "--time-format dayfirst", "2005-03-24"),
        (["24/03/31", "24/04/01"], "--time-format yearfirst", "2024-03-31"),
        (["01-02-03"], "--time-format monthfirst", "2003-01-02"),
        (["05/Mar/13"], "--time-format yearfirst", "2005-03-13"),
        (["03/20/63", "03/21/70"], "--years-from 1963", "1963-03-20"),
        (["24-Mar-05", "24-Mar-06"], "--time-format yearfirst", "2024-03-05"),
        (["09.10.05", "09.11.05"], "--time-format '%H.%M.%S'", "1900-01-01T09:10:05"),
        (["3-Feb-68"], "--years-from 2000", "2068-02-03"),
    ],
)
def test_two_digit_years_that_allow_two_readings(here, cells, advice, first):
    assert advice in refusal(with_times(here, cells), "s", time="t")
    assert commanded(f"a.csv --time t {advice}").time[0] == nanoseconds([first])[0]


@pytest.mark.parametrize("step", [1, -1])
def test_the_turn_of_a_month_shows_that_the_year_is_last(here, step):
    path = with_times(here, ["30.03.24", "31.03.24", "01.04.24"][::step])
    got = ingested(path, "s", time="t", sort=True)
    assert got.time.tolist() == nanoseconds(["2024-03-30", "2024-03-31", "2024-04-01"])


def test_a_clock_that_has_lost_its_zeros(here):
    write(here / "a.csv", "y,d,c,v\n" + "".join(f"2024,65,{clock},1\n" for clock in (5, 110, 1100, 2400)))
    got = commanded("a.csv --time y,d,c --time-format '%Y %j %H%M'")
    assert got.time.tolist() == nanoseconds(
        ["2024-03-05T00:05", "2024-03-05T01:10", "2024-03-05T11:00", "2024-03-06"]
    )


@pytest.mark.parametrize("form", ["ms", "us"])
def test_counts_since_1970_in_two_units(here, form):
    with_times(here, [1735603200000], "raw/a.csv")
    with_times(here, [1735689600000000], "raw/b.csv")
    assert "--time-format epoch" in refusal("raw", "1", time="t", time_format=form)
    got = commanded("raw --time t --time-format epoch")
    assert got.time.tolist() == nanoseconds(["2024-12-31", "2025-01-01"])


def test_plain_counts_in_two_units_are_not_mixed(here):
    with_times(here, [1735603200000], "raw/a.csv")
    ingested("raw", "s", time="t")
    with_times(here, [1735689600000000], "raw/b.csv")
    assert "b.csv: its times look like counts of us" in refusal("raw", "s")
    assert "--time-format epoch" in refusal("raw", "2", time="t")
    with_times(here, [0], "raw/0.csv")  # A counter that began at zero passes through every size.
    assert ingested("raw", "3", time="t").rows == [1, 1, 1]
