"""Format 2: any rows can be read and checked alone, and only the rows that were written there pass."""

import mmap
import os
import pickle
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import shardwin as sw
from shardwin.errors import DamagedStoreError
from shardwin.ingest import upgrade, verify
from shardwin.io.opening import add_cache, open_storage
from shardwin.io.storage import ReadCost
from shardwin.store.checksum import crc32c
from shardwin.store.read.extents import ExtentTable
from shardwin.store.read.reading import RowReader
from shardwin.store.read.snapshot import open_snapshot
from shardwin.store.schema import ArraySpec
from shardwin.util.lru import LruCache
from tests.stores import positions, write_store

WIDE = {"chunk_rows": 512, "chunks_per_shard": 3}


def part_of(store, options=None, once=False):
    return replace(open_snapshot(open_storage(store, options)).parts[0], once=once)


def read(part, start, stop, field="features"):
    """The rows as Python reads them, and the bytes that they cost."""
    cost = ReadCost()
    return part.read(field, start, stop, cost), cost.bytes


def flip(path, place):
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)


def swap(one, other):
    data = one.read_bytes()
    one.write_bytes(other.read_bytes())
    other.write_bytes(data)


@pytest.mark.parametrize(
    ("columns", "chunk_rows", "codec", "unit"),
    [
        (200, 512, "none", 64),
        (8, 4096, "none", 1024),
        (200, 100, "none", 50),
        (200, 509, "none", 509),
        (3, 16, "none", 16),
        (99_999, 2, "none", 1),
        (200, 512, "lz4", 512),
    ],
)
def test_the_size_of_a_unit(columns, chunk_rows, codec, unit):
    assert ArraySpec("float32", (columns,), chunk_rows, codec, ()).unit_rows == unit


@pytest.mark.parametrize("once", [False, True])
@pytest.mark.parametrize(
    ("layout", "unit"),
    [
        (WIDE, 64),
        ({"chunk_rows": 100}, 50),
        ({"chunk_rows": 1, "chunks_per_shard": 2000}, 1),
        (WIDE | {"codec": "lz4"}, 512),
        (WIDE | {"format": 1}, 512),
    ],
)
def test_any_range_of_rows(tmp_path, layout, unit, once):
    x = positions(0, 4000, 200)
    part = part_of(write_store(tmp_path, [x], **layout), once=once)
    assert part.array("features").unit_rows == unit
    rng = np.random.default_rng(0)
    edges = [(0, 1), (5, 5), (64, 128), (511, 513), (512, 1024), (1022, 1023), (1535, 1537), (1, 4000)]
    for start, stop in edges + np.sort(rng.integers(0, 4001, (25, 2))).tolist():
        np.testing.assert_array_equal(read(part, start, stop)[0], x[start:stop])


def test_a_window_is_one_read_of_its_units(tmp_path, monkeypatch):
    part = part_of(write_store(tmp_path, [positions(0, 1500, 200)], **WIDE))
    assert read(part, 70, 80)[1] == 64 * 800
    calls = []
    preadv = os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: calls.append(1) or preadv(*arguments))
    assert read(part, 100, 612)[1] == 9 * 64 * 800 + 4096  # With what lies between two chunks.
    assert len(calls) == 1


@pytest.mark.parametrize("once", [False, True])
def test_damage_is_seen_in_just_the_units_that_are_read(tmp_path, once):
    x = positions(0, 1500, 200)
    (shard,) = write_store(tmp_path, [x], **WIDE).glob("parts/*/features/c/0/0")
    flip(shard, 130 * 800)
    part = part_of(tmp_path, once=once)
    for start, stop in [(130, 131), (100, 129), (191, 600)]:
        with pytest.raises(DamagedStoreError, match="features/c/0/0 has a chunk that fails its checksum"):
            read(part, start, stop)
    np.testing.assert_array_equal(read(part, 192, 600)[0], x[192:600])
    os.truncate(shard, 400 * 800)
    with pytest.raises(DamagedStoreError, match="features/c/0/0 is cut short"):
        read(part, 192, 600)


