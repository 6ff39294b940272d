"""Columns and labels that differ between files: positions, --rename, --map-labels and columns as series."""

import re

import numpy as np
import pytest
import scipy.io

import shardwin as sw
from tests.ingest.helpers import commanded, ingested, refusal, warned, write


def leads(folder):
    write(folder / "raw/1.csv", "II,V1,y\n1,2,N\n")
    write(folder / "raw/2.csv", "II,V1,y\n3,4,V\n")
    write(folder / "raw/3.csv", "V5,II,y\n5,6,N\n")


def test_columns_by_position_have_any_name(here):
    leads(here)
    got = commanded("raw --features 0 1 --label y")
    assert (got.columns, got.x.tolist()) == (["II", "V1"], [[1, 2], [3, 4], [5, 6]])
    swapped = write(here / "4.csv", "V1,II,y\n7,8,N\n")
    assert warned("To match them by name", swapped, "s").x[-1].tolist() == [7, 8]


def test_the_advised_rename_adds_the_refused_file(here):
    leads(here)
    advice = re.search(r"--rename \S+", refusal("raw", "s", label="y"))[0]
    assert commanded(f"raw --label y {advice}").x.tolist() == [[1, 2], [3, 4], [6, 5]]
    assert ingested(write(here / "4.csv", "V5,II,y\n7,8,N\n"), "s").x[-1].tolist() == [8, 7]


def test_the_other_flags_use_the_new_names(here):
    path = write(here / "a.csv", "Zeit,a [V],b,Art\n1,2,3,x\n")
    rename = {"zeit": "t", "a [V]": "b", "b": "a", -1: "y"}
    got = ingested(path, "s", rename=rename, time="t", label="y", features=["a", "b"])
    assert (got.x.tolist(), got.labels, got.schema.time.name) == ([[3, 2]], ["x"], "t")
    assert "are all called 'b'" in refusal(path, "2", rename={"Zeit": "b"}, label="Art")
    warned("--rename does nothing to 'c'", path, "3", rename={"c": "d"}, label="Art")


def test_a_pattern_renames_each_files_variable(here):
    for n in (1, 2):
        scipy.io.savemat(f"{n}.mat", {f"X{n}_DE_time": np.full((3, 1), n), f"X{n}_FE_time": np.zeros((9, 1))})
    got = commanded("1.mat 2.mat --rename *_DE_time=drive --features drive")
    assert (got.columns, got.x[:, 0].tolist()) == (["drive"], [1, 1, 1, 2, 2, 2])


def test_labels_are_mapped_also_in_an_append(here):
    write(here / "a.csv", "v,y\n" + "".join(f"1,{label}\n" for label in ["N", "L", "A", "a", "+", "", "2.0"]))
    got = commanded("a.csv --label y --map-labels N,L=normal A=early 2=normal *=")
    assert got.labels == ["normal", "normal", "early", None, None, None, "normal"]
    assert ingested(write(here / "b.csv", "v,y\n2,L\n"), "s", label="y").labels[-1] == "normal"
    got = ingested("a.csv", "2", label="y", map_labels={("N", "L"): 0, None: 0, "*": 1}, unlabeled="+")
    assert got.labels == [0, 0, 1, 1, None, 0, 1]
    assert "has no '='" in refusal("a.csv", "3", label="y", map_labels=["N"])


@pytest.mark.usefixtures("small_batches")
def test_each_column_is_a_series(here, monkeypatch):
    monkeypatch.setattr("shardwin.ingest.read.columns.HELD_BYTES", 1500)
    x = np.arange(600.0).reshape(200, 3)
    write(
        here / "raw/1.csv",
        "t,a,b,c,y\n" + "".join(f"{t},{a},{b},{c},{t % 2}\n" for t, (a, b, c) in enumerate(x)),
    )
    write(here / "raw/2.csv", "t,d,y\n7,0.5,1\n")
    got = commanded("raw --series-from columns --time t --label y")
    assert (got.names, got.columns) == (["1.csv#a", "1.csv#b", "1.csv#c", "2.csv#d"], ["value"])
    assert got.x[:, 0].tolist() == [*x.T.ravel(), 0.5]
    assert (got.time.tolist(), got.labels) == ([*range(200)] * 3 + [7], [0, 1] * 300 + [1])


def test_columns_as_series_with_ids_and_joins(here):
    write(here / "raw/1.csv", "id,t,a,b\nu,0,1,2\nv,0,3,4\nu,1,5,6\n")
    write(here / "raw/2.csv", "id,t,b,a\nu,2,8,7\n")
    commanded("raw --series-from columns --series id --time t --join-series")
    corpus = sw.open("s")
    got = {series.name: corpus.read(n)[:, 0].tolist() for n, series in enumerate(corpus.series)}
    assert got == {"u,a": [1, 5, 7], "u,b": [2, 6, 8], "v,a": [3], "v,b": [4]}
