"""dtype, normalize and transform."""

import dataclasses

import numpy as np
import pytest
import torch

import shardwin as sw
from shardwin.store.read.reading import FieldReader
from tests.paths import PATHS, corpus_on, dataset_on, one_pass

ROWS = 3000
STEPS = np.arange(4)
FLT_MAX = np.finfo(np.float32).max


def noise(columns=3):
    return np.random.default_rng(0).standard_normal((ROWS, columns))


def windows_of(rows, info):
    return rows[info.start.numpy()[:, None] + STEPS]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("stored", "dtype"),
    [
        ("float32", torch.float16),
        ("float32", torch.bfloat16),
        ("float32", torch.float64),
        ("float16", torch.float32),
        ("float64", torch.float32),
        ("float64", torch.bfloat16),
        ("int16", torch.float32),
        ("int16", torch.int16),
        ("uint8", torch.int64),
        ("uint16", torch.int32),
        ("uint32", torch.float64),
        ("int64", torch.float16),
    ],
)
def test_x_is_the_stored_value_in_the_dtype(tmp_path, path, stored, dtype):
    if stored.startswith("uint"):  # The top bit is what a detour through a signed type would spoil.
        x = np.random.default_rng(0).integers(0, np.iinfo(stored).max, (ROWS, 3), stored)
    else:
        x = (noise() * 1000).astype(stored)
    corpus = corpus_on(path, tmp_path, [x]).select(columns=["c2", "c0"])
    got, info = one_pass(dataset_on(path, corpus, 4, dtype=dtype, info=True))
    expected = torch.from_numpy(windows_of(x[:, [2, 0]], info).astype(np.float64))
    assert got.dtype == dtype and len(got) == ROWS - 3
    assert torch.equal(got, (expected.float() if dtype == torch.bfloat16 else expected).to(dtype))


@pytest.mark.parametrize(
    ("given", "x", "y"),
    [
        ("bfloat16", torch.bfloat16, torch.float32),
        (np.float16, torch.float16, torch.float32),
        (np.dtype("float64"), torch.float64, torch.float64),
    ],
)
def test_targets_keep_their_digits_under_a_narrow_dtype(given, x, y):
    targets = 100_000.5 + np.arange(ROWS)
    window = sw.Window(1, target=sw.Values(ahead=0))
    got = one_pass(
        sw.WindowDataset(sw.from_arrays(noise(), targets=targets), window, 500, dtype=given, shuffle=False)
    )
    assert (got[0].dtype, got[1].dtype) == (x, y) and got[1][:, 0].tolist() == targets.tolist()


@pytest.mark.parametrize("path", ["resident", "arrays"])
@pytest.mark.parametrize(
    ("stored", "value", "dtype"),
    [
        ("float32", 70_000, torch.float16),
        ("int32", -70_000, torch.float16),
        ("uint16", 65_535, torch.float16),
        ("float64", 1e39, torch.float32),
        ("float32", -FLT_MAX, torch.bfloat16),
    ],
)
def test_a_value_that_would_become_infinite_is_refused(tmp_path, path, stored, value, dtype):
    x = np.ones((ROWS, 3), stored)
    x[-5, 1] = value
    corpus = corpus_on(path, tmp_path, [x])
    with pytest.raises(sw.ShardwinError, match=r"Column 'c1' reaches .* normalize="):
        sw.WindowDataset(corpus, 4, 500, dtype=dtype)
    for view in (corpus.split(0.9, 0.1)[0], corpus.select(columns=["c0", "c2"])):
        assert (one_pass(sw.WindowDataset(view, 4, 500, dtype=dtype)) == 1).all()
    assert one_pass(sw.WindowDataset(corpus, 4, 500, dtype=dtype, normalize=corpus.stats())).isfinite().all()


def test_overflow_by_scaling_or_in_a_target_is_refused():
    x = (noise() / 10).astype(np.float32)
    x[-5, 1] = FLT_MAX
    training, validation = sw.from_arrays(x).split(0.9, 0.1)
    with pytest.raises(sw.ShardwinError, match=r"Column '1' reaches .* once scaled"):
        sw.WindowDataset(validation, 4, 16, normalize=training.stats())
    with pytest.raises(sw.ShardwinError, match=r"Column 'target0' .* dtype=torch\.float64"):
        sw.WindowDataset(
            sw.from_arrays(x, targets=np.full(ROWS, 1e39)), sw.Window(4, target=sw.Values(ahead=0)), 16
        )


@pytest.mark.parametrize("stored", ["float32", "float64", "int32"])
def test_scaling_keeps_the_digits_of_a_large_mean_and_is_the_same_on_every_path(tmp_path, stored):
    x = (noise() * [1, 0, 50] + [10_000, 7, -3]).astype(stored)
    exact = x.astype(np.float64)
    expected = (exact - exact.mean(0)) / [exact[:, 0].std(), 1, exact[:, 2].std()]
    stats, passes = sw.from_arrays(x, columns=["c0", "c1", "c2"]).stats(), []
    for path in PATHS:
        corpus = corpus_on(path, tmp_path / path, [x])
        got, info = one_pass(dataset_on(path, corpus, 4, normalize=stats, info=True))
        np.testing.assert_allclose(got, windows_of(expected, info), rtol=0, atol=1e-6)
        assert not got[..., 1].any()
        passes.append(got[info.start.argsort()])
    assert all(torch.equal(passes[0], other) for other in passes[1:])


