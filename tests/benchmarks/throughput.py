"""Windows per second of shardwin and its peers on the same windows, and the machine's limits."""

import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from shardwin.batch.memory import pages
from tests.benchmarks.peers import PEERS
from tests.benchmarks.work import WORKLOADS, files_in, in_new_process, rate, set_cache

TRIAL_SECONDS = 2
SAMPLE_SECONDS = 10


def timed(folder, workload, peer, runs):
    """In a process of its own: a rate for each (setting, warm, seconds) of `runs`."""
    work, rates = WORKLOADS[workload], []
    files = work.files(folder)
    windows = None if peer == "shardwin" else work.windows(files)
    for setting, warm, seconds in runs:
        paths, batches = PEERS[peer][0](work, files, windows, setting)
        set_cache(paths, warm)
        rates.append(rate(batches, seconds))
    return rates


def best_setting(folder, workload, peer, warm):
    settings = PEERS[peer][1]
    if len(settings) == 1:
        return settings[0]
    rates = in_new_process(timed, folder, workload, peer, [(s, warm, TRIAL_SECONDS) for s in settings])
    return settings[int(np.argmax(rates))]


def median_rate(folder, workload, peer, warm, seconds, repeats):
    """Runs that take long are steady, so they are repeated only while they have taken under half a minute."""
    run, began, rates = (best_setting(folder, workload, peer, warm), warm, seconds), time.perf_counter(), []
    while len(rates) < repeats and time.perf_counter() - began < 30:
        rates += in_new_process(timed, folder, workload, peer, [run])
    return round(statistics.median(rates))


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
    figures = {"cold": round(len(work.windows(files)) / reading), "warm": round(80 * 2**27 / size / copying)}
    return figures | {"disk MB/s": round(stored / reading / 1e6)}


def reference(folder, repeats=3):
    """Whole epochs, start-up included. The slowest peers are sampled."""
    for peer, (_, _, whole) in PEERS.items():
        seconds = None if whole else SAMPLE_SECONDS
        try:
            yield (
                peer,
                {
                    cache: median_rate(
                        folder, "reference", peer, cache == "warm", seconds, repeats if whole else 1
                    )
                    for cache in ("cold", "warm")
                },
            )
        except ImportError as error:
            yield peer, f"not run: {error}; install shardwin[benchmarks]"
    yield "The limit", limits(folder)


def other_workloads(folder, repeats=1):
    """Warm, for a whole epoch or ten seconds, beside the memory-mapped peers."""
    for workload in list(WORKLOADS)[1:]:
        WORKLOADS[workload].files(folder).store()
        peers = list(PEERS)[:4]
        yield workload, {p: median_rate(folder, workload, p, True, SAMPLE_SECONDS, repeats) for p in peers}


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
        rate(made[name], TRIAL_SECONDS if peer != "shardwin" else None)
    rates = [{name: rate(batches) for name, batches in made.items()} for _ in range(rounds)]
    return {name: round(statistics.median(each[name] for each in rates)) for name in made}


def narrow(folder):
    loaders = {
        "out of core": ("shardwin", {}),
        "resident": ("shardwin", {"memory": "4GB"}),
        "index_select": ("index_select on a strided view", "NORMAL"),
    }
    return in_new_process(in_turns, folder, "narrow", loaders, 9).items()
