"""The engine's choice of columns, scaling, casts and layouts, compiled and in NumPy, against torch."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwin.engine.host import as_array
from shardwin.native import kernels
from shardwin.store.read.copying import Blocks, Copier, Cut, Format, Ranges

pytestmark = pytest.mark.skipif(not kernels.engine, reason="the engine is not compiled")

FLOATS = ["float16", "bfloat16", "float32", "float64"]
STORED = [
    "bool",
    "uint8",
    "int8",
    "uint16",
    "int16",
    "uint32",
    "int32",
    "int64",
    "float16",
    "float32",
    "float64",
]


@pytest.fixture(params=["numpy", "this processor", "no AVX-512", "plain stores and no AVX2"])
def processor(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "numpy":
            patch.setattr(kernels, "engine", None)
        else:
            kernels.engine.pretend(*["plain" not in request.param] * 2, request.param == "this processor")
        yield
    kernels.engine.pretend(True, True, True)


def copied(rows, cut, starts, length):
    """Return the windows, which are written to two blocks between fences."""
    shape = (cut.width, cut.count) if cut.transposed else (cut.count, cut.width)
    fenced = torch.full((len(starts) + 3, *shape), 7, dtype=getattr(torch, cut.dtype))
    middle = len(starts) // 2 + 1
    blocks = Blocks([as_array(fenced[1:middle]), as_array(fenced[middle + 1 : -1])], streaming=True)
    stored = Format(rows.dtype.name, tuple(range(rows.shape[1])))
    Copier([cut]).copy(rows, stored, Ranges.of(starts, np.arange(len(starts)), 0, length), [blocks])
    assert (fenced[[0, middle, -1]] == 7).all()
    return torch.cat([fenced[1:middle], fenced[middle + 1 : -1]])


@pytest.mark.usefixtures("processor")
@settings(max_examples=120)
@given(st.integers(0, 2**32), st.sampled_from(STORED), st.sampled_from(FLOATS), st.booleans(), st.booleans())
def test_windows_equal_slices_that_torch_has_converted(seed, stored, dtype, transposed, scaled):
    rng = np.random.default_rng(seed)
    width = int(rng.choice([1, 3, 8, 20, 37, 2100]))
    rows = rng.uniform(0, 120, (300, width)).astype(stored)
    if seed % 3 == 0:
        rows = np.asfortranarray(rows)
    columns = np.arange(width) if seed % 2 else rng.permutation(width)[: rng.integers(width) + 1]
    first, count, step = int(rng.integers(3)), int(rng.integers(1, 70)), int(rng.choice([1, 1, 3]))
    length = first + (count - 1) * step + 1
    starts = np.append(rng.integers(300 - length, size=7), [0, 300 - length])
    scale = rng.uniform(1, 9, (3, len(columns))).astype(np.float64 if dtype == "float64" else np.float32)
    shape = len(columns), dtype, first, count, step, transposed
    cut = Cut(tuple(columns.tolist()), tuple(range(len(columns))), *shape, scale if scaled else None)
    expected = rows[starts[:, None] + np.arange(first, length, step)][..., columns].astype(scale.dtype)
    if scaled:
        expected = (expected - scale[0] - scale[1]) / scale[2]
    expected = torch.from_numpy(expected).to(getattr(torch, dtype))
    assert torch.equal(copied(rows, cut, starts, length), expected.mT if transposed else expected)


@pytest.mark.usefixtures("processor")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_tie_subnormal_and_infinity_is_rounded_as_torch_does(dtype):
    upper = np.arange(2**20, dtype=np.uint32) << 12
    rows = np.column_stack([upper, upper + 1, upper - 1]).view(np.float32)
    got = copied(rows, Cut((0, 1, 2), (0, 1, 2), 3, dtype, count=len(rows)), np.zeros(2, np.int64), len(rows))
    torch.testing.assert_close(got[0], torch.from_numpy(rows).to(got.dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.usefixtures("processor")
def test_every_half_is_widened_exactly():
    rows = np.arange(2**16, dtype=np.uint16).view(np.float16)[:, None]
    got = copied(rows, Cut((0,), (0,), 1, "float32", count=len(rows)), np.zeros(2, np.int64), len(rows))
    np.testing.assert_array_equal(got[0], rows.astype(np.float32))


@pytest.mark.parametrize(("slot", "room"), [(-1, 4), (1, 4), (0, 3)])
def test_the_compiled_copy_stays_inside_its_outputs(slot, room):
    wanted = Ranges.of([0], [slot], 0, 4)
    with pytest.raises(IndexError):
        Copier([Cut.whole(2, "float64")]).copy(
            np.zeros((10, 2)), Format("float64", (0, 1)), wanted, [Blocks([np.zeros((1, room, 2))])]
        )
