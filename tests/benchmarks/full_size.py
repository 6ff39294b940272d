"""Each order on a store of 4 TB, whose 2,000 parts are hard links to one of 2 GB.

The plan, the index and every look-up have their full size, and the features are read past the page cache.
"""

import logging
import os
import statistics
import time

import shardwin as sw
from tests.benchmarks.beyond_cache import SHUFFLES, random_limit
from tests.benchmarks.corpora import Files
from tests.benchmarks.scale import repeat_store, resident_bytes, scratch_in
from tests.benchmarks.work import files_in, in_new_process, rate, set_cache

ROUNDS = 3
SETTLING_SECONDS = 5
SAMPLE_SECONDS = 15


def sample(path, shuffle):
    """In a new process, with the default memory. The rate leaves out the first batches, which touch new memory."""
    logging.getLogger("shardwin").setLevel(logging.ERROR)
    make, before, began = sw.WindowDataset, resident_bytes(), time.perf_counter()
    data = make(sw.open(path), 512, 256, balance="equal", shuffle=shuffle)
    batches = iter(data)
    next(batches)
    first = time.perf_counter() - began
    rate(lambda: batches, SETTLING_SECONDS)
    return {
        "first batch s": first,
        "windows/s": rate(lambda: batches, SAMPLE_SECONDS),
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
            limits.append(max(random_limit(shard, threads) for threads in (4, 16, 64)))
        for name, own in runs.items():
            yield name, {key: round(statistics.median(run[key] for run in own), 1) for key in own[0]}
        yield "Random reads", round(statistics.median(limits))
