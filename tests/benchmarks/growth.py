"""Ten times the gaps, series, classes, repeats, columns or window should cost at most ten times the time.

Each case is timed from the making of its dataset to its twentieth batch, in a new process, which also gives its
peak memory. Where `memory` is too little, it runs with the minimum that the error names.
"""

import re
import statistics
import tempfile
import time
from itertools import islice

import numpy as np
import pyarrow.parquet

import shardwin as sw
from shardwin.ingest import ingest
from shardwin.util.units import parse_bytes
from tests.benchmarks.scale import resident_bytes, scratch_in
from tests.benchmarks.work import in_new_process
from tests.stores import write_store

LAYOUT = {"chunk_rows": 4096, "block_rows": 8192, "chunks_per_shard": 256}
ROWS = 2_000_000


def column(rows, columns=1):
    return np.zeros((rows, columns), np.float32)


def gaps(path, count):
    steps = np.where(np.arange(10_000_000) % (10_000_000 // count), 1, 5)
    write_store(path, [column(10_000_000)], time=[steps.cumsum()], **LAYOUT)
    return {"window": sw.Window(4, max_gap=2), "memory": 20_000_000}


def series(path, count):
    write_store(path, [column(ROWS // count)] * count, per_part=10_000, **LAYOUT)
    return {"window": 4, "memory": 20_000_000}


def classes(path, count, at="majority"):
    labels = np.random.default_rng(0).integers(count, size=ROWS // 5).repeat(5).astype(np.int32)
    write_store(path, [column(ROWS)], [labels], **LAYOUT)
    return {"window": sw.Window(64, target=sw.Label(at)), "memory": 200_000_000}


def repeats(path, count):
    labels = np.zeros(ROWS, np.int32)
    labels[1_000_000:1_000_500] = 1
    write_store(path, [column(ROWS)], [labels], **LAYOUT)
    return {"window": 16, "balance": sw.Balance(keep={1: count}), "memory": 30_000_000}


def columns(path, count):
    write_store(path, [column(400, count)], chunk_rows=4)
    return {"window": 2, "batch_size": 4, "memory": 60_000_000}


def window(path, length):
    labels = np.random.default_rng(0).integers(3, size=40_000).repeat(100).astype(np.int32)
    write_store(path, [column(len(labels))], [labels], **LAYOUT)
    return {"window": sw.Window(length, target=sw.Label("majority")), "batch_size": 2, "memory": 200_000_000}


def daily_bars(path, days):
    """A joined store with one row for each of 5,000 ids in each file."""
    with tempfile.TemporaryDirectory() as raw:
        ids = pyarrow.array([f"id{number}" for number in range(5000)])
        for day in range(days):
            columns = {"id": ids, "time": np.full(5000, day), "close": np.ones(5000, np.float32)}
            pyarrow.parquet.write_table(pyarrow.table(columns), f"{raw}/{day}.parquet")
        ingest(raw, path, series="id", time="time", join_series=True, quiet=True)
    return {"window": sw.Window(30, max_gap=5), "memory": 300_000_000 + 400_000 * days}


CASES = {
    daily_bars: 250,
    gaps: 100_000,
    series: 20_000,
    classes: 1000,
    repeats: 4000,
    columns: 10_000,
    window: 100_000,
}


def start(path, options):
    """In a new process."""
    options = {"batch_size": 256} | options
    list(sw.WindowDataset(sw.from_arrays(column(5000)), 4, 256, memory="1MB"))  # Libraries load their code.
    with open("/proc/self/clear_refs", "w") as peak:
        peak.write("5")
    before = resident_bytes()
    began = time.perf_counter()
    try:
        assert sum(1 for _ in islice(sw.WindowDataset(sw.open(path), **options), 20)) == 20
        minimum = None
    except sw.ShardwinError as error:
        minimum = parse_bytes("memory", re.search(r"minimum is (\S+),", str(error))[1])
    return time.perf_counter() - began, (resident_bytes("VmHWM") - before) / options["memory"], minimum


def figures_of(path, options):
    figures = {}
    seconds, peak, minimum = in_new_process(start, path, options)
    if minimum:
        figures = {"refused after s": round(seconds, 2), "with peak / memory": round(peak, 2)}
        options = options | {"memory": minimum}
    seconds, peaks, _ = zip(*(in_new_process(start, path, options) for _ in range(3)), strict=True)
    return figures | {
        "memory MB": options["memory"] / 1e6,
        "s": round(statistics.median(seconds), 3),
        "peak / memory": round(max(peaks), 2),
    }


def measure(folder, cases=CASES):
    for make in cases:
        found = []
        for count in (CASES[make], 10 * CASES[make]):
            with scratch_in(folder) as path:
                found.append(figures_of(path, make(path, count)))
            yield f"{make.__name__}: {count:,}", found[-1]
        yield f"{make.__name__}: times as long", round(found[1]["s"] / found[0]["s"], 1)
