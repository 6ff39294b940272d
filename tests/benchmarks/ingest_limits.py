"""Ingest beside the limits of the disk: in place beside only reading, and a copy beside `cp`. Linux only.

python -m tests.benchmarks.ingest_limits FOLDER [--cases one-pth pth] [--scale 1] [--repeats 5] [--only read]

All sides run in this process, in turns, on sources that are not cached, until their output is synced.
"""

import argparse
import json
import mmap
import os
import shutil
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

from shardwin.ingest import ingest
from shardwin.io.files import opened
from tests.benchmarks.ingest_speed import sources_of
from tests.benchmarks.work import files_in, set_cache

READ_BYTES = 2**22
READS_IN_FLIGHT = 4


def read_plainly(raw, out):
    """Read each file from end to end in a thread of its own, through the page cache."""

    def read(path):
        block = bytearray(READ_BYTES)
        with open(path, "rb", buffering=0) as file:
            while file.readinto(block):
                pass

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(read, files_in(raw)))


def read_directly(raw, out):
    """Have the disk write into a few huge pages, so that no core touches a byte."""

    def read(pieces):
        block = mmap.mmap(-1, READ_BYTES, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        block.madvise(mmap.MADV_HUGEPAGE)
        for descriptor, offset in pieces:
            os.preadv(descriptor, [block], offset)

    with ExitStack() as stack, ThreadPoolExecutor(READS_IN_FLIGHT) as pool:
        files = [stack.enter_context(opened(path, os.O_RDONLY | os.O_DIRECT)) for path in files_in(raw)]
        pieces = [(file, offset) for file in files for offset in range(0, os.fstat(file).st_size, READ_BYTES)]
        list(pool.map(read, [iter(pieces)] * READS_IN_FLIGHT))


def cp_and_sync(raw, out):
    out.mkdir()
    subprocess.run(["cp", "--reflink=never", *files_in(raw), out], check=True)
    subprocess.run(["sync", *files_in(out)], check=True)


CONTESTS = {
    "read": {
        "in place": partial(ingest, label=-1, in_place=True, quiet=True),
        "plain reads": read_plainly,
        "direct reads": read_directly,
    },
    "copy": {"copied": partial(ingest, label=-1, quiet=True), "cp and sync": cp_and_sync},
}


def measure(raw, sides, repeats):
    """Yield each side's figures. `ingest` is the speed of the first side as a share of this one's, by their medians."""
    out = raw.with_name("out")
    gigabytes = sum(path.stat().st_size for path in files_in(raw)) / 1e9
    runs = {name: [] for name in sides}
    for _ in range(repeats):
        for name, side in sides.items():
            shutil.rmtree(out, ignore_errors=True)
            set_cache([raw], warm=False)
            began, cpu_before = time.perf_counter(), sum(os.times()[:4])
            side(raw, out)
            seconds = time.perf_counter() - began
            runs[name].append((seconds, (sum(os.times()[:4]) - cpu_before) / seconds))
    shutil.rmtree(out, ignore_errors=True)
    ours = None
    for name, results in runs.items():
        seconds, cores = map(statistics.median, zip(*results, strict=True))
        ours = ours or seconds
        figures = {"GB/s": gigabytes / seconds, "ingest": seconds / ours, "busy cores": cores}
        each = [round(seconds, 2) for seconds, _ in results]
        yield name, {key: round(value, 2) for key, value in figures.items()} | {"seconds": each}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", help="on the disk to measure; the sources stay there")
    parser.add_argument("--cases", nargs="+", choices=["one-pth", "pth"], default=["one-pth", "pth"])
    parser.add_argument("--scale", type=float, default=1.0, help="of 2 GB")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=CONTESTS, default=list(CONTESTS))
    arguments = parser.parse_args()
    for case in arguments.cases:
        sources = sources_of(arguments.folder, case, arguments.scale)
        for contest in arguments.only:
            for side, result in measure(sources, CONTESTS[contest], arguments.repeats):
                print(f"{case}, {side}: {json.dumps(result)}", flush=True)
