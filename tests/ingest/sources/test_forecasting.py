"""Forecasting corpora: lists with a start and a frequency, text with a series in each line, .ts and .tsf."""

import gzip

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import feather, parquet

from shardwin.ingest.sources.steps import stepped
from tests.ingest.helpers import commanded, ingested, nanoseconds, refusal, write

pytestmark = pytest.mark.usefixtures("small_batches")

STARTS = pd.to_datetime(["2020-01-31", "2021-03-01"])
CHANNELS = [np.arange(3.0 * n).reshape(3, n) + n for n in (40, 50)]


@pytest.mark.parametrize("zone", [None, "Europe/Berlin", "+05:30"])
@pytest.mark.parametrize(
    ("freq", "offset"),
    [
        *[(same, same) for same in ("250ms", "10s", "h", "D", "B", "2W-SUN", "ME", "MS", "QE-DEC", "YS")],
        *[
            ("15T", "15min"),
            ("1H", "h"),
            ("M", "ME"),
            ("A-DEC", "YE"),
            ("10_minutes", "10min"),
            ("quarterly", "QS"),
        ],
    ],
)
def test_steps_as_pandas_takes_them(freq, offset, zone):
    times = pd.date_range(
        "2020-02-20 06:00", periods=15 if "Y" in offset else 60, freq=offset, tz=zone, unit="ns"
    )
    assert (
        stepped(times.asi8[:1].repeat(len(times)), np.arange(len(times)), freq, zone).tolist()
        == times.asi8.tolist()
    )


def test_a_corpus_of_gluonts(here):
    columns = {"start": STARTS, "target": [[1.0, 2, 3], [4.0, None]], "item_id": ["u", "v"]}
    columns |= {"feat_static_cat": [[7], [8]], "feat_dynamic_real": pa.nulls(2, pa.list_(pa.float32()))}
    parquet.write_table(pa.table(columns), "a.parquet")
    assert "--freq" in refusal("a.parquet", "s", series_from="lists", series="item_id")
    assert "--freq" in refusal("a.parquet", "s", series_from="lists", series="item_id", time="start")
    assert "--series-from lists" in refusal("a.parquet", "s", time="start", features="target")
    assert "no step" in refusal("a.parquet", "s", series_from="lists", series="item_id", freq="5m")
    got = commanded("a.parquet --series-from lists --series item_id --freq M --label feat_static_cat")
    assert (got.columns, got.labels) == (["target"], [7, 7, 7, 8, 8])
    np.testing.assert_array_equal(got.x[:, 0], [1, 2, 3, 4, np.nan])
    assert got.time.tolist() == nanoseconds(
        ["2020-01-31", "2020-02-29", "2020-03-31", "2021-03-01", "2021-04-01"]
    )


@pytest.mark.parametrize("layout", ["nested", "fixed", "flat"])
def test_lists_of_channels(here, layout):
    columns = {"start": STARTS.astype(str), "freq": ["h", "D"], "target": [x.tolist() for x in CHANNELS]}
    if layout == "fixed":
        columns["target"] = pa.array(columns["target"], pa.list_(pa.list_(pa.float64()), 3))
    elif layout == "flat":
        columns |= {"target": [x.ravel() for x in CHANNELS], "target._np_shape": [x.shape for x in CHANNELS]}
    feather.write_feather(pa.table(columns | {"longer": [[0] * 99] * 2}), "a.arrow")
    assert "--transpose" in refusal("a.arrow", "s", series_from="lists", features="target")
    got = commanded("a.arrow --series-from lists --features target --transpose")
    assert (got.rows, got.x.tolist()) == ([40, 50], np.hstack(CHANNELS).T.tolist())
    assert np.diff(got.time)[[0, -1]].tolist() == [3600 * 10**9, 86400 * 10**9]


def test_ragged_channels_are_named(here):
    parquet.write_table(pa.table({"target": [[[1.0], [2.0]], [[1.0, 2], [3.0]]]}), "a.parquet")
    message = refusal("a.parquet", "s", series_from="lists", transpose=True)
    assert "row 1 (from 0), the lists inside 'target' differ" in message and "--series-from" not in message


def test_arrays_with_a_start_for_each_series(here):
    np.savez("a.npz", x=np.zeros((2, 3)), start=STARTS.to_numpy())
    got = commanded("a.npz --series-from first-axis --time start --freq 12h")
    assert got.time[2:4].tolist() == nanoseconds(["2020-02-01", "2021-03-01"])


