"""Reading a local store past the page cache, and through it where that is not possible."""

import errno
import fcntl
import mmap
import os
import resource

import numpy as np
import pytest

import shardwin as sw
from shardwin.io.local import LocalStorage
from tests.stores import positions, write_store

pytestmark = pytest.mark.skipif(not hasattr(os, "O_DIRECT"), reason="this system has no direct I/O")

DATA = bytes(range(256)) * 4096


@pytest.fixture
def storage(tmp_path):
    storage = LocalStorage(tmp_path)
    with storage.create("file") as file:
        file.write(DATA)
    try:
        os.close(os.open(tmp_path / "file", os.O_RDONLY | os.O_DIRECT))
    except OSError:
        pytest.skip("the temporary folder's file system has no direct I/O")
    return storage


@pytest.fixture
def reads(monkeypatch):
    """For each read that succeeds, whether the kernel says that its descriptor is direct, and its bytes."""
    seen = []
    preadv = os.preadv

    def watched(descriptor, buffers, offset):
        got = preadv(descriptor, buffers, offset)
        seen.append((is_direct(descriptor), got))
        return got

    monkeypatch.setattr(os, "preadv", watched)
    return seen


def is_direct(descriptor):
    return bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT)


def read(storage, offset=0, size=2**19, once=True):
    out = memoryview(mmap.mmap(-1, size))
    assert storage.read_into("file", offset, [out], once=once) == size
    assert out == DATA[offset : offset + size]


def test_a_direct_read_goes_to_the_disk_although_the_file_is_in_the_page_cache(storage):
    def disk_bytes(once):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        read(storage, once=once)
        return (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before) * 512

    with open(f"{storage.url}/file", "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if not disk_bytes(once=False):
        pytest.skip("the kernel counts no disk reads for the temporary folder")
    assert disk_bytes(once=False) < 2**19 <= disk_bytes(once=True)


def test_only_aligned_reads_that_are_wanted_once_are_direct(storage, reads):
    read(storage, once=False)
    read(storage, offset=100)
    read(storage, size=1000)
    read(storage)
    assert [direct for direct, _ in reads] == [False, False, False, True]


@pytest.mark.parametrize("call", ["open", "preadv"])
def test_a_refused_direct_read_falls_back_and_is_not_tried_again(storage, reads, monkeypatch, call):
    refusals = []
    original = getattr(os, call)

    def refusing(file, second, *others):
        if second & os.O_DIRECT if call == "open" else is_direct(file):
            refusals.append(file)
            raise OSError(errno.EINVAL, "Invalid argument")
        return original(file, second, *others)

    with monkeypatch.context() as patch:
        patch.setattr(os, call, refusing)
        read(storage)
        read(storage)
    assert len(refusals) == 1
    assert [direct for direct, _ in reads] == [False, False]


@pytest.mark.usefixtures("plain_reader")
@pytest.mark.parametrize("large", [False, True])
def test_a_dataset_reads_features_directly_if_the_store_outgrows_the_page_cache(
    storage, reads, tmp_path, monkeypatch, large
):
    x = positions(0, 2**15, 128)
    path = write_store(tmp_path / "store", [x], chunk_rows=512)
    monkeypatch.setattr("shardwin.store.read.snapshot.outgrows_page_cache", lambda size: large)
    window = sw.Window(64, stride=64, target=None)
    data = sw.WindowDataset(sw.open(path), window, 8, shuffle=False, memory="8MB")
    np.testing.assert_array_equal(np.concatenate(list(data)).reshape(x.shape), x)
    assert sum(size for direct, size in reads if direct == large) >= x.nbytes
    assert large or not any(direct for direct, _ in reads)


@pytest.mark.usefixtures("plain_reader")
@pytest.mark.parametrize("times_the_cache", [4, 40])
def test_single_windows_go_through_the_page_cache_unless_the_store_dwarfs_it(
    storage, reads, tmp_path, monkeypatch, times_the_cache
):
    x = positions(0, 2**13, 128)
    path = write_store(tmp_path / "store", [x], chunk_rows=512)
    monkeypatch.setattr(
        "shardwin.store.read.snapshot.outgrows_page_cache", lambda size: size * times_the_cache > x.nbytes
    )
    data = sw.WindowDataset(sw.open(path), sw.Window(50, stride=99), 8, shuffle="global", memory="3MB")
    windows = np.concatenate(list(data))
    np.testing.assert_array_equal(windows, x[windows[:, :1, 0].astype(int) + np.arange(50)])
    assert any(direct for direct, _ in reads) == (times_the_cache == 40)
