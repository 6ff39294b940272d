"""Runs of rows whose value is above a threshold."""

from itertools import groupby

import numpy as np
import pytest

import shardwin as sw
from shardwin.store.read.parts import StoredPart
from tests.stores import write_store


def naive_runs(view, column, above):
    found = []
    for series in view.series:
        start = 0
        for some in series.ranges:
            values = view.to_pandas(series, start, start + len(some))[column].to_numpy()
            for is_above, run in groupby(values > above):
                rows = len(list(run))
                found += [(series.name, start, start + rows)] * bool(is_above)
                start += rows
    return found


@pytest.mark.parametrize("seed", range(4))
def test_runs_equal_a_naive_scan(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("shardwin.corpus.frames._SCAN_BYTES", 200)
    monkeypatch.setattr("shardwin.corpus.frames._BLOCKS_PER_READ", 3)
    rng = np.random.default_rng(seed)
    levels = np.float32([0, 0.1, 0.5, 1, np.nan, np.inf])
    x = [np.repeat(rng.choice(levels, (9, 3)), rng.choice([1, 5, 200], 9), axis=0) for _ in range(3)]
    features = [each[:, :2] for each in x]
    targets = [each[:, 2:] for each in x]
    stored = sw.open(write_store(tmp_path, features, targets=targets, per_part=2))
    arrays = sw.from_arrays(features, targets=targets, columns=["c0", "c1"]).rename({"target0": "t0"})
    holed = list(stored.kfold(3, by="within"))[1][0]
    for view in (stored, holed, sw.concat({"a": holed, "b": arrays})):
        for column, above in (("c1", 0.1), ("t0", 0.7), ("c0", 1e50)):
            with np.errstate(over="ignore"):
                wanted = naive_runs(view, column, above)
            runs = view.runs(column=column, above=above)
            assert list(zip(runs.series, runs.start, runs.stop, strict=True)) == wanted


def test_only_blocks_with_a_crossing_are_read(tmp_path, monkeypatch):
    x = np.zeros((6400, 2), np.float32)
    x[1000:3000, 1] = 1
    corpus = sw.open(write_store(tmp_path, [x], [np.zeros(6400, np.int32)], [np.arange(6400) * 10]))
    reads = []
    read = StoredPart.read
    monkeypatch.setattr(StoredPart, "read", lambda part, *rows: reads.append(rows) or read(part, *rows))
    runs = corpus.select(columns=["c1"]).runs(column=0, above=0.5)
    assert runs.to_numpy().tolist() == [["s0", "c1", 1000, 3000, 2000, 10_000, 29_990]]
    assert list(runs.columns) == list(corpus.runs().columns)
    assert sum(stop - start for field, start, stop in reads if field == "features") == 128
    assert corpus.runs(column="c0", above=0.5).empty


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"column": "0"}, "needs a number"),
        ({"column": "0", "above": np.nan}, "needs a number"),
        ({"above": 1}, "a column with its threshold"),
        ({"label": 1, "column": "0", "above": 1}, "a column with its threshold"),
        ({"column": "score", "above": 1}, "no column 'score'"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(sw.ShardwinError, match=message):
        sw.from_arrays(np.zeros(9)).runs(**arguments)
