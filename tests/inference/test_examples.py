"""The examples of predictions run, and what they print or write is checked."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from tests.runs import example


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.random.fork_rng():
        yield
    torch.set_num_threads(threads)


def test_segment_records(tmp_path, capsys):
    example("segment_records").main(tmp_path)
    found, labelled = re.search(
        r"Found (\d+) bursts, where the labels have (\d+)", capsys.readouterr().out
    ).groups()
    assert abs(int(found) - int(labelled)) <= 1 < int(found)
    for name, rows in pd.read_parquet("scores.parquet").groupby("series", observed=True):
        source = pd.read_csv(Path("raw", name))
        np.testing.assert_array_equal(rows[["seconds", "label"]], source[["seconds", "state"]])
        assert rows.burst.notna().all() and np.mean((rows.burst > 0.5) == (rows.label == "burst")) > 0.97


def test_hard_examples(real, tmp_path, capsys):
    example("hard_examples").main(real / "skab", tmp_path / "skab.zarr", folds=1, seeds=1)
    ordinary, first, weighted, unweighted = map(
        float, re.findall(r"accuracy ([\d.]+)%", capsys.readouterr().out)
    )
    assert min(ordinary, first, weighted) > 60 and unweighted != weighted
