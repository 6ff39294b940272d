"""CrossSections and Streams, beyond what the oracle covers."""

import pickle
from collections import Counter
from itertools import islice

import numpy as np
import pytest

import shardwin as sw
from shardwin.plan.samplers.cross_sections import find_sorted
from tests.cases import same
from tests.oracle import assert_streams, keys_of
from tests.stores import positions, write_store

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def market(times):
    return sw.from_arrays([positions(i, len(own)) for i, own in enumerate(times)], time=times)


@pytest.mark.parametrize("unit", [1, -0.25], ids=["whole", "negative floats"])
def test_sections_of_series_that_come_go_skip_and_repeat_times(monkeypatch, unit):
    monkeypatch.setattr("shardwin.plan.samplers.cross_sections._SLAB_WINDOWS", (50, 50))
    rng = np.random.default_rng(0)
    times = [np.sort(unit * (rng.integers(-200, 99) + rng.integers(0, 150, 120))) for _ in range(12)]
    data = sw.WindowDataset(market(times), 3, sampler=sw.CrossSections(), shuffle=False, info=True)
    expected = sorted((own[start + 2], i, start) for i, own in enumerate(times) for start in range(118))
    batches = list(data)
    assert keys_of(batches) == [key[1:] for key in expected]
    assert [set(info.time.tolist()) for _, info in batches] == [
        {time} for time in sorted({e[0] for e in expected})
    ]


def test_the_compiled_search_equals_numpy_s(monkeypatch):
    rng = np.random.default_rng(0)
    cases = [
        (np.unique(rng.integers(0, 400, size)), np.cumsum(rng.integers(-9, 14, 300)) % 420 - 9)
        for size in (0, 1, 30, 900)
    ]
    found = [find_sorted(*case).tolist() for case in cases]
    monkeypatch.setattr("shardwin.native.kernels.engine", None)
    assert found == [find_sorted(*case).tolist() for case in cases]


def test_a_size_takes_a_fair_sample_and_another_in_each_epoch():
    corpus = market([np.arange(60)] * 10 + [np.arange(60, 63)])
    data = sw.WindowDataset(corpus, 1, sampler=sw.CrossSections(size=4), info=True)
    epochs = [{info.time[0].item(): info.series.tolist() for _, info in data} for _ in range(2)]
    assert list(epochs[0]) != list(epochs[1]) and epochs[0] != epochs[1]
    assert all(len(set(epochs[0][time])) == (4 if time < 60 else 1) for time in range(63))
    drawn = Counter(series for epoch in epochs for time in range(60) for series in epoch[time])
    assert len(drawn) == 10 and 30 < min(drawn.values()) <= max(drawn.values()) < 66


def test_times_that_no_two_series_share_are_refused_beyond_memory():
    corpus = market([np.arange(20_000) * 8 + i for i in range(8)])
    with pytest.raises(sw.ShardwinError, match="common clock"):
        sw.WindowDataset(corpus, 1, sampler=sw.CrossSections(), memory="2MB")


@pytest.mark.parametrize("sampler", [sw.CrossSections(), sw.Streams(5)], ids=repr)
def test_a_resume_on_other_ranks_and_in_workers_gives_what_is_left(sampler):
    corpus = market([np.arange(i, 60 + 7 * i) for i in range(6)])

    def ranks(size, count, state=None):
        made = [
            sw.WindowDataset(corpus, 3, size, sampler=sampler, info=True, rank=rank, world_size=count)
            for rank in range(count)
        ]
        for data in made if state else ():
            data.load_state_dict(state)
        return made

    first = ranks(4, 3)
    served = [list(islice(data, 4)) for data in first]
    second = ranks(7, 2, first[1].state_dict())
    served += [list(islice(data, 5)) for data in second]
    (last,) = ranks(5, 1, second[0].state_dict())
    served.append(list(pickle.loads(pickle.dumps(last)).loader(num_workers=2)))
    listed = last.windows()
    assert sorted(key for own in served for key in keys_of(own)) == list(
        zip(listed.series, listed.start, strict=True)
    )
    for own in served if isinstance(sampler, sw.Streams) else ():
        assert_streams(own, 1, 5)


@pytest.mark.parametrize("windows", range(22, 28))
def test_ranks_get_equally_many_batches_of_streams(windows):
    corpus = sw.from_arrays(positions(0, windows))
    for drop_last in (False, True):
        options = {"sampler": sw.Streams(2), "info": True, "world_size": 3, "drop_last": drop_last}
        served = [list(sw.WindowDataset(corpus, 1, 4, rank=rank, **options)) for rank in range(3)]
        keys = [key for own in served for key in keys_of(own)]
        assert len(set(map(len, served))) == 1 and all(len(x) for own in served for x, _ in own)
        assert len(keys) == len(set(keys)) == (windows // 12 * 12 if drop_last else windows)
        for own in served:
            assert_streams(own, 1, 2)


def test_streams_are_as_long_as_they_can_be_and_move_with_a_random_offset():
    corpus = sw.from_arrays([positions(i, 404) for i in range(3)])
    data = sw.WindowDataset(
        corpus, sw.Window(5, stride=5, offset="random"), 4, sampler=sw.Streams(16), info=True
    )
    grids = set()
    for _ in range(3):
        listed = data.windows()
        batches = list(data)
        assert sorted(keys_of(batches)) == list(zip(listed.series, listed.start, strict=True))
        assert_streams(batches, 5, 16)
        assert sum(info.reset.sum() for _, info in batches) <= 3 * 5 + 3
        grids.add(tuple(listed.start))
    assert len(grids) == 3


def test_streams_read_each_row_about_once(tmp_path):
    rows = [positions(i, 16_000, 64) for i in range(2)]
    corpus = sw.open(write_store(tmp_path, rows, chunk_rows=128, chunks_per_shard=128))
    data = sw.WindowDataset(corpus, sw.Window(100, stride=100), 4, sampler=sw.Streams(16), memory="5MB")
    assert not data._pipeline.planner.layout().resident and sum(map(len, data)) == 320
    assert 1 <= data.report(quiet=True)["bytes_read"] / sum(each.nbytes for each in rows) < 1.5


def test_a_bucket_gives_what_a_folder_does(s3, tmp_path):
    rows = [positions(i, 3000, 32) for i in range(3)]
    time = [np.arange(3000) + 500 * i for i in range(3)]
    folder = write_store(tmp_path, rows, time=time, chunk_rows=128)
    s3.upload(folder)

    def batches(corpus):
        window = sw.Window(100, stride=100)
        found = []
        for sampler in (sw.CrossSections(), sw.Streams(4), [([2, 0], [300, 2900])]):
            found += (data := sw.WindowDataset(corpus, window, 4, sampler=sampler, memory="900kB", info=True))
        assert not data._pipeline.planner.layout().resident
        return [*found, data.lookup([1, 0], [100, 0]), data.indexed()[[80, 3]]]

    assert same(batches(sw.open(s3.url, storage_options=s3.options)), batches(sw.open(folder)))
