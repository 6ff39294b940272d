"""PyTorch, NumPy, HDF5 and Zarr sources."""

import os
import pickle
import zipfile

import h5py
import numcodecs
import numpy as np
import pytest
import torch
import zarr

import shardwin as sw
from shardwin.ingest import ingest
from tests.ingest.helpers import ingested, refusal, write

pytestmark = pytest.mark.usefixtures("small_batches")

X = np.random.default_rng(0).normal(size=(101, 5)).astype(np.float32)
Y = np.arange(101) // 7 % 3
TX, TY = torch.from_numpy(X), torch.from_numpy(Y)
JOINED = torch.cat([TX, TY[:, None].float()], 1)


def rezip(path, change=lambda name, data: data, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, change(name, data))


SAVED = {
    "tensor": (JOINED, {"label": -1}),
    "dict": ({"x": TX, "y": TY, "rate": 100.0, "site": "a", "none": None}, {"label": "y"}),
    "tuple": ((TX, TY), {"label": 1}),
    "tuple, last column": ([TX, TY[:, None]], {"label": "-1"}),
    "nested": ({"a": {"x": TX, "mean": TX.mean(0)}, "y": Y.tolist()}, {"features": "a/x", "label": "y"}),
    "numpy": ({"x": np.asfortranarray(X), "y": Y.astype(">i2"), "n": np.float32(3)}, {"label": "y"}),
    "columns": ({**{f"c{i}": TX[:, i] for i in range(5)}, "y": TY}, {"label": "y"}),
    "strided view": ((TX.repeat_interleave(9, 0)[::9], TY), {"label": 1}),
    "offset view": (torch.cat([JOINED * 0, JOINED])[101:], {"label": -1}),
    "column-major": (JOINED.T.contiguous().T, {"label": -1}),
    "channels first": ((TX.T.contiguous(), TY), {"label": 1, "transpose": True}),
    "parameter": ((torch.nn.Parameter(TX), TY), {"label": 1}),
}


@pytest.mark.parametrize("container", ["zip", "legacy", "deflated"])
@pytest.mark.parametrize("form", SAVED)
def test_what_torch_saves(tmp_path, out, form, container):
    saved, options = SAVED[form]
    torch.save(saved, path := tmp_path / "a.pth", _use_new_zipfile_serialization=container != "legacy")
    if container == "deflated":
        rezip(path)
    got = ingested(path, out, **options)
    np.testing.assert_array_equal(got.x, X, strict=True)
    np.testing.assert_array_equal(got.y, Y)


@pytest.mark.parametrize(
    "name", ["float16", "bfloat16", "float64", "int16", "uint8", "uint16", "int64", "bool"]
)
def test_a_tensor_keeps_its_dtype(tmp_path, out, name):
    tensor = (TX.abs() * 20).to(getattr(torch, name))
    torch.save(tensor, tmp_path / "a.pt")
    widened = {"bfloat16": torch.float32, "bool": torch.uint8}.get(name, tensor.dtype)
    np.testing.assert_array_equal(ingested(tmp_path / "a.pt", out).x, tensor.to(widened).numpy(), strict=True)


def test_saved_from_cuda(tmp_path, out):
    torch.save(TX, path := tmp_path / "a.pth")
    rezip(path, lambda name, data: data.replace(b"\x03\0\0\0cpu", b"\x06\0\0\0cuda:0"), zipfile.ZIP_STORED)
    assert b"cuda:0" in path.read_bytes()
    np.testing.assert_array_equal(ingested(path, out).x, X)


def test_pickled_code_is_never_run(tmp_path, out):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"x": TX, "more": Maker()}, tmp_path / "a.pth")
    np.save(tmp_path / "b.npy", np.array([Maker()]))
    write(tmp_path / "c.pth", pickle.dumps(Maker()))
    for name in ("a.pth", "b.npy", "c.pth"):
        assert "could run code" in refusal(tmp_path / name, out)
    assert not (tmp_path / "made").exists()
    assert not out.exists()


