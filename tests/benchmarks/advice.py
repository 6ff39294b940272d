"""Whether following a verdict's advice helps: windows/s of a loop without training, before and after.

    python -m tests.benchmarks.advice FOLDER [--cases NAME ...] [--rounds 3] [--seconds 0.6]

A remedy is only tried if the verdict names it. The exit status is 1 if one is not named, or gains nothing.
The verdicts go to stderr, and the table of docs/monitoring.md to stdout.
FOLDER needs 1.2 GB, and a file system with direct reads. The case "object-store" needs SeaweedFS (see .ci/run).
"""

import argparse
import functools
import logging
import os
import re
import statistics
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest import mock

import distributed
import numpy as np
import torch

import shardwin as sw
from shardwin.io.local import LocalStorage
from tests import s3_server
from tests.benchmarks.corpora import bursty_labels, features
from tests.benchmarks.object_storage import proxy_process
from tests.stores import write_store

SERIES, ROWS, COLUMNS = 2, 400_000, 200
STORES = {"plain": ("float32", "none"), "float16": ("float16", "none"), "zstd": ("float32", "zstd")}
SLOW_DISK_BYTES_PER_SECOND = 300e6
FEW = {0: 0.002, 1: 0.05, 2: 0.05}


@dataclass(frozen=True)
class Setup:
    """`place` is "page cache", "disk", "slow disk" or "bucket". With `cluster`, another process reads."""

    window: int = 512
    batch_size: int = 64
    memory: str = "400MB"
    options: dict = field(default_factory=dict)
    store: str = "plain"
    place: str = "page cache"
    cache: bool = False
    cluster: bool = False
    workers: int = 0
    normalize: bool = False


THINNED = Setup(options={"balance": sw.Balance(keep=FEW)})
MORE_MEMORY = {"memory from": {"memory": "as advised"}}
SKIP_GROUPS = {"read_fraction=0.25": {"options": {"balance": sw.Balance(keep=FEW, read_fraction=0.25)}}}
HALF_STORE = {"--dtype float16": {"store": "float16"}}
HALF_THROUGHOUT = {
    "--dtype float16 and keep that with dtype=torch.float16": {
        "store": "float16",
        "options": THINNED.options | {"dtype": torch.float16},
    }
}

CASES = {
    "small-bundles": (Setup(16, 4, "8MB"), MORE_MEMORY),
    "small-reads": (Setup(64, 64, "12MB", {"balance": "equal"}), MORE_MEMORY),
    "small-batches": (Setup(2, 1), {"raise batch_size": {"batch_size": 32}}),
    "gathering": (Setup(), {"dtype=torch.bfloat16": {"options": {"dtype": torch.bfloat16}}}),
    # With more memory, half of the float16 store's short epoch would go to filling the buffer.
    "disk": (replace(THINNED, memory="150MB", place="disk"), SKIP_GROUPS | HALF_THROUGHOUT),
    "slow-disk": (replace(THINNED, place="slow disk"), HALF_STORE | {"--codec zstd": {"store": "zstd"}}),
    "decoding": (replace(THINNED, store="zstd"), {"--codec lz4 or none": {"store": "plain"}} | SKIP_GROUPS),
    "conversion": (
        replace(THINNED, store="float16", normalize=True),
        {"the --dtype that you train in and leave normalize out": {"store": "plain", "normalize": False}},
    ),
    "global": (
        Setup(options={"shuffle": True}, place="disk"),
        {"Shuffle(per_visit=16)": {"options": {"shuffle": sw.Shuffle(16)}}},
    ),
    "revisits": (
        Setup(options={"shuffle": sw.Shuffle(2)}, place="disk"),
        {"larger per_visit": {"options": {"shuffle": sw.Shuffle(16)}}},
    ),
    "workers": (Setup(workers=1), {"num_workers=0": {"workers": 0}}),
    "transform": (
        Setup(options={"transform": lambda batch, _: batch[0].exp().sin()}),
        {"make transform cheaper": {"options": {"transform": lambda batch, _: batch[0].sin_()}}},
    ),
    "object-store": (
        replace(THINNED, batch_size=16, memory="100MB", place="bucket"),
        MORE_MEMORY | SKIP_GROUPS | HALF_STORE | {"cache=": {"cache": True}},
    ),
    "cluster": (replace(THINNED, batch_size=4, cluster=True), {"leave client= out": {"cluster": False}}),
}
"""By name: a slow setup, and for some words of its verdict the change that they ask for."""


def store_path(folder, name):
    """The same quantised signal in each."""
    path = folder / f"advice-{name}.zarr"
    if not path.exists():
        rng = np.random.default_rng(0)
        dtype, codec = STORES[name]
        x = features(rng, ROWS, COLUMNS, quantised=True).astype(dtype)
        labels = [bursty_labels(rng, ROWS).astype(np.int32) for _ in range(SERIES)]
        write_store(path, [x] * SERIES, labels, chunk_rows=512, chunks_per_shard=256, codec=codec)
        os.sync()
    return path


