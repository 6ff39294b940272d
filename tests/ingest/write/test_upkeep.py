"""A store that lives: interrupted, appended to, and written by one process at a time."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import xarray
import zarr
from distributed import Client, LocalCluster

import shardwin as sw
from shardwin.ingest import IngestError, ingest, relabel, verify
from shardwin.io.local import LocalStorage
from shardwin.io.opening import open_storage
from shardwin.store.manifest import read_manifest, read_parts
from shardwin.store.write.writer import open_writer
from tests.ingest.helpers import assert_same, at_once, contents, files_of, ingested, recording, refusal, write


@pytest.fixture
def raw(tmp_path, part_per_file):
    for number in range(4):
        write(tmp_path / f"raw/{number}.npy", recording(number))
    return tmp_path / "raw"


def assert_no_litter(store):
    """Every file belongs to some version."""
    storage = open_storage(store)
    listed = {"zarr.json", "parts/zarr.json", "index/zarr.json", "versions/zarr.json"}
    for version in range(1, read_manifest(storage).version + 1):
        manifest = read_manifest(storage, version)
        listed |= {f"versions/{version}/zarr.json", *(f"index/{s.name}" for s in manifest.segments)}
        for array in (array for part in read_parts(storage, manifest) for array in part.arrays.values()):
            listed |= {array.path, f"{array.path.rpartition('/')[0]}/zarr.json"}
    for file in files_of(store):
        assert any("/".join(file.split("/")[:n]) in listed for n in (1, 2, 3)), file


def test_a_kill_at_every_step(tmp_path, out, raw, small_batches, monkeypatch):
    """A copy of the folder before each sync and rename is what a kill at that moment leaves."""
    (raw / "3.npy").unlink()
    write(raw / "2.npy", recording(2, 40, [0] * 39 + [-1]))  # So that the last commit renumbers.
    moments, lock = [], threading.RLock()

    def copying(call):
        def step(*arguments):
            with lock:
                moments.append(shutil.copytree(out, tmp_path / f"killed{len(moments)}"))
                call(*arguments)

        return step

    monkeypatch.setattr(os, "fsync", lambda _: None)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", copying(os.fsync))
        patch.setattr(os, "replace", copying(os.replace))
        patch.setattr("shardwin.io.tasks.Runner.submit", at_once)
        unbroken = ingested(raw, out, label=-1, threads=1)
    assert unbroken.classes == [-1, 0, 1] and len(moments) > 100
    monkeypatch.setattr("shardwin.io.lock._SIGNING_SECONDS", 0)
    states = {tuple(sorted(files_of(store))): store for store in moments}
    for store in states.values():
        committed = []
        if (store / "zarr.json").exists():
            early = contents(store)
            committed = early.parts
            assert verify(store, quiet=True).version == early.version
            assert not early.complete or early.rows == unbroken.rows
            np.testing.assert_array_equal(early.x[::40, 0], [1000 * int(name[0]) for name in early.names])
        finished = ingested(raw, store, label=-1)
        assert_same(finished, unbroken)
        assert finished.complete and set(committed) <= set(finished.parts)
        assert_no_litter(store)


def test_a_killed_process_leaves_no_lock(tmp_path, out, raw):
    script = f"""
import os, signal
from shardwin.ingest import ingest
from shardwin.ingest.plan import catalog
from shardwin.store.write import writer
catalog.ALONE_FROM_BYTES, commit = 0, writer.commit
def fatal(storage, manifest):
    commit(storage, manifest)
    if manifest.segments:
        os.kill(os.getpid(), signal.SIGKILL)
writer.commit = fatal
ingest({str(raw)!r}, {str(out)!r}, label=-1, threads=1)
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == -signal.SIGKILL
    with pytest.warns(sw.ShardwinWarning, match="incomplete"):
        assert 0 < sw.open(out).rows < 160
    assert not ingested(
        write(tmp_path / "other.npy", recording(9)), shutil.copytree(out, tmp_path / "b")
    ).complete
    assert_same(ingested(raw, out, label=-1), ingested(raw, tmp_path / "unbroken", label=-1))


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
@pytest.mark.parametrize("after", [0, 3, 14, 25, 38])
def test_a_full_disk_and_ctrl_c(tmp_path, out, raw, monkeypatch, after, error):
    calls, create, threads = itertools.count(), LocalStorage.create, set(threading.enumerate())

    def failing(storage, key):
        if next(calls) >= after:
            raise error
        return create(storage, key)

    with monkeypatch.context() as patch:
        patch.setattr(LocalStorage, "create", failing)
        with pytest.raises((sw.ShardwinError, KeyboardInterrupt), match=getattr(error, "strerror", None)):
            ingest(raw, out, label=-1, threads=1)
    assert set(threading.enumerate()) <= threads
    assert not (out / "zarr.json").exists() or not contents(out).complete
    assert_same(ingested(raw, out, label=-1), ingested(raw, tmp_path / "unbroken", label=-1))
    assert_no_litter(out)


def test_again_does_nothing_and_new_files_append(out, raw):
    first, files, corpus = ingested(raw, out, label=-1), files_of(out), sw.open(out)
    os.utime(raw / "1.npy")
    assert len(ingest(raw, out, label=-1).skipped) == 4 and files_of(out) == files
    write(raw / "00.npy", recording(7))
    second = ingested(raw, out, label=-1)
    assert second.names == [*first.names, "00.npy"] and second.parts[:4] == first.parts
    assert corpus.rows == sw.open(out, version=first.version).rows == 160
    assert ingested(raw.rename(raw.with_name("moved")), out).version == second.version


