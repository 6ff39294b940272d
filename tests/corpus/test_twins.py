"""A split by series never puts a file on one side and its copy on another."""

import numpy as np
import pytest

import shardwin as sw
from shardwin.ingest import ingest, remove

pytestmark = pytest.mark.filterwarnings("ignore:Some sources have the same contents")


def store_of(folder, arrays, **options):
    (folder / "raw").mkdir(parents=True)
    for number, rows in enumerate(arrays):
        np.save(folder / "raw" / f"{number}.npy", rows)
    ingest(folder / "raw", folder / "store", quiet=True, **options)
    return sw.open(folder / "store")


def names(view):
    return {series.name for series in view.series}


@pytest.fixture
def arrays():
    return list(np.random.default_rng(0).normal(size=(6, 600, 2)))


def test_just_the_splits_that_part_a_copy_from_its_original_are_refused(tmp_path, arrays):
    corpus = store_of(tmp_path, [*arrays, arrays[2]])
    refused = {}
    for seed in range(12):
        train, val = corpus.split(0.5, 0.5, by="series", seed=seed, group=False)
        if ("2.npy" in names(train)) == ("6.npy" in names(train)):
            assert names(corpus.split(0.5, 0.5, by="series", seed=seed)[0]) == names(train)
            continue
        with pytest.raises(sw.ShardwinError, match=r"'2.npy' and '6.npy' .*shardwin remove.*group=False"):
            corpus.split(0.5, 0.5, by="series", seed=seed)
        refused[seed] = names(val)
    assert 0 < len(refused) < 12
    remove(tmp_path / "store", "6.npy", quiet=True)
    for seed, val in refused.items():
        assert names(sw.open(tmp_path / "store").split(0.5, 0.5, by="series", seed=seed)[1]) == val - {
            "6.npy"
        }


def test_copies_in_two_groups_or_in_two_stores_are_refused(tmp_path, arrays):
    subjects = {"series": ["0.npy", "1.npy", "2.npy"], "subject": ["a", "a", "b"]}
    corpus = store_of(tmp_path / "one", [*arrays[:2], arrays[1]], metadata=subjects)
    with pytest.raises(sw.ShardwinError, match=r"same contents.*no other series\.$"):
        corpus.split(0.5, 0.5, group="subject")
    both = sw.concat({"one": corpus.select(series=[0]), "two": store_of(tmp_path / "two", arrays[3::-3])})
    with pytest.raises(sw.ShardwinError, match=r"'one/0.npy' and 'two/1.npy'"):
        list(both.kfold(3, by="series"))


def test_sensors_at_rest_and_equal_digests_of_other_rows_are_no_copies(tmp_path, arrays, monkeypatch):
    corpus = store_of(tmp_path, [np.zeros((600, 2)), np.zeros((600, 2)), *arrays[:2]])
    assert len(list(corpus.kfold(4, by="series"))) == 4
    monkeypatch.setattr(
        "shardwin.corpus.twins._contents", lambda view: ((each, "alike") for each in range(4))
    )
    assert len(list(corpus.kfold(4, by="series"))) == 4
