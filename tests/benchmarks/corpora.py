"""Generated corpora for the benchmarks."""

import shutil

import numpy as np
import torch

from shardwin.ingest import ingest


def bursty_labels(rng, rows, shares=(0.02, 0.01)):
    """Class 0, with about `shares` of the rows in bursts of 50 to 500 rows of classes 1, 2, ..."""
    labels = np.zeros(rows, np.int8)
    for label, share in enumerate(shares, 1):
        count = max(round(rows * share / 275), 1)
        for start, length in zip(rng.integers(0, rows, count), rng.integers(50, 501, count), strict=True):
            labels[start : start + length] = label
    return labels


def features(rng, rows, columns, quantised=False):
    """Noise; or a wandering signal as a 12-bit converter would give it."""
    x = rng.standard_normal((rows, columns), np.float32)
    if quantised:
        x += 200 * np.sin(np.arange(rows, dtype=np.float32) / 900)[:, None] * rng.random(columns, np.float32)
        np.rint(x * 4, out=x)
    return x


class Files:
    """One corpus as `.pth` files, as one raw file and as a store. Each is made when first asked for."""

    def __init__(self, folder, gigabytes, columns=200, quantised=False, series=24):
        self.folder, self.columns, self.quantised, self.series = folder, columns, quantised, series
        self.rows = int(gigabytes * 1e9 / (4 * columns) / series)
        self.labels = [bursty_labels(np.random.default_rng([1, i]), self.rows) for i in range(series)]

    def x(self, number):
        return features(np.random.default_rng([0, number]), self.rows, self.columns, self.quantised)

    def made(self, name, make):
        path = self.folder / name
        if not (done := self.folder / f"{name}.done").exists():
            shutil.rmtree(path, ignore_errors=True)
            self.folder.mkdir(parents=True, exist_ok=True)
            make(path)
            done.touch()
        return path

    def joined(self):
        """All rows end to end, in one file without a header."""

        def make(path):
            with path.open("wb") as file:
                for number in range(self.series):
                    file.write(self.x(number).data)

        return self.made("joined", make)

    def mapped(self, mode="r"):
        """Each series as a plain array on the mapped file."""
        shape = self.series, self.rows, self.columns
        return list(np.asarray(np.memmap(self.joined(), np.float32, mode, shape=shape)))

    def pth(self):
        def make(path):
            path.mkdir()
            for i in range(self.series):
                x, y = torch.from_numpy(self.x(i)), torch.from_numpy(self.labels[i])
                torch.save({"x": x, "y": y}, path / f"{i}.pth")

        folder = self.made("pth", make)
        return [folder / f"{i}.pth" for i in range(self.series)]

    def store(self):
        def make(path):
            ingest(self.pth(), path, features="x", label="y", quiet=True)
            self.discard("pth")

        return self.made("store", make)

    def discard(self, name):
        """Free the room of a folder that is seldom needed."""
        (self.folder / f"{name}.done").unlink(missing_ok=True)
        shutil.rmtree(self.folder / name, ignore_errors=True)
