"""Outputs that the oracle does not draw: calendars, scaling back, narrow dtypes, and what is refused."""

import json

import numpy as np
import pandas
import pytest
import torch

import shardwin as sw
from shardwin.ingest import ingest
from shardwin.plan.window import CALENDAR_FIELDS
from tests.stores import positions
from tests.test_oracle import enough_memory


@pytest.mark.parametrize(
    ("zone", "start", "step", "shuffle"),
    [
        ("Australia/Lord_Howe", "2023-09-29", "7min", True),
        ("America/New_York", "1968-12-30", "37h", "global"),
        ("Asia/Kathmandu", "1985-12-20", "1h", sw.Shuffle(16)),
        (None, "2099-12-01", "3607s", False),
    ],
)
def test_the_calendar_is_that_of_the_zone(tmp_path, zone, start, step, shuffle):
    times = pandas.date_range(start, periods=3000, freq=step, tz=zone, unit="ns")
    pandas.DataFrame({"at": times, "v": np.arange(3000.0)}).to_parquet(tmp_path / "a.parquet")
    ingest(tmp_path / "a.parquet", tmp_path / "s", time="at", chunk_rows=64, quiet=True)
    in_pandas = {"weekday": "day_of_week", "dayofyear": "day_of_year"}
    marks = np.stack([getattr(times, in_pandas.get(field, field)) for field in CALENDAR_FIELDS], axis=1)
    target = {"marks": sw.Times(steps="each", calendar=CALENDAR_FIELDS), "then": sw.Times(ahead=2)}
    window = sw.Window(4, stride=4, target=target)

    def make(**options):
        return sw.WindowDataset(sw.open(tmp_path / "s"), window, 64, shuffle=shuffle, info=True, **options)

    for memory in (enough_memory(make, 1), "50MB"):
        for _, y, info in make(memory=memory):
            np.testing.assert_array_equal(y["marks"], marks[info.start.numpy()[:, None] + np.arange(4)])
            np.testing.assert_array_equal(y["then"], times.asi8[info.start.numpy() + 5])


@pytest.fixture
def levels():
    """Two series far apart, whose values float16 cannot hold before they are scaled."""
    noise = np.random.default_rng(0).normal(size=(2, 200, 2))
    x = [1e7 + noise[0], 50 * noise[1] - 3e5]
    return x, sw.from_arrays(x, targets=[some[:, 0] * 2 for some in x], columns=["a", "b"])


def test_scaling_by_series_keeps_its_digits_and_can_be_undone(levels, tmp_path):
    x, corpus = levels
    corpus.stats(by="series", columns=["b", "a", "target0"]).save(tmp_path / "stats.json")
    assert json.loads((tmp_path / "stats.json").read_text())["shardwin_stats"] == 3
    stats = sw.Stats.load(tmp_path / "stats.json")
    window = sw.Window(5, target=sw.Values(ahead=1, steps=2, normalize=stats))
    inputs, y, info = next(
        iter(sw.WindowDataset(corpus, window, 64, normalize=stats, dtype="float16", info=True))
    )
    rows = np.array([x[s][start : start + 7] for s, start in zip(info.series, info.start, strict=True)])
    mean, std = (np.array([figure(some, 0) for some in x])[info.series, None] for figure in (np.mean, np.std))
    assert (inputs.dtype, y.dtype) == (torch.float16, torch.float32)
    np.testing.assert_allclose(inputs, (rows[:, :5] - mean) / std, atol=2e-3)
    np.testing.assert_allclose(stats.apply(rows, ["a", "b"], info.series), (rows - mean) / std, atol=1e-6)
    np.testing.assert_allclose(
        stats.invert(y.double(), "target0", info.series), 2 * rows[:, 5:, :1], atol=1e-3, rtol=0
    )
    assert stats.apply(x[1], ["a", "b"], "1").std(0) == pytest.approx(1)


def test_a_series_that_overflows_once_scaled_is_refused(levels):
    x, corpus = levels
    stats = corpus.stats(by="series")
    later = sw.from_arrays([x[0], x[1] + [0, 1e7]], columns=["a", "b"])
    with pytest.raises(sw.ShardwinError, match=r"Column 'b' reaches .* once scaled"):
        sw.WindowDataset(later, 4, 4, normalize=stats, dtype="float16")


def test_padding_has_a_mask_of_its_own_where_the_corpus_has_none():
    corpus = sw.from_arrays([1 + positions(0, 2, 1), 1 + positions(0, 1, 1)])
    x, info = next(iter(sw.WindowDataset(corpus, sw.Window(3, min_length=1), 9, shuffle=False, info=True)))
    assert x[..., 0].tolist() == [[0, 0, 1], [0, 1, 2], [0, 0, 1]] and torch.equal(info.mask, x[..., 0] > 0)
    assert (info.series.tolist(), info.start.tolist()) == ([0, 0, 1], [-2, -1, -2])


