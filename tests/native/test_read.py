"""The compiled reader against the plain one, and against arguments that a damaged store could lead to."""

import mmap
import os
import resource
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwin as sw
from shardwin import kernels
from shardwin.storage.local import LocalStorage
from shardwin.store.bulk import ArrayRead, read_many
from shardwin.store.checksum import crc32c
from shardwin.store.checksum_table import table_file
from shardwin.store.file_checksums import FileChecksums
from shardwin.store.index import ArrayRecord
from shardwin.store.linked_array import LinkedArray
from shardwin.store.links import SourceLink
from shardwin.store.schema import Schema
from shardwin.store.scratch import scratch
from shardwin.store.shards import ReadCost, ShardedArray
from tests.stores import write_store

pytestmark = pytest.mark.skipif(not kernels.read, reason="the compiled reader is not built")


@given(st.integers(0, 40_000), st.integers(0, 7), st.integers(0, 2**32 - 1))
def test_its_checksum_is_the_librarys(size, skip, before):
    data = np.random.default_rng(size).bytes(size)
    assert kernels.read.crc32c(memoryview(data)[skip:], before) == crc32c(data[skip:], before)


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    layouts = [
        (256, 200, {"chunk_rows": 128, "chunks_per_shard": 3, "codec": "none"}),
        (37, 1000, {"chunk_rows": 512, "chunks_per_shard": 1, "codec": "none"}),
        (1, 3000, {"chunk_rows": 2, "chunks_per_shard": 2000, "codec": "none"}),
        (3, 1000, {"chunk_rows": 64, "chunks_per_shard": 5, "codec": "lz4"}),
        (5, 300, {"chunk_rows": 64, "chunks_per_shard": 2, "codec": "zstd-columns"}),
    ]
    found = []
    for columns, rows, layout in layouts:
        x = np.random.default_rng(columns).standard_normal((5 * rows, columns), np.float32)
        found.append((x, write_store(tmp_path_factory.mktemp("store"), [x], **layout)))
    return found


def array_of(path, **changes):
    array = sw.open(path)._view.snapshot.parts[0].array("features")
    return ShardedArray(**{name: getattr(array, name) for name in array.__dataclass_fields__} | changes)


