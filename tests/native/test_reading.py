"""The engine's reads, compiled and in Python, against slices of the rows that were stored."""

import mmap
import os
import resource
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwin as sw
from shardwin.ingest import ingest
from shardwin.io.storage import ReadCost
from shardwin.native import kernels
from shardwin.store.checksum import crc32c
from shardwin.store.links import FileChecksums, SourceLink
from shardwin.store.read.copying import Blocks, Cut, Ranges
from shardwin.store.read.extents import ExtentTable
from shardwin.store.read.reading import FieldReader, ReadOptions
from tests.stores import write_store

pytestmark = pytest.mark.skipif(not kernels.engine, reason="the engine is not compiled")

LEARNING = ReadOptions(2**20, window_bytes=64, checksum_bytes=2**20, mapped=True)
LAYOUTS = [
    (256, 200, {"chunk_rows": 128, "chunks_per_shard": 3, "codec": "none"}),
    (37, 1000, {"chunk_rows": 512, "chunks_per_shard": 1, "codec": "none"}),
    (8, 3000, {"chunk_rows": 4096, "chunks_per_shard": 2, "codec": "none"}),
    (1, 3000, {"chunk_rows": 2, "chunks_per_shard": 2000, "codec": "none"}),
    (4, 300, {"chunk_rows": 64, "chunks_per_shard": 5, "codec": "none", "format": 1}),
    (3, 1000, {"chunk_rows": 64, "chunks_per_shard": 5, "codec": "lz4"}),
    (5, 300, {"chunk_rows": 64, "chunks_per_shard": 2, "codec": "zstd-columns"}),
]


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """Each store's rows and its path. The last is read in place, from files that hold other columns too."""
    found = []
    for columns, rows, layout in LAYOUTS:
        x = np.random.default_rng(columns).standard_normal((5 * rows, columns), np.float32)
        found.append((x, write_store(tmp_path_factory.mktemp("store"), np.split(x, [rows]), **layout)))
    raw = tmp_path_factory.mktemp("raw")
    x = np.random.default_rng(0).standard_normal((9000, 11), np.float32)
    x[:, [4, 10]] = 0
    for number, rows in enumerate(np.split(x, [100, 5000])):
        np.save(raw / f"{number}.npy", rows)
    path = tmp_path_factory.mktemp("linked") / "store"
    ingest(raw, path, label=4, drop=[10], in_place=True, quiet=True)
    return [*found, (np.delete(x, [4, 10], axis=1), path)]


def reader_of(path, options=LEARNING, uncached=False, **cut):
    table = ExtentTable.of(sw.open(path)._view.snapshot)
    table.layers("features")[0].extents["uncached"] = 2 * uncached
    whole = Cut.whole(table.width("features"), table.schema.dtype)
    return FieldReader(table, "features", [replace(whole, **cut)], options)


def windows(reader, starts, length):
    """Read them into the middle of fenced memory."""
    cut = reader.copier.cuts[0]
    fenced = np.full((len(starts) + 2, length, cut.width), 7, cut.dtype)
    cost = ReadCost()
    reader.read(Ranges.of(starts, np.arange(len(starts)), 0, length), [Blocks([fenced[1:-1]])], cost)
    assert (fenced[[0, -1]] == 7).all()
    return fenced[1:-1], cost


def can_read_directly(path):
    try:
        os.close(os.open(path / "zarr.json", os.O_RDONLY | os.O_DIRECT))
    except (OSError, AttributeError):
        return False
    return True


@given(st.integers(1, 40_000), st.integers(0, 7), st.integers(0, 2**32 - 1), st.booleans())
def test_its_checksum_is_the_librarys(size, skip, before, avx512):
    data = np.random.default_rng(size).bytes(size + skip)
    kernels.engine.pretend(True, True, avx512)
    found = kernels.engine.running(memoryview(data)[skip:], before, size)
    kernels.engine.pretend(True, True, True)
    assert int.from_bytes(found, "little") == crc32c(data[skip:], before)


