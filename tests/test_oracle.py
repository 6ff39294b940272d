"""Everything at once, against naive slicing."""

import re
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import shardwin as sw
from shardwin.units import parse_bytes
from tests.oracle import Series, all_windows, keys_of
from tests.stores import positions, write_store


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def draw_series(rng, number, classes, spoil):
    rows = int(rng.integers(1, pick(rng, 10, 120, 700, 700)))
    x, targets, run = positions(number, rows), -positions(number, rows, 2), pick(rng, 1, 7, 90)
    for values in (x, targets) if spoil else ():
        values[rng.random(values.shape) < 0.003] = pick(rng, np.nan, np.inf)
    labels = rng.choice(classes, rows // run + 1).repeat(run)[:rows].astype(np.int32)
    time = np.cumsum(np.where(rng.random(rows) < 0.01, 50, 1)) + rng.integers(200)
    return Series(x, labels, time, targets, rng.random(rows) < 0.9)


def draw_corpus(rng, folder):
    classes = pick(rng, [0], [0, 0, 0, 0, 1, 2], [0, 0, 3, -1], list(range(9)), list(range(-1, 40)))
    spoil = rng.random() < 0.4
    data = [draw_series(rng, i, classes, spoil) for i in range(rng.integers(2, 9))]
    x, labels, time, targets, mask = ([getattr(s, name) for s in data] for name in vars(data[0]))
    if rng.random() < 0.2:
        labels = [np.where(some < 0, np.nan, some) for some in labels]
        return data, sw.from_arrays(x, labels, targets, mask, time, ["c0", "c1", "c2"]), "target"
    layout = {"chunk_rows": pick(rng, 3, 8, 16, 50), "chunks_per_shard": pick(rng, 1, 3, 64)}
    layout |= {"codec": pick(rng, "none", "lz4", "zstd"), "per_part": pick(rng, 1, 3)}
    return data, sw.open(write_store(folder, x, labels, time, targets, mask, **layout)), "t"


def draw_window(rng):
    ahead = pick(rng, 0, 0, 1, 20)
    label = sw.Label(pick(rng, "last", "last", "first", "center", "max", "majority", "each"), ahead)
    columns, steps = pick(rng, None, ["c1"], ["c2", "c0"], ["c1", "t1", "c0"]), pick(rng, None, 1, 4, "each")
    return sw.Window(
        pick(rng, 1, 2, 5, 17, 60),
        stride=pick(rng, 1, 1, 1, 3, 25),
        dilation=pick(rng, 1, 1, 3),
        target=pick(
            rng, label, label, label, None, sw.Values(columns, ahead=ahead, steps=steps, allow_overlap=True)
        ),
        layout=pick(rng, "time", "channels", "flat", "image"),
        max_gap=pick(rng, None, None, 10),
        nan=pick(rng, "error", "drop", "drop", "mask", "keep"),
        offset=pick(rng, None, None, "series"),
    )


def draw_balance(rng, available, shuffle):
    """A Balance and the class counts that it stands for."""
    first, fraction = min(available), pick(rng, 1.0, 1.0, 0.3)
    share = pick(rng, 0.6, 0.3, 2.5 if shuffle else 1) if available[first] > 3 else 1
    scale = min(count / (1 + (label == first)) for label, count in available.items())
    options = [
        (None, available),
        (sw.Balance("equal", read_fraction=fraction), dict.fromkeys(available, min(available.values()))),
        (
            sw.Balance(keep={first: share}, read_fraction=fraction),
            {**available, first: round(share * available[first])},
        ),
    ]
    if scale >= 1:
        ratio = {label: 1 + (label == first) for label in available}
        options.append((sw.Balance(ratio), {label: int(scale * part) for label, part in ratio.items()}))
    return pick(rng, *options)


def enough_memory(make, memory, workers=1):
    """`memory`, or else the minimum that the error names."""
    try:
        make(memory=memory)._pipeline.planner.layout(workers)
    except sw.ShardwinError as error:
        return parse_bytes("memory", re.search(r"minimum is (\S+),", str(error))[1])
    return memory


@settings(max_examples=250)
@given(st.integers(0, 2**32))
def test_an_epoch_equals_naive_slicing(tmp_path_factory, seed):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("find", "read", "gather") if seed % 4 == 0 else ():
            patch.setattr(f"shardwin.kernels.{name}", None)
        check_an_epoch(tmp_path_factory, seed)


def check_an_epoch(tmp_path_factory, seed):
    rng = np.random.default_rng(seed)
    data, view, prefix = draw_corpus(rng, tmp_path_factory.mktemp("store"))
    by = pick(rng, None, None, "time", "within", "series")
    if by and view.rows > 200 and len(view.series) > 3:
        view = pick(rng, *view.split(0.6, 0.4, by=by, gap=0 if by == "series" else pick(rng, 0, 3)))
    view = view.select(columns=pick(rng, None, None, ["c2", "c0"]))
    window, shuffle = (
        draw_window(rng),
        pick(rng, False, True, True, "global", sw.Shuffle(pick(rng, 1, 3, 16))),
    )
    expected, spoilt = all_windows(data, view, window)
    if isinstance(window.target, sw.Values) and window.target.columns:
        target = vars(window.target) | {
            "columns": [re.sub("^t", prefix, name) for name in window.target.columns]
        }
        window = sw.Window(**vars(window) | {"target": sw.Values(**target)})
    if not expected or (spoilt and window.nan == "error"):
        with pytest.raises(
            sw.ShardwinError, match="NaN" if spoilt else "longest series|No stretch|No window"
        ):
            sw.WindowDataset(view, window, 4, info=True)
        return
    available = Counter(fields["class"] for fields in expected.values())
    balance, kept = (
        draw_balance(rng, available, shuffle) if isinstance(window.target, sw.Label) else (None, available)
    )
    size, ranks, workers = pick(rng, 3, 16, 64), pick(rng, 1, 1, 3), 2 if rng.random() < 0.06 else 0
    drop_last = rng.random() < 0.2 or sum(kept.values()) < ranks

    def make(**options):
        fixed = {"balance": balance, "shuffle": shuffle, "seed": seed, "drop_last": drop_last, "info": True}
        return sw.WindowDataset(view, window, size, **fixed, **options)

    memory = int(enough_memory(make, 1) * pick(rng, 1, 1.3, 2, 100))
    if workers:
        memory = enough_memory(make, 3 * memory, workers)
    batches, lengths = [], set()
    for rank in range(ranks):
        dataset = make(memory=memory, rank=rank, world_size=ranks)
        own = list(DataLoader(dataset, batch_size=None, num_workers=workers))
        assert len(own) == len(dataset) and dataset.epoch == 1
        assert all(0 < len(batch[0]) <= size for batch in own)
        batches += own
        lengths.add(len(own))
    keys = keys_of(batches)
    for name, place in (("x", 0), ("y", 1)) if window.target else (("x", 0),):
        got = [row for batch in batches for row in batch[place].numpy()]
        np.testing.assert_array_equal(got, [expected[key][name] for key in keys])
    for name in ("mask", "time"):
        got = [row for batch in batches for row in getattr(batch[-1], name).numpy()]
        np.testing.assert_array_equal(got, [expected[key][name] for key in keys])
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
    assert +Counter(dict(enumerate(counts.available))) == available
    assert +Counter(dict(enumerate(counts.lost_to_nans))) == spoilt
    for key in keys[:2]:
        np.testing.assert_array_equal(dataset.lookup(*key)[0], expected[key]["x"])
