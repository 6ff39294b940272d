"""Epochs from an S3 server on loopback: directly, through a slow and faulty proxy, and with the disk cache.

    python -m tests.benchmarks.object_storage FOLDER

It needs SeaweedFS (see .ci/run) and about three times --gigabytes in FOLDER.
"""

import argparse
import hashlib
import multiprocessing
import os
import statistics
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

import shardwin as sw
from tests import s3_server
from tests.s3_proxy import FAULTS, Proxy, at_random

CASES = {
    "local": None,
    "direct": None,
    "proxy": (0, 0, FAULTS),
    "delayed": (0.05, 0.01, FAULTS),
    "stalling": (0.05, 0.01, ("stall",)),
    "cache-third": (0.05, 0.01, FAULTS),
    "cache-whole": (0.05, 0.01, FAULTS),
}
"""The proxy's delay, the share of requests that go wrong, and how they do."""

ORDERS = {"true": True, "once": "once", "8": sw.Shuffle(per_visit=8)}


def reference_store(folder, gigabytes, columns, series=8):
    """Float32 features of noise, with 3% of the rows in bursts of two rare classes."""
    from shardwin.ingest import ingest
    from tests.stores import bursts

    store, rows = folder / f"store-{gigabytes}-{columns}", int(gigabytes * 1e9 / 4 / columns / series)
    if not store.exists():
        with tempfile.TemporaryDirectory(dir=folder) as raw:
            for number in range(series):
                rng = np.random.default_rng(number)
                x, y = rng.standard_normal((rows, columns), np.float32), bursts(rng, rows, length=275)
                np.savez(f"{raw}/{number}.npz", x=x, y=y)
            ingest(raw, store, features="x", label="y", quiet=True)
    return store


def serve(pipe, target, delay, share, faults):
    with Proxy(target, delay, at_random(share, faults)) as proxy:
        pipe.send(proxy.endpoint)
        while pipe.recv():
            fetched = sum(r.range[1] - r.range[0] + 1 for r in proxy.requests if r.range)
            pipe.send((len(proxy.requests), len(proxy.faults), proxy.most_in_flight, fetched))
            proxy.requests, proxy.faults = [], []


@contextmanager
def proxy_process(target, settings):
    """The endpoint, and a function that gives the proxy's counts since its last call. It has its own GIL."""
    if settings is None:
        yield target, lambda: None
        return
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.Process(target=serve, args=(theirs, target, *settings), daemon=True)
    process.start()
    try:
        yield ours.recv(), lambda: ours.send(True) or ours.recv()
    finally:
        process.kill()
        process.join()


class Epoch(NamedTuple):
    """With the filling of the buffer. `digest` is of a row of each window and its label."""

    seconds: float
    cpu_seconds: float
    windows: int
    bytes_read: int
    digest: str


def timed_epoch(data, number):
    data.set_epoch(number)
    began, cpu, windows, digest = time.perf_counter(), time.process_time(), 0, hashlib.sha256()
    for x, y in data:
        windows += len(x)
        digest.update(x[:, -1, :8].numpy().tobytes() + y.numpy().tobytes())
    seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
    return Epoch(seconds, cpu, windows, data.report(quiet=True)["bytes_read"], digest.hexdigest())


def measure(case, store, url, endpoint, arguments):
    with (
        proxy_process(endpoint, CASES[case]) as (via, counts),
        tempfile.TemporaryDirectory(dir=store.parent) as cache,
    ):
        share = {"cache-third": 1 / 3, "cache-whole": 1.1}.get(case)
        caching = {"cache": cache, "cache_size": share * arguments.gigabytes * 1e9} if share else {}
        options = {"endpoint": via, **s3_server.KEYS}
        corpus = sw.open(store) if case == "local" else sw.open(url, storage_options=options, **caching)
        balance = sw.Balance(keep=dict.fromkeys(range(3), arguments.keep)) if arguments.keep else "equal"
        settings = {"balance": balance, "memory": arguments.memory, "shuffle": ORDERS[arguments.shuffle]}
        with closing(sw.WindowDataset(corpus, arguments.window, 256, **settings)) as data:
            timed_epoch(data, 0)  # It fills the caches and touches the buffer's pages.
            counts()
            return [timed_epoch(data, 1 + number) for number in range(arguments.epochs)], counts()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--gigabytes", type=float, default=2.0)
    parser.add_argument("--columns", type=int, default=200)
    parser.add_argument("--window", type=int, default=512)
    parser.add_argument("--memory", default="1.5GB")
    parser.add_argument(
        "--keep", type=float, help='the share of windows to keep, in place of balance="equal"'
    )
    parser.add_argument("--shuffle", choices=ORDERS, default="true", help="8 is per_visit")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    store = reference_store(arguments.folder, arguments.gigabytes, arguments.columns)
    for name in s3_server.foreign_variables():
        del os.environ[name]
    with tempfile.TemporaryDirectory(dir=arguments.folder) as data, s3_server.seaweedfs(data) as endpoint:
        os.environ.update(s3_server.environment(endpoint))
        url, digests = s3_server.upload(store, endpoint, "corpus.zarr"), set()
        os.sync()
        for case in arguments.cases:
            epochs, counts = measure(case, store, url, endpoint, arguments)
            digests.add(tuple(epoch.digest for epoch in epochs))
            rates = [epoch.windows / epoch.seconds for epoch in epochs]
            line = f"{case:12} {statistics.median(rates):7,.0f} windows/s ({min(rates):,.0f} to {max(rates):,.0f})"
            line += f", {statistics.median(epoch.seconds for epoch in epochs):.2f} s an epoch"
            costs = [epoch.cpu_seconds / epoch.bytes_read * 1e9 for epoch in epochs if epoch.bytes_read]
            if costs:
                line += (
                    f", {statistics.median(costs):.2f} CPU-s per GB ({min(costs):.2f} to {max(costs):.2f})"
                )
            if counts:
                line += f"; {counts[0]} requests, {counts[1]} faults, up to {counts[2]} delayed at once"
                line += f", {sum(epoch.windows for epoch in epochs) / counts[0]:.1f} windows a request"
                line += f", {counts[3] / len(epochs) / 1e9:.2f} GB an epoch"
            print(line, flush=True)
        assert len(digests) == 1, "the batches differ"


if __name__ == "__main__":
    main()
