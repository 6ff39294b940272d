"""What watching costs: throughput with and without `sw.dashboard()`, its page open in another process.

python -m tests.benchmarks.watching FOLDER [--gigabytes 2] [--rounds 5] [--seconds 2] [--jobs read gather train]
"""

import argparse
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import torch

import shardwin as sw
from tests.stores import bursts, write_store

COLUMNS, SERIES_ROWS = 200, 250_000
JOBS = {
    "read": {"balance": sw.Balance(keep={0: 0.002, 1: 0.05, 2: 0.05})},
    "gather": {"balance": "equal"},
    "train": {"balance": "equal"},
}
VIEWER = """
import sys
from bokeh.client import pull_session
session = pull_session(url=sys.argv[1])
print(flush=True)
session._loop_until_closed()
"""


def make_store(folder, gigabytes):
    path = Path(folder, f"watching-{gigabytes:g}.zarr")
    if not path.exists():
        rng, count = np.random.default_rng(0), max(round(gigabytes * 1e9 / (4 * COLUMNS * SERIES_ROWS)), 1)
        x = rng.standard_normal((SERIES_ROWS, COLUMNS), np.float32)
        labels = [bursts(rng, SERIES_ROWS) for _ in range(count)]
        write_store(path, [x] * count, labels, chunk_rows=512, chunks_per_shard=256, codec="none")
    return sw.open(path)


@contextmanager
def watched():
    with sw.dashboard(port=0, quiet=True) as client:
        link = client.dashboard_link.replace("status", "shardwin")
        with subprocess.Popen([sys.executable, "-c", VIEWER, link], stdout=subprocess.PIPE) as viewer:
            try:
                if not viewer.stdout.readline():
                    raise RuntimeError("The page did not open.")
                yield client
            finally:
                viewer.kill()


def training_step():
    model = torch.nn.Sequential(torch.nn.Linear(COLUMNS, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(x, y):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x).mean(1), y).backward()
        optimizer.step()

    return step


def windows_per_second(corpus, job, client, seconds):
    """Over as many epochs as it takes, from the tenth batch on."""
    step = training_step() if job == "train" else lambda x, y: None
    with sw.WindowDataset(corpus, 512, 256, memory="1GB", client=client, **JOBS[job]) as data:
        batches = windows = 0
        while True:
            for x, y in data:
                step(x, y)
                batches, windows = batches + 1, windows + len(x)
                if batches == 10:
                    began, windows = time.perf_counter(), 0
                elif batches > 10 and time.perf_counter() - began > seconds:
                    return windows / (time.perf_counter() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="where the store is made, or kept from an earlier run")
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    arguments = parser.parse_args()
    corpus = make_store(arguments.folder, arguments.gigabytes)
    for job in arguments.jobs:
        windows_per_second(corpus, job, None, 1)  # Fills the page cache.
        rates = {nullcontext: [], watched: []}
        for number in range(arguments.rounds):
            for mode in list(rates)[:: -1 if number % 2 else 1]:
                with mode() as client:
                    rates[mode].append(windows_per_second(corpus, job, client, arguments.seconds))
        plain, seen = (statistics.median(some) for some in rates.values())
        ranges = " and ".join(f"{min(some):,.0f} to {max(some):,.0f}" for some in rates.values())
        print(f"{job}: {plain:,.0f} windows/s, watched {seen:,.0f}: costs {1 - seen / plain:.1%} ({ranges})")


if __name__ == "__main__":
    main()
