"""The formats of the extras, written by their usual libraries."""

import os
import sys
import wave
from datetime import datetime

import h5py
import numpy as np
import openpyxl
import pandas as pd
import pytest
import safetensors.torch
import scipy.io
import soundfile
import tables
import torch
import wfdb
import xarray as xr
from pyedflib import highlevel

from shardwin.cli import main
from tests.ingest.helpers import commanded, ingested, nanoseconds, refusal, warned, write

pytestmark = pytest.mark.usefixtures("small_batches")

X = np.arange(200.0).reshape(100, 2)
FRAME = pd.DataFrame(X, columns=["a", "b"])


def write_edf(name, signals=X.T, rates=(10, 10), annotations=()):
    limits = {"physical_min": -16384, "physical_max": 16383.5}  # Steps of 0.5.
    headers = [
        highlevel.make_signal_header(n, "uV", rate, **limits) for n, rate in zip("ab", rates, strict=True)
    ]
    header = highlevel.make_header() | {"annotations": annotations}
    highlevel.write_edf(name, [np.ascontiguousarray(each) for each in signals], headers, header)


def write_wav(name, rate=10):
    with wave.open(name, "wb") as file:
        file.setparams((2, 2, rate, 0, "NONE", ""))
        file.writeframes(X.astype("<i2").tobytes())


def write_wfdb(name, form="212"):
    digital = (X * 4 + 100).astype(int)
    wfdb.wrsamp(
        name[:-4],
        10,
        ["mV"] * 2,
        ["a", "b"],
        d_signal=digital,
        fmt=[form] * 2,
        adc_gain=[4] * 2,
        baseline=[100] * 2,
    )


