"""Datasets that the CUDA routes must serve exactly as the CPU does, on the model and on a real GPU."""

from dataclasses import replace

import numpy as np
import torch

import shardwin as sw
from shardwin.engine.transfer import map_tensors
from shardwin.store.schema import TimeAxis
from tests.stores import bursts, write_store

ROLLING, RESIDENT = "260kB", "50MB"


def make_corpora(folder):
    rng = np.random.default_rng(0)
    x = [(100 + rng.standard_normal((rows, 24))).astype(np.float32) for rows in (1500, 40, 1200)]
    x[0][700, 3] = np.nan
    labels = [bursts(rng, len(some), (0.1, 0.05)) for some in x]
    time, mask = (
        [1_711_000_000 * 10**9 + np.arange(len(some)) * 10**12 for some in x],
        [rng.random(len(some)) < 0.9 for some in x],
    )
    targets = [rng.standard_normal((len(some), 2)) for some in x]
    store = sw.open(write_store(folder, x, labels, time, targets, mask, codec="lz4"))
    snapshot = store._view.snapshot
    snapshot.schema = replace(snapshot.schema, time=TimeAxis("time", "datetime", "Europe/Berlin"))
    metadata = snapshot.metadata = [{"age": 30 + number} for number in range(3)]
    time = [some.view("M8[ns]") for some in time]
    arrays = sw.from_arrays(x, labels, targets, mask, time, store.columns, metadata=metadata)
    return {"store": store, "arrays": arrays}


def plain(corpus):
    return corpus, sw.Window(12, nan="drop"), {"balance": "equal", "info": True}


def scaled(corpus):
    window = sw.Window(6, dilation=2, stride=5, layout="channels", nan="mask", target=sw.Label("each"))
    options = {"dtype": torch.bfloat16, "normalize": corpus.stats(), "info": True}
    return corpus.select(columns=[5, 3, 0, *range(8, 24)]), window, options


def forecasting(corpus):
    window = sw.Window(
        9, stride=7, layout="flat", nan="keep", target=sw.Values(["c7", "c1"], ahead=2, steps=3)
    )
    return corpus, window, {"shuffle": False, "dtype": torch.float16}


def several(corpus):
    """Every kind of output, padded, scaled by series, and balanced by something else."""
    stats = corpus.stats(by="series")
    target = {
        "common": sw.Label("majority"),
        "worst": sw.Label("max"),
        "next": sw.Values(["c3", "c1"], ahead=-1, steps=4, allow_overlap=True, normalize=stats, nan="mask"),
        "marks": sw.Times(steps="each", calendar=["hour", "weekday"]),
        "age": sw.Static("age"),
    }
    window = sw.Window(
        8, stride=2, offset="random", min_length=2, layout="channels", nan="mask", target=target
    )
    balance = sw.Balance("equal", by="series", windows=150)
    options = {"balance": balance, "normalize": stats, "dtype": torch.float16, "info": True}
    train, _, test = corpus.split(0.4, 0.2, 0.4, by="within", context=True)
    return train | test, window, options


def in_order(case, shuffle):
    def make(corpus):
        view, window, options = case(corpus)
        return view, window, options | {"shuffle": shuffle}

    return make


CASES = {
    "plain": plain,
    "scaled": scaled,
    "forecasting": forecasting,
    "once": in_order(plain, "once"),
    "scaled, once": in_order(scaled, "once"),
    "several": several,
    "several, once": in_order(several, "once"),
    "revisits": in_order(plain, sw.Shuffle(per_visit=4)),
}


def strided_tensors():
    """What a Prefetcher must lay out as `Tensor.to` does."""
    images = torch.arange(120.0).view(2, 3, 4, 5)
    last = images.contiguous(memory_format=torch.channels_last)
    return [
        images,
        last,
        last[:, :, ::2],
        images.permute(3, 0, 2, 1),
        images[0, 0, 0].expand(4, 5),
        images[0, 0, 0, 0],
    ]


def dataset(case, corpus, memory, batch_size=16, **more):
    view, window, options = CASES[case](corpus)
    return sw.WindowDataset(view, window, batch_size, memory=memory, **options, **more)


def same(got, expected):
    """Whether two lists of batches hold the same bits in the same shapes and dtypes. Any NaN equals any other."""

    def bits(tensor):
        if tensor.is_floating_point():
            tensor = tensor.masked_fill(tensor.isnan(), torch.nan)
        return tensor.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()

    def flat(batches):
        found = []
        map_tensors(lambda t: found.append((t.dtype, t.shape, bits(t))), batches)
        return found

    return flat(got) == flat(expected)
