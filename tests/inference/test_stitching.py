"""Predictions against naive stitching, for generated windows, outputs, orders and numbers of ranks."""

import os
from collections import defaultdict

import numpy as np
import pytest
import torch

import shardwin as sw
from shardwin.ingest import verify

SEEDS = int(os.environ.get("SHARDWIN_SEEDS", 1)) * 40


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that a few hundred rows cross the edges of slabs, tiles, scratch files and parts."""
    for name, value in {
        "inference.staging.SLAB_BYTES": 900,
        "inference.stitching._TILE_VALUES": 40,
        "inference.scratch._PIECE_BYTES": 500,
        "inference.scratch._RUNS_AT_ONCE": 3,
        "inference.result._CHUNK_VALUES": 64,
        "corpus.saving.PART_BYTES": 600,
    }.items():
        monkeypatch.setattr(f"shardwin.{name}", value)


def random_view(rng):
    """Series with gaps in time and a few NaNs, whose one feature says which row it is."""
    lengths = [120, *rng.integers(1, 110, rng.integers(4))]
    x = [(1000 * i + np.arange(rows, dtype=np.float32))[:, None] for i, rows in enumerate(lengths)]
    x[-1][rng.integers(lengths[-1])] = np.nan
    steps = [np.where(rng.random(rows) < 0.015, 9, 1) for rows in lengths]
    steps[0][40:] = 1
    corpus = sw.from_arrays(
        x, [rng.integers(3, size=rows) for rows in lengths], time=list(map(np.cumsum, steps))
    )
    views = [
        corpus,
        corpus.split(at=[45], context=True)[1],
        corpus.select(stop=30) | corpus.select(start=50),
    ]
    return corpus, views[rng.integers(3)]


def random_case(rng):
    """Return a window, the shape of one output, the rows that it belongs to, and the middle that "center" goes by."""
    length, dilation, ahead, width = (int(each) for each in rng.integers([2, 1, 0, 1], [8, 4, 4, 4]))
    x = np.arange(length) * dilation
    steps = length + 1
    forecast = sw.Values("0", ahead=ahead + 1, steps=steps)
    future = x[-1] + ahead + 1 + np.arange(steps)
    target, shape, rows = [
        (None, (), x[-1:]),
        (None, (width,), x[-1:]),
        (None, (length, width), x),
        (sw.Label(ahead=ahead), (width,), x[-1:] + ahead),
        (sw.Label("center"), (width,), x[[length // 2]]),
        (sw.Label("max", ahead=ahead), (), x[-1:] + ahead),
        (sw.Label(ahead=ahead), (length, width), x),
        (sw.Label("each", ahead=ahead), (length, width), x + ahead),
        (sw.Label("each"), (length,), x),
        (forecast, (steps, width), future),
        (forecast, (steps,), future),
        (forecast, (), x[-1:]),
        ({"when": sw.Times(), "label": sw.Label(), "next": forecast}, (steps, width), future),
    ][rng.integers(13)]
    pads = rng.random() < 0.4 and getattr(target, "at", "") != "center"
    window = sw.Window(
        length,
        stride=int(rng.integers(1, 10)),
        dilation=dilation,
        target=target,
        max_gap=[None, 5][rng.integers(2)],
        min_length=int(rng.integers(1, length + 1)) if pads else None,
        cover=bool(rng.integers(2)),
        nan=["keep", "drop"][rng.integers(2)],
    )
    combines = ["mean", "max", "center", "lead"][: 3 + (rows is future)]
    return (
        window,
        shape,
        rows,
        x.mean() if rows is future else rows.mean(),
        combines[rng.integers(len(combines))],
    )


def model(info, shape, dtype):
    """Outputs of very different sizes, so that the order of a sum shows. They depend on the window alone."""
    keys = (info.series * 1009 + info.start).numpy()[:, None] + np.arange(np.prod(shape, dtype=int)) / 7
    values = np.sin(keys * 12.9898) * 10 ** (8 * np.cos(keys * 78.233))
    return torch.from_numpy(np.where(np.sin(keys * 3.7) > 0.9995, np.nan, values).astype(dtype)).reshape(
        -1, *shape
    )


def naive(view, data, shape, rows, middle, combine, dtype):
    window = data._pipeline.planner.rule.window
    found = defaultdict(list)
    for *_, info in data:
        outputs = model(info, shape, dtype).numpy().reshape(len(info.start), len(rows), -1)
        for number, (series, start) in enumerate(zip(info.series.tolist(), info.start.tolist(), strict=True)):
            for step, row in enumerate(rows):
                if is_real(data, series, start + row, start + (window.length - 1) * window.dilation):
                    found[series, start + row].append((step, abs(row - middle), outputs[number, step]))
    width = outputs.shape[2]
    expected = []
    for series in view.series:
        for row in (row for some in series.ranges for row in some):
            own = found[series.index, row]
            result = np.full((len(rows) if combine == "lead" else 1, width), np.nan)
            if combine == "lead":
                for step, _, values in own:
                    result[step] = values
            elif own and combine == "center":
                result[0] = min(own, key=lambda each: each[1])[2]
            elif own and combine == "max":
                result[0] = np.max([values for *_, values in own], axis=0)
            elif own:
                result[0] = sum((values.astype(np.float64) for *_, values in own), np.zeros(width)) / len(own)
            expected.append(result.ravel())
    return np.array(expected).astype(dtype)


def is_real(data, series, row, last):
    """Whether a row is no padding, which is so if it lies in the same unbroken stretch as the window's `last`."""
    if row >= last:
        return True
    planner = data._pipeline.planner
    origin = planner.view.snapshot.series_starts[series]
    spans = planner.view.spans
    if origin + row < spans.floors[np.searchsorted(spans.stops, origin + last, "right")]:
        return False
    times = planner.view.snapshot.read("time", origin + row, origin + last + 1)
    return planner.rule.max_gap is None or np.diff(times).max() <= planner.rule.max_gap


def table_of(corpus):
    frames = [corpus.to_pandas(series) for series in corpus.series]
    return [
        np.concatenate([frame[columns] for frame in frames])
        for columns in (corpus.columns, ["time", "label"])
    ]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_they_equal_naive_stitching_to_the_last_bit_on_any_ranks_and_in_any_order(seed, monkeypatch):
    if seed % 3:
        monkeypatch.setattr("shardwin.inference.stitching._VALUES_PER_CALL", 0)
    rng = np.random.default_rng(seed)
    _, view = random_view(rng)
    window, shape, rows, middle, combine = random_case(rng)
    dtype = ["float32", "float64"][rng.integers(2)]
    ordered = sw.WindowDataset(view, window, 32, shuffle=False, info=True)
    expected = naive(view, ordered, shape, rows, middle, combine, dtype)
    shuffle = bool(rng.random() < 0.25) and sum(ordered.counts().kept) > 20
    ranks = int(rng.choice([1, 2] if shuffle else [1, 2, 3, 9]))
    for rank in rng.permutation(ranks).tolist():
        data = sw.WindowDataset(view, window, 7, shuffle=shuffle, info=True, rank=rank, world_size=ranks)
        with sw.Predictions(data, "scores", combine=combine) as out:
            for *_, info in data:
                out.add(model(info, shape, dtype), info)
    values, beside = table_of(sw.open("scores"))
    np.testing.assert_array_equal(values, expected, strict=True)
    np.testing.assert_array_equal(beside, table_of(view)[1])
    assert "scratch" not in os.listdir("scores") and (seed % 10 or verify("scores", quiet=True).complete)
