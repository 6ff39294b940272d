"""Threads that read a large array file ahead, and compute its checksums and moments in one pass."""

import errno
import os
import threading

import numpy as np
import pytest
import torch

from shardwin.ingest import ingest, verify
from shardwin.ingest.sources.regions import Region
from shardwin.ingest.write import scan
from shardwin.io import one_pass
from shardwin.io.opening import open_storage
from shardwin.native import kernels
from shardwin.store.read.snapshot import open_snapshot
from shardwin.store.write import part_writer
from tests.ingest.helpers import contents, flip_a_bit, refusal, write

pytestmark = pytest.mark.usefixtures("unsynced")

RNG = np.random.default_rng(0)
X = (1000 + RNG.standard_normal((1500, 70))).astype(np.float32)
Y = RNG.integers(0, 2, 1500)
TABLE = np.c_[X, Y].astype(np.float32)
HOLED = np.c_[np.where(RNG.random(X.shape) < 0.001, np.nan, X), Y].astype(np.float32)
LAST = {"label": -1}

SOURCES = {
    "tensor.pth": (torch.tensor(TABLE), LAST),
    "dict.pth": ({"y": torch.tensor(Y), "x": torch.tensor(X)}, {"label": "y"}),
    "view.pth": ({"x": torch.tensor(TABLE)[5:-3, 2:60], "y": torch.tensor(Y[5:-3])}, {"label": "y"}),
    "label first.npy": (np.c_[Y, X], {"label": 0}),
    "holes.npy": (HOLED, LAST),
    "chosen.npy": (TABLE, {"label": -1, "features": [30, 4, 5], "targets": 9}),
    "whole numbers.npy": (TABLE.astype(np.int16), LAST),
    "one column.npy": (X.ravel(), {}),
    "ids.npy": (np.c_[np.arange(1500) // 700, TABLE], {"label": -1, "series": 0}),
}
CHANGED_ON_THE_WAY = {
    "missing.npy": (np.nan_to_num(HOLED, nan=-9), {"label": -1, "missing": -9}),
    "widened.npy": (TABLE, {"label": -1, "dtype": "float64"}),
    "sorted.npy": (np.c_[np.arange(1500)[::-1], TABLE], {"label": -1, "time": 0, "sort": True}),
    "interleaved.npy": (np.c_[np.arange(1500) % 2, TABLE], {"label": -1, "series": 0}),
}


@pytest.fixture(autouse=True)
def large(monkeypatch):
    """Every file is large and not in the page cache, and has several batches that end inside blocks and units."""
    monkeypatch.setattr(scan, "SCAN_FROM_BYTES", 0)
    monkeypatch.setattr(one_pass, "_is_cached", lambda path: False)
    monkeypatch.setattr("shardwin.ingest.write.commit.ALONE_FROM_BYTES", 0)
    monkeypatch.setattr("shardwin.ingest.sources.table.BATCH_BYTES", 50_000)
    monkeypatch.setattr("shardwin.ingest.plan.survey.default_block_rows", lambda chunk_rows: 2 * chunk_rows)
    monkeypatch.setattr(part_writer, "_SMALL_BYTES", 0)


def saved(path, content):
    if path.suffix == ".npy":
        return write(path, content)
    torch.save(content, path)
    return path


def stored(source, out, **flags):
    """Return all that ingest computes from a source's features."""
    ingest(source, out, chunk_rows=192, quiet=True, **flags)
    (part,) = open_snapshot(open_storage(out)).summaries
    files = {
        path.relative_to(out).parts[2:]: path.read_bytes()
        for path in out.glob("parts/*/*/**/*")
        if path.is_file()
    }
    return files, part.moments.tobytes(), [link.checksum for link in part.links]


@pytest.mark.parametrize(
    ("name", "in_place"),
    [*((name, True) for name in SOURCES), *((name, False) for name in SOURCES | CHANGED_ON_THE_WAY)],
)
def test_the_store_has_the_same_bytes_without_the_threads_and_the_c(tmp_path, name, in_place, monkeypatch):
    content, flags = (SOURCES | CHANGED_ON_THE_WAY)[name]
    source = saved(tmp_path / name, content)
    fast = stored(source, tmp_path / "fast", in_place=in_place, threads=3, **flags)
    assert verify(tmp_path / "fast", quiet=True).complete
    x = contents(tmp_path / "fast").x.astype(np.float64)
    count, mean = np.frombuffer(fast[1]).reshape(5, -1)[:2, : x.shape[1]]
    np.testing.assert_array_equal(count, np.isfinite(x).sum(0))
    np.testing.assert_allclose(mean, np.nanmean(x, 0), rtol=1e-13)
    monkeypatch.setattr(kernels, "engine", None)
    monkeypatch.setattr(kernels, "moments", None)
    assert stored(source, tmp_path / "without c", in_place=in_place, threads=3, **flags) == fast
    monkeypatch.setattr(scan.ScannedRegion, "read", Region.read)
    assert stored(source, tmp_path / "plain", in_place=in_place, threads=1, **flags) == fast


@pytest.mark.parametrize("name", ["tensor.pth", "dict.pth", "label first.npy"])
def test_only_the_last_batch_is_left_to_the_writer(tmp_path, out, name, monkeypatch):
    content, flags = SOURCES[name]
    left = []
    moments_of = part_writer.moments_of
    monkeypatch.setattr(part_writer, "moments_of", lambda rows: left.append(len(rows)) or moments_of(rows))
    ingest(saved(tmp_path / name, content), out, in_place=True, quiet=True, **flags)
    assert 0 < sum(left) <= 256


@pytest.mark.parametrize("row", [300, 1499])
def test_the_file_s_own_checksum_is_still_checked(tmp_path, out, row):
    source = saved(tmp_path / "a.pth", torch.tensor(TABLE))
    flip_a_bit(source, source.read_bytes().index(X[row].tobytes()))
    assert "fails the file's own checksum" in refusal(source, out, label=-1, in_place=True)


@pytest.mark.parametrize(("fault", "words"), [("cut", "cut short"), ("unreadable", "Input/output error")])
def test_a_fault_in_a_thread_names_the_file_and_ends_the_threads(tmp_path, out, fault, words, monkeypatch):
    source = write(tmp_path / "a.npy", TABLE)
    read = one_pass.OnePassFile.read

    def failing(file, offset, size):
        if offset > 200_000 and fault == "unreadable":
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        if offset > 200_000:
            os.truncate(source, 250_000)
        return read(file, offset, size)

    monkeypatch.setattr(one_pass.OnePassFile, "read", failing)
    before = set(threading.enumerate())
    message = refusal(source, out, label=-1)
    assert "a.npy" in message and words in message
    assert set(threading.enumerate()) <= before and not out.exists()


def test_a_file_system_that_refuses_direct_reads(tmp_path, monkeypatch):
    path = write(tmp_path / "a.bin", TABLE.tobytes())
    fill = one_pass.fill
    with path.open("rb") as file, one_pass.OnePassFile(file.fileno()) as reader:

        def refusing(descriptor, *more):
            if descriptor != file.fileno():
                raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
            return fill(descriptor, *more)

        monkeypatch.setattr(one_pass, "fill", refusing)
        assert reader.read(4097, 10**6).tobytes() == TABLE.tobytes()[4097:]


def test_memory_is_not_used_again_while_a_view_of_it_lives(tmp_path):
    path = write(tmp_path / "a.bin", TABLE.tobytes())
    with path.open("rb") as file, one_pass.OnePassFile(file.fileno()) as reader:
        views = [np.ndarray(70, np.float32, reader.read(row * 284, 284))[1:] for row in range(5)]
    np.testing.assert_array_equal(views, X[:5, 1:])
