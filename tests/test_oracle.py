"""Everything at once, against naive slicing."""

import re
from collections import Counter
from dataclasses import replace
from itertools import chain, islice, zip_longest

import numpy as np
import pytest
from torch.utils.data import DataLoader

import shardwin as sw
from shardwin.engine.transfer import map_tensors
from shardwin.util.units import parse_bytes
from tests.cases import same
from tests.engine.stream_model import Model
from tests.engine.test_cuda_model import consume
from tests.oracle import (
    Series,
    all_windows,
    assert_batches,
    assert_streams,
    cross_sections,
    keys_of,
    target_rows,
)
from tests.stores import positions, write_store

pytestmark = [pytest.mark.usefixtures("whole_visits"), pytest.mark.filterwarnings("ignore:The times overlap")]

ORDERS = [False, "once", True, sw.Shuffle(3)]


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def draw_series(rng, number, classes, spoil):
    rows = int(rng.integers(1, pick(rng, 10, 120, 400, 400)))
    x, targets, run = positions(number, rows), -positions(number, rows, 2), pick(rng, 1, 7, 90)
    for values in (x, targets) if spoil else ():
        values[1:][rng.random(values[1:].shape) < 0.003] = pick(rng, np.nan, np.inf)
    labels = rng.choice(classes, rows // run + 1).repeat(run)[:rows].astype(np.int32)
    time = np.cumsum(np.where(rng.random(rows) < 0.01, 50, 1)) + rng.integers(200)
    metadata = {"site": pick(rng, "north", "south", "west"), "age": 20.5 + number}
    return Series(x, labels, time, targets, rng.random(rows) < 0.9, metadata)


def corpus_of(rng, data, folder):
    """Of arrays, without a `folder`."""
    x, labels, time, targets, mask, metadata = ([getattr(s, name) for s in data] for name in vars(data[0]))
    if folder is None:
        labels = [np.where(some < 0, np.nan, some) for some in labels]
        return sw.from_arrays(x, labels, targets, mask, time, ["c0", "c1", "c2"], metadata=metadata)
    layout = {"chunk_rows": pick(rng, 3, 8, 16, 50), "chunks_per_shard": pick(rng, 3, 64, 64)}
    layout |= {"codec": pick(rng, "none", "lz4", "zstd"), "per_part": pick(rng, 1, 3)}
    corpus = sw.open(write_store(folder, x, labels, time, targets, mask, **layout))
    corpus._view.snapshot.metadata = metadata
    return corpus


def draw_corpus(rng, folder):
    """The series, their corpus, and the names of its stored targets."""
    classes = pick(
        rng, [0], [0, 0, 0, 0, 1, 2], [0, 0, 3, -1], [0, 1, -1, -1], list(range(9)), list(range(-1, 40))
    )
    spoil = rng.random() < 0.4
    data = [draw_series(rng, i, classes, spoil) for i in range(rng.integers(2, 8))]
    stored = rng.random() < 0.8
    targets = ["t0", "t1"] if stored else ["target0", "target1"]
    if rng.random() < 0.75:
        return data, corpus_of(rng, data, folder if stored else None), targets
    halves = {"a": data[: len(data) // 2], "b": data[len(data) // 2 :]}
    corpora = {name: corpus_of(rng, own, folder / name if stored else None) for name, own in halves.items()}
    return data, sw.concat(corpora), targets


def draw_view(rng, corpus):
    """A view, and the one that it reaches back into."""
    by = pick(rng, None, "time", "within", "series", "union", "fold")
    if not by or corpus.rows < 200 or len(corpus.series) < 4:
        return corpus, None
    if by == "series":
        return pick(rng, *corpus.split(0.6, 0.4, by=by)), None
    if by == "fold":
        return list(corpus.kfold(3, pick(rng, "time", "within"), gap=2))[1][0], None
    context = rng.random() < 0.6
    first, second, third = corpus.split(
        0.4, 0.2, 0.4, by="within" if by == "union" else by, gap=pick(rng, 0, 3), context=context
    )
    return first | third if by == "union" else pick(rng, first, second, third), corpus if context else None


def draw_stats(rng, corpus, columns=None):
    return corpus.stats(pick(rng, None, "series"), columns=columns) if rng.random() < 0.25 else None


def draw_label(rng):
    at = pick(rng, "last", "last", "first", "center", "max", "majority", "each", "each")
    return sw.Label(at, pick(rng, 0, 0, 1, 20), missing=pick(rng, "drop", "drop", "keep"))


def draw_target(rng, corpus, stored, length):
    steps = pick(rng, None, 1, 4, "each")
    rows = {"steps": steps, "ahead": pick(rng, 0, 0, 1, 20, 0 if steps == "each" else -(length // 2))}
    kind = pick(rng, "label", "label", "label", "values", "values", "times", "static")
    if kind == "values":
        columns = pick(rng, None, ["c1"], ["c2", "c0"], ["c1", stored[1], "c0"])
        normalize = draw_stats(rng, corpus, columns or stored)
        return sw.Values(
            columns, **rows, allow_overlap=True, normalize=normalize, nan=pick(rng, None, None, "mask")
        )
    return {"label": draw_label(rng), "times": sw.Times(**rows), "static": sw.Static("age")}[kind]


def draw_window(rng, corpus, stored, by):
    length, dilation = pick(rng, 1, 2, 5, 17, 60), pick(rng, 1, 1, 3)
    targets = {key: draw_target(rng, corpus, stored, length) for key in "abc"}
    target = pick(rng, targets["a"], targets["a"], targets, targets, None)
    # No output may lie wholly in the padding.
    rows = list(range(0, length * dilation, dilation))
    lasts = [row for each in (*targets.values(), *by) for row in target_rows(rows, each)[-1:]]
    least = max(length - min(lasts, default=rows[-1]) // dilation, 1)
    return sw.Window(
        length,
        stride=pick(rng, 1, 1, 1, 3, 25),
        dilation=dilation,
        target=target,
        layout=pick(rng, "time", "channels", "flat", "image"),
        max_gap=pick(rng, None, None, 10),
        nan=pick(rng, "error", "drop", "drop", "mask", "keep"),
        offset=pick(rng, None, None, "series"),
        min_length=pick(rng, None, None, least, (least + length) // 2),
        cover=rng.random() < 0.4,
    )


def draw_strata(rng, stored):
    sign, column = pick(rng, (1, "c1"), (-1, stored[0]))
    bins = sw.Bins(column, sorted(sign * np.array([100, 100_050, 200_000.125])), pick(rng, 0, 2))
    keys = [draw_label(rng), "series", "site", bins]
    return tuple(keys[i] for i in rng.permutation(4)[: pick(rng, 0, 0, 1, 2, 3)])


def draw_balance(rng, available, shuffle, by):
    """A Balance and the counts that it stands for."""
    first, fraction = next(iter(available)), pick(rng, 1.0, 1.0, 0.3)
    share = pick(rng, 0.6, 0.3, 2.5 if shuffle else 1) if available[first] > 3 else 1
    ratio = {label: 1 + (label == first) for label in available}
    scale = min(available[label] / part for label, part in ratio.items())
    options = [
        ({}, available),
        ({"ratio": "equal", "read_fraction": fraction}, dict.fromkeys(available, min(available.values()))),
        (
            {"keep": {first: share}, "read_fraction": fraction},
            {**available, first: round(share * available[first])},
        ),
    ]
    if scale >= 1:
        options.append(({"ratio": ratio}, {label: int(scale * part) for label, part in ratio.items()}))
    if shuffle:
        each = -(-200 // len(ratio))
        fixed = {"ratio": ratio, "windows": each * sum(ratio.values())}
        options.append((fixed, {label: each * part for label, part in ratio.items()}))
    keywords, kept = pick(rng, *options)
    return sw.Balance(**keywords, by=by or None), kept


def enough_memory(make, memory, workers=1):
    """`memory`, or else the minimum that the error names."""
    try:
        make(memory=memory)._pipeline.planner.layout(workers)
    except sw.ShardwinError as error:
        return enough_memory(
            make, parse_bytes("memory", re.search(r"minimum is (\S+B)", str(error))[1]), workers
        )
    return memory


def assert_named_windows(rng, dataset, expected, exact):
    """`windows`, `lookup` of arrays and `indexed`."""
    keys = sorted(expected)
    listed = dataset.windows()
    assert list(zip(listed.series.tolist(), listed.start.tolist(), strict=True)) == keys
    assert listed.time.tolist() == [expected[key]["time"] for key in keys]
    assert listed.label.tolist() == [expected[key]["label"] for key in keys]
    one = dataset.windows(keys[-1][0])
    assert one.start.tolist() == [start for series, start in keys if series == keys[-1][0]]
    rows = rng.integers(len(keys), size=9)
    batches = [dataset.lookup(listed.series[rows], listed.start[rows])]
    batches += DataLoader(dataset.indexed(), batch_size=5, sampler=rows.tolist())
    assert keys_of(batches) == 2 * [keys[row] for row in rows] and len(dataset.indexed()) == len(keys)
    assert_batches(batches, expected, exact)
    for series, start in [(keys[row][0], keys[row][1] + int(rng.integers(-30, 30))) for row in rows[:3]]:
        if (series, start) not in expected:
            with pytest.raises(sw.ShardwinError, match=f"No window starts at row {start} of"):
                dataset.lookup([keys[0][0], series], [keys[0][1], start])


def draw_sampler(rng, keys, expected, size):
    """A sampler, and its batches for one rank as lists of keys, unless they are streams."""
    rows = rng.integers(len(keys), size=rng.integers(6, 90)).tolist()
    named = [keys[row] for row in rows]
    cut = [named[first : first + size] for first in range(0, len(named), size)]
    whole = [named[first : first + 1 + first % 23] for first in range(0, len(named), 2)]
    return pick(
        rng,
        (rows, cut),
        (named, cut),
        ([tuple(np.array(batch).T) for batch in whole], whole),
        (sw.CrossSections(), cross_sections(expected)),
        (sw.CrossSections(), cross_sections(expected)),
        (sw.Streams(pick(rng, 1, 4, None)), None),
        (sw.Streams(pick(rng, 2, 9)), None),
    )


@pytest.mark.parametrize("seed", range(60))
def test_a_sampler_equals_naive_slicing(tmp_path, monkeypatch, seed):
    monkeypatch.undo()  # Of `whole_visits`, which knows no sampler.
    if seed % 4 == 0:
        monkeypatch.setattr("shardwin.native.kernels.engine", None)
    rng = np.random.default_rng([1, seed])
    data, corpus, stored = draw_corpus(rng, tmp_path)
    view, context = draw_view(rng, corpus)
    window, normalize = draw_window(rng, corpus, stored, ()), draw_stats(rng, corpus)
    window = replace(window, nan="drop") if window.nan == "error" else window
    expected, _ = all_windows(data, view, window, (), context, normalize)
    if len(cross_sections(expected)) < 9:
        return
    size, ranks, shuffle = pick(rng, 3, 8, 16), pick(rng, 1, 1, 3), rng.random() < 0.7
    sampler, planned = draw_sampler(rng, sorted(expected), expected, size)

    def make(**options):
        fixed = {"sampler": sampler, "shuffle": shuffle, "seed": seed, "normalize": normalize, "info": True}
        return sw.WindowDataset(view, window, size, **fixed, **options)

    if isinstance(sampler, list) and np.ndim(sampler[0]) == 2:
        size = 23  # The least memory must hold the largest batch.
    memory = pick(rng, enough_memory(make, 1), "50MB")
    served = []
    for rank in range(ranks):
        dataset = make(memory=memory, rank=rank, world_size=ranks)
        own = list(islice(dataset, min(2, len(dataset) - 1)))
        state = dataset.state_dict()
        dataset = make(memory=memory, rank=rank, world_size=ranks)
        dataset.load_state_dict(state)
        own += dataset
        assert len(own) == len(dataset) and dataset.epoch == 1
        served.append(own)
    batches = [batch for step in zip_longest(*served) for batch in step if batch]
    targets = window.target.values() if isinstance(window.target, dict) else [window.target]
    assert_batches(
        batches, expected, not normalize and not any(getattr(e, "normalize", None) for e in targets)
    )
    assert len(set(map(len, served))) == 1 or not shuffle
    got = [keys_of([batch]) for batch in batches]
    if planned is None:
        assert sorted(keys_of(batches)) == sorted(expected)
        for own in served:
            assert_streams(own, window.stride, sampler.windows)
    elif isinstance(sampler, sw.CrossSections) and shuffle:
        assert len(got) == len(planned) // ranks * ranks == len({*map(tuple, got)} & {*map(tuple, planned)})
    elif isinstance(sampler, sw.CrossSections) or np.ndim(sampler[0]) == 2:
        assert got == planned[: len(planned) // ranks * ranks if shuffle else None]
    else:
        assert [*chain(*got)] == [*chain(*planned)] and (ranks > 1 or got == planned)

    if seed % 3 == 1:
        for buffer in ("host", "device") if not dataset._pipeline.planner.sizes.borrowed else ("host",):
            model = Model("lazy").install(monkeypatch)
            on_gpu = make(memory=memory, rank=rank, world_size=ranks, device="cuda", buffer=buffer)
            assert same(consume(model, on_gpu), own)


@pytest.mark.parametrize("seed", range(170))
def test_an_epoch_equals_naive_slicing(tmp_path, monkeypatch, seed):
    if seed % 4 == 0:
        monkeypatch.setattr("shardwin.native.kernels.engine", None)
    rng = np.random.default_rng(seed)
    data, corpus, stored = draw_corpus(rng, tmp_path)
    view, context = draw_view(rng, corpus)
    view = view.select(columns=pick(rng, None, None, ["c2", "c0"]))
    by = draw_strata(rng, stored)
    window, normalize = draw_window(rng, corpus, stored, by), draw_stats(rng, corpus)
    shuffle = pick(rng, False, "once", "once", True, True, sw.Shuffle(pick(rng, 1, 3, 16)))
    expected, spoilt = all_windows(data, view, window, by, context, normalize)
    if not expected or (spoilt and window.nan == "error"):
        with pytest.raises(
            sw.ShardwinError, match="NaN" if spoilt else "longest series|No stretch|No window"
        ):
            sw.WindowDataset(view, window, 4, balance=sw.Balance(by=by or None), info=True)
        return
    available = Counter(fields["class"] for fields in expected.values())
    balance, kept = sw.Balance(by=by or None), available
    if list(available) != [None]:
        balance, kept = draw_balance(rng, available, shuffle, by)
    size, ranks, workers = pick(rng, 7, 16, 64), pick(rng, 1, 1, 3), 2 if rng.random() < 0.03 else 0
    if balance.ratio and sum(kept.values()) < size:
        balance = replace(balance, windows=sum(kept.values()))  # So small an epoch must be asked for.
    drop_last = rng.random() < 0.2 or sum(kept.values()) < ranks

    def make(**options):
        fixed = {"balance": balance, "shuffle": shuffle, "seed": seed, "drop_last": drop_last, "info": True}
        return sw.WindowDataset(view, window, size, normalize=normalize, **fixed, **options)

    memory = enough_memory(make, int(enough_memory(make, 1) * pick(rng, 1, 1.3, 2, 100)))
    if workers:
        memory = enough_memory(make, 3 * memory, workers)
    batches, lengths = [], set()
    for rank in range(ranks):
        dataset = make(memory=memory, rank=rank, world_size=ranks)
        own = []
        if not workers and len(dataset) > 2 and rng.random() < 0.3:
            own = list(islice(dataset, 2))
            state = dataset.state_dict()
            dataset = make(memory=memory, rank=rank, world_size=ranks)
            dataset.load_state_dict(state)
        own += DataLoader(dataset, batch_size=None, num_workers=workers)
        assert len(own) == len(dataset) and dataset.epoch == 1
        assert all(0 < len(batch[0]) <= size for batch in own)
        batches += own
        lengths.add(len(own))
    targets = window.target.values() if isinstance(window.target, dict) else [window.target]
    exact = not normalize and not any(getattr(each, "normalize", None) for each in targets)
    assert_batches(batches, expected, exact)
    keys = keys_of(batches)
    classes = [expected[key]["class"] for key in keys]
    weights = [weight for batch in batches for weight in batch[-1].weight.tolist()]
    np.testing.assert_allclose(weights, [available[c] / kept[c] for c in classes], rtol=1e-6)
    if drop_last:
        assert 0 <= sum(kept.values()) - len(keys) < ranks * size and not Counter(classes) - Counter(kept)
    else:
        assert Counter(classes) == Counter(kept)
    for key, times in Counter(keys).items():
        assert times <= -(-kept[expected[key]["class"]] // available[expected[key]["class"]])
    assert len(lengths) == 1 if shuffle else keys == sorted(keys)
    counts = dataset.counts()
    assert +Counter(dict(zip(counts.classes, counts.available, strict=True))) == available
    assert +Counter(dict(zip(counts.classes, counts.lost_to_nans, strict=True))) == spoilt
    looked_up = [dataset.lookup(*key) for key in (*keys[:1], min(expected))]
    assert_batches(map_tensors(lambda tensor: tensor[None], looked_up), expected, exact)
    assert_named_windows(rng, dataset, expected, exact)

    if seed % 7 == 1 and not workers:
        # A buffer on the device would be a copy of arrays, which `memory` must then hold.
        for buffer in ("host", "device") if not dataset._pipeline.planner.sizes.borrowed else ("host",):
            model = Model("lazy").install(monkeypatch)
            on_gpu = make(memory=memory, rank=rank, world_size=ranks, device="cuda", buffer=buffer)
            assert same(consume(model, on_gpu), own)


@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize("shuffle", ORDERS, ids=str)
def test_a_random_offset_serves_true_windows_of_another_grid_in_each_epoch(tmp_path, shuffle, resident):
    rng = np.random.default_rng(3)
    data = [draw_series(rng, i, [0, 0, 1, -1], True) for i in range(12)]
    corpus = corpus_of(rng, data, tmp_path)
    target = {"class": sw.Label(), "next": sw.Values("c1", ahead=1)}
    window = sw.Window(9, stride=4, offset="random", target=target, nan="drop", min_length=3)
    expected, _ = all_windows(data, corpus, replace(window, stride=1, offset=None))

    def make(**options):
        return sw.WindowDataset(corpus, window, 16, balance="equal", shuffle=shuffle, info=True, **options)

    memory = "50MB" if resident else enough_memory(make, 1)
    dataset = make(memory=memory)
    assert dataset._pipeline.planner.layout().resident == resident
    length, grids = len(dataset), set()
    for _ in range(3):
        counts, iterator = dataset.counts(), iter(dataset)
        batches = list(islice(iterator, 2))
        resumed = [
            make(memory=memory),
            *(make(memory="50MB", rank=rank, world_size=2) for rank in range(2)),
        ]
        for each in resumed:
            each.load_state_dict(dataset.state_dict())
        batches += iterator
        assert len(batches) == length and keys_of(resumed[0]) == keys_of(batches[2:])
        on_ranks = [*resumed[1], *resumed[2]]
        assert sorted(keys_of(on_ranks)) == sorted(keys_of(batches[2:]))
        assert_batches(batches + on_ranks, expected)
        grid = {(series, start % 4) for series, start in keys_of(batches)}
        assert len(grid) == len(dict(grid))
        grids.add(frozenset(grid))
        labels, weights = (
            np.concatenate(e) for e in zip(*((y["class"], i.weight) for _, y, i in batches), strict=True)
        )
        assert np.bincount(labels).tolist() == counts.kept and counts.kept[0] == counts.kept[1]
        np.testing.assert_allclose(np.bincount(labels, weights), counts.available, rtol=1e-5)
        key = keys_of(batches)[0]
        np.testing.assert_array_equal(dataset.lookup(*key)[0], expected[key]["x"])
    assert len(grids) == (3 if shuffle else 1)


@pytest.mark.parametrize("ahead", [1, -3])
def test_outputs_beyond_the_window_are_read_with_it(tmp_path, ahead):
    rng = np.random.default_rng(3)
    data = [draw_series(rng, i, [0, 0, 1], False) for i in range(12)]
    corpus = corpus_of(rng, data, tmp_path)
    target = {
        "next": sw.Values(["c2", "t1", "c0"], ahead=ahead, steps=20, allow_overlap=True),
        "labels": sw.Label("each"),
        "time": sw.Times(ahead=1),
    }
    window = sw.Window(8, stride=5, target=target, min_length=2)

    def make(**options):
        return sw.WindowDataset(corpus, window, 16, shuffle="global", info=True, **options)

    dataset = make(memory=enough_memory(make, 1))
    batches = list(dataset)
    expected, _ = all_windows(data, corpus, window)
    assert sorted(keys_of(batches)) == sorted(expected)
    assert_batches(batches, expected)
