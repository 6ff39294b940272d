"""A flag works, or is an error, or warns that it does nothing."""

import argparse
import os

import numpy as np
import pandas as pd
import pytest

from shardwin.cli import main
from shardwin.cli.flags import add_task_flags
from tests.ingest.helpers import commanded, ingested, nanoseconds, recording, refusal, warned, write

CLOCK = pd.date_range("2031-04-13 23:58", periods=4, freq="min")
SHOPS = "day,shop,item,sold\n" + "".join(
    f"2031-01-0{d},{s},{i},{s}{i}{d}\n" for d in (1, 2, 3) for s in (1, 2) for i in (1, 2)
)
PANEL = pd.DataFrame({"id": list("ab") * 4, "when": CLOCK.repeat(2), "v": [1.0, 101, 2, 102, 3, 103, 4, 104]})


@pytest.mark.parametrize("flags", ["--series shop,item --time day", "--series shop --series item --drop day"])
def test_ids_of_several_columns(here, flags):
    write(here / "a.csv", SHOPS)
    got = commanded(f"a.csv {flags}")
    assert got.names == ["a.csv#1,1", "a.csv#1,2", "a.csv#2,1", "a.csv#2,2"]
    assert got.x[:, 0].tolist() == [100 * s + 10 * i + d for s in (1, 2) for i in (1, 2) for d in (1, 2, 3)]


def test_commas_in_ids_and_in_names(here):
    path = write(here / "a.csv", 'a\tb\tv, m\n"x,y"\tz\t1\nx\t"y,z"\t2\n')
    assert ingested(path, "1", series=["a", "b"]).rows == [1, 1]
    assert ingested(write(here / "b.csv", "t, s;v\n1;2\n"), "2", time="t, s").time.tolist() == [1]
    assert "column 'b': the series' id is missing" in refusal(
        write(here / "c.csv", "a,b,v\nx,,1\n"), "3", series="a,b"
    )


@pytest.mark.parametrize("flags", ["--time Date,Time", "--time Date --time Time"])
def test_a_date_and_a_clock(here, flags):
    write(here / "a.csv", "Date;Time;load\n" + "".join(f"{t:%d/%m/%Y;%H:%M:%S};1.25\n" for t in CLOCK))
    got = commanded(f"a.csv {flags}")
    assert (got.columns, got.time.tolist()) == (["load"], nanoseconds(CLOCK))


@pytest.mark.parametrize(
    "date", [CLOCK.date, CLOCK.normalize(), CLOCK.strftime("%Y-%m-%d")], ids=["date", "stamp", "text"]
)
@pytest.mark.parametrize(
    "clock", [CLOCK.time, CLOCK - CLOCK.normalize(), CLOCK.strftime("%H:%M")], ids=["time", "span", "text"]
)
def test_a_date_and_a_clock_of_any_type(here, date, clock):
    pd.DataFrame({"d": date, "c": clock, "v": 1.0}).to_parquet("a.parquet")
    assert ingested("a.parquet", "s", time=["d", "c"]).time.tolist() == nanoseconds(CLOCK)


def test_a_time_in_columns_of_numbers(here):
    path = write(here / "a.npy", np.array([[2031.0, 4, 13, 23, 5], [2031, 4, 14, 0, 6]]))
    assert "--time-format" in refusal(path, "s", time=[0, 1, 2, 3])
    got = ingested(path, "s", time=[0, 1, 2, 3], time_format="%Y %m %d %H")
    assert got.time.tolist() == nanoseconds(["2031-04-13T23", "2031-04-14T00"])
    assert "not a date" in refusal(write(here / "b.csv", "s,ms,v\n1,500,2\n"), "2", time="s,ms")
    blank = write(here / "c.csv", "d,c,v\n2031-01-01,10:00,1\n2031-01-02,,1\n")
    assert "row 1 (from 0), column 'd c': the time is missing" in refusal(blank, "2", time="d,c")


@pytest.mark.parametrize("name", ["a.parquet", "a.csv", "a.npz"])
def test_durations(here, name):
    frame = pd.DataFrame({"t": pd.to_timedelta(np.arange(4) * 10, unit="ms"), "v": 1.0})
    frame.to_parquet("a.parquet")
    frame.to_csv("a.csv", index=False)
    np.savez("a.npz", t=frame["t"].to_numpy(), v=np.ones(4))
    assert ingested(name, "s", time="t").time.tolist() == [0, 10**7, 2 * 10**7, 3 * 10**7]


