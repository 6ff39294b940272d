"""Planning at the size of a 4 TB corpus, many small series, and an epoch over more than the machine's RAM."""

import math
import os
import resource
import shutil
import time
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice

import numpy as np

import shardwin as sw
from shardwin.io.opening import open_storage
from shardwin.plan.orders.choice import make_order, segment_for
from shardwin.store.manifest import read_manifest, read_parts
from shardwin.store.write.commit import commit, write_segment
from tests.benchmarks.corpora import bursty_labels
from tests.benchmarks.work import WORKLOADS, in_new_process, set_cache
from tests.stores import write_store

SERIES_ROWS = 2_500_000


def repeat_store(source, path, times, copy=shutil.copy2):
    """A store with every part of `source` copied `times` times, file by file."""
    storage, manifest = open_storage(path), read_manifest(open_storage(source))
    originals, parts = read_parts(open_storage(source), manifest), []
    for number, part in enumerate(originals * times):
        old, new = os.path.dirname(part.arrays["features"].path), f"parts/{number}"
        shutil.copytree(source / old, path / new, copy_function=copy)
        arrays = {name: replace(a, path=a.path.replace(old, new)) for name, a in part.arrays.items()}
        names = [f"{number}/{name}" for name in part.series_names]
        parts.append(replace(part, order=(0, number), series_names=names, arrays=arrays, sources=()))
    commit(storage, replace(manifest, version=1, segments=(write_segment(storage, parts),), ingest={}))


def resident_bytes(field="VmRSS"):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith(field))


def start_up(path, window, whole_epoch):
    """In a new process, with few file handles to be had."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    make, before, began = sw.WindowDataset, resident_bytes(), time.perf_counter()
    data = make(sw.open(path), window, 256, balance="equal")
    planner = data._pipeline.planner
    segment = segment_for(planner.settings, "global", planner.layout(), 1, 1)
    make_order(planner.epoch(0, planner.census, "global"), [segment], 0, 0, 0)
    figures = {
        "open and plan s": time.perf_counter() - began,
        "peak MB": (resident_bytes("VmHWM") - before) / 1e6,
    }
    batches = iter(data)
    next(batches)
    figures["first batch s"] = time.perf_counter() - began
    if whole_epoch:
        assert 1 + sum(1 for _ in batches) == len(data)
        figures["epoch s"] = time.perf_counter() - began
    return figures | {"windows": data.counts().available}


def first_batches(path, shuffle, memory):
    """In a new process. The peak is over 20 batches."""
    make, before, began = sw.WindowDataset, resident_bytes(), time.perf_counter()
    batches = iter(make(sw.open(path), 512, 256, balance="equal", shuffle=shuffle, memory=memory))
    next(batches)
    first = time.perf_counter()
    assert sum(1 for _ in islice(batches, 19)) == 19
    return {
        "first batch s": first - began,
        "peak MB": (resident_bytes("VmHWM") - before) / 1e6,
    }


def twenty_series(path, labels):
    """Of one compressible column, in the reference corpus's chunks."""
    x = [(np.arange(SERIES_ROWS) // 1000).astype(np.float32)[:, None]] * 20
    return write_store(path, x, labels, chunk_rows=512, block_rows=8192, chunks_per_shard=1024, codec="lz4")


def billions(folder):
    """20 different series, repeated."""
    labels = [bursty_labels(np.random.default_rng(i), SERIES_ROWS).astype(np.int32) for i in range(20)]
    source, figures = twenty_series(folder / "twenty", labels), {}
    for times in (10, 100):
        repeat_store(source, path := folder / f"times-{times}", times)
        set_cache([path], warm=False)
        figures[f"{20 * times * SERIES_ROWS:,} rows"] = result = in_new_process(start_up, path, 512, False)
        assert result["windows"] == (times * sum(np.bincount(some[511:]) for some in labels)).tolist()
    labels = [(np.arange(SERIES_ROWS) % 3).astype(np.int32)] * 20
    repeat_store(twenty_series(folder / "restless", labels), folder / "all-restless", 100)
    for name, store in (("bursts", path), ("a new label on every row", folder / "all-restless")):
        for shuffle in ("global", sw.Shuffle(per_visit=16)):
            runs = []
            for _ in range(3):
                set_cache([store], warm=False)
                runs.append(in_new_process(first_batches, store, shuffle, "500MB"))
            medians = {key: round(float(np.median([run[key] for run in runs])), 2) for key in runs[0]}
            figures[f"5 billion rows in 500MB, {name}, {shuffle}"] = medians
    return figures


def small_series(folder):
    rng, figures = np.random.default_rng(0), {}
    x = list(rng.standard_normal((10_000, 200, 8), np.float32))
    labels = list(bursty_labels(rng, 2_000_000).astype(np.int32).reshape(-1, 200))
    layout = {"chunk_rows": 4096, "block_rows": 8192, "chunks_per_shard": 1024, "per_part": 1000}
    source = write_store(folder / "small", x, labels, **layout)
    repeat_store(source, folder / "many", 10)
    for name, path in (("10,000 series", source), ("100,000 series", folder / "many")):
        set_cache([path], warm=False)
        figures[name] = in_new_process(start_up, path, 64, True)
    return figures


def long_epoch(path):
    make, before, began = sw.WindowDataset, resident_bytes(), time.perf_counter()
    data, levels, windows = make(sw.open(path), 512, 256, balance="equal", memory="2GB"), [], 0
    for x, _ in data:
        windows += len(x)
        levels.append(resident_bytes() - before)
    return {
        "windows/s": windows / (time.perf_counter() - began),
        "peak / memory": (resident_bytes("VmHWM") - before) / 2e9,
        "level / memory by fifths": [
            round(float(np.median(fifth)) / 2e9, 3) for fifth in np.array_split(levels, 5)
        ],
    }


@contextmanager
def scratch_in(folder):
    try:
        yield folder / "scratch"
    finally:
        shutil.rmtree(folder / "scratch", ignore_errors=True)


def beyond_ram(folder):
    work, figures = WORKLOADS["reference"], {}
    ram, reference = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), work.files(folder).store()
    times = math.ceil(max(30, 1.2 * ram / 1e9) / work.gigabytes)
    with scratch_in(folder) as large:
        repeat_store(reference, large, times)
        for size, path in ((work.gigabytes, reference), (work.gigabytes * times, large)):
            set_cache([path], warm=False)
            figures[f"{size:.0f} GB, cold"] = in_new_process(long_epoch, path)
    return figures


def measure(folder):
    with scratch_in(folder) as scratch:
        return billions(scratch) | small_series(scratch)