@settings(max_examples=120)
@given(st.integers(0, len(LAYOUTS)), st.booleans(), st.booleans(), st.integers(0, 2**32))
def test_any_windows_come_whole_and_only_into_their_slots(stores, which, compiled, uncached, seed):
    rng = np.random.default_rng(seed)
    x, path = stores[which]
    options = replace(LEARNING, memory=int(rng.choice([1, 2**15, 2**24])))
    with pytest.MonkeyPatch.context() as patch:
        if compiled:
            patch.delattr(FieldReader, "_read_in_python")
        else:
            patch.setattr(kernels, "engine", None)
        reader = reader_of(path, options, uncached)
        for _ in range(3):  # The later reads are checked by what the first has learned.
            length = int(rng.choice([1, 9, 700]))
            starts = rng.integers(len(x) - length + 1, size=rng.choice([1, 5, 90]))
            got, _ = windows(reader, starts, length)
            np.testing.assert_array_equal(got, x[starts[:, None] + np.arange(length)])


def test_neighbours_share_a_read_and_later_reads_take_little_more_than_their_window(stores):
    x, path = stores[2]
    reader = reader_of(path)
    _, shared = windows(reader, np.arange(3100, 3400, 3), 64)
    assert (shared.requests, shared.bytes) == (1, 2**15)
    _, again = windows(reader, np.array([3333]), 64)
    assert again.requests == 1 and 64 * x[0].nbytes <= again.bytes <= 64 * x[0].nbytes + 1024


def test_an_uncached_read_goes_to_the_device_although_the_file_is_cached(stores):
    x, path = stores[0]

    def from_device(uncached):
        reader = reader_of(path, uncached=uncached)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        windows(reader, np.array([203]), 700)
        return 512 * (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before)

    if not can_read_directly(path) or not from_device(True):
        pytest.skip("this file system does not count direct reads")
    from_device(False)
    assert from_device(False) < 700 * x[0].nbytes <= from_device(True)


@pytest.mark.parametrize("codec", ["none", "lz4"])
@pytest.mark.parametrize("damage", ["flip", "cut", "delete", "swap"])
def test_damage_after_a_first_read_is_found_and_named(tmp_path, codec, damage):
    """The first read has checked the shard's index, and learned finer checksums."""
    x = np.random.default_rng(0).integers(2**32, size=(4096, 8), dtype=np.uint32)
    reader = reader_of(write_store(tmp_path, [x], chunk_rows=1024, chunks_per_shard=2, codec=codec))
    windows(reader, np.array([0]), 4096)
    first, second = sorted(tmp_path.glob("parts/*/features/c/*/0"))
    good = second.read_bytes()
    flipped = good[:99] + bytes([good[99] ^ 1]) + good[100:]
    second.write_bytes({"flip": flipped, "swap": first.read_bytes()}.get(damage, good[:90]))
    if damage == "delete":
        second.unlink()
    with pytest.raises(sw.ShardwinError, match=r"damaged: parts/\w+/features/c/1/0"):
        windows(reader, np.array([2050]), 4)


def test_no_flipped_byte_of_a_window_is_delivered(tmp_path):
    x = np.random.default_rng(0).integers(2**32, size=(2048, 8), dtype=np.uint32)
    reader = reader_of(write_store(tmp_path, [x], chunk_rows=1024, codec="none"))
    windows(reader, np.array([0]), 2048)
    (shard,) = tmp_path.glob("parts/*/features/c/*/0")
    good = shard.read_bytes()
    for row in range(1000, 1040):
        offset = good.index(x[row].tobytes()) + row % 32
        shard.write_bytes(good[:offset] + bytes([good[offset] ^ 16]) + good[offset + 1 :])
        with pytest.raises(sw.ShardwinError, match="damaged"):
            windows(reader, np.array([1000]), 40)