def test_other_settings_are_refused(out, raw):
    ingested(raw, out, label=-1)
    assert "other settings" in refusal(raw, out, label=0)
    assert "The store has labels" in refusal(raw, out, time=0)
    assert "--chunk-rows 4096, not 5" in refusal(raw, out, label=-1, chunk_rows=5)


def test_a_changed_source_is_reported_and_can_be_replaced(out, raw):
    first = ingested(raw, out, label=-1)
    write(raw / "1.npy", recording(8))
    write(raw / "4.npy", recording(4))
    assert "1.npy: it has changed" in refusal(raw, out, label=-1)
    assert contents(out).x[::40, 0].tolist() == [0, 1000, 2000, 3000, 4000]
    assert ingested(raw, out, label=-1, replace=True).x[::40, 0].tolist() == [0, 8000, 2000, 3000, 4000]
    ingested(raw, out)
    assert_same(contents(out, first.version), first)


@pytest.mark.parametrize("held_bytes", [0, 2**26])
def test_bad_files_do_not_cost_the_rest(tmp_path, out, small_batches, monkeypatch, held_bytes):
    monkeypatch.setattr("shardwin.ingest.write.part.HELD_BYTES", held_bytes)
    late = recording(3, 40, [9] * 39 + [0.5])
    for number, content in enumerate([np.zeros((9, 7)), recording(1), b"junk", late, recording(4)]):
        write(tmp_path / f"raw/{number}.npy", content)
    with pytest.raises(IngestError, match="3 of 5 sources") as caught:
        ingest(tmp_path / "raw", out, label=-1)
    assert (
        "6 feature columns where the store has 2" in caught.value.report.failed[str(tmp_path / "raw/0.npy")]
    )
    got = contents(out)
    assert (got.names, got.classes, got.complete) == (["1.npy", "4.npy"], [0, 1], True)
    np.testing.assert_array_equal(got.x, np.concatenate([recording(1), recording(4)])[:, :2])
    assert_no_litter(out)


def test_a_second_writer_is_refused(out, raw):
    ingested(raw, out, label=-1)
    with open_writer(open_storage(out)):
        assert "Another process is writing" in refusal(raw, out)
        assert sw.open(out).rows == 160


def test_what_is_not_a_store_is_left_alone(tmp_path, raw):
    zarr.create_array(tmp_path / "theirs.zarr", data=np.ones(3))
    for place in (raw, tmp_path / "theirs.zarr"):
        files = files_of(place)
        assert "is not a shardwin store" in refusal(raw, place)
        assert files_of(place) == files
    assert "Cannot write to" in refusal(raw, raw / "0.npy")


def test_no_link_is_written_through(tmp_path, out, raw):
    ingested(raw, out)
    outside = write(tmp_path / "outside/0123456789abcdef/keep", "x")
    shutil.rmtree(out / "parts")
    (out / "parts").symlink_to(tmp_path / "outside")
    assert "is a link" in refusal(raw, out)
    assert outside.exists()


def test_many_commits_cost_n_log_n_and_open_in_few_reads(tmp_path, out, part_per_file):
    for number in range(64):
        write(tmp_path / f"raw/{number}.npy", recording(number, 2))
    got, storage = ingested(tmp_path / "raw", out, threads=1), open_storage(out)
    segments = {s for v in range(1, got.version + 1) for s in read_manifest(storage, v).segments}
    assert sum(segment.parts for segment in segments) <= 64 * 8
    assert len(read_manifest(storage).segments) <= 3


def test_a_cluster_writes_the_same_store(tmp_path, out, raw):
    place = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "worker_dashboard_address": "127.0.0.1:0",
    }
    with LocalCluster(n_workers=1, threads_per_worker=2, **place) as cluster:
        command = [
            "ingest",
            str(raw),
            "-o",
            str(out),
            "--label",
            "-1",
            "--scheduler",
            cluster.scheduler_address,
        ]
        subprocess.run([sys.executable, "-m", "shardwin", *command], check=True, capture_output=True)
        with Client(cluster, set_as_default=False) as client:
            assert verify(out, client=client).complete
            names = client.run_on_scheduler(lambda dask_scheduler: set(dask_scheduler.task_prefixes))
            assert {"shardwin-ingest", "shardwin-verify"} <= names
            assert not any(client.run(lambda: "torch" in sys.modules).values())
    alone = contents(out)
    assert_same(alone, ingested(raw, tmp_path / "serial", label=-1, threads=1))


def test_zarr_and_xarray_read_the_store(tmp_path, out):
    write(tmp_path / "a.csv", "t,v,w,y\n2024-01-01,1,,b\n2024-01-02,2,3,a\n")
    ingested(tmp_path / "a.csv", out, time="t", label="y")
    relabel(out, "more", function=lambda series: [5, 6])
    (part,) = xarray.open_datatree(out, engine="zarr", consolidated=False)["parts"].children.values()
    np.testing.assert_array_equal(part["features"], [[1, np.nan], [2, 3]])
    np.testing.assert_array_equal(part["time"], np.array(["2024-01-01", "2024-01-02"], "M8[ns]"))
    assert {name: part[array].values.tolist() for name, array in part.attrs["labels"].items()} == {
        "default": [1, 0],
        "more": [5, 6],
    }
    assert len(zarr.open_group(out, mode="r").members(max_depth=None)) > 10
