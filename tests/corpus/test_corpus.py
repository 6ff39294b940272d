import datetime
import pickle

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import shardwin as sw
from shardwin.corpus.times import duration, instant
from shardwin.store.schema import TimeAxis
from tests.stores import positions, write_store


def rows_of(corpus):
    return [(s.index, s.start + row) for s in corpus.series for row in range(s.rows)]


@st.composite
def recordings(draw):
    """Features far from 0 with some NaNs, labels in runs, and times that stand still or jump."""
    rows = draw(st.integers(30, 300))

    def repeated(elements):
        return np.resize(draw(st.lists(elements, min_size=1, max_size=12)), rows)

    noise = np.stack([repeated(st.integers(-300, 300)) / 100 for _ in range(3)], axis=1)
    x = (10_000 + noise + np.arange(rows)[:, None] / 64).astype(np.float32)
    x[draw(st.lists(st.integers(0, 29), max_size=5)), 1] = np.nan
    labels = repeated(st.integers(0, 2)).repeat(9)[:rows]
    steps = repeated(st.integers(0, 3))
    steps[::4] += 1
    return x, labels, draw(st.integers(0, 299)) + np.cumsum(steps)


@given(
    st.lists(recordings(), min_size=7, max_size=7),
    st.sampled_from(["time", "within", "series"]),
    st.booleans(),
    st.integers(0, 2**32),
)
def test_views_agree_with_numpy(tmp_path_factory, series, by, stored, seed):
    x, labels, time = map(list, zip(*series, strict=True))
    labels[0][-1] = 2  # So that there are three classes.
    assume(
        any(np.isfinite(x[s][(times >= 150) & (times < 330.5)]).all(1).any() for s, times in enumerate(time))
    )
    if stored:
        corpus = sw.open(write_store(tmp_path_factory.mktemp("s"), x, labels, time, per_part=3))
    else:
        corpus = sw.from_arrays(x, labels, time=time)
    views = corpus.split(0.6, 0.4, by=by, seed=seed)
    assert sorted(rows_of(views[0]) + rows_of(views[1])) == rows_of(corpus)
    if by == "time":
        earlier, later = ([time[s][row] for s, row in rows_of(view)] for view in views)
        assert max(earlier) < min(later) == np.sort(np.concatenate(time))[round(corpus.rows * 0.6)]
    chosen = corpus.select(start=150, stop=330.5)
    assert rows_of(chosen) == [(s, row) for s, row in rows_of(corpus) if 150 <= time[s][row] < 330.5]
    for view in (*views, chosen):
        values = np.array([x[s][row] for s, row in rows_of(view)], np.float64)
        np.testing.assert_array_equal(np.concatenate([view.read(s) for s in view.series]), values)
        counts = np.bincount([labels[s][row] for s, row in rows_of(view)], minlength=3)
        assert view.class_counts == counts.tolist()
        stats, values = view.select(columns=[2, 1]).stats(), values[:, [2, 1]]
        np.testing.assert_array_equal(stats.count, np.isfinite(values).sum(0))
        for name in ("mean", "std", "min", "max"):
            np.testing.assert_allclose(getattr(stats, name), getattr(np, f"nan{name}")(values, 0), rtol=1e-10)


def test_gaps_follow_each_cut():
    x, time = [positions(0, 100), positions(1, 100)], [np.arange(100) * 2] * 2
    corpus = sw.from_arrays(x, time=time)
    for by in ("time", "within"):
        for gap, start in ((10, 60), (10.0, 55)):
            early, late = corpus.split(0.5, 0.5, by=by, gap=gap)
            assert [(s.start, s.rows) for s in early.series] == [(0, 50)] * 2
            assert [(s.start, s.rows) for s in late.series] == [(start, 100 - start)] * 2
    with pytest.warns(sw.ShardwinWarning, match="no times"):
        early, late = sw.from_arrays(x).split(0.48, 0.52, gap=10)
    assert (early.rows, late.rows, late.series[0].index, late.series[0].start) == (96, 94, 1, 6)


def test_no_series_changes_sides_when_more_come():
    x = [positions(0, 5)] * 50
    before, after = (sw.from_arrays(x[:n]).split(0.8, 0.2, by="series")[1] for n in (30, 50))
    assert (len(before.series), len(after.series)) == (6, 10)
    assert after.series[:6] == before.series
    assert sw.from_arrays(x).split(0.8, 0.2, by="series", seed=1)[1].series != after.series