@pytest.mark.parametrize("codec", ["none", "lz4"])
@pytest.mark.parametrize("field", ["features", "targets", "mask", "time", "labels:default", "moments"])
@pytest.mark.parametrize("other", ["shard", "part", "store"])
def test_a_swapped_or_foreign_shard_is_an_error_at_the_read(tmp_path, codec, field, other):
    def store(name, seed):
        rng = np.random.default_rng(seed)
        x = list(rng.random((2, 256, 3), np.float32))
        labels = list(rng.integers(0, 3, (2, 256), np.int32))
        times = list(rng.integers(1, 9, (2, 256)).cumsum(1))
        mask = list(rng.random((2, 256)) < 0.5)
        return write_store(tmp_path / name, x, labels, times, x, mask, codec=codec, chunks_per_shard=2)

    def shards(path, number):
        folder = path / open_snapshot(open_storage(path)).parts[number].arrays[field].path
        return sorted(file for file in folder.glob("c/**/*") if file.is_file())

    mine = store("mine", 0)
    victim, neighbour = shards(mine, 0)[:2]
    others = {"shard": neighbour, "part": shards(mine, 1)[0]}
    swap(victim, others.get(other) or shards(store("theirs", 1), 0)[0])
    message = f"{victim.relative_to(mine)} has sound chunks, but not those that were written"
    part = part_of(mine)
    table = ExtentTable.of(open_snapshot(open_storage(mine)))
    one = np.ones(1, np.int64)
    for attempt in (
        lambda: part.read(field, 0, 2),
        lambda: RowReader(table).read(field, one, one, ReadCost()),
        lambda: verify(mine),
    ):
        with pytest.raises(DamagedStoreError, match=message):
            attempt()


def test_training_stops_at_a_swapped_shard(tmp_path):
    write_store(tmp_path, [positions(0, 256), positions(1, 256)])
    swap(*tmp_path.glob("parts/*/features/c/1/0"))
    with pytest.raises(DamagedStoreError, match="features/c/1/0"):
        list(sw.WindowDataset(sw.open(tmp_path), sw.Window(4, target=None), 16))


def swap_pages(table, _):
    data = table.read_bytes()
    table.write_bytes(data[4096:8192] + data[:4096] + data[8192:])


@pytest.mark.parametrize(
    "damage",
    [
        lambda table, _: table.unlink(),
        lambda table, _: os.truncate(table, 4000),
        lambda table, _: flip(table, 9),
        lambda table, other: shutil.copy(other, table),
        swap_pages,
    ],
    ids=["missing", "cut", "flipped", "foreign", "pages swapped"],
)
def test_a_damaged_table_is_an_error_and_is_written_again(tmp_path, damage):
    write_store(tmp_path, [positions(0, 2500), positions(1, 2500)], chunk_rows=1, chunks_per_shard=4096)
    parts = open_snapshot(open_storage(tmp_path)).parts
    table, other = (tmp_path / part.arrays["features"].path / "checksums" for part in parts)
    right = table.read_bytes()
    damage(table, other)
    with pytest.raises(DamagedStoreError, match=r"features/checksums .*features/c/0/0 cannot be checked"):
        sw.open(tmp_path).read(0, 0, 5)
    with pytest.raises(DamagedStoreError, match=r"(?s)features/checksums .*shardwin repair"):
        verify(tmp_path)
    assert upgrade(tmp_path) == 1
    assert table.read_bytes() == right


def test_an_array_that_comes_with_its_own_table_is_still_foreign(tmp_path):
    write_store(tmp_path, [positions(0, 100), positions(1, 100)])
    shutil.copytree(*tmp_path.glob("parts/*/features"), dirs_exist_ok=True)
    with pytest.raises(DamagedStoreError, match="table of another array"):
        [sw.open(tmp_path).read(series) for series in (0, 1)]
    with pytest.raises(DamagedStoreError, match="not those that were written"):
        upgrade(tmp_path)


def test_the_table_is_as_the_format_page_says(tmp_path):
    x = positions(0, 1024, 200)
    part = part_of(write_store(tmp_path, [x], **WIDE))
    record = part.arrays["features"]
    entries = np.array([crc32c(x[:stop].tobytes()) for stop in range(0, 1025, 64)], "<u4").tobytes()
    seal = crc32c(record.digest.to_bytes(4, "little") + bytes(8) + entries)
    assert (tmp_path / record.path / "checksums").read_bytes() == entries + seal.to_bytes(4, "little")


