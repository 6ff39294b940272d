"""Parquet, Feather and Arrow sources."""

import json

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.ingest.helpers import ingested, refusal

ROWS = 1500
TIMES = np.arange(ROWS) * 10**9 + 1_700_000_000_000_000_001
TABLE = pa.table(
    {
        "t": pa.array(TIMES, pa.timestamp("ns", "Asia/Kolkata")),
        "v": np.arange(ROWS, dtype=np.float32),
        "n": pa.array([None if row == 1400 else row for row in range(ROWS)], pa.int16()),
        "pair": pa.array([[row, -row] for row in range(ROWS)], pa.list_(pa.float32())),
        "state": pa.array(["on", "off", None] * 500).dictionary_encode(),
    }
)


def write_ipc(new):
    def write(table, path):
        with new(str(path), table.schema) as writer:
            writer.write_table(table, 700)

    return write


WRITERS = {
    "a.parquet": lambda table, path: parquet.write_table(table, path, row_group_size=600),
    "a.feather": write_ipc(pa.ipc.new_file),
    "a.arrows": write_ipc(pa.ipc.new_stream),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format(tmp_path, out, name, small_batches):
    WRITERS[name](TABLE, tmp_path / name)
    got, row = ingested(tmp_path / name, out, time="t", label="state"), np.arange(ROWS)
    assert got.columns == ["v", "n", "pair.0", "pair.1"]
    np.testing.assert_array_equal(
        got.x, np.column_stack([row, np.where(row == 1400, np.nan, row), row, -row])
    )
    np.testing.assert_array_equal(got.time, TIMES)
    assert (got.schema.time.zone, got.labels) == ("Asia/Kolkata", ["on", "off", None] * 500)


def test_a_pandas_index_is_the_time_or_is_left_out(tmp_path, out):
    table = TABLE.select(["v", "t"]).append_column("__index_level_1__", pa.array(range(ROWS)))
    metadata = {"pandas": json.dumps({"index_columns": ["t", "__index_level_1__"], "columns": []})}
    parquet.write_table(table.replace_schema_metadata(metadata), tmp_path / "a.parquet")
    got = ingested(tmp_path / "a.parquet", out)
    assert (got.columns, got.schema.time.name) == (["v"], "t")


def test_columns_that_are_not_numbers_need_a_role(tmp_path, out):
    parquet.write_table(TABLE, path := tmp_path / "a.parquet")
    assert "'t' holds dates" in refusal(path, out, label="state")
    assert "'state' holds text" in refusal(path, out, time="t")
    parquet.write_table(pa.table({"v": [[1.0], [2.0, 3.0]]}), path)
    assert "not all 1 long" in refusal(path, out)


def test_long_integers_beside_other_types_are_not_rounded_unseen(tmp_path):
    long, source = 2**53 + 1, tmp_path / "a.parquet"
    parquet.write_table(
        pa.table({"f": [1.0, 2.0], "i": [3, long], "u": pa.array([5, 6], pa.uint64())}), source
    )
    assert f"row 1 (from 0), column 'i': {long} does not fit" in refusal(source, tmp_path / "default")
    assert ingested(source, tmp_path / "whole", dtype="int64").x.tolist() == [[1, 3, 5], [2, long, 6]]