WRITERS = {
    "a.mat": lambda name: scipy.io.savemat(name, {"x": X}),
    "zipped.mat": lambda name: scipy.io.savemat(
        name, {"run": {"a": X[:, 0], "b": X[:, 1], "fs": 5}}, do_compression=True
    ),
    "fixed.h5": lambda name: FRAME.to_hdf(name, key="frame"),
    "table.h5": lambda name: FRAME.to_hdf(name, key="frame", format="table", complevel=1),
    "a.xlsx": lambda name: FRAME.to_excel(name, index=False),
    "indexed.xlsx": lambda name: FRAME.to_excel(name, startrow=2, startcol=1),
    "a.safetensors": lambda name: safetensors.torch.save_file({"x": torch.tensor(X)}, name),
    "half.safetensors": lambda name: safetensors.torch.save_file({"x": torch.tensor(X).bfloat16()}, name),
    "classic.nc": lambda name: xr.Dataset.from_dataframe(FRAME).to_netcdf(name, engine="scipy"),
    "four.nc": lambda name: xr.Dataset.from_dataframe(FRAME).to_netcdf(name, engine="h5netcdf"),
    "a.edf": write_edf,
    "a.bdf": write_edf,
    "a.wav": write_wav,
    "a.flac": lambda name: soundfile.write(name, X.astype("i2"), 10),
    "a.dat": write_wfdb,
    "sixteen.dat": lambda name: write_wfdb(name, "16"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_folder_of_each_format(here, name):
    WRITERS[name](name)
    got = ingested(here, "s")
    assert (got.names, got.x.tolist()) == ([name], X.tolist())
    has_rate = name.endswith(("df", "wav", "flac", "dat"))
    assert got.time.tolist() == (np.arange(100) / 10).tolist() if has_rate else got.time is None


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_that_is_cut_short(here, name):
    WRITERS[name](name)
    os.truncate(name, os.path.getsize(name) * 3 // 4)
    assert name in refusal(name, "s") and not os.path.exists("s")


@pytest.mark.parametrize(
    ("name", "library", "extra"),
    [
        ("a.mat", "scipy.io", "matlab"),
        ("classic.nc", "scipy.io", "netcdf"),
        ("fixed.h5", "h5py", "hdf5"),
        ("a.edf", "edfio", "edf"),
        ("a.dat", "wfdb", "wfdb"),
        ("a.wav", "soundfile", "wav"),
        ("a.xlsx", "openpyxl", "xlsx"),
    ],
)
def test_a_missing_extra_is_named(here, monkeypatch, name, library, extra):
    WRITERS[name](name)
    monkeypatch.setitem(sys.modules, library, None)
    assert f"pip install 'shardwin[{extra}]'" in refusal(name, "s")


def test_further_formats_beside_text_are_not_passed_over_unseen(here):
    write(here / "a.csv", "v\n1\n")
    write_wav("b.wav")
    assert warned("'raw/*.wav'", here, "s").names == ["a.csv"]


def test_a_table_of_ranges_among_recordings(here):
    write_wav("a.wav")
    ranges = write(here / "r.csv", "file,start_time,stop_time,label\na,1,2.5,1\n")
    assert np.flatnonzero(ingested(here, "s", label_ranges=ranges).y).tolist() == list(range(10, 25))


def test_units_and_rates_are_kept(here, capsys):
    write_edf("a.edf")
    ingested("a.edf", "s")
    assert main(["info", "s"]) == 0
    assert "Units     'a: uV', 'b: uV'\nRate      10 Hz\n" in capsys.readouterr().out


def test_rates_that_differ_between_files(here):
    write_wav("a.wav")
    write_wav("b.wav", 20)
    warned("The sampling rate is 10 Hz in a.wav and 20 Hz in b.wav", here, "s")


def test_a_file_too_large_to_hold_is_refused(here, monkeypatch):
    monkeypatch.setattr("shardwin.ingest.sources.table.MAX_WHOLE_BYTES", 100)
    WRITERS["a.mat"]("a.mat")
    assert "Save it with -v7.3" in refusal("a.mat", "s")


def test_matlab_73(here):
    with h5py.File("a.mat", "w", userblock_size=512) as file:
        file["x"] = X.T
        file["y"] = np.arange(100)[None] % 2
        file["who"] = np.array([[ord(letter)] for letter in "Ann"], "u2")
        file["who"].attrs["MATLAB_class"] = np.bytes_("char")
    with open("a.mat", "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    got = commanded("a.mat --transpose --label y --series who")
    assert (got.names, got.x.tolist(), got.labels) == (["a.mat#Ann"], X.tolist(), [0, 1] * 50)
    warned("pass --transpose", "a.mat", "2", features="x")


def test_matlabs_cells_of_trials(here):
    scipy.io.savemat("a.mat", {"trials": np.array([{"x": X[:30]}, {"x": X[30:]}], object)})
    got = ingested("a.mat", "s", series_from="groups")
    assert (got.rows, got.x.tolist()) == ([30, 70], X.tolist())


def test_edf_annotations_and_several_rates(here):
    write_edf("a.edf", [X[:, 0], X[::2, 1]], (10, 5), [[1, 2, "apnea"]])
    assert "--features or --drop" in refusal("a.edf", "s")
    got = commanded("a.edf --features b --label annotations --background rest")
    assert (got.x[:, 0].tolist(), got.time[1]) == (X[::2, 1].tolist(), 0.2)
    assert got.labels == ["rest"] * 5 + ["apnea"] * 10 + ["rest"] * 35


def test_a_wfdb_record_is_one_source_with_its_annotations(here):
    write_wfdb("a.dat")
    wfdb.wrann("a", "atr", np.array([5, 70]), ["N", "V"])
    got = commanded("a.hea a.dat a.atr --labels-from {stem}.atr")
    assert got.names == ["a.dat"]
    assert {row: label for row, label in enumerate(got.labels) if label} == {5: "N", 70: "V"}
    write(here / "a.hea", (here / "a.hea").read_text().replace("4(100)", "40(100)"))
    assert "it has changed" in refusal("a.dat", "s")


@pytest.mark.parametrize("form", ["fixed", "table"])
@pytest.mark.parametrize("zone", [None, "UTC", "Asia/Tokyo", "+05:30"])
def test_pandas_hdf_as_pandas_reads_it(here, form, zone):
    when = pd.date_range("2031-07-01", periods=100, freq="h", tz=zone, name="when")
    state = pd.Series(["rün", "stop"] * 50, dtype="category" if form == "table" else None)
    frame = FRAME.assign(n=np.arange(100), state=state, on=np.arange(100) % 3 == 0, z=0.5).set_index(when)
    frame.to_hdf("a.h5", key="frame", format=form)
    got = ingested("a.h5", "s", label="state")
    assert (got.columns, got.labels) == (["a", "b", "n", "on", "z"], state.tolist())
    assert (got.time.tolist(), got.schema.time.zone) == (when.as_unit("ns").asi8.tolist(), zone)
    np.testing.assert_array_equal(got.x, frame[got.columns].to_numpy(float))


@pytest.mark.parametrize("form", ["fixed", "table"])
def test_pandas_hdf_with_several_frames_and_levels(here, form):
    FRAME.assign(id=["u", "v"] * 50, t=np.arange(100)).set_index(["id", "t"]).to_hdf(
        "a.h5", key="one", format=form
    )
    FRAME["a"].to_hdf("a.h5", key="two", format=form)
    assert "Name all but one in --drop" in refusal("a.h5", "s")
    got = ingested("a.h5", "s", drop="two", series="id", time="t")
    assert (got.names, got.x.tolist()) == (["a.h5#u", "a.h5#v"], [*X[::2].tolist(), *X[1::2].tolist()])
    assert ingested("a.h5", "2", drop="one").x.tolist() == X[:, :1].tolist()


@pytest.mark.parametrize("settings", [{}, {"data_columns": True}, {"nan_rep": "gone"}])
def test_missing_text_in_pandas_hdf_is_no_class(here, settings):
    frame = FRAME.assign(state=["run", None, "nan", "stop"] * 25)
    frame.to_hdf("a.h5", key="frame", format="table", **settings)
    frame.to_parquet("a.parquet")
    assert ingested("a.h5", "1", label="state").labels == ingested("a.parquet", "2", label="state").labels


@pytest.mark.parametrize("transpose", [False, True])
def test_the_booleans_of_pytables(here, transpose):
    flags = np.random.default_rng(0).random((100, 3)) < 0.5
    with tables.open_file("a.h5", "w") as file:
        file.create_array("/", "x", np.ascontiguousarray(flags.T if transpose else flags))
        file.root._v_attrs.faulty = True
    got = ingested("a.h5", "s", label="faulty", transpose=transpose)
    np.testing.assert_array_equal(got.x, flags)
    assert got.labels == [1] * 100


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.filterwarnings("ignore::pandas.errors.PerformanceWarning")
@pytest.mark.parametrize(
    ("form", "name"), [("fixed", "axis1_variety"), ("fixed", "other"), ("table", "levels")]
)
def test_pandas_hdf_runs_no_pickle(here, form, name):
    FRAME.to_hdf("a.h5", key="frame", format=form)
    with tables.open_file("a.h5", "a") as file:
        file.root.frame._v_attrs[name] = MakesAFolder()
    FRAME.assign(c=MakesAFolder()).to_hdf("cells.h5", key="frame")
    assert not os.path.exists("ran")
    assert ingested("a.h5", "s").x.tolist() == X.tolist()
    assert "could run code" in refusal("cells.h5", "2")
    assert not os.path.exists("ran")
    with tables.open_file("a.h5") as file:  # The usual library does run it.
        file.root.frame._v_attrs[name]
    assert os.path.exists("ran")


def test_a_workbook_as_people_make_it(here):
    book = openpyxl.Workbook()
    for sheet in (book.active, book.create_sheet("east")):
        sheet.append(["Pump 7"])
        sheet.append([])
        sheet.append(["day", "clock", "flow", "state"])
        for hour in (9, 10):
            sheet.append([datetime(2031, 3, 1), datetime(2031, 3, 1, hour).time(), hour + 0.125, "ok"])
    book.create_sheet("empty")
    book.save("a.xlsx")
    assert "it has the sheets 'Sheet', 'east'" in refusal("a.xlsx", "s")
    got = commanded("a.xlsx --time day,clock --label state --series-from groups")
    assert (got.names, got.x[:, 0].tolist()) == (["a.xlsx#Sheet", "a.xlsx#east"], [9.125, 10.125] * 2)
    assert got.time.tolist() == nanoseconds(["2031-03-01T09", "2031-03-01T10"] * 2)
    book["east"]["C5"] = "=C4+1"
    book.save("a.xlsx")
    assert "the formula in cell C5 of 'east' has no saved result" in refusal("a.xlsx", "2", drop="Sheet")


@pytest.mark.parametrize(
    ("texts", "decimal", "expected"),
    [
        (["2,5", "1.234"], ",", [2.5, 1234]),
        (["2,5", "1.234"], None, [2.5, 1234]),
        (["1,234", "7"], ".", [1234, 7]),
    ],
)
def test_a_workbooks_numbers_have_no_decimal_mark(here, texts, decimal, expected):
    pd.DataFrame({"a": [1.234, 0.5], "b": texts}).to_excel("a.xlsx", index=False)
    np.testing.assert_allclose(ingested("a.xlsx", "s", decimal=decimal).x.T, [[1.234, 0.5], expected])
    if decimal == ".":
        assert "Pass --decimal" in refusal("a.xlsx", "2")


def test_a_torch_file_without_checksums(here):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(torch.tensor(X), "a.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert ingested("a.pt", "s").x.tolist() == X.tolist()