def test_a_random_offset_reaches_every_start_with_as_many_windows_in_each_epoch():
    corpus = sw.from_arrays([positions(0, rows, 1) for rows in (23, 6)])
    data = sw.WindowDataset(corpus, sw.Window(4, stride=5, offset="random"), 9, info=True)
    epochs = [
        list(zip(*(each.tolist() for each in info[:2]), strict=True)) for _ in range(40) for _, info in data
    ]
    assert {len(keys) for keys in epochs} == {5}
    assert set().union(*epochs) == {(0, start) for start in range(20)} | {(1, start) for start in range(3)}


def test_two_outputs_of_one_label_share_no_memory():
    corpus = sw.from_arrays(np.zeros(20), np.ones(20, int))
    _, y = next(iter(sw.WindowDataset(corpus, sw.Window(2, target={"a": sw.Label(), "b": sw.Label()}), None)))
    y["a"] += 1
    assert (y["a"].item(), y["b"].item()) == (2, 1)


CORPUS = sw.from_arrays(
    [positions(0, 50, 2)] * 2,
    [np.arange(50) % 2] * 2,
    time=[np.arange(50)] * 2,
    columns=["a", "b"],
    metadata={"site": ["x", "y"], "age": [3, None]},
)
BY_SERIES = CORPUS.select(series=0).stats(by="series")


def make(target=None, normalize=None, info=True, **window):
    return sw.WindowDataset(CORPUS, sw.Window(8, target=target, **window), 4, normalize=normalize, info=info)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make({}), "a dict from names"),
        (lambda: make({"a": None}), "a dict from names"),
        (lambda: make({"ok": sw.Label(), "leak": sw.Values("a", ahead=0)}), "allow_overlap"),
        (lambda: sw.Values("a", ahead=1.5), "ahead must be a whole number"),
        (lambda: sw.Values("a", ahead=1, nan="drop"), "must be one of 'mask'"),
        (lambda: make(sw.Values("a", ahead=-8, allow_overlap=True)), "begins 1 rows before the window"),
        (lambda: make(sw.Values("a", ahead=1, normalize=True)), "normalize takes statistics"),
        (lambda: make(sw.Values("a", ahead=1, normalize=CORPUS.stats(columns="b"))), "no figures for 'a'"),
        (lambda: make(normalize=BY_SERIES), "none of the series '1'"),
        (lambda: sw.Times(calendar=["week"]), "field of calendar must be one of"),
        (lambda: make(sw.Times(calendar="hour")), "plain numbers, which have no calendar"),
        (lambda: make(sw.Static("site")), "'site' is 'x' in the series '0'"),
        (lambda: make(sw.Static("age")), "needs 'age' of each series, and '1' lacks it"),
        (lambda: make(min_length=9), "cannot be above the length"),
        (lambda: make(min_length=2, info=False), "needs info=True"),
        (lambda: make(sw.Label("center"), min_length=2), "Raise min_length to 4"),
        (lambda: CORPUS.stats(by="site"), "must be one of 'series'"),
        (lambda: CORPUS.stats().apply(np.zeros((4, 1))), "must be the 2 columns"),
        (lambda: BY_SERIES.invert(np.zeros((4, 2))), "Pass series=info.series"),
        (lambda: BY_SERIES.invert(np.zeros((4, 2)), series=[0]), "one series for each item"),
        (lambda: make(min_length=2).load_state_dict(make().state_dict()), "window min_length was"),
        (
            lambda: make({"a": sw.Times()}).load_state_dict(make({"a": sw.Times(ahead=-1)}).state_dict()),
            "target was",
        ),
    ],
)
def test_the_reason_is_given(call, message):
    with pytest.raises(sw.ShardwinError, match=message):
        call()


def test_static_changes_no_whole_number():
    def served(value):
        corpus = sw.from_arrays([np.zeros((2, 1))], metadata={"day": [value]})
        return next(iter(sw.WindowDataset(corpus, sw.Window(2, target=sw.Static("day")), 1)))[1].item()

    assert served(20240516) == 20240516
    with pytest.raises(sw.ShardwinError, match="'day' is 20240517"):
        served(20240517)


def test_a_mask_is_not_inverted_as_values():
    corpus = sw.from_arrays(np.arange(9.0), columns=["u"])
    stats = corpus.stats()
    window = sw.Window(2, target=sw.Values("u", ahead=1, nan="mask", normalize=stats))
    _, y = next(iter(sw.WindowDataset(corpus, window, 2, shuffle=False)))
    np.testing.assert_allclose(stats.invert(y.values), [[2], [3]], atol=1e-6)
    with pytest.raises(sw.ShardwinError, match="values with their mask"):
        stats.invert(y)


def test_the_advised_min_length_serves_all_outputs():
    corpus = sw.from_arrays(np.zeros(200), np.arange(200) % 2)
    targets = {"later": sw.Label("first", ahead=20), "first": sw.Label("first")}
    with pytest.raises(sw.ShardwinError, match="Raise min_length to 80"):
        sw.WindowDataset(corpus, sw.Window(80, target=targets, min_length=5), 2)
