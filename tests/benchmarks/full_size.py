"""Each order on a store of 4 TB, whose 2,000 parts are hard links to one of 2 GB.

The plan, the index and every look-up have their full size, and the features are read past the page cache.
"""

import logging
import os
import statistics
import time
from functools import partial

import shardwin as sw
from shardwin.native import kernels
from tests.benchmarks.beyond_cache import random_limit
from tests.benchmarks.corpora import Files
from tests.benchmarks.scale import repeat_store, resident_bytes, scratch_in
from tests.benchmarks.work import files_in, in_new_process, rate, set_cache

SHUFFLES = {"the default": True, "16 per visit": sw.Shuffle(per_visit=16), "once": "once"}
ROUNDS = 3
SETTLING_SECONDS = 3
SAMPLE_SECONDS = 6


def count_compiled_seconds():
    """Return a list that gets the CPU seconds of each later call of the compiled engine."""
    seconds = []

    def timed(function, *args):
        began = time.thread_time()
        result = function(*args)
        seconds.append(time.thread_time() - began)
        return result

    for name in ("read", "locate", "pack", "permute"):
        setattr(kernels.engine, name, partial(timed, getattr(kernels.engine, name)))
    return seconds


def sample(path, shuffle):
    """In a new process, with the default memory. The rate leaves out the first batches, which touch new memory."""
    logging.getLogger("shardwin").setLevel(logging.ERROR)
    make, before, began = sw.WindowDataset, resident_bytes(), time.perf_counter()
    data = make(sw.open(path), 512, 256, balance="equal", shuffle=shuffle)
    batches = iter(data)
    next(batches)
    first = time.perf_counter() - began
    compiled = count_compiled_seconds()
    rate(lambda: batches, SETTLING_SECONDS)
    compiled.clear()
    cpu, began = time.process_time(), time.perf_counter()
    speed = rate(lambda: batches, SAMPLE_SECONDS)
    python = time.process_time() - cpu - sum(compiled)
    return {
        "first batch s": first,
        "windows/s": speed,
        "CPU microseconds outside the engine's C / window": 1e6
        * python
        / (speed * (time.perf_counter() - began)),
        "peak MB": (resident_bytes("VmHWM") - before) / 1e6,
    }


def measure(folder):
    with scratch_in(folder) as scratch:
        files = Files(scratch, 2.0, series=1)
        one = files.made("one", lambda path: sw.from_arrays(files.x(0), files.labels[0]).save(path))
        repeat_store(one, path := scratch / "linked", 2000, os.link)
        shard = max(files_in(one), key=lambda file: file.stat().st_size)
        runs = {name: [] for name in SHUFFLES}
        limits = []
        for _ in range(ROUNDS):
            for name, shuffle in SHUFFLES.items():
                set_cache([one, path / "index"], warm=False)
                runs[name].append(in_new_process(sample, path, shuffle))
            limits.append(max(random_limit(shard, threads, 512 * 800) for threads in (4, 16, 64)))
        for name, own in runs.items():
            yield name, {key: round(statistics.median(run[key] for run in own), 1) for key in own[0]}
        yield "Random reads", round(statistics.median(limits))
