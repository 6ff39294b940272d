import shutil
from array import array

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwin.native import kernels
from shardwin.store import moments
from shardwin.store.checksum import chained, crc32c

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="the kernel needs a C compiler to be built")

LAYOUTS = {
    "rows": lambda x: x,
    "some columns": lambda x: np.hstack([x, x])[:, 1 : x.shape[1] + 1],
    "columns": np.asfortranarray,
    "backwards": lambda x: x[::-1],
    "one row repeated": lambda x: np.broadcast_to(x[0], x.shape),
    "unaligned": lambda x: np.ndarray(x.shape, x.dtype, b"\0" + x.tobytes(), 1),
    "named byte order": lambda x: x.view(x.dtype.newbyteorder("<")),
    "other byte order": lambda x: x.astype(x.dtype.newbyteorder()),
}


@settings(max_examples=200)
@given(
    st.sampled_from(["float16", "float32", "float64", "int16", "int32", "uint64", "bool"]),
    st.sampled_from([1, 2, 7, 130]),
    st.sampled_from([1, 3, 17, 256, 600]),
    st.sampled_from(list(LAYOUTS)),
    st.sampled_from([0, 0.01, 0.9]),
)
def test_the_kernel_gives_what_numpy_does(dtype, rows, columns, layout, nonfinite):
    rng = np.random.default_rng([rows, columns])
    x = (1000 + 50 * rng.standard_normal((rows, columns))).astype(dtype)
    if x.dtype.kind == "f":
        holes = rng.random(x.shape) < nonfinite
        x[holes] = rng.choice([np.nan, np.inf, -np.inf], holes.sum())
    x = LAYOUTS[layout](x)
    assert kernels.moments is not None
    got = moments.moments_of(x)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "moments", None)
        expected = moments.moments_of(x)
    assert got.tobytes() == expected.tobytes()
    np.testing.assert_array_equal(got[0], np.isfinite(x).sum(0))


@settings(max_examples=60)
@given(
    st.sampled_from(["float32", "float64"]),
    st.sampled_from([1, 5, 300]),
    st.sets(st.integers(0, 1000), min_size=2, max_size=4).map(sorted),
    st.integers(0, 9),
    st.sampled_from([1, 777, 4096, 10**7]),
)
def test_one_pass_gives_the_moments_of_each_slice_and_the_checksum_of_each_unit(
    dtype, columns, edges, skip, unit
):
    table = np.random.default_rng(edges).standard_normal((1000, columns + 1)).astype(dtype)
    data = table.data.cast("B")[skip:][: 50 * unit + 3]
    got, checksums = moments.summarize(table[:, 1:], edges, data, unit)
    assert list(checksums) == [crc32c(data[i * unit :][:unit]) for i in range(len(data) // unit)]
    for figures, rows in zip(got, np.split(table[:, 1:].astype(float), edges)[1:-1], strict=True):
        naive = np.full(columns, len(rows)), rows.mean(0), rows.var(0) * len(rows), rows.min(0), rows.max(0)
        np.testing.assert_allclose(figures, naive, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("columns", [1, 3, 40])
@pytest.mark.parametrize("sets", range(1, 10))
def test_the_kernel_merges_as_numpy_does(sets, columns, monkeypatch):
    rng = np.random.default_rng(sets)
    stack = np.array(
        [moments.moments_of(rng.normal(9, 2, (rows, columns))) for rows in rng.integers(0, 4, sets)]
    )
    got = moments.merged(stack)
    monkeypatch.setattr(kernels, "moments", None)
    assert got.tobytes() == moments.merged(stack).tobytes()


@given(st.integers(1, 99), st.integers(0, 9), st.binary(max_size=5))
def test_checksums_chain(size, count, before):
    data = np.random.default_rng(size).bytes(size * count)
    checksums = [crc32c(data[i * size :][:size]) for i in range(count)]
    expected = [crc32c(before + data[: (i + 1) * size]) for i in range(count)]
    assert list(chained(checksums, size, crc32c(before))) == expected
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "moments", None)
        assert list(chained(checksums, size, crc32c(before))) == expected
    with pytest.raises(ValueError, match="do not fit"):
        kernels.moments.chain(array("I", checksums), data, 0)


def test_large_means_and_extremes_cost_no_digits():
    x = np.array([[1e15 + 1, 0.1, -1e308], [1e15 + 3, 0.1, 1e308], [1e15 + 5, 0.1, 0]])
    count, mean, squares, low, high = moments.moments_of(x)
    assert (mean[:2].tolist(), squares[:2].tolist()) == ([1e15 + 3, 0.1], [8, 0])
    assert (count[2], low[2], high[2]) == (3, -1e308, 1e308)


@pytest.mark.parametrize(
    ("columns", "rows"),
    [
        (2, np.ones((4, 3))),
        (4, np.ones((4, 3))),
        (3, np.ones(3)),
        (3, np.ones((4, 3), np.int32)),
        (3, np.ones((4, 6))[:, ::2]),
        (3, LAYOUTS["unaligned"](np.ones((4, 3)))),
    ],
)
def test_the_kernel_refuses_what_does_not_fit(columns, rows):
    with pytest.raises(ValueError, match="do not fit"):
        kernels.moments.summarize(np.empty((5, columns)), rows, array("q", [0, len(rows)]), b"", 1)


@pytest.mark.parametrize("edges", [[], [0], [0, 5], [-1, 4], [2, 2], [3, 1], [0, 2, 4]])
def test_the_kernel_refuses_edges_that_do_not_fit(edges):
    with pytest.raises(ValueError, match="do not fit"):
        kernels.moments.summarize(np.empty((5, 3)), np.ones((4, 3)), array("q", edges), b"", 1)


@pytest.mark.parametrize(("out", "stack"), [(15, 0), (15, 20), (14, 28), (0, 15)])
def test_the_kernel_refuses_sets_that_do_not_fit(out, stack):
    with pytest.raises(ValueError, match="do not fit"):
        kernels.moments.merge(np.empty(out), np.ones(stack))