@settings(max_examples=200)
@given(st.integers(0, 2**32), st.sampled_from([-(2**62), -1, 0, 1, 5, 4096, 2**31, 2**40, 2**62]))
def test_no_entry_of_a_damaged_index_leads_it_outside_its_memory(tmp_path_factory, seed, number):
    """The index gets a valid checksum, so that its numbers are believed."""
    x = np.random.default_rng(0).integers(9, size=(64, 8), dtype=np.uint32)
    folder = tmp_path_factory.mktemp("index")
    write_store(folder, [x], chunk_rows=16, codec=["none", "lz4"][seed % 2])
    (shard,) = folder.glob("parts/*/features/c/*/0")
    content = shard.read_bytes()
    index = np.frombuffer(content[-68:-4], np.int64).copy()
    is_changed = index[seed // 2 % 8] != number
    index[seed // 2 % 8] = number
    shard.write_bytes(content[:-68] + index.tobytes() + crc32c(index.tobytes()).to_bytes(4, "little"))
    if is_changed:
        with pytest.raises(sw.ShardwinError, match="damaged"):
            windows(reader_of(folder), np.array([0]), 64)


@settings(max_examples=30)
@given(st.integers(0, 2**32), st.booleans())
def test_a_sources_checksums_are_right_however_it_is_cut(seed, compiled):
    rng = np.random.default_rng(seed)
    pitch, rows, offset = (int(rng.integers(low, high)) for low, high in ((5, 3000), (1, 900), (0, 5000)))
    cuts = np.sort(rng.choice(pitch + 1, 4, replace=False)).tolist()
    columns = (cuts[2], cuts[3]), (cuts[0], cuts[1])
    content = rng.bytes(offset + (rows - 1) * pitch + cuts[3] + int(rng.choice([0, 1, 9000])))
    link = SourceLink(len(content), 0, offset, pitch, rows, columns, ((0, rows),), "source")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "engine", kernels.engine if compiled else None)
        checksums = FileChecksums(link, 64, lambda start, size: memoryview(content)[start : start + size])
        for start in np.sort(rng.integers(0, len(content), 4)).tolist():
            checksums.offer(start, memoryview(content)[start : start + int(rng.integers(200_000))])
        whole, entries = checksums.finish()
    edges = [*range(0, rows, link.unit_rows(64)), rows]
    assert whole == crc32c(content)
    assert np.frombuffer(entries, "<u4").tolist() == [
        crc32c(content[: offset + row * pitch]) for row in edges
    ]


def mapped_files(folder):
    return [line for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line]


@pytest.mark.skipif(sys.platform != "linux", reason="maps are listed in /proc")
def test_a_mapped_page_that_is_gone_fails_the_compiled_read_and_not_the_process(tmp_path, monkeypatch):
    x = np.random.default_rng(0).standard_normal((50_000, 8), np.float32)
    reader = reader_of(write_store(tmp_path / "store", [x], chunk_rows=4096, chunks_per_shard=64))
    starts = np.arange(0, 49_000, 500)
    windows(reader, starts, 16)
    assert len(mapped_files(tmp_path)) == 1
    # A file that shrinks between two reads is seen by its size. This map loses its pages as if it had during one.
    (shard,) = (tmp_path / "store").glob("parts/*/features/c/0/0")
    with open(shutil.copy(shard, tmp_path / "copy"), "r+b") as file:
        shrunk = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
        file.truncate(4096)
    maps = reader._layers[0][1][1]
    own, maps[0, 0] = maps[0, 0], shrunk.ctypes.data
    plain_reads = []
    read = FieldReader._read_in_python
    monkeypatch.setattr(FieldReader, "_read_in_python", lambda *given: plain_reads.append(read(*given)))
    got, _ = windows(reader, starts, 16)
    maps[0, 0] = own
    np.testing.assert_array_equal(got, x[starts[:, None] + np.arange(16)])
    assert len(plain_reads) == 1
    del reader
    assert not mapped_files(tmp_path / "store")
