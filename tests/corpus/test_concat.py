"""Corpora that differ in columns, classes, dtypes and chunks, as one."""

import pickle

import numpy as np
import pytest
import torch

import shardwin as sw
from shardwin.store.schema import DEFAULT_LABELS, LabelSet
from tests.oracle import keys_of
from tests.stores import positions, write_store
from tests.test_oracle import ORDERS, enough_memory

NAMES = ["ant", "bee", "cow"]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """The corpus, and each series' columns c2 and c0 and its labels."""
    rng = np.random.default_rng(0)
    x = [
        positions(0, 9000, 4),
        positions(1, 300, 3).astype(np.int32),
        positions(2, 700, 3).astype(np.float64),
    ]
    x[0][4000, 2] = x[0][5000, 1] = np.nan
    ids = [rng.integers(2, size=len(some) // 50).repeat(50).astype(np.int32) for some in x]
    time = [np.arange(len(some)) for some in x]
    sets = (LabelSet(DEFAULT_LABELS, ("bee", "cow")),)
    folder = tmp_path_factory.mktemp("stores")
    wide = write_store(folder / "wide", x[:1], ids[:1], time[:1], label_sets=sets, chunk_rows=64)
    whole = write_store(
        folder / "whole", x[1:2], ids[1:2], time[1:2], label_sets=sets, chunk_rows=50, codec="zstd"
    )
    arrays = sw.from_arrays(
        x[2][:, ::-1], np.array(["ant", "cow"])[ids[2]], time=time[2], columns=["c2", "c1", "c0"]
    )
    corpora = {"wide": sw.open(wide), "whole": sw.open(whole), "arrays": arrays}
    corpus = sw.concat({name: each.select(columns=["c2", "c0"]) for name, each in corpora.items()})
    return corpus, [some[:, [2, 0]] for some in x], [ids[0] + 1, ids[1] + 1, ids[2] * 2]


def test_it_is_a_corpus_like_any_other(mixed, tmp_path):
    corpus, x, labels = mixed
    assert [(s.name, s.metadata["corpus"]) for s in corpus.series] == [
        ("wide/s0", "wide"),
        ("whole/s0", "whole"),
        ("arrays/0", "arrays"),
    ]
    assert corpus.classes == NAMES and corpus.class_counts == np.bincount(np.concatenate(labels)).tolist()
    assert "'wide', 'whole', 'arrays'" in repr(corpus)
    view = pickle.loads(pickle.dumps(corpus.select(start=130, stop=8700)))
    rows = np.concatenate([some[130:8700] for some in x])
    np.testing.assert_allclose(
        [view.stats().mean, view.stats().std], [np.nanmean(rows, 0), np.nanstd(rows, 0)]
    )
    saved = view.save(tmp_path / "s")
    np.testing.assert_array_equal(np.concatenate([saved.read(i) for i in range(3)]), rows)
    assert saved.class_counts == view.class_counts


@pytest.mark.parametrize("shuffle", ORDERS[1:], ids=str)
def test_a_mixture_is_exact(mixed, shuffle):
    corpus, x, labels = mixed
    balance = sw.Balance({"wide": 1, "whole": 9, "arrays": 2}, by="corpus", windows=600)

    def make(**options):
        window = sw.Window(20, nan="drop")
        return sw.WindowDataset(corpus, window, 50, balance=balance, shuffle=shuffle, info=True, **options)

    for memory in (enough_memory(make, 1), "50MB"):
        data = make(memory=memory)
        batches = list(data)
        keys = keys_of(batches)
        assert np.bincount([series for series, _ in keys]).tolist() == [50, 450, 100]
        np.testing.assert_array_equal(torch.cat([b[0] for b in batches]), [x[s][i : i + 20] for s, i in keys])
        assert torch.cat([b[1] for b in batches]).tolist() == [labels[s][i + 19] for s, i in keys]
    assert (data.counts().classes, data.counts().lost_to_nans) == (["arrays", "whole", "wide"], [0, 0, 20])
    assert data.report(quiet=True)["class_windows/whole"] == 450


def test_corpora_with_other_columns_are_told_how_to_select():
    a, b = (sw.from_arrays(np.zeros((9, 2)), columns=names) for names in (["p", "q"], ["q", "r"]))
    with pytest.raises(sw.ShardwinError, match=r"not all have 'p' of 'a'.*select\(columns=\['q'\]\)"):
        sw.concat({"a": a, "b": b})
    both = sw.concat({"a": a.select(columns=["q"]), "b": b.select(columns=["q"])})
    for wrong, words in (([a, a], "takes a dict"), ({}, "takes a dict"), ({"c": both}, "in one call")):
        with pytest.raises(sw.ShardwinError, match=words):
            sw.concat(wrong)


def test_what_not_all_have_is_left_out_with_a_warning():
    x = np.zeros((9, 2))
    with pytest.warns(sw.ShardwinWarning, match="the labels 'default' and the mask and the times of 'a'"):
        both = sw.concat(
            {"a": sw.from_arrays(x, [0] * 9, mask=[1] * 9, time=range(9)), "b": sw.from_arrays(x)}
        )
    assert both.classes == [] and next(iter(sw.WindowDataset(both, 2, 99))).shape == (16, 2, 2)


def test_the_guard_against_leaks_sees_through_it():
    table = np.random.default_rng(0).random((50, 3))
    a = sw.from_arrays(table.copy(), targets=table[:, 0], columns=["p", "q", "r"])
    b = sw.from_arrays(table, targets=table[:, 0], columns=["r", "q", "p"])
    with pytest.raises(sw.ShardwinError, match="The target 'r' would be taken"):
        sw.WindowDataset(sw.concat({"a": a, "b": b}), sw.Window(4, target={"y": sw.Values(ahead=0)}), 4)


@pytest.mark.parametrize("numbers", [[1, 2, 3, 4], [1.0, 2.0, 3.0, 4.0]])
def test_a_subject_is_one_group_as_a_number_and_as_text(numbers):
    def corpus(subjects):
        return sw.from_arrays([np.zeros((5, 1))] * 4, metadata={"subject": subjects})

    both = sw.concat({"a": corpus(numbers), "b": corpus(["1", "2", "3", "P9"])})
    for fold in both.kfold(5, group="subject"):
        train, val = ({str(each.metadata["subject"])[0] for each in side.series} for side in fold)
        assert len(val) == 1 and not train & val
    counts = sw.WindowDataset(both, 2, 2, balance=sw.Balance("equal", by="subject")).counts()
    assert dict(zip(counts.classes, counts.available, strict=True)) == {4: 4, "1": 8, "2": 8, "3": 8, "P9": 4}
