"""Finding sources, and cutting them into series."""

import os
import subprocess
import sys

import numpy as np
import pytest

import shardwin as sw
from shardwin.ingest import ingest
from tests.ingest.helpers import contents, ingested, recording, refusal, write


def test_natural_order_and_unique_names(tmp_path, out):
    names = ["a/2.npy", "a/10.npy", "a2/1.npy", "a10/1.npy", "B/1.npy"]
    for number, name in enumerate(names):
        write(tmp_path / "raw" / name, recording(number))
    write(tmp_path / "raw/README.md", "words")
    write(tmp_path / "raw/.hidden.npy", "words")
    got = ingested([tmp_path / "raw/B", tmp_path / "raw", str(tmp_path / "raw/a/*.npy")], out)
    assert got.names == names and "README.md" in got.notes
    np.testing.assert_array_equal(got.x, np.concatenate([recording(number) for number in range(5)]))
    later = ingested(write(tmp_path / "more/a/2.npy", recording(9)), out)
    assert later.names == [*names, "more/a/2.npy"]


def test_a_store_inside_the_source_folder_is_no_source(tmp_path, out):
    write(tmp_path / "a.npy", recording(0))
    assert ingested(tmp_path, out).names == ingested(tmp_path, out).names == ["a.npy"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"codec": "gzip"}, "--codec must be one of"),
        ({"chunk_rows": 0}, "--chunk-rows"),
        ({"dtype": "complex64"}, "--dtype"),
        ({"label": 1.5}, "--label takes names or positions"),
        ({"label": 3}, "no such column"),
        ({"label": 0, "label_ranges": "r.csv"}, "both say where"),
        ({"labels_from": "{file}"}, "{stem}"),
        ({"time_format": "iso"}, "--time-format"),
        ({"encoding": "klingon"}, "--encoding"),
        ({"drop": [0, 1, 2]}, "no column left"),
        ({"threads": 0}, "threads"),
    ],
)
def test_bad_arguments(tmp_path, out, options, words):
    assert words in refusal(write(tmp_path / "a.npy", recording(0)), out, **options)
    assert not out.exists()


def test_sources_that_are_none(tmp_path, out):
    assert "does not exist" in refusal(tmp_path / "typo", out)
    assert "no source files" in refusal(tmp_path, out)
    assert "from_arrays" in refusal(np.zeros((3, 3)), out)
    os.mkfifo(tmp_path / "pipe.csv")
    assert "is a pipe" in refusal(tmp_path / "pipe.csv", out)


def test_time_that_steps_back(tmp_path, out, small_batches):
    times = np.concatenate([np.arange(16), np.arange(5), [4], np.arange(30)])
    path = write(tmp_path / "a.npy", np.column_stack([times, np.arange(52)]))
    assert "a.npy: time steps back at data row 16 (from 0), from 15 to 0" in refusal(path, out, time=0)
    got = ingested(path, out, time=0, time_reset="split")
    assert (got.names, got.rows) == (["a.npy", "a.npy@16", "a.npy@22"], [16, 6, 30])
    np.testing.assert_array_equal(got.time, times, strict=True)


def test_a_long_table_with_interleaved_ids(tmp_path, out, small_batches):
    ids = np.random.default_rng(0).choice([2, 10, 7], 700)
    rows = np.column_stack([ids, np.arange(700), np.arange(700) * 2, ids % 3]).astype(float)
    got = ingested(write(tmp_path / "a.npy", rows), out, series=0, time=1, label=3)
    expected = rows[np.argsort(ids, kind="stable")]
    assert (got.names, got.rows) == (
        ["a.npy#2", "a.npy#7", "a.npy#10"],
        np.bincount(ids)[[2, 7, 10]].tolist(),
    )
    np.testing.assert_array_equal(np.column_stack([got.time, got.x, got.y]), expected[:, 1:])
    rows[650, 1] = 0
    assert "data row 650" in refusal(write(tmp_path / "b.npy", rows), out)
    rows[3, 0] = np.nan
    assert "data row 3 (from 0), column '0': the series' id is missing" in refusal(
        write(tmp_path / "b.npy", rows), out
    )


def test_many_small_files_share_parts(tmp_path, out, monkeypatch):
    monkeypatch.setattr("shardwin.ingest.plan.catalog.PART_FILES", 100)
    for number in range(250):
        write(tmp_path / f"raw/{number}.npy", recording(number, 3))
    got = ingested(tmp_path / "raw", out, label=-1, chunk_rows=7)
    assert len(got.parts) == 3
    np.testing.assert_array_equal(got.x[::3, 0], np.arange(250) * 1000)
    np.testing.assert_allclose(sw.open(out).stats().std, got.x.astype(float).std(0))


def test_a_dry_run_writes_nothing_and_foretells_the_size(tmp_path, out, capsys):
    noise = np.random.default_rng(0).normal(size=(30_000, 6))
    np.savetxt(tmp_path / "a.csv", noise, "%.6f", ";")
    expected = ingest(tmp_path, out, dry_run=True)
    assert not out.exists()
    assert "semicolons" in capsys.readouterr().out
    real = ingest(tmp_path, out)
    assert (expected.rows, expected.bytes) == pytest.approx((real.rows, real.bytes), rel=0.15)


def test_ids_that_look_alike_stay_apart_with_a_note(tmp_path, out):
    got = ingested(write(tmp_path / "a.csv", "id,v\nnorth,1\nNORTH,2\nsouth,3\n"), out, series="id")
    assert got.rows == [1, 1, 1]
    assert "'north' and 'NORTH' look alike" in got.notes


def test_ids_need_not_fit_the_locale(tmp_path, out):
    path = write(tmp_path / "a.csv", "id,v\nZoë,1\n")
    command = [sys.executable, "-m", "shardwin", "ingest", path, "-o", out, "--series", "id", "-q"]
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    subprocess.run(command, env=os.environ | ascii_locale, check=True)
    assert contents(out).names == ["a.csv#Zoë"]
