"""Any format is a source, given a function that reads it."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import xarray as xr

from shardwin.ingest import relabel
from tests.ingest.helpers import commanded, contents, ingested, refusal, write

X = np.arange(20.0).reshape(10, 2)
FRAME = pd.DataFrame(X, columns=["a", "b"])


def into_one_buffer(path):
    buffer = np.empty((2, 2))
    for start in range(0, 10, 2):
        buffer[:] = X[start : start + 2]
        yield buffer


READERS = {
    "array": lambda path: X,
    "lists": lambda path: X.tolist(),
    "tensor": lambda path: torch.tensor(X, requires_grad=True),
    "dict": lambda path: {"a": X[:, 0], "b": X[:, 1]},
    "frame": lambda path: FRAME,
    "arrow": lambda path: pa.table(FRAME),
    "xarray": lambda path: xr.Dataset.from_dataframe(FRAME),
    "pieces": lambda path: (X[start : start + 3] for start in (0, 3, 20, 6, 9)),
    "frames in any order": lambda path: iter([FRAME[:4], FRAME[4:][["b", "a"]]]),
    "one buffer": into_one_buffer,
}


@pytest.mark.parametrize("name", READERS)
def test_what_a_reader_may_give(here, name):
    for number in (1, 2):
        write(here / f"raw/{number}.own", f"anything {number}")
    got = ingested("raw", "s", reader=READERS[name])
    assert (got.names, got.x.tolist()) == (["1.own", "2.own"], X.tolist() * 2)


def test_roles_apply_to_pieces(here):
    when = pd.date_range("2031-07-01", periods=10, freq="h", tz="Asia/Tokyo")
    frame = FRAME.assign(id=list("uv") * 5, y=["up"] * 5 + ["down"] * 5).set_index(when)
    got = ingested(
        write(here / "a", "-"), "s", reader=lambda path: iter([frame[:3], frame[3:]]), series="id", label="y"
    )
    expected = frame.sort_values("id", kind="stable")
    assert (got.labels, got.x.tolist()) == (expected["y"].tolist(), expected[["a", "b"]].to_numpy().tolist())
    assert (got.time.tolist(), got.schema.time.zone) == (
        expected.index.as_unit("ns").asi8.tolist(),
        "Asia/Tokyo",
    )


def test_masked_values_are_missing(here):
    got = ingested(write(here / "a", "-"), "s", reader=lambda path: np.ma.masked_equal([1, -1, 3], -1))
    np.testing.assert_array_equal(got.x[:, 0], [1, np.nan, 3])


@pytest.mark.parametrize(
    ("reader", "words"),
    [
        (lambda path: 1 / 0, "the reader fails on it (ZeroDivisionError"),
        (lambda path: (X + 1 / step for step in (1, 0)), "the reader fails on it (ZeroDivisionError"),
        (lambda path: None, "the reader gives NoneType"),
        (lambda path: [X, X], "a list of arrays"),
        (lambda path: [FRAME, FRAME], "a list of arrays"),
        (lambda path: iter([]), "no rows"),
        (lambda path: iter([FRAME, FRAME[["a"]]]), "piece 1 has the columns 'a'"),
        (lambda path: iter([X.astype(int), X + 0.5]), "does not fit the store's int64"),
        ("read.py:f", "reader is a function"),
    ],
)
def test_a_bad_reader_is_named(here, reader, words):
    assert words in refusal(write(here / "a", "-"), "s", reader=reader)
    assert not Path("s").exists()


def test_the_command_line_and_later_commands(here):
    write(
        here / "read.py",
        "import json, pathlib\ndef load(path):\n    return json.loads(pathlib.Path(path).read_text())\n",
    )
    write(here / "raw/1.json", json.dumps({"v": [1.5, 2.5], "y": [0, 1], "z": [1, 0]}))
    assert commanded("raw --reader read.py:load --label y --drop z").labels == [0, 1]
    assert commanded("raw").rows == [2]
    write(here / "raw/2.json", json.dumps({"v": [3.5], "y": [1], "z": [0]}))
    assert "read by 'load'. Pass that --reader again" in refusal("raw", "s")
    assert commanded("raw --reader read.py:load").x[:, 0].tolist() == [1.5, 2.5, 3.5]
    relabel("s", "z", label="z", reader=lambda path: json.loads(Path(path).read_text()), quiet=True)
    assert contents("s").sets["z"] == [1, 0, 0]