def test_a_cycle_is_refused(tmp_path, out):
    cycle = {"x": TX}
    cycle["self"] = cycle
    torch.save(cycle, tmp_path / "a.pth")
    assert "nested more than" in refusal(tmp_path / "a.pth", out)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f4", ">f4", ">f8"])
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_numpy_in_any_order(tmp_path, out, save, dtype, order):
    save(tmp_path / "a", JOINED.numpy().astype(dtype, order=order))
    got = ingested(tmp_path, out, label=-1)
    np.testing.assert_array_equal(got.x, X.astype(dtype[1:]), strict=True)
    np.testing.assert_array_equal(got.y, Y)


def test_a_record_array_with_dates_and_strings(tmp_path, out):
    rows = np.zeros(101, [("t", "M8[s]"), ("v", "f4"), ("state", "U4")])
    rows["t"], rows["v"], rows["state"] = np.arange(101), X[:, 0], np.array(["b", "a", "c"])[Y]
    got = ingested(write(tmp_path / "a.npy", rows), out, time="t", label="state")
    assert (got.columns, got.labels) == (["v"], rows["state"].tolist())
    np.testing.assert_array_equal(got.time, np.arange(101) * 10**9)


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.pth", "legacy.pth"])
def test_a_cut_file_is_refused_wherever_it_is_cut(tmp_path, out, name):
    path = tmp_path / name
    if name.endswith("pth"):
        torch.save(TX, path, _use_new_zipfile_serialization=name == "a.pth")
    else:
        (np.save if name == "a.npy" else np.savez)(path, X)
    whole = path.read_bytes()
    for size in np.linspace(0, len(whole) - 1, 12).astype(int):
        assert name in refusal(write(path, whole[:size]), out)


@pytest.mark.parametrize("name", ["a.npz", "a.pth"])
def test_a_flipped_bit_in_a_zip_is_noticed(tmp_path, out, name):
    path = tmp_path / name
    np.savez(path, X) if name == "a.npz" else torch.save(TX, path)
    data = bytearray(path.read_bytes())
    data[data.index(X[50].tobytes())] ^= 1
    assert "checksum" in refusal(write(path, bytes(data)), out)


def test_a_header_that_claims_too_much(tmp_path, out):
    with open(tmp_path / "a.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": (10**12, 9)}
        )
    assert "claims" in refusal(tmp_path / "a.npy", out)
    torch.save(TX[:1].expand(10**12, 5), tmp_path / "a.pth")
    assert "claims" in refusal(tmp_path / "a.pth", out)


def test_arrays_of_other_lengths_are_not_dropped_unasked(tmp_path, out):
    np.savez(path := tmp_path / "a.npz", train=X, test=X[:30])
    assert "'test' has shape (30, 5)" in refusal(path, out)
    assert "does not fit the 101 rows" in refusal(path, out, features="train", label="test")
    np.testing.assert_array_equal(ingested(path, out, features="test").x, X[:30])


def test_ten_thousand_columns_are_ordinary_and_a_million_are_not(tmp_path, out):
    wide = np.arange(30_000, dtype=np.float32).reshape(3, -1)
    np.testing.assert_array_equal(ingested(write(tmp_path / "a.npy", wide), out).x, wide)
    message = refusal(write(tmp_path / "b.npy", np.zeros((2, 10**6), np.int8)), tmp_path / "other")
    assert "limit is 100,000" in message and "--transpose" in message


def test_targets_and_masks_lie_apart(tmp_path, out):
    np.savez(path := tmp_path / "a.npz", x=X, y=X[:, :2].astype(float), seen=X > 0)
    assert "is not 0 or 1" in refusal(path, out, mask="x.0")
    got = ingested(path, out, targets="y", mask="seen", features=["x.3", "x.1"])
    np.testing.assert_array_equal(got.x, X[:, [3, 1]])
    np.testing.assert_array_equal(got.fields["targets"], X[:, :2].astype(float), strict=True)
    np.testing.assert_array_equal(got.fields["mask"], X > 0, strict=True)


