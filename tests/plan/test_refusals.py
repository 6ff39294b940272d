"""Defaults that would lose windows, flatten a column or scale by the wrong figures are errors whose advice works."""

import pickle
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import shardwin as sw
from shardwin.ingest import add_columns, ingest, relabel

rng = np.random.default_rng(0)


def all_of(data, place=0):
    return torch.cat([batch[place] if isinstance(batch, tuple) else batch for batch in data])


def save_arrays(folder, numbers, shift=0):
    folder.mkdir(exist_ok=True)
    for number in numbers:
        np.save(folder / f"{number}.npy", rng.random((50, 2), "f4") + 100 * number + shift)


@pytest.mark.parametrize("dilation", [1, 3])
def test_each_keeps_a_window_that_has_any_label_and_balances_it_by_the_latest(dilation):
    labels = np.full(3000, np.nan)
    labels[7::293], labels[20::401] = 0, 1
    window = sw.Window(64, stride=5, dilation=dilation, target=sw.Label("each"))
    data = sw.WindowDataset(sw.from_arrays(np.zeros(3000), labels), window, 32, shuffle=False)
    every = [
        labels[start : start + 63 * dilation + 1 : dilation] for start in range(0, 3000 - 63 * dilation, 5)
    ]
    expected = [own for own in every if not np.isnan(own).all()]
    np.testing.assert_array_equal(all_of(data, 1), np.nan_to_num(expected, nan=-100))
    assert data.counts().available == np.bincount([int(own[own >= 0][-1]) for own in expected]).tolist()
    assert data.counts().unlabeled == len(every) - len(expected)


def test_windows_without_a_label_are_kept_as_one_more_class():
    labels = np.repeat([0, np.nan, 1], [30, 50, 20])
    corpus, window = sw.from_arrays(np.zeros(100), labels), sw.Window(1, target=sw.Label(missing="keep"))
    data = sw.WindowDataset(corpus, window, 8, shuffle=False)
    assert all_of(data, 1).tolist() == [0] * 30 + [-100] * 50 + [1] * 20
    assert (data.counts().classes, data.counts().available) == ([0, 1, None], [30, 20, 50])
    mixed = sw.WindowDataset(corpus, window, 8, balance=sw.Balance(ratio={0: 1, 1: 1, None: 2}))
    assert sorted(all_of(mixed, 1).tolist()) == [-100] * 40 + [0] * 20 + [1] * 20


def test_cover_ends_with_each_stretch():
    time = np.r_[0:11, 100:110, 200:203]
    window = sw.Window(4, stride=3, cover=True, max_gap=1)
    data = sw.WindowDataset(sw.from_arrays(np.zeros(24), time=time), window, 4, shuffle=False, info=True)
    assert torch.cat([info.start for _, info in data]).tolist() == [0, 3, 6, 7, 11, 14, 17]
    with pytest.raises(sw.ShardwinError, match="Leave one out"):
        sw.Window(4, cover=True, offset="random")


@pytest.mark.parametrize("batch_size", [32, None])
def test_a_stray_class_is_named_and_can_be_left_out(batch_size):
    labels = np.where(np.arange(5000) % 100 < 90, "ok", "leak")
    labels[2500] = "ok."
    corpus = sw.from_arrays(np.zeros(5000), labels)
    with pytest.raises(sw.ShardwinError, match=r"class 'ok\.' has only 1 ") as caught:
        sw.WindowDataset(corpus, 8, batch_size, balance="equal")
    advised = eval(re.search(r"balance=(sw.Balance\(.*?\))\.", str(caught.value))[1])
    assert sw.WindowDataset(corpus, 8, batch_size, balance=advised).counts().kept == [500, 500, 0]
    assert sw.WindowDataset(corpus, 8, 32, balance=sw.Balance("equal", windows=96)).counts().kept == [32] * 3
    small = sw.from_arrays(np.zeros(40), np.arange(40) < 10)
    assert sw.WindowDataset(small, 1, 32, balance="equal").counts().kept == [10, 10]
    a_tenth = sw.from_arrays(np.zeros(300), np.arange(300) % 10 == 0)
    assert sw.WindowDataset(a_tenth, 1, 64, balance="equal").counts().kept == [30, 30]