def test_a_spreadsheets_count_of_days_is_not_kept_unseen(here):
    path = write(here / "a.csv", "date,v\n45293.5,1\n45294,2\n")
    assert warned("--time-format excel", path, "s", time="date").time.tolist() == [45293.5, 45294]


def test_missing_values_in_text(here):
    write(here / "a.csv", "level;heat;y\n2;ERR;0\n-200;11,5;0\n4;-200,0;1\n-9,5; ERR ;1\n")
    got = commanded("a.csv --missing -200 ERR --missing=-9.5 --targets heat --label y")
    np.testing.assert_array_equal(got.x[:, 0], [2, np.nan, 4, np.nan])
    np.testing.assert_array_equal(got.fields["targets"][:, 0], [np.nan, 11.5, np.nan, np.nan])
    later = ingested(write(here / "b.csv", "level,heat,y\n-200,2,0\n"), "s", targets="heat", label="y")
    assert np.isnan(later.x[-1, 0])  # The store remembers what means no value.


def test_missing_values_in_arrays(here):
    np.savez("a.npz", a=np.array([1, -999], "i2"), b=np.array([-999.9, 2], "f4"), c=np.array([-999.9, 3]))
    got = ingested("a.npz", "s", missing=[-999, -999.9, 1e40])
    np.testing.assert_array_equal(got.x, [[1, np.nan, np.nan], [np.nan, 2, 3]])
    assert ingested("a.npz", "2", missing=-999, features="a").x.dtype == np.float32
    assert "has no NaN" in refusal("a.npz", "3", missing=-999, features="a", dtype="int16")


def test_ids_in_an_index(here):
    PANEL.set_index(["id", "when"]).to_parquet("a.parquet")
    assert "Name it in --series" in refusal("a.parquet", "1")
    assert ingested("a.parquet", "1", drop="id").rows == [8]
    PANEL.set_index("id").drop(columns="when").to_parquet("timeless.parquet")
    warned("Name it in --series", "timeless.parquet", "0")
    got = ingested("a.parquet", "2", series="id")
    assert (got.x[:, 0].tolist(), got.time.tolist()) == (
        [1, 2, 3, 4, 101, 102, 103, 104],
        nanoseconds(CLOCK) * 2,
    )
    PANEL[::2].set_index(["id", "when"]).to_parquet("one.parquet")
    assert ingested("one.parquet", "3").rows == [4]


def test_ids_among_the_features(here):
    PANEL.assign(id=[7, 9] * 4).to_csv("a.csv", index=False)
    assert "each value of 'id'" in refusal("a.csv", "1", time="when")
    assert ingested("a.csv", "1", time="when", features=["id", "v"]).rows == [8]
    assert ingested("a.csv", "2", time="when", series="id").rows == [4, 4]


def test_the_hour_that_ends_a_day(here):
    got = ingested(write(here / "a.csv", "d,c,v\n2031-01-01,24:00,1\n"), "s", time="d,c")
    assert got.time.tolist() == nanoseconds(["2031-01-02"])


def test_hive_folders(here):
    PANEL.assign(site="a b", year=2031).to_parquet("hive", partition_cols=["site", "year", "id"])
    got = commanded("hive --time when --series id --label site --features v year")
    assert [name[-2:] for name in got.names] == ["#a", "#b"] and got.classes == ["a b"]
    assert got.x.tolist() == [[v, 2031] for v in (1, 2, 3, 4, 101, 102, 103, 104)]


def test_equal_files_under_other_ids_are_no_copies(here):
    for name in "ab":
        write(here / f"hive/id={name}/part.csv", "v\n0\n")
    ingested("hive/id=a", "s", series="id")
    assert [name[-2:] for name in warned("the same contents", "hive/id=b", "s").names] == ["#a", "#b"]


def test_newest_first(here):
    path = write(here / "a.csv", "day,price\n" + "".join(f"2031-03-{20 - i},{i}\n" for i in range(5)))
    assert refusal(path, "s", time="day").endswith("The newest rows come first: pass --sort.")
    assert commanded("a.csv --time day --sort").x[:, 0].tolist() == [4, 3, 2, 1, 0]
    warned("pass --sort", path, "2", time="day", time_reset="split")


