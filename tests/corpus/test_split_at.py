"""Cutting a corpus at given times."""

import datetime

import numpy as np
import pandas as pd
import pytest

import shardwin as sw
from tests.stores import write_store


def rows_of(view):
    return {(series.name, row) for series in view.series for some in series.ranges for row in some}


@pytest.mark.parametrize("gap", [0, 7.0])
def test_each_row_goes_where_its_time_says(tmp_path, gap):
    rng = np.random.default_rng(0)
    times = [start + rng.integers(0, 3, rows).cumsum() for start, rows in ((0, 300), (120, 40), (260, 90))]
    corpus = sw.open(write_store(tmp_path, [np.zeros((len(t), 1)) for t in times], time=times, per_part=2))
    views = corpus.split(at=[130, 250.5], gap=gap)
    for view, (low, high) in zip(views, [(0, 130), (130 + gap, 250.5), (250.5 + gap, np.inf)], strict=True):
        wanted = {
            (f"s{i}", row) for i, own in enumerate(times) for row, t in enumerate(own) if low <= t < high
        }
        assert rows_of(view) == wanted


@pytest.fixture
def days():
    return sw.from_arrays(np.arange(100.0), time=np.datetime64("2031-05-01") + np.arange(100).astype("m8[D]"))


@pytest.mark.parametrize(
    "at",
    [
        "2031-06-01",
        ["2031-06-01"],
        [datetime.date(2031, 6, 1)],
        datetime.datetime(2031, 5, 31, 12),
        np.array(["2031-06-01"], "M8[ns]"),
        pd.to_datetime(["2031-06-01"]),
    ],
)
def test_dates_come_in_any_form(days, at):
    assert [view.rows for view in days.split(at=at)] == [31, 69]


def test_context_gives_the_first_target_its_look_back(days):
    _, test = days.split(at=["2031-06-01"], gap=4, context=True)
    window = sw.Window(10, target=sw.Values("0", ahead=1))
    x, y = next(iter(sw.WindowDataset(test, window, 4, shuffle=False)))
    assert (x[0, 0].item(), y[0].item()) == (25, 35)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"at": []}, "one or more times"),
        ({"at": ["2031-07-01", "2031-06-01"]}, "each later"),
        ({"at": [5]}, "are dates"),
        ({"at": "2030-01-01"}, "before '2030-01-01'. The times run from 2031-05-01"),
        ({"at": ["2031-06-01", "2031-06-03"], "gap": "2d"}, "shorten the gap"),
        ({"at": "2031-06-01", "by": "series"}, "takes no fractions"),
    ],
)
def test_bad_cuts_are_refused(days, arguments, message):
    with pytest.raises(sw.ShardwinError, match=message):
        days.split(**arguments)


def test_it_needs_times():
    with pytest.raises(sw.ShardwinError, match="needs times"):
        sw.from_arrays(np.zeros(9)).split(at=[3])