def test_no_value_is_rounded_unasked(tmp_path, out):
    ingested(write(tmp_path / "a.npy", X), out)
    finer = X.astype(float)
    finer[60, 2] = 0.1
    assert "data row 60 (from 0), column '2': 0.1 does not fit" in refusal(
        write(tmp_path / "b.npy", finer), out
    )
    both = ingested(tmp_path / "*.npy", tmp_path / "both")
    np.testing.assert_array_equal(both.x, np.concatenate([X, finer]), strict=True)
    assert ingested(tmp_path / "b.npy", out, dtype="float32").x[161, 2] == np.float32(0.1)
    assert "does not fit" in refusal(write(tmp_path / "c.npy", X * 1e6), tmp_path / "half", dtype=np.float16)


def test_hdf5(tmp_path, out):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("run/x", data=X.T, chunks=(5, 30), compression="gzip")
        file["run/y"] = np.array(["b", "a", "c"], object)[Y].astype(h5py.string_dtype())
        file["run/loop"] = file["run"]
        file["elsewhere"] = h5py.ExternalLink("other.h5", "/x")
        file.create_dataset("unwritten", (10**12, 5), "f4", chunks=(100, 5))
    assert "link to another file" in refusal(tmp_path / "a.h5", out, drop="unwritten", transpose=True)
    assert "not all of it was written" in refusal(tmp_path / "a.h5", out, features="unwritten")
    got = ingested(tmp_path / "a.h5", out, features="run/x", label="run/y", transpose=True)
    np.testing.assert_array_equal(got.x, X)
    assert got.labels == ["bac"[y] for y in Y]


@pytest.mark.parametrize("version", [2, 3])
def test_zarr(tmp_path, out, version):
    group = zarr.open_group(tmp_path / "raw" / "a.zarr", mode="w", zarr_format=version)
    group.create_array("x", data=X, chunks=(30, 2))
    group.create_array("y", data=Y)
    got = ingested(tmp_path / "raw", out, label="y")
    np.testing.assert_array_equal(got.x, X)
    assert (got.names, got.labels) == (["a.zarr"], Y.tolist())
    assert "shardwin store already" in refusal(out, tmp_path / "again")


@pytest.mark.filterwarnings("ignore:The Pickle codec is deprecated")
def test_zarr_that_would_unpickle_or_is_not_there(tmp_path, out):
    zarr.create_array(
        tmp_path / "a.zarr", shape=(9,), dtype="f4", zarr_format=2, filters=[numcodecs.Pickle()]
    )
    assert "pickle" in refusal(tmp_path / "a.zarr", out).partition("a.zarr")[2]
    zarr.create_array(tmp_path / "b.zarr", shape=(10**12, 4), chunks=(100, 4), dtype="f4")
    assert "claims shape" in refusal(tmp_path / "b.zarr", out)


def test_only_rows_that_shrink_well_in_a_bucket_are_compressed_unasked(tmp_path, monkeypatch, s3):
    noise = np.random.default_rng(1).normal(size=(4000, 20)).astype(np.float32)
    assert ingested(write(tmp_path / "a.npy", noise), tmp_path / "a").schema.codec == "none"
    assert ingested(write(tmp_path / "b.npy", np.zeros_like(noise)), tmp_path / "b").schema.codec == "none"
    for name, codec, chunk_rows in (("a", "none", 4096), ("b", "lz4", 1024)):
        url = f"{s3.url}/{name}"
        ingest(tmp_path / f"{name}.npy", url, storage_options=s3.options, quiet=True)
        schema = sw.open(url, storage_options=s3.options)._view.snapshot.schema
        assert (schema.codec, schema.chunk_rows) == (codec, chunk_rows)
    chosen = ingested(tmp_path / "a.npy", tmp_path / "c", codec="zstd", chunk_rows=100)
    assert (chosen.schema.codec, chosen.schema.chunk_rows) == ("zstd", 100)
    np.testing.assert_array_equal(chosen.x, noise)