@pytest.mark.parametrize("path", PATHS)
def test_scaling_goes_by_name_and_leaves_y_alone(tmp_path, path):
    x = (noise() * [1, 2, 3] + [10, 20, 30]).astype(np.float32)
    before, corpus = x.copy(), corpus_on(path, tmp_path, [x])
    corpus.select(columns=["c1", "c2", "c0"]).stats().save(tmp_path / "stats.json")
    window = sw.Window(4, layout="channels", target=sw.Values(["c0"], ahead=1))
    view, stats = corpus.select(columns=["c2", "c0"]), sw.Stats.load(tmp_path / "stats.json")
    got, y, info = one_pass(dataset_on(path, view, window, normalize=stats, info=True))
    expected = ((x - x.mean(0, float)) / x.std(0, float))[:, [2, 0]]
    np.testing.assert_allclose(got.transpose(1, 2), windows_of(expected, info), rtol=0, atol=1e-6)
    np.testing.assert_array_equal(y[:, 0], x[info.start + 4, 0])
    np.testing.assert_array_equal(x, before)


def test_a_masked_nan_is_zero_after_scaling():
    x = noise() + 100
    x[::7, 1] = np.nan
    corpus = sw.from_arrays(x)
    got, info = one_pass(
        sw.WindowDataset(corpus, sw.Window(4, nan="mask"), 500, normalize=corpus.stats(), info=True)
    )
    expected = windows_of((x - np.nanmean(x, 0)) / np.nanstd(x, 0), info)
    np.testing.assert_allclose(got, np.nan_to_num(expected), rtol=0, atol=1e-6)
    np.testing.assert_array_equal(info.mask, np.isfinite(expected))


@pytest.mark.parametrize(("path", "most"), [("rolling", 5), ("resident", 1.01)])
def test_rows_are_scaled_and_not_windows(tmp_path, monkeypatch, path, most):
    """Over two epochs. By the window it would be 64 times the rows. Rolling groups overlap."""
    corpus = corpus_on(path, tmp_path, [noise(8).astype(np.float32)] * 4)
    rows = []
    read = FieldReader.read

    def counting(self, wanted, *rest):
        if self.copier.cuts[0].scale is not None:
            rows.append(int(np.subtract(*wanted.bounds()[::-1]).sum()))
        read(self, wanted, *rest)

    monkeypatch.setattr(FieldReader, "read", counting)
    data = dataset_on(path, corpus, 32, normalize=corpus.stats())
    assert len(one_pass(data)) == len(one_pass(data)) == 4 * (ROWS - 31)
    assert corpus.rows <= sum(rows) <= most * corpus.rows


def test_statistics_that_cannot_scale_are_refused():
    x = noise()
    x[:1500, 2] = np.nan
    corpus = sw.from_arrays(x, columns=["a", "b", "c"])
    stats = corpus.stats()
    for normalize, message in [
        (True, r"train\.stats\(\)"),
        (False, r"train\.stats\(\)"),
        ((stats.mean, stats.std), "takes statistics"),
        (corpus.select(columns=["a", "c"]).stats(), "no figures for 'b'"),
        (corpus.split(0.5, 0.5)[0].stats(), "no figures for 'c'"),
        (dataclasses.replace(stats, mean=np.array([np.nan, 0, 0])), "no figures for 'a'"),
        (dataclasses.replace(stats, std=np.array([1, -1.0, 1])), "no figures for 'b'"),
    ]:
        with pytest.raises(sw.ShardwinError, match=message):
            sw.WindowDataset(corpus, sw.Window(4, nan="keep"), 16, normalize=normalize)


@pytest.mark.parametrize("path", PATHS)
def test_transform_runs_last_and_may_work_in_place(tmp_path, path):
    def shift(batch, generator):
        x, y, info = batch
        return {"x": x.add_(1), "y": y, "start": info.start}

    x = (noise() + 50).astype(np.float32)
    corpus = corpus_on(path, tmp_path, [x], [np.arange(ROWS, dtype=np.int32) // 500])
    data = dataset_on(path, corpus, 4, normalize=corpus.stats(), transform=shift, info=True)
    expected = (x - x.mean(0, float)) / x.std(0, float) + 1
    for _ in range(2):
        batches = list(data)
        got, y, start = (
            torch.cat([batch[name] for batch in batches]).numpy() for name in ("x", "y", "start")
        )
        np.testing.assert_allclose(got, expected[start[:, None] + STEPS], rtol=0, atol=1e-6)
        np.testing.assert_array_equal(y, (start + 3) // 500)


def draw(batch, generator):
    return torch.randint(2**62, (), generator=generator).item()


def test_the_generator_follows_seed_epoch_rank_and_batch_and_nothing_else(tmp_path):
    def draws(path="arrays", seed=0, epoch=0, rank=0):
        corpus = corpus_on(path, tmp_path / path, [noise().astype(np.float32)])
        data = dataset_on(path, corpus, 4, transform=draw, seed=seed, rank=rank, world_size=2)
        data.set_epoch(epoch)
        return list(data)

    state, first = torch.get_rng_state(), draws()
    assert torch.equal(state, torch.get_rng_state())
    assert first == draws() == draws("rolling") == draws("resident")
    everything = first + draws(seed=1) + draws(epoch=1) + draws(rank=1)
    assert len(set(everything)) == len(everything) == 4 * 94
