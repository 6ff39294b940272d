"""Public recordings give the figures that their sources state, or are refused with the true cause."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import shardwin as sw
from shardwin.ingest import relabel
from tests.ingest.helpers import contents, ingested, refusal, write


def ranges_from(example, labels, folder):
    script = Path(__file__).parents[2] / "examples" / example
    return write(folder / "ranges.csv", subprocess.check_output([sys.executable, script, labels]))


def test_skab(real, out):
    options = {"label": "anomaly", "time": "datetime", "drop": "changepoint"}
    got = ingested([real / "skab" / name for name in ("other", "valve1", "valve2")], out, **options)
    assert (len(set(got.names)), got.x.shape, sw.open(out).class_counts) == (
        34,
        (37_401, 8),
        [24_334, 13_067],
    )
    by_series = np.split(got.y, np.cumsum(got.rows)[:-1])
    assert np.bincount(np.concatenate([y[63:] for y in by_series])).tolist() == [22_192, 13_067]
    plain = [
        np.loadtxt(real / "skab" / n, delimiter=";", skiprows=1, usecols=range(1, 11)) for n in got.names
    ]
    np.testing.assert_array_equal(got.x, np.concatenate(plain)[:, :8].astype(np.float32))
    relabel(out, "changepoint", label="changepoint")
    assert contents(out).sets["changepoint"] == np.concatenate(plain)[:, 9].tolist()
    assert "anomaly-free.csv: --label 'anomaly': it has no such column" in refusal(
        real / "skab", out, **options
    )
    assert len(ingested(real / "skab", out, background=0, **options).names) == 35


def test_cateyes(real, out):
    got = ingested(real / "cateyes", out, label="Event_Name", time="Timestamp", drop="Event_Idx")
    assert (got.rows, got.columns, len(got.classes)) == ([35_406], ["Theta", "Phi"], 16)
    assert got.time[0] == 157.55919100000006 and (np.diff(got.time) == 0).sum() == 1


def test_telemanom(real, tmp_path):
    folder = real / "telemanom"
    table = ranges_from("telemanom_ranges.py", folder / "labeled_anomalies.csv", tmp_path)
    assert "55 feature columns where the store has 25" in refusal(folder / "test", tmp_path / "all")
    for name, rows in {"A-5": 51, "P-1": 751, "C-1": 312, "M-1": 1141}.items():
        got = ingested(folder / f"test/{name}.npy", tmp_path / name, label_ranges=table)
        assert got.y.sum() == rows
        np.testing.assert_array_equal(got.x, np.load(folder / f"test/{name}.npy"), strict=True)


def test_nab(real, tmp_path, out):
    table = ranges_from("nab_ranges.py", real / "nab/combined_windows.json", tmp_path)
    options = {"time": "timestamp", "label_ranges": table}
    assert "time steps back at data row 10149" in refusal(real / "nab", out, **options)
    got = ingested(real / "nab", out, time_reset="split", **options)
    assert got.rows == [7267, 10_149, 22_695 - 10_149]
    assert (got.y[:7267].sum(), got.y[7267:].sum()) == (726, 2268)


def test_tsflex(real, out):
    got = ingested(real / "tsflex", out, time="timestamp")
    assert (got.x.shape, got.schema.time.zone, got.classes) == ((31_982, 2), "Europe/Brussels", None)
    assert got.time[0] == np.datetime64("2017-06-13T08:33:42.451", "ns").astype(int)


def test_yasa(real, out):
    assert "--transpose" in refusal(real / "yasa", out)
    got = ingested(real / "yasa", out, transpose=True)
    with np.load(next((real / "yasa").iterdir())) as file:
        np.testing.assert_array_equal(got.x, file["data"].T)
    assert got.columns == ["LOC", "ROC"]


def test_windows_that_are_cut_already(real, out):
    assert "already cut into windows" in refusal(real / "tfc-epilepsy", out, label="labels")


@pytest.mark.parametrize(
    ("name", "options", "shape"),
    [
        ("byte_stream_split.zstd", {}, (300, 2)),
        ("float16_nonzeros_and_nans", {}, (8, 1)),
        (
            "alltypes_plain",
            {
                "time": "timestamp_col",
                "time_reset": "split",
                "label": "string_col",
                "drop": "date_string_col",
            },
            (8, 8),
        ),
    ],
)
def test_parquet(real, out, name, options, shape):
    got = ingested(real / f"parquet-testing/{name}.parquet", out, **options)
    assert got.x.shape == shape
    if name.startswith("float16"):
        np.testing.assert_array_equal(got.x[:3, 0], np.array([np.nan, 1, -2], np.float16), strict=True)


def test_int96_times_alone(real, out):
    assert "no column left to be a feature" in refusal(
        real / "parquet-testing/int96_from_spark.parquet", out, time="a"
    )


def test_mitdb_beats_in_classes(real, out):
    options = {"labels_from": "{stem}.atr", "map_labels": {"N": "normal", ("A", "V"): "ectopic", "*": None}}
    got = ingested(real / "mitdb", out, classes=["normal", "ectopic"], **options)
    assert (got.x.shape, sw.open(out).class_counts) == ((650_000, 2), [2239, 34])
