import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwin as sw
from shardwin import kernels
from shardwin.native import gather
from shardwin.select.window import Rows
from tests.stores import positions, write_store

needs_compiler = pytest.mark.skipif(
    not shutil.which("cc"), reason="the kernel needs a C compiler to be built"
)


@pytest.fixture(params=[True, False], ids=["streaming stores", "plain stores"])
def either_stores(request):
    before = kernels.gather.use_streaming(request.param)
    yield
    kernels.gather.use_streaming(before)


@needs_compiler
@pytest.mark.usefixtures("either_stores")
@settings(max_examples=40)
@given(st.integers(0, 2**32), st.sampled_from(["u1", "i2", "f4", "f8"]), st.booleans())
def test_the_kernel_and_torch_equal_slicing(seed, dtype, transposed):
    rng = np.random.default_rng(seed)
    rows = Rows(int(rng.integers(3)), int(rng.integers(1, 70)), int(rng.choice([1, 1, 3])))
    table = rng.integers(0, 250, (300, rng.choice([1, 3, 8, 20, 37, 100]))).astype(dtype)
    count = min(5_000_000 // (rows.count * table[0].nbytes), 50_000) if seed % 5 == 1 else 9
    starts = np.append(rng.integers(0, 300 - rows.last, count), [0, 299 - rows.last])
    expected = table[starts[:, None] + np.arange(rows.first, rows.last + 1, rows.step)]
    expected = expected.transpose(0, 2, 1) if transposed else expected
    fenced = np.full(expected.size + 2, 255, dtype)
    out = fenced[1:-1].reshape(expected.shape)
    assert gather.with_kernel(table, rows, transposed, starts, out)
    assert np.array_equal(out, expected) and fenced[0] == fenced[-1] == 255
    out[...] = 0
    windows = gather.overlapping(torch.from_numpy(table), rows, transposed)
    gather.select(windows, torch.from_numpy(starts), torch.from_numpy(out))
    assert np.array_equal(out, expected)


@needs_compiler
@pytest.mark.parametrize(("start", "room"), [(-1, 4), (7, 4), (0, 3)])
def test_the_kernel_stays_inside_its_arrays(start, room):
    with pytest.raises(IndexError):
        gather.with_kernel(np.zeros((10, 2)), Rows(0, 4), False, np.array([start]), np.zeros((1, room, 2)))


@pytest.mark.parametrize("layout", ["time", "channels"])
def test_batches_are_the_same_without_the_kernel(tmp_path, monkeypatch, layout):
    x, window = positions(0, 500, 8), sw.Window(70, dilation=2, layout=layout)
    corpora = sw.open(write_store(tmp_path, [x])), sw.from_arrays(x)
    expected = torch.cat(list(sw.WindowDataset(corpora[0], window, 32)))
    monkeypatch.setattr(kernels, "gather", None)
    for corpus in corpora:
        assert torch.equal(torch.cat(list(sw.WindowDataset(corpus, window, 32))), expected)
