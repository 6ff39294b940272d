"""Lost windows, scans, splits, label sets, times, single windows and look-ups."""

import datetime
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import shardwin as sw
from shardwin.ingest import ingest, relabel
from shardwin.io.tasks import Runner
from tests.oracle import keys_of, stretches, target_rows
from tests.paths import one_pass
from tests.stores import bursts, positions, write_store


def naive_counts(view, labels, times, window):
    """Try every start on the stride's grid, before the stretch too, whose labelling row is in the stretch."""
    counts = {name: Counter() for name in ("available", "lost_to_edges", "lost_to_gaps")}
    for seen in view.series:
        end = seen.start + seen.rows
        for first, stop in stretches(times[seen.index], seen.start, end, window.max_gap):
            for start in range(first - 100 * window.stride, stop, window.stride):
                rows = [start + step * window.dilation for step in range(window.length)]
                later = target_rows(rows, window.target)
                row, last = later[-1] if isinstance(window.target, sw.Label) else rows[-1], max(rows + later)
                if first <= row < stop:
                    edge, gap = start < seen.start or last >= end, start < first or last >= stop
                    name = "lost_to_edges" if edge else "lost_to_gaps" if gap else "available"
                    own = labels[seen.index]
                    if name == "available" and getattr(window.target, "at", None) == "each":
                        row = max((each for each in later if own[each] >= 0), default=row)
                    counts[name][own[row] if isinstance(window.target, sw.Label) else 0] += 1
    return counts