@contextmanager
def distant_bucket(folder):
    """Gives a function that opens a store there. Each request takes 20 ms more, so the corpus is only one series."""
    for name in s3_server.foreign_variables():
        del os.environ[name]
    with tempfile.TemporaryDirectory(dir=folder) as data, s3_server.seaweedfs(data) as endpoint:
        os.environ.update(s3_server.environment(endpoint))
        urls = {
            name: s3_server.upload(store_path(folder, name), endpoint, name) for name in ("plain", "float16")
        }
        with proxy_process(endpoint, (0.02, 0, ())) as (via, _):
            options = {"endpoint": via, **s3_server.KEYS}
            yield lambda name, **cache: sw.open(urls[name], storage_options=options, **cache).select(
                series=[0]
            )


@contextmanager
def slow_disk():
    """Reads take turns, each for as long as its bytes would take. The compiled reader would get round that."""
    read_into = LocalStorage.read_into
    lock = threading.Lock()
    free_at = 0.0

    def throttled(*arguments, **keywords):
        nonlocal free_at
        count = read_into(*arguments, **keywords)
        with lock:
            done_at = free_at = max(free_at, time.perf_counter()) + count / SLOW_DISK_BYTES_PER_SECOND
        time.sleep(max(done_at - time.perf_counter(), 0))
        return count

    with (
        mock.patch("shardwin.native.kernels.engine", None),
        mock.patch.object(LocalStorage, "read_into", throttled),
    ):
        yield


@contextmanager
def another_process():
    """Gives the client of a cluster with one worker."""
    addresses = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(
            n_workers=1, host="127.0.0.1", silence_logs=logging.CRITICAL, **addresses
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@contextmanager
def dataset_of(setup, folder, services):
    with ExitStack() as stack:
        if setup.place == "slow disk":
            stack.enter_context(slow_disk())
        if setup.place == "bucket":
            cache = stack.enter_context(tempfile.TemporaryDirectory(dir=folder))
            corpus = services(distant_bucket, folder)(
                setup.store, **({"cache": cache, "cache_size": "1GB"} if setup.cache else {})
            )
        else:
            # A store that the page cache cannot keep is read past it.
            with mock.patch(
                "shardwin.store.read.snapshot.outgrows_page_cache", return_value=setup.place == "disk"
            ):
                corpus = sw.open(store_path(folder, setup.store))
        options = setup.options | {
            "memory": setup.memory,
            "normalize": corpus.stats() if setup.normalize else None,
        }
        if setup.cluster:
            options["client"] = services(another_process)
        yield stack.enter_context(sw.WindowDataset(corpus, setup.window, setup.batch_size, **options))


def timed(data, setup, seconds):
    """Windows/s and the report: of a whole short epoch, or of a long one once the buffer is full."""
    loader = data.loader(num_workers=setup.workers) if setup.workers else data
    if len(data) < 500:
        for _ in range(2 if setup.cache else 1):  # The first epoch fills the cache.
            sum(1 for _ in loader)
        report = data.report(quiet=True)
        return report["windows_per_second"], report
    batches = iter(loader)
    while data.report(quiet=True)["bound"] == "unknown":
        next(batches)
    first, began = data.report(quiet=True), time.perf_counter()
    for _ in batches:
        if time.perf_counter() - began > seconds:
            break
    report = data.report(quiet=True)
    return (report["windows"] - first["windows"]) / (time.perf_counter() - began), report


def try_advice(name, run, rounds):
    """Print what each remedy gains, and return whether all do. The setups take turns."""
    slow, remedies = CASES[name]
    rate, report = run(slow)
    verdict = report["verdict"]
    print(f"{name}: {verdict}", file=sys.stderr, flush=True)
    setups = {}
    for words, changes in remedies.items():
        if words.lower() not in verdict.lower():
            print(f"    {words!r} is not advised", file=sys.stderr)
        elif "memory" in changes:
            advised = re.search(r"memory from \S+ to (\S+B)", verdict)
            setups[advised[0]] = replace(slow, memory=advised[1])
        else:
            setups[words] = replace(slow, **changes)
    slow_rates = [rate]
    rates = {words: [] for words in setups}
    for number in range(
        1 if slow.place == "bucket" else rounds
    ):  # Its epochs are long, and set by the delay.
        if number:
            slow_rates.append(run(slow)[0])
        for words, setup in setups.items():
            rates[words].append(run(setup)[0])
    before = statistics.median(slow_rates)
    gains = {words: statistics.median(some) / before for words, some in rates.items()}
    for words, gain in gains.items():
        cells = name, report["bound"], f"`{words}`", f"{before:,.0f}", f"{before * gain:,.0f}", f"{gain:.1f}"
        print(f"| {' | '.join(cells)} |", flush=True)
    return len(gains) == len(remedies) and min(gains.values()) > 1


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.6)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    logging.getLogger("shardwin").setLevel(logging.ERROR)
    with ExitStack() as stack:

        @functools.cache
        def services(start, *given):
            """Each is started when a case first needs it, and then stays."""
            return stack.enter_context(start(*given))

        def run(setup):
            with dataset_of(setup, arguments.folder, services) as data:
                return timed(data, setup, arguments.seconds)

        print(
            "| Case | Bound | Advice followed | Windows/s before | After | Times as fast |\n|---|---|---|---|---|---|"
        )
        helped = [try_advice(name, run, arguments.rounds) for name in arguments.cases]
    return 0 if all(helped) else 1


if __name__ == "__main__":
    sys.exit(main())