@settings(max_examples=60)
@given(st.integers(0, 3), st.booleans(), st.integers(0, 2**32))
def test_it_reads_any_ranges_by_itself_and_only_into_their_places(stores, which, once, seed):
    rng = np.random.default_rng(seed)
    x, path = stores[which]
    compressed = which == 3
    array = array_of(path, once=once and not compressed)
    grid = array.spec.chunk_rows if compressed or seed % 2 else 1
    reads = []
    fences = []
    for _ in range(5):
        start, stop = np.sort(rng.choice(len(x) // grid + 1, 2, replace=False)) * grid
        size = (stop - start) * x[0].nbytes
        shift = rng.choice([4096, 4100])
        fences.append(np.frombuffer(mmap.mmap(-1, size + 8192), np.uint8))
        out = fences[-1][shift:][:size].view(np.float32).reshape(stop - start, -1)
        reads.append(ArrayRead(array, int(start), int(stop), out))
    with pytest.MonkeyPatch.context() as patch:
        if not once or can_read_directly(path):
            patch.delattr(ShardedArray, "read_into")
        read_many(reads, ReadCost())
    for read, fence in zip(reads, fences, strict=True):
        np.testing.assert_array_equal(read.out, x[read.start : read.stop])
        read.out[:] = 0
        assert not fence.any()


@pytest.mark.parametrize("start", [0, 3], ids=["into place", "through pages"])
def test_a_direct_read_goes_to_the_device_although_the_file_is_cached(stores, start):
    x, path = stores[0]
    out = np.frombuffer(mmap.mmap(-1, 768 * x[0].nbytes), np.float32).reshape(768, -1)

    def from_device(read):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        read()
        return 512 * (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before)

    def compiled(once):
        return lambda: read_many([ArrayRead(array_of(path, once=once), start, start + 768, out)], ReadCost())

    if from_device(lambda: array_of(path, once=True).read_into(0, 768, out, ReadCost())) < out.nbytes:
        pytest.skip("this file system does not count direct reads")
    compiled(False)()
    assert from_device(compiled(False)) < out.nbytes <= from_device(compiled(True))


def can_read_directly(path):
    try:
        os.close(os.open(path / "zarr.json", os.O_RDONLY | os.O_DIRECT))
    except (OSError, AttributeError):
        return False
    return True


@pytest.mark.parametrize("codec", ["none", "lz4"])
@pytest.mark.parametrize("damage", ["flip", "cut", "delete", "swap"])
def test_damage_after_the_index_was_read_is_explained_by_the_plain_reader(tmp_path, codec, damage):
    x = np.random.default_rng(0).integers(2**32, size=(64, 8), dtype=np.uint32)
    array = array_of(write_store(tmp_path, [x], chunk_rows=16, chunks_per_shard=2, codec=codec))
    read = ArrayRead(array, 0, 64, np.empty_like(x))
    read_many([read], ReadCost())
    first, second = sorted(tmp_path.glob("parts/*/features/c/*/0"))
    good = second.read_bytes()
    flipped = good[:99] + bytes([good[99] ^ 1]) + good[100:]
    second.write_bytes({"flip": flipped, "swap": first.read_bytes()}.get(damage, good[:700]))
    if damage == "delete":
        second.unlink()
    with pytest.raises(sw.ShardwinError, match=r"damaged: parts/\w+/features/c/1/0"):
        read_many([read], ReadCost())


NUMBERS = st.sampled_from([-(2**63), -1, 0, 1, 5, 64, 68, 4096, 8192, 2**31, 2**40, 2**63 - 1])


@settings(max_examples=400)
@given(
    st.booleans(),
    st.tuples(*[NUMBERS] * 4),
    st.tuples(*[st.sampled_from([-1, 0, 3, 4096])] * 2),
    st.integers(0, 200),
)
def test_no_numbers_lead_it_outside_its_memory(stores, direct, place, margins, size):
    path = os.fsencode(next(stores[0][1].glob("parts/*/features/c/0/0")))
    fence = np.zeros(size + 16, np.uint8)
    try:
        sound = kernels.read.read(
            ((path, direct, *place, *margins, 1, 2, fence[8 : 8 + size].data),), scratch
        )[0]
    except ValueError:
        sound = b"\0"
    assert sound == b"\0" and not fence[:8].any() and not fence[-8:].any()


@settings(max_examples=400)
@given(
    st.booleans(),
    st.sampled_from([0, 8, 64, 2**39]),
    st.tuples(*[st.sampled_from([0, 8, 64])] * 3),
    st.tuples(*[st.sampled_from([-1, 0, 1, 4, 8, 16, 2**39, 2**63 - 1])] * 6),
)
def test_no_numbers_spread_rows_outside_its_memory(stores, direct, chunk, place, numbers):
    path = next(stores[0][1].glob("parts/*/features/c/0/0"))
    row, out_row, *copy, size = numbers
    fence = np.zeros(64 + 16, np.uint8)
    spread = row if row < 2**39 else 2**41, out_row, np.array(copy).tobytes(), size and path.stat().st_size
    with suppress(ValueError):
        item = os.fsencode(path), direct, 3, chunk, chunk, *place, 1, 2, fence[8:-8].data, *spread
        assert kernels.read.read((item,), scratch)[0] == b"\0"
    assert not fence[:8].any() and not fence[-8:].any()


@settings(max_examples=30)
@given(st.integers(0, 2**32), st.booleans(), st.booleans())
def test_a_sources_checksums_and_rows_are_right_however_it_is_cut(tmp_path_factory, seed, compiled, once):
    rng = np.random.default_rng(seed)
    pitch, rows, offset = (int(rng.integers(low, high)) for low, high in ((5, 3000), (1, 900), (0, 5000)))
    cuts = np.sort(rng.choice(pitch + 1, 4, replace=False)).tolist()
    columns = (cuts[2], cuts[3]), (cuts[0], cuts[1])
    content = rng.bytes(offset + (rows - 1) * pitch + cuts[3] + int(rng.choice([0, 1, 9000])))
    folder = tmp_path_factory.mktemp("linked")
    (folder / "source").write_bytes(content)
    link = SourceLink(len(content), 0, offset, pitch, rows, columns, ((0, rows),), str(folder / "source"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "read", kernels.read if compiled else None)
        checksums = FileChecksums(link, 64, lambda start, size: memoryview(content)[start : start + size])
        for start in np.sort(rng.integers(0, len(content), 4)).tolist():
            checksums.offer(start, memoryview(content)[start : start + int(rng.integers(200_000))])
        whole, entries = checksums.finish()
        edges = [*range(0, rows, link.unit_rows(64)), rows]
        assert whole == crc32c(content)
        assert np.frombuffer(entries, "<u4").tolist() == [
            crc32c(content[: offset + row * pitch]) for row in edges
        ]

        (folder / "checksums").write_bytes(table_file(entries, 5))
        wanted = [byte for span in columns for byte in range(*span)]
        schema = Schema(tuple(map(str, wanted)), "uint8", 64, 64)
        array = LinkedArray(LocalStorage(folder), schema, ArrayRecord(".", 0, 5, (link,)), once)
        start = int(rng.integers(rows))
        stop = int(rng.integers(start, rows)) + 1
        out = np.zeros((stop - start, len(wanted) + 3), np.uint8)
        if compiled and not once:
            patch.setattr(LinkedArray, "read_into", None)
        read_many([ArrayRead(array, start, stop, out, 2)], ReadCost())
    places = offset + pitch * np.arange(start, stop)[:, None] + wanted
    np.testing.assert_array_equal(out, np.pad(np.frombuffer(content, np.uint8)[places], ((0, 0), (2, 1))))