@pytest.mark.parametrize("name", ["high", "default"])
@pytest.mark.parametrize("join", [False, True])
def test_rows_that_came_after_relabel_are_an_error_until_it_is_run_again(tmp_path, name, join):
    def label(store):
        relabel(store, name, function=lambda series: series.read()[:, 0] % 1 > 0.5, replace=True, quiet=True)

    raw, store, window = tmp_path / "raw", tmp_path / "store", sw.Window(1, target=sw.Label(name=name))
    save_arrays(raw, range(2))
    ingest(raw, store, join_series=join, quiet=True)
    label(store)
    before = sw.open(store)
    save_arrays(raw, range(2, 5))
    ingest(raw, store, quiet=True)
    corpus = sw.open(store)
    both = sw.concat({"a": before, "b": corpus})
    saved = corpus.save(tmp_path / "saved")
    for each in (corpus, both, saved, both.save(tmp_path / "both"), saved.save(tmp_path / "again")):
        with pytest.raises(sw.ShardwinError, match=f"150 rows .*--name {name} --replace"):
            sw.WindowDataset(each, window, 32)
    with pytest.raises(sw.ShardwinError, match="relabel"):
        sw.WindowDataset(corpus, sw.Window(1, target=None), 32, balance=sw.Balance("equal", by=window.target))
    kept = sw.WindowDataset(corpus, sw.Window(1, target=sw.Label(name=name, missing="keep")), 32)
    assert (all_of(kept, 1) == -100).sum() == 150
    assert len(
        all_of(
            sw.WindowDataset(
                corpus.split(0.3, 0.7, by="within")[0] if join else corpus.select(series=[0]), window, 32
            )
        )
    ) in (50, 75)
    first_rows = saved.select(series=[0]).split(rows=(40, None))[0]
    assert len(all_of(sw.WindowDataset(first_rows, window, 32))) == 40
    for each in (store, tmp_path / "saved"):
        label(each)
        assert len(all_of(sw.WindowDataset(sw.open(each), window, 32))) == 250


@pytest.mark.parametrize("join", [False, True])
def test_bins_of_a_column_that_appended_rows_lack_are_an_error_until_it_is_filled_in(tmp_path, join):
    def fill():
        add_columns(store, targets={"level": lambda series: series.column(0) % 1}, quiet=True)

    def windows(corpus, column="level"):
        balance = sw.Balance("equal", by=sw.Bins(column, [0.5]))
        return sum(sw.WindowDataset(corpus, sw.Window(1, target=None), 8, balance=balance).counts().available)

    save_arrays(raw := tmp_path / "raw", range(2))
    ingest(raw, store := tmp_path / "store", join_series=join, quiet=True)
    fill()
    before = sw.open(store)
    save_arrays(raw, [2])
    ingest(raw, store, quiet=True)
    corpus = sw.open(store)
    both = sw.concat({"a": before.rename({"level": "b"}), "b": corpus.rename({"level": "b"})})
    for each, column in ((corpus, "level"), (both, "b"), (both.rename({"b": "c"}), "c")):
        with pytest.raises(sw.ShardwinError, match=r"50 rows .* add-columns"):
            windows(each, column)
    assert windows(corpus.select(series=0).split(rows=(40, None))[0]) == 40
    fill()
    assert windows(sw.open(store)) == 150


def test_void_labels_stay_void_in_a_saved_store(tmp_path):
    save_arrays(tmp_path / "raw", range(2))
    ingest(tmp_path / "raw", store := tmp_path / "store", quiet=True)
    relabel(store, "late", function=lambda series: np.arange(series.rows) > 30, quiet=True)
    ingest(tmp_path / "raw", store, join_series=True, quiet=True)
    with pytest.raises(sw.ShardwinError, match=r"worked out before .* were joined"):
        sw.WindowDataset(sw.open(store).save(tmp_path / "saved"), 1, 32)


FLATTENED = {
    "a short counter": (1.7e9 + np.arange(100.0), torch.float32),
    "a long counter": (1.7e9 + np.arange(200_000.0), torch.float32),
    "whole numbers": (1_700_000_000 + np.arange(5000), torch.float32),
    "a flag on an offset": (1.7e9 + 1 + np.arange(100) % 2, torch.float32),
    "pressure in bfloat16": (np.float32(1013 + rng.standard_normal(500)), torch.bfloat16),
    "tiny values in float16": (np.float32(1e-9 * rng.standard_normal(500)), torch.float16),
    "a slow ramp in bfloat16": (np.linspace(4000, 4400, 5000, dtype=np.float32), torch.bfloat16),
}


