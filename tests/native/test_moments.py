import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwin.native import kernels
from shardwin.store import moments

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
    np.testing.assert_allclose(got, expected, rtol=1e-11)
    np.testing.assert_array_equal(got[[0, 3, 4]], expected[[0, 3, 4]])
    np.testing.assert_array_equal(got[0], np.isfinite(x).sum(0))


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
        kernels.moments.moments(np.empty((5, columns)), rows)
