"""Ingest beside what bounds it: `cp` with a sync, zarr-python, and libraries that only read the files. Linux only.

python -m tests.benchmarks.ingest_speed FOLDER [--cases pth ...] [--scale 1] [--repeats 3]
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from tests.benchmarks.work import files_in, set_cache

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

PYARROW = """
import sys, pathlib, pyarrow, pyarrow.csv
paths = sorted(pathlib.Path(sys.argv[1]).iterdir())
with open(paths[0]) as file:
    types = {name.strip('"'): pyarrow.float32() for name in file.readline().strip().split(",")}
options = pyarrow.csv.ConvertOptions(column_types=types)
for path in paths:
    pyarrow.csv.read_csv(path, convert_options=options)
"""

NUMPY = """
import sys, pathlib, numpy
for path in pathlib.Path(sys.argv[1]).iterdir():
    numpy.load(path)
"""

TOOLS = {
    "shardwin": lambda raw, out: [
        sys.executable,
        "-m",
        "shardwin",
        "ingest",
        raw,
        "-o",
        out,
        "--label",
        "-1",
        "-q",
    ],
    "cp": lambda raw, out: ["cp", "--reflink=never", *raw.iterdir(), out],
    "zarr-python": lambda raw, out: [sys.executable, "-c", ZARR_PYTHON, *raw.iterdir(), out],
    "pyarrow.csv": lambda raw, out: [sys.executable, "-c", PYARROW, raw],
    "numpy.load": lambda raw, out: [sys.executable, "-c", NUMPY, raw],
}


def _rows(seed, rows, features):
    """Noise, and a last column of labels in bursts."""
    rng = np.random.default_rng(seed)
    values = rng.standard_normal((rows, features + 1), np.float32)
    values[:, -1] = rng.choice(3, rows // 200 + 1, p=[0.97, 0.02, 0.01]).repeat(200)[:rows]
    return values


def _pth(files, folder, scale):
    import torch

    for number in range(files):
        rows = int(scale * 2e9 / files) // (4 * (FEATURES + 1))
        torch.save(torch.from_numpy(_rows(number, rows, FEATURES)), folder / f"{number}.pth")


def _large_csv(folder, scale):
    import pyarrow as pa
    from pyarrow import csv

    with open(folder / "0.csv", "wb") as file:
        while file.tell() < scale * 1e9:
            columns = _rows(file.tell(), 20_000, 20).T.astype(np.float64).round(5)
            table = pa.table({f"c{i}": column for i, column in enumerate(columns)})
            csv.write_csv(table, file, csv.WriteOptions(include_header=not file.tell()))


def _tiny(suffix, files, folder, scale):
    for number in range(max(int(scale * files), 1)):
        values = _rows(number, 50 + number % 101, 8)
        path = folder / f"{number}.{suffix}"
        if suffix == "npy":
            np.save(path, values)
        else:
            lines = ("%.4f," * 8 + "%d\n") * len(values) % tuple(values.ravel().tolist())
            path.write_text("a,b,c,d,e,f,g,h,label\n" + lines)


@dataclass(frozen=True)
class Case:
    """Sources that are parsed or opened slower than the disk gives them are `warm`, so that it hides nothing."""

    make: Callable
    peers: tuple[str, ...]
    warm: bool


CASES = {
    "pth": Case(partial(_pth, 2), ("cp", "zarr-python"), warm=False),
    "one-pth": Case(partial(_pth, 1), ("cp",), warm=False),
    "csv": Case(_large_csv, ("pyarrow.csv",), warm=True),
    "tiny-npy": Case(partial(_tiny, "npy", 100_000), ("numpy.load",), warm=True),
    "tiny-csv": Case(partial(_tiny, "csv", 20_000), ("pyarrow.csv",), warm=True),
}


def sources_of(folder, case, scale=1.0):
    """Their folder. They are made when first asked for, and kept."""
    raw = Path(folder, f"{case}-{scale:g}").absolute()
    if not raw.exists():
        draft = raw.with_name("draft")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        CASES[case].make(draft, scale)
        draft.rename(raw)
    return raw


def measure(folder, case, scale=1.0, repeats=3):
    """By tool: the median seconds and MB/s of source bytes, each run's seconds, the busy cores and the peak memory.

    Each is a whole process, start-up included, until its output is on the disk. The tools take turns.
    """
    raw = sources_of(folder, case, scale)
    out = raw.with_name("out")
    megabytes = sum(path.stat().st_size for path in raw.iterdir()) / 1e6
    # Python gets a cache of compiled modules, as an installed package has, and a first run fills it.
    environment = os.environ | {
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": str(raw.with_name("compiled")),
    }
    runs = {name: [] for name in ("shardwin", *CASES[case].peers)}
    for name in runs:
        _run(TOOLS[name](sources_of(folder, case, 0.0001), out), out, environment)
    for _ in range(repeats):
        for name, results in runs.items():
            set_cache([raw], CASES[case].warm)
            results.append(_run(TOOLS[name](raw, out), out, environment))
    return {name: _summary(results, megabytes) for name, results in runs.items()}


def _summary(results, megabytes):
    seconds, cores, peaks = zip(*results, strict=True)
    return {
        "seconds": round(statistics.median(seconds), 2),
        "megabytes_per_second": round(megabytes / statistics.median(seconds)),
        "runs": [round(each, 2) for each in seconds],
        "busy_cores": round(statistics.median(cores), 2),
        "private_megabytes": round(max(peaks) / 1e6),
    }


def _run(command, out, environment):
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir()
    began = time.perf_counter()
    cpu_before = _cpu_seconds()
    peak = 0
    with subprocess.Popen(command, env=environment) as process:
        while process.poll() is None:
            peak = max(peak, _private_bytes(process.pid))
            time.sleep(0.02)
    if process.returncode:
        raise RuntimeError(f"{command[:4]} failed")
    for path in files_in(out):
        with open(path, "rb") as file:
            os.fsync(file.fileno())
    seconds = time.perf_counter() - began
    shutil.rmtree(out)
    return seconds, (_cpu_seconds() - cpu_before) / seconds, peak


def _cpu_seconds():
    times = os.times()
    return times.children_user + times.children_system


def _private_bytes(pid):
    """Without the processes that it has started."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("RssAnon"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "folder", help="on the disk to measure; the sources stay there, and need 8 GB with the output"
    )
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--scale", type=float, default=1.0, help="of the sizes, or the numbers of tiny files")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    for name in arguments.cases:
        print(
            name, json.dumps(measure(arguments.folder, name, arguments.scale, arguments.repeats)), flush=True
        )
