"""What several outputs and many strata cost. The outputs are timed on the reference work, in turns."""

import logging
import statistics
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

import shardwin as sw
from shardwin.ingest import ingest
from tests.benchmarks.work import WORKLOADS, rate, set_cache

ROUNDS = 3
SECONDS = 3


def reference_with_times(files):
    """The reference corpus, with a time and a sample weight for each row."""

    def rows(path):
        number = int(Path(path).stem)
        weights = np.random.default_rng(number).random(files.rows, np.float32)
        times = np.datetime64("2024-01-01", "ns") + np.arange(files.rows).astype("m8[s]")
        return {"x": files.x(number), "y": files.labels[number], "weight": weights, "time": times}

    def make(path):
        sources = files.folder / "numbers"
        sources.mkdir(exist_ok=True)
        for number in range(files.series):
            (sources / f"{number}.txt").write_text(str(number))
        ingest(sources, path, reader=rows, features="x", label="y", targets="weight", time="time", quiet=True)

    return files.made("store-with-times", make)


def outputs(folder):
    work = WORKLOADS["reference"]
    store = reference_with_times(work.files(folder))
    corpus = sw.open(store)
    weight = sw.Values("weight", ahead=0)
    targets = {
        "one label": sw.Label(),
        "label, weight and time": {"label": sw.Label(), "weight": weight, "time": sw.Times()},
        "label, weight and forecast": {
            "label": sw.Label(),
            "weight": weight,
            "forecast": sw.Values(corpus.columns[:4], ahead=1, steps=24),
        },
    }
    set_cache([store], warm=True)
    for shuffle in (True, "once"):
        rates = {name: [] for name in targets}
        for _ in range(ROUNDS):
            for name, target in targets.items():
                window = sw.Window(work.window, target=target)
                options = {"balance": work.balance, "memory": work.memory, "shuffle": shuffle}
                with sw.WindowDataset(corpus, window, work.batch, **options) as data:
                    rates[name].append(rate(data.__iter__, SECONDS))
        for name, own in rates.items():
            ratios = [plain / each for plain, each in zip(rates["one label"], own, strict=True)]
            figures = {
                "windows/s": round(statistics.median(own)),
                "cost": round(statistics.median(ratios), 2),
            }
            yield f"shuffle={shuffle}, {name}", figures


def strata(files):
    """Seconds to make a dataset of 10,000 strata, on a corpus that has just been opened."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((10_000, 500, 8), np.float32)
    labels = rng.integers(5, size=(10_000, 10)).repeat(50, axis=1)
    by_series = files.made("10000-series", lambda path: sw.from_arrays(list(x), list(labels)).save(path))
    fewer = (list(x.reshape(2000, -1, 8)), list(labels.reshape(2000, -1)))
    by_both = files.made("2000-series", lambda path: sw.from_arrays(*fewer).save(path))
    cases = {
        "10,000 series of a store": (lambda: sw.open(by_series), "series"),
        "10,000 series of arrays": (lambda: sw.from_arrays(list(x), list(labels)), "series"),
        "2,000 series by 5 classes": (lambda: sw.open(by_both), ("series", sw.Label())),
    }
    for name, (opened, by) in cases.items():
        seconds = []
        for _ in range(3):
            corpus = opened()
            began = time.perf_counter()
            data = sw.WindowDataset(corpus, 64, 256, balance=sw.Balance("equal", by=by, windows=10**6))
            seconds.append(time.perf_counter() - began)
        assert len(data._pipeline.planner.strata) == 10_000
        yield name, {"seconds to plan": round(statistics.median(seconds), 2)}


def measure(folder):
    logging.getLogger("shardwin").setLevel(logging.ERROR)
    yield from strata(replace(WORKLOADS["narrow"], corpus="strata", gigabytes=0.01).files(folder))
    yield from outputs(folder)
