"""Windows per second of shardwin and its peers on the same windows, and the machine's limits."""

import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from shardwin.engine.host import pages
from tests.benchmarks.peers import PEERS
from tests.benchmarks.work import WORKLOADS, files_in, in_new_process, rate, set_cache

TRIAL_SECONDS = 2
SAMPLE_SECONDS = 6


def sampled(folder, workload, peer, seconds):
    """In a new process: a peer's best setting, and with `seconds` its warm rate in that."""
    work = WORKLOADS[workload]
    files = work.files(folder)
    settings = PEERS[peer][1]
    made = [PEERS[peer][0](work, files, work.windows(files), setting) for setting in settings]
    set_cache(made[0][0], warm=True)
    best = 0 if len(made) == 1 else int(np.argmax([rate(batches, TRIAL_SECONDS) for _, batches in made]))
    return settings[best], seconds and round(rate(made[best][1], seconds))


def limits(folder):
    """As windows per second: reading the store once past the page cache, and memcpy on two threads."""
    work = WORKLOADS["reference"]
    files, size = work.files(folder), work.window * work.columns * 4

    def read(path):
        descriptor, block, done = os.open(path, os.O_RDONLY | os.O_DIRECT), pages(2**23), 0
        while got := os.readv(descriptor, [block]):
            done += got
        os.close(descriptor)
        return done

    def copy(pair):
        for _ in range(40):
            np.copyto(*pair)

    pairs = [(np.ones(2**27, np.uint8), np.ones(2**27, np.uint8)) for _ in range(2)]
    set_cache([files.store()], warm=False)
    with ThreadPoolExecutor(4) as pool:
        began = time.perf_counter()
        stored = sum(
            pool.map(read, [path for path in files_in(files.store()) if path.stat().st_size > 2**20])
        )
        reading, began = time.perf_counter() - began, time.perf_counter()
        list(pool.map(copy, pairs))
        copying = time.perf_counter() - began
    figures = {
        "disk": round(len(work.windows(files)) / reading),
        "memcpy": round(80 * 2**27 / size / copying),
    }
    return figures | {"disk MB/s": round(stored / reading / 1e6)}


def reference(folder):
    """Warm. The fast loaders take turns at whole epochs, start-up included, and the others are sampled."""
    fast = [peer for peer, (_, _, whole) in PEERS.items() if whole]
    loaders = {peer: (peer, in_new_process(sampled, folder, "reference", peer, None)[0]) for peer in fast}
    yield from in_new_process(in_turns, folder, "reference", loaders, 5).items()
    yield "The limits", limits(folder)
    for peer in (peer for peer in PEERS if peer not in fast):
        try:
            yield peer, in_new_process(sampled, folder, "reference", peer, SAMPLE_SECONDS)[1]
        except ImportError as error:
            yield peer, f"not run: {error}; install shardwin[benchmarks]"
        for copy in ("pth", "litdata"):
            WORKLOADS["reference"].files(folder).discard(copy)


def other_workloads(folder):
    """Warm samples, start-up included, beside the memory-mapped peers."""
    for workload in ("no downsampling", "window 1", "quantised"):
        rates = {
            peer: in_new_process(sampled, folder, workload, peer, SAMPLE_SECONDS)[1]
            for peer in list(PEERS)[:4]
        }
        yield workload, rates


def in_turns(folder, workload, loaders, rounds):
    """In a new process: each loader's rates in whole warm epochs, taken in turns.

    A loader is a peer and its setting. shardwin starts from nothing in each, unless its rows stay in memory.
    """
    work = WORKLOADS[workload]
    files = work.files(folder)
    made = {}
    for name, (peer, setting) in loaders.items():
        paths, batches = PEERS[peer][0](work, files, work.windows(files), setting)
        set_cache(paths, warm=True)
        made[name] = batches
        if peer == "shardwin" and (data := batches())._pipeline.planner.layout().resident:
            made[name] = lambda data=data: data
            rate(made[name])
    rates = [{name: rate(batches) for name, batches in made.items()} for _ in range(rounds)]
    return {name: round(statistics.median(each[name] for each in rates)) for name in made}


def narrow(folder):
    loaders = {
        "out of core": ("shardwin", {}),
        "resident": ("shardwin", {"memory": "4GB"}),
        "index_select": ("index_select on a strided view", "NORMAL"),
    }
    yield from in_new_process(in_turns, folder, "narrow", loaders, 5).items()
    plain = "Memory-mapped Dataset in DataLoader"
    yield plain, in_new_process(sampled, folder, "narrow", plain, SAMPLE_SECONDS)[1]
