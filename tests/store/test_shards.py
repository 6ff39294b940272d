import json
import zlib

import numpy as np
import pytest
import xarray
import zarr
from hypothesis import given
from hypothesis import strategies as st

from shardwin.errors import ShardwinError
from shardwin.io.opening import open_storage
from shardwin.store.checksum import crc32c, joined_crc, zip_crc
from shardwin.store.codecs import CODECS, COMPRESSIONS
from shardwin.store.manifest import read_manifest, read_parts
from shardwin.store.schema import ArraySpec
from shardwin.store.shards import ShardedArray
from shardwin.store.zarr_json import array_metadata
from tests.stores import bursts, positions, write_store


def features_of(path, once=False):
    storage = open_storage(path)
    manifest = read_manifest(storage)
    (part,), schema = read_parts(storage, manifest), manifest.schema
    spec, where = schema.spec("features"), part.arrays["features"].path
    return ShardedArray(storage, where, spec, part.rows, schema.chunks_per_shard, once=once)


@given(
    st.integers(1, 777).flatmap(lambda size: st.lists(st.binary(min_size=size, max_size=size), min_size=1))
)
def test_checksums_join(runs):
    assert crc32c(b"123456789") == 0xE3069283
    assert joined_crc(map(crc32c, runs), len(runs[0])) == crc32c(b"".join(runs))
    assert joined_crc(map(zip_crc, runs), len(runs[0]), zip_crc) == zlib.crc32(b"".join(runs))


@pytest.mark.parametrize("per_shard", [None, 3])
@pytest.mark.parametrize("codec", CODECS)
def test_the_metadata_is_what_zarr_python_writes(codec, per_shard):
    for dtype, row_shape in [
        ("float32", (5,)),
        ("bool", ()),
        ("int8", (2,)),
        ("float16", (5, 2)),
        ("uint64", ()),
    ]:
        spec = ArraySpec(dtype, row_shape, 16, codec, tuple("abc"[: len(row_shape) + 1]))
        filters, compressors = [], [{"name": "crc32c"}]
        if how := COMPRESSIONS.get(codec):
            order = list(range(len(row_shape), -1, -1))
            filters = [{"name": "transpose", "configuration": {"order": order}}] * how.by_column
            blosc = {"cname": how.compressor, "clevel": how.level, "shuffle": how.shuffle, "blocksize": 0}
            compressors.insert(
                0, {"name": "blosc", "configuration": blosc | {"typesize": np.dtype(dtype).itemsize}}
            )
        files = {}
        zarr.create_array(
            zarr.storage.MemoryStore(files),
            shape=(100, *row_shape),
            dtype=dtype,
            chunks=(16, *row_shape),
            shards=per_shard and (16 * per_shard, *row_shape),
            filters=filters,
            compressors=compressors,
            dimension_names=spec.dimensions,
            attributes={"unit": "µm"},
        )
        ours = array_metadata(spec, 100, per_shard, {"unit": "µm"})
        assert json.loads(ours) == json.loads(files["zarr.json"].to_bytes())


@pytest.mark.parametrize("once", [False, True])
@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize(("rows", "columns", "chunk_rows"), [(1, 1, 16), (300, 3, 16), (5000, 128, 512)])
def test_every_reader_sees_the_same_rows(tmp_path, codec, once, rows, columns, chunk_rows):
    x, labels = positions(0, rows, columns), bursts(np.random.default_rng(0), rows)
    write_store(tmp_path, [x], [labels], [np.arange(rows)], codec=codec, chunk_rows=chunk_rows)
    array = features_of(tmp_path, once)
    for start, stop in [(0, rows), (rows // 3, rows // 2), (rows - 1, rows)]:
        np.testing.assert_array_equal(array.read(start, stop), x[start:stop])
    np.testing.assert_array_equal(zarr.open_group(tmp_path, mode="r")[array.path][:], x)
    tree = xarray.open_datatree(tmp_path, engine="zarr", consolidated=False)
    part = tree[array.path.removesuffix("/features")]
    np.testing.assert_array_equal(part["features"], x)
    np.testing.assert_array_equal(part["labels"], labels)


@pytest.mark.parametrize("codec", CODECS)
def test_no_flipped_bit_goes_unseen(tmp_path, codec):
    write_store(tmp_path, [positions(0, 40)], codec=codec)
    (shard,) = tmp_path.glob("parts/*/features/c/0/0")
    good = shard.read_bytes()
    for byte in range(0, len(good), 3):
        shard.write_bytes(good[:byte] + bytes([good[byte] ^ 1 << byte % 8]) + good[byte + 1 :])
        with pytest.raises(ShardwinError, match=r"damaged.*features/c/0/0.*shardwin verify"):
            features_of(tmp_path).read(0, 40)
