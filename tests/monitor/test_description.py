"""A dataset's default name, and the outline of its plan that the dashboard shows."""

import re
from collections import Counter

import numpy as np
import pytest

import shardwin as sw
from shardwin.cli.preview.first_epoch import FirstEpoch, distinct_shares
from shardwin.monitor import description
from shardwin.monitor.dashboard.tables import order_in_words
from tests.stores import bursts, positions, write_store


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    rng = np.random.default_rng(0)
    x = [positions(series, 50_000, 8) for series in range(4)]
    labels = [bursts(rng, 50_000, (0.04, 0.02), 150) for _ in x]
    path = tmp_path_factory.mktemp("description") / "pumps.zarr"
    return sw.open(write_store(path, x, labels, chunk_rows=128, chunks_per_shard=512))


def sample_of(data):
    """What the dashboard would be sent after one batch."""
    next(iter(data))
    return data._metrics._sample()


def test_default_names_tell_views_and_orders_apart(corpus):
    def name(view, **options):
        return sample_of(sw.WindowDataset(view, 8, 4, **options))["name"]

    first, second = corpus.select(series=[0, 1]), corpus.select(series=[2, 3])
    assert name(corpus) == name(corpus, seed=1, shuffle="global") == "pumps.zarr, shuffled"
    assert name(corpus, shuffle=False) == "pumps.zarr, in order"
    assert name(first) == "pumps.zarr, 50% from row 0, shuffled"
    assert name(second) == "pumps.zarr, 50% from row 100,000, shuffled"
    assert name(second, name="validation") == "validation"


def test_other_rows_under_one_default_name_have_another_digest(corpus):
    def digest(view, **options):
        return sample_of(sw.WindowDataset(view, 8, 4, **options))["digest"]

    views = [sw.from_arrays(positions(series, 50)) for series in (0, 1)]
    views += [corpus.select(series=[0, other]) for other in (1, 2)] + [corpus, corpus.select(columns=[0])]
    assert len(set(map(digest, views))) == len(views)
    assert digest(corpus.select(series=[0, 1]), seed=3) == digest(views[2])
    assert digest(views[0], name="train") == digest(views[1], name="train")


def test_a_concat_balanced_by_series_is_described(corpus):
    def sample(view):
        return sample_of(sw.WindowDataset(view, 8, 64, balance=sw.Balance("equal", by="series")))

    alone = sample(corpus)
    joined = sample(sw.concat({"north": corpus.select(series=[0]), "south": corpus.select(series=[1, 2])}))
    assert "north" in joined["name"] and "south" in joined["name"]
    assert joined["store_bytes"] == alone["store_bytes"] > 0
    assert (alone["classes"], joined["classes"]) == (4, 3)
    assert sum(count for _, count in joined["class_windows"]) == 64


@pytest.mark.parametrize("name", ["", " ", 3])
def test_a_name_is_text(corpus, name):
    with pytest.raises(sw.ShardwinError, match="name must be text"):
        sw.WindowDataset(corpus, 8, 4, name=name)


@pytest.mark.parametrize("shuffle", [True, sw.Shuffle(4), sw.Shuffle(32), "global"])
def test_the_estimated_variety_is_near_the_counted(corpus, shuffle):
    data = sw.WindowDataset(
        corpus, 64, 32, balance=sw.Balance(keep={0: 0.3}), shuffle=shuffle, memory="1500kB"
    )
    epoch = FirstEpoch(data._pipeline.planner, 1)
    counted = distinct_shares(epoch) / distinct_shares(epoch.permuted())
    assert list(sample_of(data)["variety"].values()) == pytest.approx(counted[1:], abs=0.12)


def test_the_outline_is_never_worked_out_by_an_unwatched_pass(corpus, monkeypatch):
    monkeypatch.setattr(description, "_outline", lambda *_: pytest.fail("It would take training's time."))
    data = sw.WindowDataset(corpus, 8, 4096)
    assert len(list(data)) == data.report(quiet=True)["batches"]


def test_of_many_classes_the_rarest_and_the_commonest_are_shown():
    sizes = np.random.default_rng(0).permutation(200) + 1
    labels = np.repeat(np.arange(200), sizes)
    sample = sample_of(sw.WindowDataset(sw.from_arrays(positions(0, len(labels)), labels=labels), 1, 64))
    shown = np.flatnonzero((sizes <= 30) | (sizes > 170))
    assert [label for label, _ in sample["class_windows"]] == list(map(str, shown))
    assert (sample["classes"], sample["classified_windows"]) == (200, 64)


@pytest.mark.parametrize("describe", [description.in_a_line, description.in_html])
@pytest.mark.parametrize("drop_last", [False, True])
def test_one_of_several_ranks_is_told_its_share(describe, drop_last):
    corpus = sw.from_arrays(positions(0, 1003))
    for rank in (0, 3):
        data = sw.WindowDataset(corpus, 1, 64, drop_last=drop_last, rank=rank, world_size=4)
        text = describe(data._pipeline.planner, (1, 2), (rank, 4))
        assert f"rank {rank} of 4 gets {sum(map(len, data))} of these" in text and "world_size=1" in text
    assert "rank" not in describe(data._pipeline.planner, (1, 2))


SAMPLERS = {
    "your sampler": (8, list(range(0, 400, 10))),
    "CrossSections(size=None)": (..., sw.CrossSections()),
    "Streams(windows=5)": (4, sw.Streams(windows=5)),
}


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("words", SAMPLERS)
def test_a_sampler_is_named_and_no_count_or_variety_is_claimed_for_it(words, shuffle):
    rows = [positions(series, 107) for series in range(4)]
    corpus = sw.from_arrays(rows, labels=[np.arange(107) % 2] * 4, time=[np.arange(107)] * 4)
    batch_size, sampler = SAMPLERS[words]
    data = sw.WindowDataset(corpus, 8, batch_size, sampler=sampler, shuffle=shuffle, rank=1, world_size=2)
    assert repr(data).startswith(
        f"<WindowDataset: 400 windows (8, 3), from which {words} chooses; rank 1 of 2"
    )
    assert words in data._repr_html_() and not re.search("per epoch|kept|shuffled", data._repr_html_())
    labels = Counter(label for _, y in data for label in y.tolist())
    report = data.report(quiet=True)
    assert (report["batches"], report["progress"], report["windows"]) == (len(data), 1, labels.total())
    sample = data._metrics._sample()
    assert sample["name"] == f"arrays, by {words}" and sample["state"] == "finished"
    assert dict(sample["class_windows"]) == {str(label): labels[label] for label in (0, 1)}
    assert order_in_words(sample).startswith(f"The windows are chosen by {words}. This pass has read")
