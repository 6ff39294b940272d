"""An epoch read by local threads, and by Dask workers in other processes: `python -m tests.benchmarks.cluster FOLDER`.

The workers share this machine's cores, so the wall time shows what a cluster costs. The trainer's own CPU time
shows what workers on other machines would take off it. Resume times are measured first, on the same data.
"""

import argparse
import itertools
import time
from pathlib import Path
from unittest import mock

import numpy as np
from distributed import Client, LocalCluster

import shardwin as sw
from shardwin.engine.feed import Reader
from tests.benchmarks.corpora import bursty_labels, features
from tests.stores import write_store

COLUMNS, SERIES = 200, 8
THIN = sw.Balance(keep={0: 0.002, 1: 0.1, 2: 0.2})
CASES = {
    "all columns, window 512, equal": ("none", None, 512, "equal"),
    "zstd, all columns, window 512, equal": ("zstd", None, 512, "equal"),
    "zstd, 10 columns, window 512, equal": ("zstd", slice(10), 512, "equal"),
    "zstd, all columns, window 16, 0.6% kept": ("zstd", None, 16, THIN),
}


def store(folder, codec, gigabytes):
    if not (path := folder / f"cluster-{codec}-{gigabytes}").exists():
        rng, rows = np.random.default_rng(0), int(gigabytes * 1e9 / (4 * COLUMNS * SERIES))
        x = [features(rng, rows, COLUMNS, quantised=codec != "none") for _ in range(SERIES)]
        labels = [bursty_labels(rng, rows).astype(np.int32) for _ in range(SERIES)]
        write_store(path, x, labels, codec=codec, chunk_rows=512, chunks_per_shard=256)
    return path


def epoch(data):
    """Wall seconds, this process's CPU seconds, and bytes of rows received."""
    received = []
    read = Reader._read_remotely

    def counting(*args):
        rows = read(*args)
        received.append(rows.nbytes)
        return rows

    with mock.patch.object(Reader, "_read_remotely", counting):
        began, cpu = time.perf_counter(), time.process_time()
        for _ in data:
            pass
        return time.perf_counter() - began, time.process_time() - cpu, sum(received)


def resume_times(path, memory):
    """Seconds and bytes to the first batch after loading a state, early and late in the epoch."""

    def make(batch_size):
        return sw.WindowDataset(sw.open(path), 16, batch_size, memory=memory)

    with make(256) as data:
        states = [data.state_dict() for _ in data]
    for batch_size, percent in itertools.product((256, 200), (1, 50, 99)):
        figures = []
        for _ in range(3):
            with make(batch_size) as data:
                began = time.perf_counter()
                data.load_state_dict(states[len(states) * percent // 100])
                next(batches := iter(data))
                figures.append((time.perf_counter() - began, data.report(quiet=True)["bytes_read"]))
                batches.close()
        seconds, read = np.median(figures, axis=0)
        print(
            f"Resume at {percent}% with batches of {batch_size}: {seconds:.2f} s, {read / 1e6:,.0f} MB read"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the two stores are made and kept")
    parser.add_argument("--gigabytes", type=float, default=1.2)
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    paths = {codec: store(arguments.folder, codec, arguments.gigabytes) for codec in ("none", "zstd")}
    resume_times(paths["none"], int(arguments.gigabytes * 1e9 / 4))
    loopback = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "worker_dashboard_address": "127.0.0.1:0",
    }
    # The scheduler runs in this process, so its work counts as the trainer's.
    with (
        LocalCluster(
            n_workers=arguments.workers, threads_per_worker=1, memory_limit=0, **loopback
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        print(
            "| Case | Readers | Epoch, s | Trainer CPU, s | Read, MB | Sent back, MB |",
            "|---" * 6 + "|",
            sep="\n",
        )
        for name, (codec, columns, window, balance) in CASES.items():
            corpus = sw.open(paths[codec]).select(columns=columns)
            # Always too little for the rows, so that every epoch reads.
            memory = int(arguments.gigabytes * 1e9 * (0.5 if columns is None else 0.04))
            for readers, given in (("local", None), ("cluster", client)):
                with sw.WindowDataset(
                    corpus, window, 64, balance=balance, memory=memory, client=given
                ) as data:
                    seconds, cpu, received = np.median([epoch(data) for _ in range(3)], axis=0)
                    read = data.report(quiet=True)["bytes_read"]
                sizes = f"{read / 1e6:,.0f} | {received / 1e6:,.0f}"
                print(f"| {name} | {readers} | {seconds:.2f} | {cpu:.2f} | {sizes} |", flush=True)


if __name__ == "__main__":
    main()
