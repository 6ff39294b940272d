"""Shuffle quality and bytes read for 200 million rows of 200 features, from the plan."""

import tempfile

import numpy as np

import shardwin as sw
from shardwin.cli.preview.epoch import forecast
from shardwin.io.tasks import Runner
from shardwin.plan.planner import Planner
from shardwin.plan.settings import Settings
from tests.benchmarks.corpora import bursty_labels


def label_layouts(series, rows):
    rng = np.random.default_rng(0)
    yield "bursts", [bursty_labels(rng, rows) for _ in range(series)]
    counts = [series * rows * 97 // 100, series * rows * 2 // 100, series * rows // 100]
    yield "sorted by label", np.array_split(np.repeat(np.arange(3, dtype=np.int8), counts), series)
    rare = [bursty_labels(rng, rows, (0.64, 0.2)) for _ in range(series // 20)]
    yield (
        "rare in 1 file of 20",
        [rare[i // 20] if i % 20 == 7 else np.zeros(rows, np.int8) for i in range(series)],
    )


def forecast_for(labels, memory):
    """The features are a sparse file that nothing reads."""
    with tempfile.NamedTemporaryFile() as file, Runner(2) as runner:
        x = np.memmap(file.name, np.float32, "w+", shape=(len(labels[0]), 200))
        corpus = sw.from_arrays([x] * len(labels), labels)
        settings = Settings.checked(sw.Window(512, nan="keep"), 256, "equal", "once", memory=memory)
        result = forecast(Planner(corpus._view, settings, runner))
        return result, result.bytes_to_read / (corpus.rows * 800)


def measure():
    figures = {}
    for name, labels in label_layouts(80, 2_500_000):
        for memory in ("4GB", "30GB"):
            result, read = forecast_for(labels, memory)
            values = result.mixing, result.mixing_along[0], result.mixing_along[-1], result.class_spread, read
            keys = "mixing", "first 3%", "last 3%", "class spread", "read / corpus"
            figures[f"{name}, {memory}"] = {
                key: round(float(v), 2) for key, v in zip(keys, values, strict=True)
            }
    return figures
