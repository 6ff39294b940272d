"""The workloads, and timing a loader on one."""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import shardwin as sw
from tests.benchmarks.corpora import Files


@dataclass(frozen=True)
class Work:
    """The buffer is a quarter of the corpus."""

    corpus: str
    gigabytes: float = float(os.environ.get("SHARDWIN_GB", 1.6))
    columns: int = 200
    window: int = 512
    batch: int = 256
    balance: object = "equal"

    def files(self, folder):
        return Files(
            Path(folder, f"{self.corpus}-{self.gigabytes}"),
            self.gigabytes,
            self.columns,
            self.corpus == "quantised",
        )

    @property
    def memory(self):
        return int(self.gigabytes * 1e9 / 4)

    def dataset(self, files, **options):
        corpus, options = sw.open(files.store()), {"memory": self.memory} | options
        return sw.WindowDataset(corpus, self.window, self.batch, balance=self.balance, **options)

    def windows(self, files):
        """(series, start, label) of the windows that shardwin keeps, in a true random order."""

        def make(path):
            rng = np.random.default_rng(0)
            if self.balance is None:
                starts = files.rows - self.window + 1
                found = np.divmod(np.arange(files.series * starts), starts)
            else:
                infos = [info for _, _, info in self.dataset(files, info=True)]
                found = [
                    np.concatenate([getattr(info, name) for info in infos]) for name in ("series", "start")
                ]
            labels = np.stack(files.labels)[found[0], found[1] + self.window - 1]
            path.mkdir()
            np.save(path / "windows.npy", rng.permutation(np.stack([*found, labels], axis=1)))

        kind = "all" if self.balance is None else getattr(self.balance, "read_fraction", "equal")
        return np.load(files.made(f"windows-{self.window}-{kind}", make) / "windows.npy")


WORKLOADS = {
    "reference": Work("reference"),
    "no downsampling": Work("reference", balance=None),
    "window 1": Work("reference", window=1, balance=None),
    "quantised": Work("quantised"),
    "narrow": Work("narrow", 1.0, columns=8, window=64),
}


def in_new_process(function, *args):
    """So that no run inherits another's memory, mappings or threads."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def files_in(*paths):
    return [
        file for path in paths for file in (path.rglob("*") if path.is_dir() else [path]) if file.is_file()
    ]


def set_cache(paths, warm):
    """Read the files into the page cache, or drop them from it."""
    os.sync()
    scratch = bytearray(2**23)
    for path in files_in(*paths):
        with open(path, "rb", buffering=0) as file:
            if not warm:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while warm and file.readinto(scratch):
                pass


def rate(batches, seconds=None):
    """Windows per second of `batches()`, start-up included, to its end or for `seconds`."""
    began, count = time.perf_counter(), 0
    for x, _ in batches():
        count += len(x)
        if seconds and time.perf_counter() - began > seconds:
            break
    return count / (time.perf_counter() - began)
