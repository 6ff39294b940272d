"""What writing a score for each row adds to an ordered pass, and how long a recipe takes for one window.

The pass is as quick as one can be: its store is in the page cache, and its model only copies one column, or is tiny.
"""

import shutil
import statistics
import time
from contextlib import nullcontext

import numpy as np
import pandas as pd
import torch

import shardwin as sw
from tests.benchmarks.work import WORKLOADS, set_cache

ROUNDS = 5


def seconds_of_a_pass(data, model, path):
    """From before the store is made until it is complete. Without a `path`, the outputs are thrown away."""
    began = time.perf_counter()
    with sw.Predictions(data, path) if path else nullcontext() as out:
        for x, info in data:
            output = model(x)
            if out:
                out.add(output, info)
    seconds = time.perf_counter() - began
    if path:
        shutil.rmtree(path)
    return seconds


def writing(folder, name):
    work = WORKLOADS[name]
    store = work.files(folder).store()
    set_cache([store], warm=True)
    whole = sw.open(store)
    layers = torch.nn.Linear(work.columns, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1)
    network = torch.nn.Sequential(*layers).requires_grad_(False)
    halves = sw.Window(work.window, stride=work.window // 2, cover=True, target=None)
    # A stride of 1 copies every row once for each row of the window, so fewer series make a long enough pass.
    some = whole.select(series=slice(1 if work.columns > 8 else 4))
    cases = {
        "stride 1, one score a window": (
            some,
            sw.Window(work.window, target=None),
            lambda x: x[:, -1, 0].clone(),
        ),
        "half overlap, one score a row": (whole, halves, lambda x: x[..., :1].clone()),
        "half overlap, a network of 32 units": (whole, halves, network),
    }
    for case, (corpus, window, model) in cases.items():
        with sw.WindowDataset(
            corpus, window, work.batch, shuffle=False, info=True, memory=work.memory
        ) as data:
            seconds_of_a_pass(data, model, folder / "scores.zarr")
            pairs = [
                [seconds_of_a_pass(data, model, path) for path in (None, folder / "scores.zarr")]
                for _ in range(ROUNDS)
            ]
        figures = {
            "seconds without": round(statistics.median(plain for plain, _ in pairs), 2),
            "with / without": round(statistics.median(scored / plain for plain, scored in pairs), 2),
            "ns more a row": round(
                1e9 * statistics.median(scored - plain for plain, scored in pairs) / corpus.rows
            ),
        }
        yield f"{name}, {case}", figures


def recipes():
    rows = np.random.default_rng(0).standard_normal((1000, 200), np.float32)
    names = [f"sensor{number}" for number in range(200)]
    times = pd.date_range("2031-01-01", periods=len(rows), freq="s")
    corpus = sw.from_arrays(rows, time=times.to_numpy(), columns=names)
    recipe = sw.WindowDataset(corpus, 512, 32, normalize=corpus.stats()).recipe()
    frame = pd.DataFrame(rows, columns=names)
    mixed = frame.astype("float64")[names[::-1]].assign(time=times)
    forms = {
        "array": rows,
        "array of float64": rows.astype(np.float64),
        "frame": frame,
        "frame of float64 in another order, with times": mixed,
        "frame whose columns lie apart, as read_csv gives it": pd.DataFrame(dict(mixed.copy()), copy=False),
    }
    for name, given in forms.items():
        seconds = []
        for _ in range(300):
            began = time.perf_counter()
            recipe(given)
            seconds.append(time.perf_counter() - began)
        yield f"recipe, 512 x 200, {name}", {"ms": round(1000 * statistics.median(seconds), 2)}


def measure(folder):
    yield from recipes()
    for name in ("reference", "narrow"):
        yield from writing(folder, name)