@settings(max_examples=40)
@given(
    st.integers(0, 2**32),
    st.builds(
        sw.Window,
        st.integers(1, 12),
        stride=st.sampled_from([1, 1, 2, 7]),
        dilation=st.integers(1, 2),
        max_gap=st.sampled_from([None, 5, 5]),
        target=st.builds(sw.Label, st.sampled_from(["last", "first", "center", "each"]), st.integers(0, 5))
        | st.sampled_from([None, sw.Values("c0", ahead=2, steps=3)]),
    ),
)
def test_lost_windows_equal_a_naive_count(tmp_path_factory, seed, window):
    rng = np.random.default_rng(seed)
    lengths = [400, 3, *rng.integers(1, 200, 3)]
    labels = [rng.integers(-1, 3, n // 6 + 1).repeat(6)[:n].astype(np.int32) for n in lengths]
    times = [np.cumsum(rng.choice([1, 5, 6], n, p=[0.9, 0.08, 0.02])) for n in lengths]
    x = [positions(i, n) for i, n in enumerate(lengths)]
    corpus = sw.open(write_store(tmp_path_factory.mktemp("store"), x, labels, times, per_part=2))
    view = corpus.split(0.2, 0.8, by="within")[1] if seed % 2 else corpus
    counts, expected = sw.WindowDataset(view, window, 8).counts(), naive_counts(view, labels, times, window)
    assert counts.unlabeled == expected["available"][-1]
    for name, naive in expected.items():
        assert getattr(counts, name) == [naive[label] for label in range(len(counts.classes))], name


@pytest.mark.parametrize(
    "window", [sw.Window(20, target=sw.Label("majority")), sw.Window(20, stride=3, max_gap=5)]
)
def test_a_scan_is_dask_tasks_that_run_once_and_read_no_features(tmp_path, monkeypatch, window):
    rng, tasks, run = np.random.default_rng(0), Counter(), Runner.run
    times = np.cumsum(rng.choice([1, 9], 6000, p=[0.998, 0.002]))
    corpus = sw.open(
        write_store(tmp_path, [positions(0, 6000, 8)], [bursts(rng, 6000)], [times], chunk_rows=64)
    )

    def counting(self, name, *arguments, **options):
        tasks[name] += 1
        return run(self, name, *arguments, **options)

    monkeypatch.setattr(Runner, "run", counting)
    (features,) = tmp_path.rglob("features")
    hidden = features.rename(features.with_name("hidden"))
    data = sw.WindowDataset(corpus, window, 16, balance="equal", memory="150kB")
    hidden.rename(features)
    assert set(tasks) == {"shardwin-scan"}
    scans = tasks["shardwin-scan"]
    for _ in range(2):
        assert len(list(data)) == len(data)
        data.close()
    assert tasks["shardwin-scan"] == scans < tasks.total()


def test_the_last_rows_label_is_counted_from_the_index_alone(tmp_path, monkeypatch):
    labels = np.zeros(20_000, np.int32)
    labels[5_000:15_000:50] = 1
    corpus = sw.open(write_store(tmp_path, [positions(0, 20_000)], [labels]))
    monkeypatch.delattr(Runner, "run")
    assert "400 of 19,981 windows" in repr(sw.WindowDataset(corpus, 20, 16, balance="equal"))


@pytest.mark.parametrize(
    ("by", "gap"), [("time", 0), ("time", 9), ("within", 0), ("within", 9), ("series", 0)]
)
def test_splits_share_no_row_in_x_or_y(tmp_path, by, gap):
    x = [positions(i, 200 + 30 * i, 1) for i in range(8)]
    corpus = sw.open(write_store(tmp_path, x, time=[np.arange(len(s)) + 11 * i for i, s in enumerate(x)]))
    window = sw.Window(6, dilation=2, target=sw.Values("c0", ahead=3, steps=4))
    owner = {}
    for number, view in enumerate(corpus.split(0.5, 0.25, 0.25, by=by, gap=gap)):
        batch = one_pass(sw.WindowDataset(view, window, 512))
        for row in torch.cat([tensor.flatten() for tensor in batch]).int().unique().tolist():
            assert owner.setdefault(row, number) == number
    for row, number in owner.items():
        assert all(owner.get(row + step, number) == number for step in range(1, gap + 1))
    assert len(owner) > 0.85 * corpus.rows and set(owner.values()) == {0, 1, 2}


def test_a_gap_in_large_integer_times_keeps_every_digit():
    corpus = sw.from_arrays(np.zeros(100), time=1_700_000_000_000_000_000 + np.arange(100))
    for by in ("time", "within"):
        assert corpus.split(0.5, 0.5, by=by, gap=9.5)[1].series[0].start == 60


STATES = np.array(["ok", "warn", "ok", "fail", "", "ok"]).repeat([40, 10, 20, 5, 7, 18])


@pytest.fixture
def plant(tmp_path):
    """Text labels, and a reading a second with a pause of 90 s before row 60."""
    times = np.datetime64("2024-05-17T08:00:00") + np.arange(100) + 89 * (np.arange(100) >= 60)
    lines = [f"{times[row]},{row},{STATES[row]}" for row in range(100)]
    (tmp_path / "a.csv").write_text("\n".join(["when,value,state", *lines]))
    order = ["ok", "warn", "fail"]
    ingest(tmp_path / "a.csv", tmp_path / "a.zarr", label="state", classes=order, time="when", quiet=True)
    return sw.open(tmp_path / "a.zarr"), times


def test_balance_takes_labels_as_they_were_written(plant):
    corpus, _ = plant
    data = sw.WindowDataset(corpus, 4, 8, balance=sw.Balance({"fail": 1, "ok": 3, "warn": 0}), info=True)
    _, y, info = one_pass(data)
    assert [corpus.classes[label] for label in y] == STATES[info.start + 3].tolist()
    assert Counter(STATES[info.start + 3].tolist()) == {"ok": 15, "fail": 5}
    assert (data.counts().classes, data.counts().unlabeled) == (["ok", "warn", "fail"], 7)
    with pytest.raises(sw.ShardwinError, match="names 0, but the classes are 'ok', 'warn', 'fail'"):
        sw.WindowDataset(corpus, 4, 8, balance=sw.Balance(keep={0: 0.5}))


def test_max_follows_the_given_order_of_classes_and_not_the_alphabet(plant):
    window = sw.Window(25, stride=25, target=sw.Label("max"))
    for corpus in (plant[0], sw.from_arrays(np.zeros(100), STATES, classes=["ok", "warn", "fail"])):
        assert one_pass(sw.WindowDataset(corpus, window, 8, shuffle=False))[1].tolist() == [0, 1, 2, 0]
    with pytest.raises(sw.ShardwinError, match="classes="):
        sw.WindowDataset(sw.from_arrays(np.zeros(100), STATES), window, 8)


def test_a_label_set_is_chosen_by_name(plant, tmp_path):
    relabel(tmp_path / "a.zarr", "shift", function=lambda series: np.arange(100) // 80, quiet=True)
    corpus = sw.open(tmp_path / "a.zarr")
    data = sw.WindowDataset(
        corpus, sw.Window(4, target=sw.Label(name="shift")), 8, balance="equal", info=True
    )
    _, y, info = one_pass(data)
    assert y.bincount().tolist() == [20, 20] and torch.equal(y, (info.start + 3) // 80)
    assert sw.WindowDataset(corpus, 4, 8).counts().available == [75, 10, 5]
    with pytest.raises(sw.ShardwinError, match="no label set 'night'; there are 'default', 'shift'"):
        sw.WindowDataset(corpus, sw.Window(4, target=sw.Label(name="night")), 8)


@pytest.mark.parametrize(
    ("max_gap", "breaks"),
    [
        ("1s", True),
        ("1.5min", False),
        (datetime.timedelta(seconds=89), True),
        (np.timedelta64(2, "m"), False),
    ],
)
def test_max_gap_is_a_duration_where_times_are_dates(plant, max_gap, breaks):
    stored, times = plant
    starts = [start for start in range(97) if not (breaks and 56 < start < 60)]
    for corpus in (stored, sw.from_arrays(np.arange(100), time=times)):
        window = sw.Window(4, target=None, max_gap=max_gap)
        x, info = one_pass(sw.WindowDataset(corpus, window, 8, shuffle=False, info=True))
        assert x[:, 0, 0].tolist() == info.start.tolist() == starts
        np.testing.assert_array_equal(info.time.numpy().view("M8[ns]"), times[np.add(starts, 3)])


def test_select_takes_dates_and_refuses_what_numpy_would_misread(plant):
    corpus, _ = plant
    view = corpus.select(start="2024-05-17 08:00:10", stop=datetime.datetime(2024, 5, 17, 8, 1, 30))
    assert keys_of(sw.WindowDataset(view, 4, 8, shuffle=False, info=True)) == [(0, n) for n in range(10, 57)]
    for stop in ("20240516", "17/05/2024", "now", "", 20240516, b"2024"):
        with pytest.raises(sw.ShardwinError, match="stop must be one"):
            corpus.select(stop=stop)


@pytest.fixture(scope="module")
def rich(tmp_path_factory):
    rng, lengths = np.random.default_rng(0), (300, 200)
    x = [positions(i, n) for i, n in enumerate(lengths)]
    labels = [rng.integers(0, 3, n // 10).repeat(10).astype(np.int32) for n in lengths]
    x[1][150, 1], labels[1][170:180] = np.nan, -1
    times = [np.arange(n) + 50 * (np.arange(n) >= 120) for n in lengths]
    masks = [rng.random(n) < 0.8 for n in lengths]
    return sw.open(write_store(tmp_path_factory.mktemp("store"), x, labels, times, mask=masks))


def fields(item):
    *tensors, info = item
    return [*tensors, *info]


@pytest.mark.parametrize("target", [sw.Label(), sw.Label("each"), sw.Values("c0", ahead=1), None])
def test_single_windows_are_batched_by_a_dataloader(rich, target):
    window = sw.Window(5, target=target, nan="drop")
    single, batched = (sw.WindowDataset(rich, window, n, shuffle=False, info=True) for n in (None, 32))
    loader = DataLoader(single, batch_size=32)
    assert len(single) == sum(single.counts().kept) and len(loader) == len(batched)
    for got, expected in zip(loader, batched, strict=True):
        assert type(got[-1]) is type(expected[-1])
        torch.testing.assert_close(fields(got), fields(expected), rtol=0, atol=0)
    shuffled = keys_of(DataLoader(sw.WindowDataset(rich, window, None, info=True), batch_size=32))
    assert shuffled != sorted(shuffled) == keys_of(batched)


@pytest.mark.parametrize(
    "window",
    [
        sw.Window(5, nan="drop", max_gap=3),
        sw.Window(20, dilation=2, stride=3, layout="channels", target=sw.Label("each", 2), nan="mask"),
        sw.Window(3, layout="flat", target=sw.Values(["c2", "c0"], ahead=20, steps=2), nan="drop"),
    ],
)
def test_lookup_gives_what_a_batch_had(rich, window):
    view = rich.split(0.3, 0.7, by="within")[1]
    data = sw.WindowDataset(view, window, 40, normalize=view.stats(), dtype=torch.float16, info=True)
    batch = next(iter(data))
    for place, (series, start) in enumerate(zip(batch[-1].series, batch[-1].start, strict=True)):
        name = [series, rich.series[series].name, rich.series[series]][place % 3]
        expected = [tensor[place] for tensor in fields(batch)]
        torch.testing.assert_close(fields(data.lookup(name, start)), expected, rtol=0, atol=0)


def test_lookup_finds_windows_that_are_not_kept(rich):
    window = sw.Window(5, nan="drop")
    _, y, info = one_pass(sw.WindowDataset(rich, window, 512, info=True))
    data = sw.WindowDataset(rich, window, 8, balance=sw.Balance(keep={0: 0}), info=True)
    x, label, found = data.lookup(info.series[y == 0][0], info.start[y == 0][0])
    assert (x[0, 0], label, found.weight) == (found.series * 100_000 + found.start, 0, np.inf)


@pytest.mark.parametrize(
    ("series", "start", "message"),
    [
        ("s9", 0, "no series 's9'"),
        (0, -1, "start must be"),
        (0, 10, "leave the series or the view"),
        (0, 296, "leave the series or the view"),
        (0, 390, "leave the series or the view"),
        (0, 118, "cross a gap"),
        (0, 91, "between strides"),
        (1, 148, "holds a NaN"),
        (1, 168, "has no label"),
    ],
)
def test_lookup_says_why_there_is_no_window(rich, series, start, message):
    view = rich.split(0.3, 0.7, by="within")[1]
    with pytest.raises(sw.ShardwinError, match=message):
        sw.WindowDataset(view, sw.Window(5, stride=2, nan="drop", max_gap=3), 8).lookup(series, start)


@pytest.mark.parametrize("nan", ["error", "mask"])
@pytest.mark.parametrize("columns", [[2, 0, 1], [1]])
@pytest.mark.parametrize("stored", [False, True])
def test_a_mask_of_the_features_follows_their_selection(tmp_path, stored, columns, nan):
    x = np.random.default_rng(0).standard_normal((50, 3))
    corpus = sw.from_arrays(x, mask=x > 0)
    if stored:
        np.savez(tmp_path / "a.npz", x=x, m=x > 0)
        ingest(tmp_path / "a.npz", tmp_path / "store", mask="m", quiet=True)
        corpus = sw.open(tmp_path / "store")
    got, info = one_pass(
        sw.WindowDataset(corpus.select(columns=columns), sw.Window(4, nan=nan), 8, info=True)
    )
    assert torch.equal(info.mask, got > 0)


def test_a_mask_that_may_be_of_the_targets_stays_whole():
    x, targets = np.random.default_rng(0).standard_normal((2, 50, 3))
    corpus = sw.from_arrays(x, targets=targets, mask=targets > 0).select(columns=[1])
    window = sw.Window(4, target=sw.Values(ahead=0, steps="each"))
    _, y, info = one_pass(sw.WindowDataset(corpus, window, 8, info=True))
    assert torch.equal(info.mask, y > 0)


@pytest.mark.parametrize("cut_by", ["series", "gaps"])
def test_strides_that_begin_anew_and_add_up_to_even_ones(tmp_path, cut_by):
    """The starts are 0, 3; 5, 8; 12, 15. The first and the last lie where even steps of 3 would put them."""
    lengths = [5, 7, 5]
    x, labels = np.arange(17.0)[:, None], np.arange(17)
    x[5] = np.nan
    times = np.arange(17) + 100 * np.repeat(np.arange(3), lengths)
    cuts = np.cumsum(lengths)[:-1] if cut_by == "series" else []
    for i, rows in enumerate(np.split(np.arange(17), cuts)):
        np.savez(tmp_path / f"{i}.npz", x=x[rows], y=labels[rows], t=times[rows])
    ingest(tmp_path / "*.npz", tmp_path / "store", label="y", time="t", quiet=True)
    window = sw.Window(2, stride=3, target=sw.Label("first"), max_gap=10, nan="drop")
    got, y = one_pass(sw.WindowDataset(sw.open(tmp_path / "store"), window, 8, shuffle=False))
    assert got[:, 0, 0].tolist() == y.tolist() == [0, 3, 8, 12, 15]


@pytest.mark.parametrize("ahead", [1, 3])
def test_a_forecast_that_lacks_its_context_is_lost_to_an_edge(ahead):
    window = sw.Window(96, target=sw.Values("c0", ahead=ahead, steps=24))

    def counts(*lengths):
        corpus = sw.from_arrays([np.ones((rows, 1), np.float32) for rows in lengths], columns=["c0"])
        _, test = corpus.split(rows=(None, 24), context=True)
        found = sw.WindowDataset(test, window, 4).counts()
        return found.available[0], found.lost_to_edges[0]

    served, lost = counts(300, 300)
    assert served == 2
    assert counts(300, 100) == (1, lost + 1)


def test_a_target_before_the_window_gets_one_error_whose_advice_works():
    corpus = sw.from_arrays(np.ones((500, 1), np.float32), columns=["c0"])
    with pytest.raises(sw.ShardwinError, match=r"137 rows before the window does\. Raise ahead"):
        sw.WindowDataset(corpus, sw.Window(64, target=sw.Values("c0", ahead=-200)), 4)
    with pytest.raises(sw.ShardwinError, match="Pass allow_overlap=True"):
        sw.WindowDataset(corpus, sw.Window(64, target=sw.Values("c0", ahead=-63)), 4)
    overlapping = sw.Values("c0", ahead=-63, allow_overlap=True)
    assert len(sw.WindowDataset(corpus, sw.Window(64, target=overlapping), 1)) == 437