@pytest.mark.parametrize(
    ("line", "head", "flags"),
    [
        (lambda label, x: "\t".join([label, *x, *["NaN"] * (9 - len(x))]), "", "--label 0"),
        (lambda label, x: "  ".join(["", label, *x]), "", "--label 0"),
        (lambda label, x: ",".join([*x, label]), "", "--label -1"),
        (lambda label, x: ";".join(["id", label, *x]).replace(".", ","), "", "--label 1 --drop 0"),
        (
            lambda label, x: ",".join(f'"{cell}"' for cell in [label, *x]) + "," * (9 - len(x)),
            ",".join(f'"V{n}"' for n in range(1, 11)) + "\n",
            "--label V1",
        ),
    ],
    ids=["ucr", "spaces", "label last", "decimal commas", "m4"],
)
def test_a_series_in_each_line(here, line, head, flags):
    series = [np.arange(3 + n % 7) + n + 0.5 for n in range(60)]
    write(
        here / "a.txt",
        head + "".join(line(str(n % 2), list(map(str, x))) + "\n" for n, x in enumerate(series)),
    )
    got = commanded(f"a.txt --series-from first-axis {flags}")
    assert (got.rows, got.x[:, 0].tolist()) == (list(map(len, series)), np.concatenate(series).tolist())
    assert got.labels == [n % 2 for n, x in enumerate(series) for _ in x]


def test_dates_above_the_lines_are_their_times(here):
    path = write(here / "a.csv", "Page,2031-01-01,2031-01-02\nu,,2\nv,3,4\n")
    assert "--series" in refusal(path, "s", series_from="first-axis")
    got = commanded("a.csv --series-from first-axis --series Page")
    assert (got.names, got.time.tolist()) == (
        ["a.csv#u,0", "a.csv#v,1"],
        nanoseconds(["2031-01-01", "2031-01-02"]) * 2,
    )
    path = write(here / "b.csv", "0,1,2\n1.5,2.5,x\n")
    assert "--header 1" in refusal(path, "2", series_from="first-axis")
    assert "line 2: 'x' is not a number" in refusal(path, "2", series_from="first-axis", header=1)


def test_what_surrounds_the_lines_is_no_series(here):
    path = write(here / "a.csv", "Sales,,,\n,id,a,b\n,,kg,kg\n0,7,1.5,2.5\n1,8,3.5,4.5\nTotal,,5,7\n")
    assert "--footer 1" in refusal(path, "s", series_from="first-axis", series="id")
    got = commanded("a.csv --series-from first-axis --series id --footer 1 --header 2 --rows-from 4")
    assert (got.names, got.x[:, 0].tolist()) == (["a.csv#7,0", "a.csv#8,1"], [1.5, 2.5, 3.5, 4.5])
    empty_first = write(here / "b.csv", "u,,,\nv,1,2,3\n")
    assert ingested(empty_first, "2", series_from="first-axis", series=0).rows == [1, 3]


def test_ts_files(here):
    head = '# It says "hello\n@problemName a\n@timeStamps false\n@classLabel true up down\n@data\n'
    write(here / "raw/a.ts", head + "1,2,?:4,5,6:up\n7:8:down\n" * 99)
    assert "--label" in refusal("raw", "s")
    got = commanded("raw --label label")
    assert (got.rows, got.labels) == ([3, 1] * 99, ["up", "up", "up", "down"] * 99)
    np.testing.assert_array_equal(got.x, [[1, 4], [2, 5], [np.nan, 6], [7, 8]] * 99)
    assert "line 7 has 2 parts" in refusal(write(here / "b.ts", head + "1:2:up\n3,4:5\n"), "2", label="label")


def test_a_ts_file_with_times_and_a_target(here):
    text = (
        "@timeStamps true\n@targetLabel true\n@data\n(2031-01-01 00:00:00,1.5),(2031-01-01 00:01:00,2):0.25\n"
    )
    got = ingested(write(here / "a.ts", text), "1")
    assert (got.x.tolist(), got.time.tolist()) == (
        [[1.5], [2]],
        nanoseconds(["2031-01-01", "2031-01-01T00:01"]),
    )
    assert ingested("a.ts", "2", targets="target").fields["targets"].tolist() == [[0.25]] * 2


@pytest.mark.parametrize("clock", ["00-00-00", "00:00:00"])
def test_tsf_files(here, clock):
    text = (
        "# Caf\xe9\n@relation x\n@attribute series_name string\n@attribute state string\n"
        "@attribute start_timestamp date\n@frequency yearly\n@data\n"
        f"T1:NSW:1979-01-01 {clock}:1,?\nT2:VIC:2260-01-01 {clock}:3,4\n"
    )
    got = ingested(write(here / "a.tsf.gz", gzip.compress(text.encode("cp1252"))), "1", label="state")
    assert (got.names, got.labels) == (["a.tsf.gz#T1", "a.tsf.gz#T2"], ["NSW", "NSW", "VIC", "VIC"])
    assert got.time.tolist() == nanoseconds(["1979", "1980", "2260", "2261"])
    assert "--drop" in refusal(write(here / "b.tsf", text.replace("3,4", "3,4,5")), "2")
    assert ingested("b.tsf", "2", drop="start_timestamp").rows == [2, 3]