@pytest.mark.parametrize("case", FLATTENED)
def test_a_flattened_column_is_named_and_the_advice_keeps_it(case):
    values, dtype = FLATTENED[case]
    corpus = sw.from_arrays(np.c_[np.ones_like(values), values], columns=["one", "meter"])
    with pytest.raises(sw.ShardwinError, match=r"flatten the column 'meter' of x.*normalize="):
        sw.WindowDataset(corpus, 64, 1, dtype=dtype)
    for remedy in ({"dtype": dtype, "normalize": corpus.stats()}, {"dtype": torch.float64}):
        x = next(iter(sw.WindowDataset(corpus, 64, 1, shuffle=False, **remedy)))
        assert len(x[0, :, 1].unique()) >= min(len(np.unique(values[:64])), 5)


@pytest.mark.parametrize("offsets", [1e9 * np.arange(1, 9), [0, 0, 1.7e9, 0, 0, 0]])
def test_meters_with_offsets_of_their_own_need_statistics_by_series(offsets):
    corpus = sw.from_arrays([offset + np.arange(500.0) for offset in offsets])
    for stats, advice in ((None, "normalize="), (corpus.stats(), 'by="series"')):
        with pytest.raises(sw.ShardwinError, match=f"float32 would flatten.*{advice}"):
            sw.WindowDataset(corpus, 64, 8, normalize=stats)
    x = all_of(sw.WindowDataset(corpus, 64, 512, normalize=corpus.stats(by="series")))
    assert (x.diff(dim=1) > 0).all()


KEPT = {
    "a constant with rounding noise": (np.where(np.arange(500) % 2, 0.1 + 0.2, 0.3), torch.float32),
    "a flag that is nearly always 1": (np.float32(np.arange(200_000) != 7), torch.bfloat16),
    "noise on a level with rare spikes": (
        100 + 1e-3 * rng.standard_normal(9000) + 9 * (np.arange(9000) == 7),
        torch.bfloat16,
    ),
    "coarse but visible": (100 + rng.standard_normal(500), torch.bfloat16),
    "large values that vary as much": (1e12 * rng.random(500), torch.float32),
    "a slow wave about 0": (np.sin(np.arange(50_000) / 5000), torch.bfloat16),
    "only NaNs": (np.full(500, np.nan), torch.float16),
}


@pytest.mark.parametrize("case", KEPT)
def test_ordinary_rounding_is_allowed(case):
    values, dtype = KEPT[case]
    x = next(
        iter(
            sw.WindowDataset(sw.from_arrays(values), sw.Window(64, nan="keep"), 1, shuffle=False, dtype=dtype)
        )
    )
    torch.testing.assert_close(x.ravel(), torch.from_numpy(values[:64]).to(dtype), equal_nan=True)


def test_a_flattened_target_is_refused_too():
    corpus = sw.from_arrays(np.zeros(100), targets=1.7e9 + np.arange(100.0))
    with pytest.raises(sw.ShardwinError, match=r"'target0' of y.*Values\(\.\.\., normalize="):
        sw.WindowDataset(corpus, sw.Window(4, target=sw.Values(ahead=0)), 8)
    target = sw.Values(ahead=0, normalize=corpus.stats(columns="target0"))
    assert len(all_of(sw.WindowDataset(corpus, sw.Window(4, target=target), 8), 1).unique()) == 97


def test_statistics_by_series_fit_only_their_own_arrays(tmp_path):
    arrays = [rng.random((99, 1)) + shift for shift in (0, 5)]
    stats = sw.from_arrays(arrays).stats(by="series")
    stats.save(tmp_path / "stats.json")
    for each in (stats, sw.Stats.load(tmp_path / "stats.json"), pickle.loads(pickle.dumps(stats))):
        again = sw.from_arrays([some.copy() for some in arrays]).split(0.5, 0.5, by="within")[1]
        assert all_of(sw.WindowDataset(again, 8, 8, normalize=each)).abs().max() < 2.5
        for others in (arrays[::-1], [some + 0.01 for some in arrays]):
            with pytest.raises(sw.ShardwinError, match=r"'0'.*other rows.*matched_to"):
                sw.WindowDataset(later := sw.from_arrays(others), 8, 8, normalize=each)
        assert all_of(sw.WindowDataset(later, 8, 8, normalize=each.matched_to(later))).abs().max() < 2.5


