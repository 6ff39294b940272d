"""A store that reads its sources in place: its size, and its rate beside a copy's.

python -m tests.benchmarks.in_place FOLDER [--gigabytes 1.5] [--repeats 5] [--layouts column tensor]
"""

import argparse
import json
import logging
import shutil
import statistics
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import shardwin as sw
from shardwin.ingest import ingest
from tests.benchmarks.corpora import bursty_labels, features
from tests.benchmarks.work import files_in, rate, set_cache

FILES = 4
LABELS = {"column": -1, "tensor": "y"}
"""The label is the last column of the one tensor, or a tensor of its own."""


def make_sources(folder, gigabytes, layout):
    folder.mkdir(parents=True)
    rows = int(gigabytes * 1e9 / FILES / 800)
    for number in range(FILES):
        rng = np.random.default_rng(number)
        table = features(rng, rows, 201 if layout == "column" else 200)
        labels = bursty_labels(rng, rows)
        content = {"x": torch.from_numpy(table), "y": torch.from_numpy(labels)}
        if layout == "column":
            table[:, -1] = labels
        torch.save(content["x"] if layout == "column" else content, folder / f"{number}.pth")


def in_turns(sides, repeats):
    """The figures of each side, and the median of the first over the median of the second."""
    runs = {name: [] for name in sides}
    for _ in range(repeats):
        for name, side in sides.items():
            runs[name].append(round(side(), 2))
    first, second = map(statistics.median, runs.values())
    return runs | {"ratio": round(first / second, 2)}


def measure(folder, gigabytes, repeats, layout):
    raw = folder / "raw"
    stores = {"in place": folder / "index", "copied": folder / "copy"}
    make_sources(raw, gigabytes, layout)
    size = sum(file.stat().st_size for file in files_in(raw))
    ingest(raw, stores["copied"], label=LABELS[layout], quiet=True)
    ingest(raw, stores["in place"], label=LABELS[layout], in_place=True, quiet=True)
    yield (
        "index, % of the sources",
        round(100 * sum(f.stat().st_size for f in files_in(stores["in place"])) / size, 3),
    )

    def windows_per_second(store, shuffle, warm):
        set_cache([store, *[raw] * (store == stores["in place"])], warm)
        # As for a corpus that the page cache cannot keep.
        with mock.patch("shardwin.store.read.snapshot.outgrows_page_cache", lambda size: not warm):
            data = sw.WindowDataset(
                sw.open(store), 512, 256, balance="equal", shuffle=shuffle, memory=size // 4
            )
        return rate(lambda: data, seconds=2)

    for warm in (True, False):
        for shuffle in (True, "once"):
            sides = {
                name: partial(windows_per_second, store, shuffle, warm) for name, store in stores.items()
            }
            yield (
                f"windows/s, shuffle={shuffle}, from the {'page cache' if warm else 'disk'}",
                in_turns(sides, repeats),
            )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--gigabytes", type=float, default=1.5)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--layouts", nargs="+", choices=list(LABELS), default=list(LABELS))
    options = parser.parse_args()
    logging.getLogger("shardwin").setLevel(logging.ERROR)
    for layout in options.layouts:
        print(f"# the label is a {layout}", flush=True)
        folder = options.folder.resolve() / f"in-place-{layout}"
        try:
            for name, result in measure(folder, options.gigabytes, options.repeats, layout):
                print(f"{name}: {json.dumps(result)}", flush=True)
        finally:
            shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
