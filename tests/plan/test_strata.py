"""Balancing by other things than the target, and epochs of a fixed size."""

import json
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
import torch

import shardwin as sw
from shardwin.cli import main
from shardwin.plan.balance import quotas
from shardwin.store.read.reading import RowReader
from tests.stores import positions, write_store

ROWS = np.arange(100)
CORPUS = sw.from_arrays(
    [positions(i, 100, 1) for i in range(3)],
    [ROWS % 10 == 0] * 3,
    columns=["v"],
    metadata={"subject": ["bo", "al", "bo"], "age": [3, None, 4]},
)


def make(window=1, corpus=CORPUS, shuffle=True, **balance):
    return sw.WindowDataset(corpus, window, 32, balance=sw.Balance(**balance), shuffle=shuffle, info=True)


def test_a_fixed_size_is_met_exactly_and_no_stratum_is_left_without():
    rng = np.random.default_rng(0)
    for _ in range(200):
        available = rng.integers(1, 10 ** rng.integers(1, 9, 6))
        windows = int(rng.integers(6, 10 ** rng.integers(1, 12)))
        draws = quotas(sw.Balance(windows=windows), range(6), available).tolist()
        exact = [Fraction(windows * count, int(available.sum())) for count in available.tolist()]
        assert sum(draws) == windows and min(draws) >= 1
        assert all(
            abs(got - share) < (1 if min(exact) >= 1 else 6) for got, share in zip(draws, exact, strict=True)
        )


def test_strata_are_named_as_by_has_them():
    data = make(keep={(False, "bo"): 0.1}, by=[sw.Label(), "subject"])
    counts = data.counts()
    assert counts.classes == [(False, "al"), (True, "al"), (False, "bo"), (True, "bo")]
    assert (counts.available, counts.kept) == ([90, 10, 180, 20], [90, 10, 18, 20])
    assert "&#x27;bo&#x27;" in data._repr_html_()


def test_a_size_alone_needs_no_classes():
    data = make(sw.Window(1, target=None), windows=640)
    assert len(data) == 20 and set(Counter(torch.cat([x for x, _ in data]).ravel().tolist()).values()) == {
        2,
        3,
    }


@pytest.mark.parametrize(("ahead", "steps", "first"), [(3, 2, 0), (-1, 4, 2), (-1, None, 0)])
def test_bins_look_at_the_first_row_that_is_predicted(ahead, steps, first):
    window = sw.Window(4, target=sw.Values("v", ahead=ahead, steps=steps, allow_overlap=True))
    data = make(window, CORPUS.select(series=0), ratio={0: 0, 1: 1, 2: 0}, by=sw.Bins("v", [50, 52]))
    ((_, y, _),) = data
    assert sorted(y.reshape(2, -1)[:, first].tolist()) == [50, 51]


def test_only_blocks_that_straddle_an_edge_are_read_for_bins(tmp_path, monkeypatch):
    corpus = sw.open(write_store(tmp_path, [positions(0, 20_000, 1)]))
    read, rows = RowReader.read_into, []
    monkeypatch.setattr(RowReader, "read_into", lambda *args: rows.append(len(args[1])) or read(*args))
    assert make(corpus=corpus, by=sw.Bins("c0", [7000])).counts().available == [7000, 13_000]
    assert 0 < sum(rows) < 2000


def test_plan_shows_the_strata(tmp_path, capsys):
    x = [positions(0, rows, 1) for rows in (300, 100)]
    store = write_store(tmp_path / "s", x, [np.arange(len(some), dtype=np.int32) % 2 for some in x])
    words = ["plan", str(store), "--window", "4", "--min-length", "1", "--by", "series,label,c0:200"]
    assert main([*words, "--keep", "s0:0:1=0", "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert facts["classes"][:2] == [["s0", 0, 0], ["s0", 0, 1]] and facts["kept"] == [
        100,
        0,
        100,
        50,
        50,
        0,
        50,
        0,
    ]
    assert (
        main([*words, "--balance", "equal", "--epoch-windows", "600", "--plot", str(tmp_path / "p.png")]) == 0
    )
    text = " ".join(capsys.readouterr().out.split())
    assert "600 in an epoch stratum available" in text and "('s1', 1, 0) 50 100" in text


MANY = sw.Bins("v", range(30_000))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sw.Balance(by=3), "by must be a Label"),
        (lambda: sw.Balance(by=()), "by must be a Label"),
        (lambda: sw.Balance(windows=0), "windows must be a whole number"),
        (lambda: sw.Bins("v", [2, 1]), "rising numbers"),
        (lambda: sw.Bins("v", 10), "rising numbers"),
        (lambda: make(by="age"), "needs 'age' of each series, and '1' lacks it"),
        (lambda: make(by="v"), r"by=sw.Bins\('v', edges\)"),
        (lambda: make(by="default"), r"by=sw.Label\(name='default'\)"),
        (lambda: make(by=sw.Bins("w", [1])), "Bins names 'w'"),
        (lambda: make(by=(sw.Label(), sw.Label("first"))), "same thing twice"),
        (lambda: make(by=("series", MANY)), "90,003 strata"),
        (lambda: make(ratio={"al": 1}, by="subject"), "lacks 'bo'"),
        (lambda: make(ratio="equal", by="series", windows=2), "cannot give each of 3 strata"),
        (lambda: make(windows=301, shuffle=False), "cannot ask for more than there are"),
        (lambda: make(ratio="equal", by="series").correct_logits(torch.zeros(3)), "info.weight"),
        (lambda: make(by="series").load_state_dict(make(by="subject").state_dict()), "balance by was"),
    ],
)
def test_the_reason_is_given(call, message):
    with pytest.raises(sw.ShardwinError, match=message):
        call()


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_stored_value_on_an_edge_is_in_the_bin_above(dtype):
    corpus = sw.from_arrays(np.repeat([0.1, 0.7, 0.9], [5, 10, 3]).astype(dtype), columns=["u"])
    balance = sw.Balance(by=sw.Bins("u", [0.7, 0.9, 1e300]))
    assert sw.WindowDataset(corpus, 1, 2, balance=balance).counts().available == [5, 10, 3, 0]
