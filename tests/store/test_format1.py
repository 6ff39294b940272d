"""format1/ was written by the first release. Every later one must open it, so it is never made anew."""

import shutil
from pathlib import Path

import numpy as np

import shardwin as sw
from shardwin.ingest import verify
from tests.ingest.helpers import contents, ingested, write

STORE = Path(__file__).with_name("format1")


def test_its_rows():
    got = contents(STORE)
    assert (got.names, got.rows, got.columns) == (["1.csv", "2.csv"], [3, 1], ["a", "b"])
    np.testing.assert_array_equal(got.x, [[1, np.nan], [2, 20], [3, 30], [4, 40]])
    assert (got.classes, got.labels) == (["leak", "ok", "burst"], ["ok", "leak", None, "burst"])
    assert got.fields["targets"].tolist() == [[0.5], [1.5], [2.5], [3.5]]
    assert got.fields["mask"].tolist() == [True, False, True, True]
    assert (got.time // 10**9 - 1_704_063_600).tolist() == [0, 1, 2, 86_400]
    assert got.schema.time.zone == "+01:00"


def test_its_index_and_versions():
    corpus = sw.open(STORE)
    assert (corpus.version, corpus.class_counts, corpus.stats().mean.tolist()) == (5, [1, 1, 1], [2.5, 30])
    earlier = sw.open(STORE, version=3)
    assert (earlier.rows, earlier.classes) == (3, ["leak", "ok"])
    assert verify(STORE).parts == 2


def test_it_takes_an_append(tmp_path):
    source = write(tmp_path / "3.csv", "when,a,b,goal,seen,state\n2024-01-03T00:00:00Z,5,50,4.5,0,ok\n")
    got = ingested(source, shutil.copytree(STORE, tmp_path / "store"))
    assert (got.x[-1].tolist(), got.labels[-2:]) == ([5, 50], ["burst", "ok"])
