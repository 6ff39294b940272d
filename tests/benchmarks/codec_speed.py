"""Each codec's size, and the loader's windows per second on it, beside the hand-tuned memmap. Linux only.

python -m tests.benchmarks.codec_speed FOLDER [--gigabytes 2] [--repeats 3] [--skab FOLDER]
"""

import argparse
import json
import statistics
from functools import partial
from pathlib import Path

import numpy as np

import shardwin as sw
from shardwin.ingest import ingest
from shardwin.store.codecs import CODECS
from tests.benchmarks.peers import memmap_by_hand
from tests.benchmarks.work import Work, files_in, rate, set_cache


def quantised(folder, gigabytes):
    """By name, the paths of a loader and a function that gives its batches."""
    work = Work("quantised", gigabytes)
    files = work.files(folder)
    loaders = {}
    for codec in CODECS:
        store = files.made(
            codec, partial(ingest, files.pth(), features="x", label="y", codec=codec, quiet=True)
        )
        loaders[codec] = [store], partial(_dataset, store, work.window, work.batch, "equal", work.memory)
    return loaders | {"memmap": memmap_by_hand(work, files, work.windows(files), None)}


def pumps(folder, skab):
    """SKAB's 8 sensors, end to end 100 times. No codec looks beyond a chunk, so the repeats do not help it."""
    loaders = {}
    source = Path(folder, "pumps.npy")
    if not source.exists():
        paths = sorted(Path(skab).rglob("*.csv"))
        rows = [
            np.loadtxt(path, np.float32, delimiter=";", skiprows=1, usecols=range(1, 9)) for path in paths
        ]
        np.save(source, np.concatenate(rows * 100))
    for codec in CODECS:
        store = Path(folder, f"pumps-{codec}")
        ingest(source, store, codec=codec, quiet=True)
        loaders[codec] = (
            [store],
            partial(_dataset, store, 64, 256, None, source.stat().st_size // 4, stride=64),
        )
    return loaders


def _dataset(store, length, batch, balance, memory, stride=1):
    return sw.WindowDataset(
        sw.open(store), sw.Window(length, stride=stride), batch, balance=balance, memory=memory
    )


def measure(loaders, repeats):
    """Medians of whole epochs, start-up included. The loaders take turns."""
    rates = {(name, cache): [] for name in loaders for cache in ("cold", "warm")}
    for _ in range(repeats):
        for (name, cache), results in rates.items():
            paths, batches = loaders[name]
            set_cache(paths, cache == "warm")
            results.append(rate(lambda batches=batches: ((_first(batch), None) for batch in batches())))
    sizes = {
        name: sum(path.stat().st_size for path in files_in(*paths)) for name, (paths, _) in loaders.items()
    }
    return {
        name: {
            "times_smaller": round(sizes["none"] / sizes[name], 2),
            **{cache: round(statistics.median(rates[name, cache])) for cache in ("cold", "warm")},
        }
        for name in loaders
    }


def _first(batch):
    return batch[0] if isinstance(batch, tuple) else batch


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "folder", help="on the disk to measure; the data stays there, and needs five times its size"
    )
    parser.add_argument("--gigabytes", type=float, default=2.0, help="of the quantised corpus")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--skab", help="the folder of the SKAB pump recordings")
    arguments = parser.parse_args()
    print(
        "quantised", json.dumps(measure(quantised(arguments.folder, arguments.gigabytes), arguments.repeats))
    )
    if arguments.skab:
        print("pumps", json.dumps(measure(pumps(arguments.folder, arguments.skab), arguments.repeats)))
