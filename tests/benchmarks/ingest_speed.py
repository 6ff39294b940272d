"""Ingest of .pth files beside `cp` with a sync, and beside zarr-python writing the same layout. Linux only.

python -m tests.benchmarks.ingest_speed FOLDER [--files 2] [--gigabytes 1] [--repeats 3]
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

FEATURES = 200

ZARR_PYTHON = """
import sys, torch, zarr
*sources, out = sys.argv[1:]
for number, source in enumerate(sources):
    rows = torch.load(source, mmap=True, weights_only=True).numpy()
    part = zarr.open_group(f"{out}/{number}", mode="w")
    for name, values, chunk in (("features", rows[:, :-1], 512), ("labels", rows[:, -1].astype("i4"), 8192)):
        shape = values.shape[1:]
        layout = {"chunks": (chunk, *shape), "shards": (chunk * 1024, *shape)}
        checked = [{"name": "crc32c"}]
        array = part.create_array(name, shape=values.shape, dtype=values.dtype, compressors=checked, **layout)
        for start in range(0, len(values), chunk * 1024):
            array[start : start + chunk * 1024] = values[start : start + chunk * 1024]
"""


def measure(folder, files=2, gigabytes=1.0, repeats=3):
    """By tool: the median MB/s of source bytes, each run's, and the peak private memory in MB.

    Each is a whole process, start-up included, from a cold page cache until its output is on the disk.
    """
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        sources = [_make_source(Path(scratch, f"{n}.pth"), n, gigabytes) for n in range(files)]
        out, megabytes = Path(scratch, "out"), sum(source.stat().st_size for source in sources) / 1e6
        commands = {
            "cp": ["cp", "--reflink=never", *sources, out],
            "shardwin": [
                sys.executable,
                "-m",
                "shardwin",
                "ingest",
                *sources,
                "-o",
                out,
                "--label",
                "-1",
                "-q",
            ],
            "zarr-python": [sys.executable, "-c", ZARR_PYTHON, *sources, out],
        }
        runs = {name: [] for name in commands}
        for _ in range(repeats):
            for name, command in commands.items():
                runs[name].append(_run(command, sources, out))
    return {
        name: {
            "megabytes_per_second": round(statistics.median(megabytes / seconds for seconds, _ in results)),
            "runs": [round(megabytes / seconds) for seconds, _ in results],
            "private_megabytes": round(max(peak for _, peak in results) / 1e6),
        }
        for name, results in runs.items()
    }


def _make_source(path, seed, gigabytes):
    import torch

    rows = int(gigabytes * 1e9) // (4 * (FEATURES + 1))
    values = torch.randn(rows, FEATURES + 1, generator=torch.Generator().manual_seed(seed))
    bursts = np.random.default_rng(seed).choice(3, rows // 200 + 1, p=[0.97, 0.02, 0.01])
    values[:, -1] = torch.from_numpy(bursts.repeat(200)[:rows])
    torch.save(values, path)
    return path


def _run(command, sources, out):
    out.mkdir()
    _sync_and_forget(sources)
    began, peak = time.perf_counter(), 0
    with subprocess.Popen(command) as process:
        while process.poll() is None:
            peak = max(peak, _private_bytes(process.pid))
            time.sleep(0.02)
    if process.returncode:
        raise RuntimeError(f"{command[:4]} failed")
    _sync_and_forget([path for path in out.rglob("*") if path.is_file()], forget=False)
    seconds = time.perf_counter() - began
    shutil.rmtree(out)
    return seconds, peak


def _sync_and_forget(paths, forget=True):
    for path in paths:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            if forget:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _private_bytes(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("RssAnon"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", help="on the disk to measure; it needs twice the size of the sources")
    parser.add_argument("--files", type=int, default=2)
    parser.add_argument("--gigabytes", type=float, default=1.0, help="of each file")
    parser.add_argument("--repeats", type=int, default=3)
    print(json.dumps(measure(**vars(parser.parse_args())), indent=2))