def test_only_the_needed_page_is_loaded_and_few_are_kept(tmp_path, monkeypatch):
    write_store(tmp_path, [positions(0, 5000)], chunk_rows=1, chunks_per_shard=8192)
    monkeypatch.setattr("shardwin.store.checksum_table._pages", LruCache(10_000))
    part = part_of(tmp_path)
    loaded = []
    read_into = part.storage.read_into

    def watched(key, offset, buffers, **options):
        if key.endswith("checksums"):
            loaded.append((offset, len(buffers[0])))
        return read_into(key, offset, buffers, **options)

    part.storage.read_into = watched
    for start in (2100, 2200, 10, 1100, 2100):
        read(part, start, start + 5)
    assert loaded == [(8192, 4096), (0, 4096), (4096, 4096), (8192, 4096)]


def test_a_part_travels_without_what_it_has_opened(tmp_path):
    part = part_of(write_store(tmp_path, [positions(0, 100)]))
    size = len(pickle.dumps(part))
    read(part, 1, 9)
    assert len(pickle.dumps(part)) == size
    assert pickle.loads(pickle.dumps(part)).schema.has_tables


@pytest.mark.skipif(not shutil.which("fincore"), reason="it needs fincore, of util-linux")
@pytest.mark.parametrize("layout", [{}, {"codec": "lz4"}, {"format": 1}])
def test_random_reads_of_a_large_store_stay_out_of_the_page_cache(tmp_path, layout):
    x = np.random.default_rng(0).random((8192, 200), np.float32)
    (shard,) = write_store(tmp_path, [x], chunk_rows=512, chunks_per_shard=16, **layout).glob(
        "*/*/fea*/c/0/0"
    )

    def cached_bytes():
        return int(subprocess.check_output(["fincore", "-nb", "-o", "RES", shard]))

    with shard.open("rb") as file:
        os.fsync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached_bytes():
        pytest.skip("the temporary folder is in RAM")
    part = part_of(tmp_path, once=True)
    for start in (0, 3, 700, 2048, 5000):
        np.testing.assert_array_equal(read(part, start, start + 512)[0], x[start : start + 512])
    assert cached_bytes() < 50_000


def test_unaligned_memory_leaves_direct_reads_on(tmp_path):
    (tmp_path / "file").write_bytes(bytes(range(256)) * 64)
    storage = open_storage(tmp_path)
    memory = memoryview(mmap.mmap(-1, 8192))
    storage.read_into("file", 0, [memory[:4096]], once=True)
    if not storage.direct:
        pytest.skip("the temporary folder's file system has no direct I/O")
    assert storage.read_into("file", 0, [memory[1:4097]], once=True) == 4096
    assert memory[1:4097] == bytes(range(256)) * 16
    assert storage.direct


def test_a_window_is_one_request_to_a_bucket(s3, tmp_path):
    x = positions(0, 1500, 200)
    part = part_of(s3.upload(write_store(tmp_path, [x], **WIDE)), s3.options, once=True)
    read(part, 0, 1)
    s3.requests.clear()
    rows, size = read(part, 100, 612)
    np.testing.assert_array_equal(rows, x[100:612])
    assert [last - first + 1 for first, last in (r.range for r in s3.requests)] == [size] == [464_896]
    s3.fault = lambda request: None if s3.faults else "flip"
    np.testing.assert_array_equal(read(part, 100, 612)[0], x[100:612])
    assert s3.faults == ["flip"]


def test_windows_fill_the_disk_cache_and_are_served_from_it(s3, tmp_path):
    x = positions(0, 1500, 200)
    url = s3.upload(write_store(tmp_path / "store", [x], **WIDE))

    def cached_part():
        part = part_of(url, s3.options)
        add_cache(part.storage, tmp_path / "cache", "1MB")
        s3.requests.clear()
        return part

    read(cached_part(), 100, 612)
    part = cached_part()
    assert read(part, 70, 80)[1] == 64 * 800
    assert not s3.requests
    read(part, 1100, 1110)  # Its chunk finds no room, so the next read fetches only units.
    assert read(part, 1100, 1110)[1] == 64 * 800
    (entry,) = (tmp_path / "cache").rglob("*features~c~0~0")
    flip(entry, 4096 + 75 * 800)
    np.testing.assert_array_equal(read(cached_part(), 70, 1200)[0], x[70:1200])