@pytest.mark.filterwarnings("ignore:.*--sort brings together")
@pytest.mark.parametrize("series", [None, 0])
@pytest.mark.parametrize("times", [3, 10**6])
def test_sorting_more_rows_than_are_held(here, small_batches, series, times):
    rng = np.random.default_rng(0)
    rows = np.column_stack([rng.integers(0, 3, 900), rng.integers(0, times, 900), np.arange(900)])
    labels = write(here / "y.npy", np.arange(900))
    got = ingested(write(here / "a.npy", rows), "s", series=series, time=1, sort=True, labels_from=labels)
    order = np.lexsort([rows[:, 1]] if series is None else [rows[:, 1], rows[:, 0]])
    assert got.x[:, -1].tolist() == got.labels == order.tolist()
    assert got.time.tolist() == rows[order, 1].tolist()


def test_sorting_does_not_mix_series_unseen(here):
    PANEL.sort_values("id").to_csv("a.csv", index=False)
    warned("pass --series", "a.csv", "s", time="when", sort=True, drop="id")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"delimiter": ";"}, "--delimiter does nothing"),
        ({"header": 0}, "--header does nothing"),
        ({"footer": 1}, "--footer does nothing"),
        ({"classes": [0, 1]}, "--classes does nothing"),
        ({"background": 0}, "--background does nothing"),
        ({"time_format": "s"}, "--time-format does nothing"),
        ({"time_format": "dayfirst", "time": 0}, "--time-format dayfirst does nothing"),
        ({"time_reset": "split"}, "--time-reset does nothing"),
        ({"missing": "ERR"}, "--missing 'ERR' does nothing"),
        ({"features": [0, 1], "targets": 1}, "1 is no feature despite --features"),
    ],
)
def test_a_flag_that_does_nothing_warns(tmp_path, out, options, words):
    assert warned(words, write(tmp_path / "a.npy", recording(0)), out, **options).rows == [40]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"sort": True}, "Pass --time"),
        ({"sort": True, "time": 0, "time_reset": "split"}, "Pass one"),
        ({"series_from": "groups"}, "does not apply"),
        ({"label": "b", "label_every": 2}, "has a label in every row"),
        ({"label_every": 2}, "--label or --labels-from"),
        ({"footer": -1}, "--footer"),
    ],
)
def test_a_flag_that_cannot_apply_is_refused(tmp_path, out, options, words):
    assert words in refusal(write(tmp_path / "a.csv", "a,b\n1,2\n"), out, **options)


def test_a_flag_that_comes_too_late_warns(here):
    path = write(here / "a.csv", "a,b\n1,2\n")
    assert ingested(path, "s", header=1).rows == ingested(path, "s", header=1).rows
    assert warned("--drop does nothing to the sources", path, "s", drop="b").columns == ["a", "b"]


@pytest.mark.filterwarnings("default")
def test_repeated_flags(here, capsys):
    write(here / "a.csv", "a,b,c\n1,2,3\n")
    assert main(["ingest", "a.csv", "-o", "s", "--label", "a", "--label", "b"]) == 1
    assert "--label is given twice" in capsys.readouterr().err
    assert commanded("a.csv --label a --label a --codec lz4 --codec zstd").schema.codec == "zstd"
    assert capsys.readouterr().err == "shardwin: warning: --codec is given twice, and only the last counts.\n"


@pytest.mark.parametrize("suffix", ["parquet", "feather"])
def test_a_name_that_is_not_utf8(here, suffix):
    getattr(pd.DataFrame({"v": [1.0, 2.0]}), f"to_{suffix}")("a")
    os.rename("a", b"B\xe4r." + suffix.encode())
    assert ingested(here, "s").rows == ingested(here, "s").rows == [2]


@pytest.mark.parametrize(
    ("words", "value"), [("raw", False), ("--dashboard raw", True), ("raw --dashboard 8790", 8790)]
)
def test_the_dashboard_takes_a_port_but_no_source(words, value):
    parser = argparse.ArgumentParser()
    parser.add_argument("source")
    add_task_flags(parser)
    arguments = parser.parse_args(words.split())
    assert (arguments.source, arguments.dashboard) == ("raw", value)
