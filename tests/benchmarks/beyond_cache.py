"""Wide and narrow windows where no loader can keep more than a quarter of the corpus in the page cache.

Another process holds all other RAM, so the machine must have no swap and nothing else to do. Each figure comes with
the bytes that the device read for a window, which show that the limit held.
"""

import logging
import mmap
import multiprocessing
import os
import re
import resource
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from tests.benchmarks.peers import PEERS
from tests.benchmarks.work import WORKLOADS, in_new_process, set_cache

PROCESS_BYTES = 450_000_000
"""What a Python with torch and one batch takes."""

GIGABYTES = {"reference": 3.2, "narrow": 2.0}
ROUNDS = 3
TRIAL_SECONDS = 1
SAMPLE_SECONDS = 3
RIVALS = list(PEERS)[1:5]


def available():
    return int(re.search(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())[1]) * 1024


def hold(room, parent):
    """Take memory until only `room` is left, and keep it until the parent lets go."""
    blocks = []
    while (surplus := available() - room) > 2**24:
        blocks.append(mmap.mmap(-1, min(surplus, 2**29), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))
        blocks[-1].madvise(mmap.MADV_HUGEPAGE)
        np.frombuffer(blocks[-1], np.uint8)[::4096] = 1
    parent.send(None)
    parent.poll(None)


@contextmanager
def leaving(room):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    holder = context.Process(target=hold, args=(room, theirs))
    holder.start()
    theirs.close()
    try:
        ours.recv()
        yield
        assert holder.is_alive(), "the system has ended the process that held the memory"
    finally:
        holder.kill()
        holder.join()


def device_bytes():
    return 512 * sum(
        resource.getrusage(who).ru_inblock for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )


def timed(work, folder, peer, setting, seconds):
    """Windows per second, and the device's bytes for each. A sample leaves out its first second; an epoch nothing."""
    files = work.files(folder)
    _, batches = PEERS[peer][0](work, files, work.windows(files), setting)
    read = device_bytes()
    began = time.perf_counter()
    marks = [(began, 0)]
    for x, _ in batches():
        marks.append((time.perf_counter(), marks[-1][1] + len(x)))
        if seconds and marks[-1][0] > began + 1 + seconds and len(marks) > 3:
            break
    first = next(mark for mark in marks if not seconds or mark[0] > began + 1 or mark is marks[-2])
    return (marks[-1][1] - first[1]) / (marks[-1][0] - first[0]), (device_bytes() - read) / marks[-1][1]


def random_limit(path, threads, window_bytes):
    """Windows per second of direct reads at random, which are neither checked nor copied."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
    pages = (path.stat().st_size - window_bytes) // 4096 - 1
    began = time.perf_counter()

    def read(number):
        rng = np.random.default_rng([number, time.time_ns()])
        block = mmap.mmap(-1, -(-window_bytes // 4096) * 4096 + 4096)
        count = 0
        while time.perf_counter() < began + TRIAL_SECONDS:
            os.preadv(descriptor, [block], int(rng.integers(pages)) * 4096)
            count += 1
        return count

    with ThreadPoolExecutor(threads) as pool:
        count = sum(pool.map(read, range(threads)))
    os.close(descriptor)
    return count / (time.perf_counter() - began)


def run_all(work, folder):
    """In a new process, which is the one that `PROCESS_BYTES` are for. The loaders take turns."""
    logging.getLogger("shardwin").setLevel(logging.ERROR)
    memory = work.memory * 4 // 5
    loaders = {"shardwin": ("shardwin", {"memory": memory}, SAMPLE_SECONDS)}
    window_bytes = work.window * work.columns * 4
    for peer in RIVALS:
        best = max(PEERS[peer][1], key=lambda setting: timed(work, folder, peer, setting, TRIAL_SECONDS)[0])
        loaders[f"{peer}, {best}"] = peer, best, SAMPLE_SECONDS
    path = work.files(folder).joined()
    threads = max((4, 16, 64), key=lambda count: random_limit(path, count, window_bytes))
    runs = {name: [] for name in loaders}
    random = []
    for _ in range(ROUNDS):
        for name, loader in loaders.items():
            runs[name].append(timed(work, folder, *loader))
        random.append(random_limit(path, threads, window_bytes))
    figures = {}
    for name, own in runs.items():
        rates, read = zip(*own, strict=True)
        figures[name] = {
            "windows/s": round(statistics.median(rates)),
            "range": [round(min(rates)), round(max(rates))],
            "device kB / window": round(statistics.median(read) / 1e3, 1),
        }
    return figures | {f"Random reads on {threads} threads": round(statistics.median(random))}


def measure(folder):
    for name in ("reference", "narrow"):
        work = replace(WORKLOADS[name], gigabytes=GIGABYTES[name])
        files = work.files(folder)
        work.windows(files)
        set_cache([files.store(), files.joined()], warm=False)
        with leaving(work.memory + PROCESS_BYTES):
            yield name, in_new_process(run_all, work, folder)