def test_statistics_by_series_fit_the_same_files_of_another_period(tmp_path):
    for name, numbers, shift in (("train", range(3), 0), ("test", range(1, 3), 0.1), ("other", range(3), 50)):
        save_arrays(tmp_path / name, numbers, shift)
        ingest(tmp_path / name, tmp_path / f"{name}.zarr", quiet=True)
    train, test, other = (sw.open(tmp_path / f"{name}.zarr") for name in ("train", "test", "other"))
    stats = train.stats(by="series")
    with pytest.raises(sw.ShardwinError, match="other rows"):
        sw.WindowDataset(other, 1, 8, normalize=stats)
    x, info = next(iter(sw.WindowDataset(test, 1, 8, shuffle=False, normalize=stats, info=True)))
    with pytest.raises(sw.ShardwinError, match="matched_to"):
        stats.invert(x, series=info.series)
    for got in (stats.matched_to(test).invert(x, series=info.series), stats.invert(x, series="1.npy")):
        np.testing.assert_allclose(got[:, 0], test.read(0)[:8], rtol=1e-6)


@pytest.mark.parametrize("join", [False, True])
def test_statistics_by_series_do_not_fit_a_file_that_was_replaced_by_another(tmp_path, join):
    save_arrays(raw := tmp_path / "raw", [0])
    ingest(raw, store := tmp_path / "store", join_series=join, quiet=True)
    stats = sw.open(store).stats(by="series")
    save_arrays(raw, [0], shift=9000)
    ingest(raw, store, replace=True, quiet=True)
    with pytest.raises(sw.ShardwinError, match="other rows"):
        sw.WindowDataset(sw.open(store), 1, 8, normalize=stats)


def test_statistics_by_series_fit_the_later_rows_of_a_trend_in_a_saved_store(tmp_path):
    corpus = sw.from_arrays(np.arange(1000.0))
    stats = corpus.split(rows=(20, None))[0].stats(by="series")
    late = corpus.save(tmp_path / "saved").split(rows=(None, 1))[1]
    assert all_of(sw.WindowDataset(late, 1, 8, normalize=stats)).item() == pytest.approx(
        stats.apply([999], series="0").item()
    )


def test_a_frame_with_numbered_columns_goes_by_name_too():
    x = rng.random((99, 2)) * [1, 1e4]
    stats = sw.from_arrays(x).select(columns=[1, 0]).stats()
    np.testing.assert_allclose(stats.apply(pd.DataFrame(x)), (x - x.mean(0)) / x.std(0))


def test_statistics_of_wider_unnamed_arrays_are_refused():
    x = rng.random((99, 4))
    stats = sw.from_arrays(x).stats()
    with pytest.raises(sw.ShardwinError, match=r"4 unnamed columns.*select\(columns=\)"):
        sw.WindowDataset(sw.from_arrays(x[:, 2:]), 1, 8, normalize=stats)
    got = all_of(
        sw.WindowDataset(sw.from_arrays(x).select(columns=[2, 3]), 1, 8, shuffle=False, normalize=stats)
    )
    np.testing.assert_allclose(got[:, 0], ((x - x.mean(0)) / x.std(0))[:, 2:], atol=1e-5)


def test_the_columns_of_a_table_go_by_name():
    frame = pd.DataFrame({"bid": 100 + rng.random(99), "volume": 1e4 * rng.random(99)})
    stats, swapped = sw.from_arrays(frame).stats(), frame[["volume", "bid"]]
    expected = ((swapped - swapped.mean()) / swapped.std(ddof=0)).to_numpy()
    for table in (swapped, pa.table(swapped)):
        np.testing.assert_allclose(stats.apply(table), expected)
    np.testing.assert_allclose(stats.apply(swapped.iloc[3]), expected[3])
    np.testing.assert_allclose(stats.apply(frame[["volume"]]), expected[:, :1])
    np.testing.assert_allclose(stats.invert(pd.DataFrame(expected, columns=swapped.columns)), swapped)
    np.testing.assert_allclose(stats.apply(pd.DataFrame(frame.to_numpy())), expected[:, ::-1])
    with pytest.raises(sw.ShardwinError, match="no figures for 'ask'"):
        stats.apply(frame.rename(columns={"bid": "ask"}))
    with pytest.raises(sw.ShardwinError, match="Leave it out"):
        stats.apply(swapped, columns=["bid", "volume"])
