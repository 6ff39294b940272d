"""Windows that the caller names, beside the default order and a memory-mapped Dataset. All run from a warm cache.

python -m tests.benchmarks.samplers FOLDER [wide] [narrow] [sections]
"""

import json
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.utils.data import DataLoader, Dataset, RandomSampler

import shardwin as sw
from shardwin.ingest import ingest
from tests.benchmarks.work import Work, files_in, rate, set_cache

WORKS = {
    "wide": Work("wide", 0.8, balance=None),
    "narrow": Work("narrow", 0.064, columns=8, window=64, balance=None),
}
INSTRUMENTS = 5000
TIMES = 40_800
ROUNDS = 3
SECONDS = 1


class Mapped(Dataset):
    """What users write: a window is a view of the mapped rows, which the DataLoader stacks. It checks nothing."""

    def __init__(self, files, length):
        self.rows = [torch.from_numpy(rows) for rows in files.mapped("c")]
        self.labels = [labels.tolist() for labels in files.labels]
        self.length = length
        self.starts = files.rows - length + 1

    def __len__(self):
        return len(self.rows) * self.starts

    def __getitem__(self, index):
        series, start = divmod(index, self.starts)
        return self.rows[series][start : start + self.length], self.labels[series][start + self.length - 1]


def medians(loaders, seconds):
    """Return each loader's windows a second, start-up included. They take turns."""
    rates = [{name: rate(batches, seconds) for name, batches in loaders.items()} for _ in range(ROUNDS)]
    return {name: round(statistics.median(each[name] for each in rates)) for name in loaders}


def beside(rates, peer):
    return {name: f"{value:,}/s, {value / rates[peer]:.2f}x" for name, value in rates.items()}


def named_windows(folder, name):
    work = WORKS[name]
    files = work.files(folder)
    set_cache([files.store(), files.joined()], warm=True)
    default = work.dataset(files)
    listed = default.windows()
    order = np.random.default_rng(0).permutation(len(listed.start))
    pairs = [
        (listed.series[rows], listed.start[rows])
        for rows in np.array_split(order, len(order) // work.batch + 1)
    ]
    samplers = {"RandomSampler": RandomSampler(order), "array": order, "pairs of arrays": pairs}
    datasets = {"default": default} | {
        key: work.dataset(files, sampler=each) for key, each in samplers.items()
    }

    def passes(data):
        def batches():
            data.set_epoch(data.epoch + 1)
            yield from data

        return batches

    # Narrow windows are timed in whole epochs, or the time that RandomSampler takes to start would weigh too much.
    seconds = SECONDS if name == "wide" else None
    rates = medians({key: passes(data) for key, data in datasets.items()}, seconds)
    yield f"{name}: samplers", beside(rates, "default")
    for data in datasets.values():
        data.close()

    datasets = {"memory-mapped": Mapped(files, work.window), "indexed": default.indexed()}
    loaders = {
        key: iter(DataLoader(data, batch_size=work.batch, shuffle=True)) for key, data in datasets.items()
    }
    loaders["lookup"] = (default.lookup(*pair) for pair in pairs)
    for batches in loaders.values():
        next(batches)  # The sampler's start is the same for both.
    rates = medians({key: lambda batches=batches: batches for key, batches in loaders.items()}, SECONDS / 2)
    yield f"{name}: in a DataLoader", beside(rates, "memory-mapped")

    window = sw.Window(work.window, stride=work.window)
    corpus = sw.open(files.store())
    stored = corpus.rows * work.columns * 4
    read = {}
    for windows in (8, 64, None):
        with sw.WindowDataset(corpus, window, 32, sampler=sw.Streams(windows), memory=work.memory) as data:
            rate(lambda: data)
            read[f"windows={windows}"] = round(data.report(quiet=True)["bytes_read"] / stored, 2)
    yield f"{name}: bytes that Streams read, over the corpus's", read


def write_market(path):
    """Minute bars of instruments that are listed and delisted at random, and miss one bar in fifty."""
    rng = np.random.default_rng(0)
    raw = path.with_name("raw")
    raw.mkdir(exist_ok=True)
    for first in range(0, INSTRUMENTS, 100):
        lives = rng.integers(2000, TIMES - 1000, 100)
        minutes = [rng.integers(TIMES - life) + np.flatnonzero(rng.random(life) > 0.02) for life in lives]
        rows = sum(map(len, minutes))
        columns = {
            "id": np.repeat(np.arange(first, first + 100), list(map(len, minutes))),
            "time": np.datetime64("2030-01-01", "ns") + np.concatenate(minutes).astype("m8[m]"),
            "return": rng.random(rows, np.float32),
            "volume": rng.random(rows, np.float32),
        }
        pq.write_table(pa.table(columns), raw / f"{first}.parquet", compression="none", use_dictionary=["id"])
    ingest(raw, path, series="id", time="time", quiet=True)
    for file in files_in(raw):
        file.unlink()


def cross_sections(folder):
    store = WORKS["narrow"].files(folder).made("market", write_market)
    set_cache([store], warm=True)
    window = sw.Window(32, target=sw.Values("return", ahead=1))
    seconds = []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        corpus = sw.open(store)
        data = sw.WindowDataset(corpus, window, sampler=sw.CrossSections(), memory="200MB")
        next(iter(data))
        seconds.append(time.perf_counter() - began)
    figures = {
        "rows": corpus.rows,
        "instruments": len(corpus.series),
        "seconds from open to the first batch": round(statistics.median(seconds), 2),
        "index MB": round(data._pipeline.planner.sampling.table_bytes / 1e6),
        "windows/s": round(rate(lambda: data, 2 * SECONDS)),
    }
    yield "cross-sections", figures


def measure(folder, cases=("wide", "narrow", "sections")):
    for case in cases:
        yield from cross_sections(folder) if case == "sections" else named_windows(folder, case)


if __name__ == "__main__":
    for name, result in measure(Path(sys.argv[1]).resolve(), *[sys.argv[2:]] if sys.argv[2:] else []):
        print(f"{name}: {json.dumps(result)}", flush=True)
