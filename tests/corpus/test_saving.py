"""`Corpus.save` writes a store with just the rows of the view."""

import numpy as np
import pytest
import torch

import shardwin as sw
from shardwin.ingest import ingest, verify
from tests.ingest.helpers import contents, files_of


@pytest.fixture
def arrays(monkeypatch):
    monkeypatch.setattr("shardwin.corpus.saving.PART_BYTES", 1000)
    monkeypatch.setattr("shardwin.corpus.saving.BATCH_BYTES", 300)
    places = [np.arange(rows) + 1000 * number for number, rows in enumerate((0, 100, 7, 0, 60, 0))]
    return sw.from_arrays(
        [np.column_stack([each, -each, each / 2]).astype(">f4") for each in places],
        labels=[np.array(["up", "down", ""])[each % 3] for each in places],
        targets=[each * 2 for each in places],
        mask=[each % 5 > 0 for each in places],
        time=[each.astype("M8[s]") for each in places],
        columns=["a", "b", "c"],
    )


def batches(corpus, target):
    data = sw.WindowDataset(corpus, sw.Window(3, target=target), 1000, shuffle=False, info=True)
    ((x, y, info),) = data
    return x, y, info.time, info.mask


@pytest.mark.parametrize("narrow", [False, True])
def test_a_saved_corpus_gives_the_same_windows(tmp_path, arrays, narrow):
    view = arrays.select(columns=["c", "a"]).split(0.4, 0.6, by="within")[1] if narrow else arrays
    saved = view.save(tmp_path / "one")
    assert verify(tmp_path / "one", quiet=True).complete and len(contents(tmp_path / "one").parts) > (
        not narrow
    )
    for corpus in (saved, sw.open(tmp_path / "one").save(tmp_path / "two")):
        assert [(s.name, s.rows) for s in corpus.series] == [(s.name, s.rows) for s in view.series]
        assert (corpus.columns, corpus.classes, corpus.class_counts) == (
            view.columns,
            view.classes,
            view.class_counts,
        )
        np.testing.assert_allclose(corpus.stats().std, view.stats().std)
        for target in (sw.Label(), sw.Values(ahead=0)):
            assert all(map(torch.equal, batches(corpus, target), batches(view, target)))


def test_nothing_is_overwritten(tmp_path, arrays):
    arrays.save(tmp_path / "s")
    before = files_of(tmp_path / "s")
    with pytest.raises(sw.ShardwinError, match="is a store already"):
        arrays.save(tmp_path / "s")
    with pytest.raises(sw.ShardwinError, match="is not a shardwin store"):
        arrays.save(tmp_path)
    assert files_of(tmp_path / "s") == before


def test_a_save_that_fails_can_be_done_again(tmp_path, arrays, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("shardwin.corpus.saving.PartWriter.finish", lambda *_: 1 / 0)
        arrays.save(tmp_path / "s")
    with pytest.warns(sw.ShardwinWarning, match="incomplete"):
        assert sw.open(tmp_path / "s").rows == 0
    assert arrays.save(tmp_path / "s").rows == 167


def test_a_saved_store_takes_appends(tmp_path):
    sw.from_arrays(np.ones((4, 2), bool), labels=[0, 1, 1, 0]).save(tmp_path / "s")
    np.save(tmp_path / "a.npy", [[5, 6, 2]])
    ingest(tmp_path / "a.npy", tmp_path / "s", label=-1, quiet=True)
    got = contents(tmp_path / "s")
    assert (got.x.tolist(), got.labels) == ([[1, 1]] * 4 + [[5, 6]], [0, 1, 1, 0, 2])


def test_a_label_among_the_features_is_not_saved_unseen(tmp_path):
    table = np.zeros((5, 3))
    with pytest.warns(sw.ShardwinWarning, match="also saved as the features '2'"):
        sw.from_arrays(table, table[:, -1]).save(tmp_path / "s")
