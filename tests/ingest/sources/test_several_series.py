"""--series-from: a file's groups, the first axis of its arrays, or its lists."""

import h5py
import numpy as np
import pyarrow as pa
import pytest
import torch
from pyarrow import parquet

from tests.ingest.helpers import commanded, ingested, refusal, warned, write

pytestmark = pytest.mark.usefixtures("small_batches")


def test_groups(here):
    with h5py.File("a.h5", "w") as file:
        for run in (2, 10):
            file[f"run{run}/x"] = np.full((run, 2), run + 0.5)
            file[f"run{run}/y"] = np.full(run, run)
            file[f"run{run}"].attrs["who"] = f"p{run}"
    assert "--series-from groups" in refusal("a.h5", "s", label="y")
    got = commanded("a.h5 --label y --series-from groups")
    assert (got.names, got.rows, got.columns) == (["a.h5#run2", "a.h5#run10"], [2, 10], ["x.0", "x.1"])
    assert got.labels == (got.x[:, 0] - 0.5).tolist() == [2] * 2 + [10] * 10
    named = ingested("a.h5", "2", series="who", series_from="groups", drop=["y", "run2"])
    assert named.names == ["a.h5#p10,run10"]


def test_groups_side_by_side_warn(here):
    torch.save({name: {"x": torch.zeros(5, 2)} for name in ("a", "b")}, "a.pt")
    assert warned("--series-from groups", "a.pt", "s").rows == [5]
    assert ingested("a.pt", "2", series_from="groups").rows == [5, 5]


def test_groups_with_other_columns(here):
    torch.save({"a": {"x": torch.zeros(5)}, "b": {"z": torch.zeros(5)}}, "a.pt")
    assert "b has the columns 'z'" in refusal("a.pt", "s", series_from="groups")


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("shape", [(12, 5, 3), (3, 37, 2), (4, 4, 4), (6, 9, 1)])
def test_the_first_axis(here, shape, transpose):
    x = np.arange(np.prod(shape), dtype="f4").reshape(shape)
    count, length, width = shape
    np.savez("a.npz", x=x.swapaxes(1, 2) if transpose else x, y=np.arange(count), t=np.arange(length) * 2)
    assert "--series-from first-axis" in refusal("a.npz", "s", label="y")
    got = ingested("a.npz", "s", label="y", time="t", series_from="first-axis", transpose=transpose)
    assert (got.rows, got.labels) == ([length] * count, np.arange(count).repeat(length).tolist())
    assert got.time.tolist() == list(range(0, 2 * length, 2)) * count
    np.testing.assert_array_equal(got.x, x.reshape(-1, width))


def test_the_first_axis_with_a_file_of_labels(here):
    write(here / "y.npy", np.array([4, 5, 6]))
    write(here / "a.npy", np.zeros((3, 7, 2)))
    got = commanded("a.npy --series-from first-axis --labels-from y.npy --label-every 7")
    assert got.labels == [4] * 7 + [5] * 7 + [6] * 7


def test_lists(here):
    parquet.write_table(pa.table({"id": ["u", "v"], "target": [[1.0, 2, 3], [4.0, 5, 6]]}), "even.parquet")
    assert "--series-from lists" in ingested("even.parquet", "1", series="id").notes
    parquet.write_table(
        pa.table({"id": list("uvu"), "target": [[1.0, 2, 3], [4.0], [5.0, None]]}), "a.parquet"
    )
    assert "--series-from lists" in refusal("a.parquet", "s", series="id")
    got = commanded("a.parquet --series id --series-from lists")
    assert (got.names, got.rows) == (["a.parquet#u,0", "a.parquet#u,2", "a.parquet#v,1"], [3, 2, 1])
    np.testing.assert_array_equal(got.x[:, 0], [1, 2, 3, 5, np.nan, 4])
    assert ingested("a.parquet", "2", label="id", series_from="lists").labels == list("uuuvuu")