def test_dates_are_read_in_the_zone_of_the_corpus():
    axis = TimeAxis("t", "datetime", "Europe/Brussels")
    noon = int(np.datetime64("2024-07-01T10:00", "ns").astype(np.int64))
    aware = datetime.datetime(2024, 7, 1, 10, tzinfo=datetime.UTC)
    for value in ("2024-07-01 12:00", "2024-07-01T11:00+01:00", aware, np.datetime64("2024-07-01T10")):
        assert instant("start", value, axis) == noon
    assert instant("start", "2024-07-01 11:00 +01:00", axis) == noon
    assert instant("stop", "9999-01-01", axis) > noon
    for value in ("1.5min", datetime.timedelta(seconds=90), np.timedelta64(90, "s")):
        assert duration("gap", value, axis) == 90 * 10**9
    with pytest.raises(sw.ShardwinError, match="timedelta"):
        duration("max_gap", 90, axis)


def test_statistics_survive_their_file(tmp_path):
    x = np.c_[np.random.default_rng(0).normal(size=50), np.full(50, np.nan), np.full(50, 0.1)]
    stats = sw.from_arrays(x, columns=["a", "b", "c"]).stats()
    stats.save(tmp_path / "stats.json")
    loaded = sw.Stats.load(tmp_path / "stats.json")
    assert loaded.columns == ("a", "b", "c") and loaded.std[2] == 0
    for name in ("count", "mean", "std", "min", "max"):
        np.testing.assert_array_equal(getattr(loaded, name), getattr(stats, name))


def test_the_first_statistics_format_loads(tmp_path):
    (tmp_path / "s").write_text(
        '{"shardwin_stats": 1, "columns": ["a"], "count": [2], "mean": [1.5], "std": [0.5], '
        '"min": [1.0], "max": [null]}'
    )
    stats = sw.Stats.load(tmp_path / "s")
    assert (stats.mean[0], stats.std[0], stats.count[0]) == (1.5, 0.5, 2) and np.isnan(stats.max[0])


@pytest.mark.parametrize(
    ("labels", "classes", "counts"),
    [
        ([2.0, 0.0, np.nan, 2.0], [0, 1, 2], [1, 0, 2]),
        ([-1, 1, 1, 1], [-1, 1], [1, 3]),
        (["b", "a", "", "b"], ["a", "b"], [1, 2]),
        (np.array(["b", None, "a", "b"], object), ["a", "b"], [1, 2]),
        (torch.tensor([True, False, True, True]), [False, True], [1, 3]),
    ],
)
def test_labels_of_arrays_are_numbered(labels, classes, counts):
    corpus = sw.from_arrays(torch.zeros(4, 2, requires_grad=True), labels)
    assert (corpus.classes, corpus.class_counts) == (classes, counts)


def test_a_memmap_is_pickled_by_reference(tmp_path):
    x = positions(0, 20_000)
    np.save(tmp_path / "x.npy", x)
    data = pickle.dumps(sw.from_arrays(np.load(tmp_path / "x.npy", mmap_mode="r")[100:, 1:]))
    assert len(data) < 5000
    np.testing.assert_array_equal(pickle.loads(data).read(0), x[100:, 1:])


X = np.zeros((10, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sw.open("/no/such/store"), "no shardwin store at /no/such/store"),
        (lambda: sw.from_arrays(X, np.zeros(9)), "10 rows in x, but 9 in labels"),
        (lambda: sw.from_arrays([X, X[:, :1]]), "Series 1 of x has 1 columns"),
        (lambda: sw.from_arrays(X, np.full(10, 0.5)), "targets="),
        (lambda: sw.from_arrays(X, time=np.r_[0:5, 0:5]), "steps back in series 0 at row 5"),
        (lambda: sw.from_arrays(torch.zeros(3, 2, dtype=torch.bfloat16)), r"tensor\.float"),
        (lambda: sw.from_arrays(X).split(0.8, 0.3), "add up to 1"),
        (lambda: sw.from_arrays(X).split(0.8, 0.2, by="series"), "empty"),
        (lambda: sw.from_arrays(X).select(columns="z"), "no column 'z'"),
        (lambda: sw.from_arrays(X).select(start=3), "needs times"),
        (lambda: sw.from_arrays(X).read(0, 5, 11), "has 10 in this view"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(sw.ShardwinError, match=message):
        call()
