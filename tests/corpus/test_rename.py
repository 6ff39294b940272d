"""Views whose columns have other names."""

import pickle

import numpy as np
import pytest
import torch

import shardwin as sw
from shardwin.ingest import ingest
from tests.stores import positions, write_store

X = positions(0, 60)


@pytest.fixture(params=["store", "arrays", "concat"])
def corpus(request, tmp_path):
    stored = sw.open(write_store(tmp_path / "store", [X], targets=[-X[:, :1]]))
    arrays = sw.from_arrays(X, targets=-X[:, 0], columns=["c0", "c1", "c2"]).rename({"target0": "t0"})
    return {"store": stored, "arrays": arrays, "concat": sw.concat({"a": stored})}[request.param]


def test_the_names_hold_everywhere(corpus, tmp_path):
    renamed = corpus.rename({"c0": "c2", 2: "c0", "t0": "goal"})
    assert corpus.columns == ["c0", "c1", "c2"]
    for view in (renamed, pickle.loads(pickle.dumps(renamed)), renamed.save(tmp_path / "saved")):
        assert list(view.to_pandas(0).columns) == ["c2", "c1", "c0", "goal"]
        assert np.array_equal(view.select(columns="c0").read(0), X[:, 2:])
        assert view.stats(columns=["c0", "goal"]).min.tolist() == [0.25, -59]
        window = sw.Window(4, target=sw.Values("goal", ahead=1))
        assert next(iter(sw.WindowDataset(view, window, 2, shuffle=False)))[1].ravel().tolist() == [-4, -5]


def test_concat_matches_the_new_names(tmp_path):
    corpus = sw.open(write_store(tmp_path, [X]))
    both = sw.concat({"a": corpus, "b": corpus.rename(["c2", "c1", "c0"])})
    for view in (both, pickle.loads(pickle.dumps(both))):
        assert np.array_equal(view.read(1), X[:, ::-1])
        assert np.array_equal(next(iter(sw.WindowDataset(view, 60, 2, shuffle=False))), [X, X[:, ::-1]])


def test_a_column_out_of_view_gives_up_its_name(corpus):
    view = corpus.select(columns=["c2"]).rename(["c0"])
    assert view.stats(columns=["c0", "c0_"]).min.tolist() == [0.25, 0]


def test_unions_need_the_same_names(corpus):
    first, second = corpus.split(0.5, 0.5)
    assert (first.rename({0: "a"}) | second.rename({0: "a"})).rows == 60
    with pytest.raises(sw.ShardwinError, match="same columns"):
        first.rename({0: "a"}) | second


def test_a_state_resumes_after_an_append(tmp_path):
    def dataset():
        return sw.WindowDataset(sw.open(tmp_path / "s").rename({"0": "load"}).select(columns="load"), 4, 8)

    for number in range(2):
        np.save(tmp_path / f"{number}.npy", positions(number, 60))
    ingest(tmp_path / "0.npy", tmp_path / "s", quiet=True)
    batches = iter(data := dataset())
    next(batches)
    state = data.state_dict()
    ingest(tmp_path / "1.npy", tmp_path / "s", quiet=True)
    (resumed := dataset()).load_state_dict(state)
    assert torch.equal(torch.cat(list(resumed)), torch.cat(list(batches)))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"x": "y"}, "no column 'x'"),
        ({"0": "1"}, "Two columns"),
        (["a"], "each of the 3"),
        ({"0": 5}, "must be text"),
    ],
)
def test_bad_names_are_refused(given, message):
    with pytest.raises(sw.ShardwinError, match=message):
        sw.from_arrays(X).rename(given)
