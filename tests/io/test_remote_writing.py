"""Ingest into a bucket: uploads, commits and the lock."""

import json
import os
import re
import time
import warnings

import numpy as np
import pytest
import zarr

import shardwin as sw
from shardwin.cli import main
from shardwin.ingest import ingest, relabel, verify
from shardwin.io import cancellable, lease
from shardwin.io.opening import open_storage
from shardwin.io.streams import PIECE_BYTES
from shardwin.store.write.writer import open_writer
from tests.io.remote_tools import launch
from tests.s3_proxy import Proxy, answer, at_random
from tests.stores import positions


@pytest.fixture
def raw(tmp_path):
    (tmp_path / "raw").mkdir()
    for series in range(3):
        np.save(tmp_path / "raw" / f"{series}.npy", np.c_[positions(series, 500), np.arange(500) % 3])
    return tmp_path / "raw"


def put(s3, sources, **keywords):
    return ingest(sources, s3.url, label=-1, quiet=True, **{"storage_options": s3.options} | keywords)


def objects(s3):
    return [each["path"].removeprefix(f"{s3.prefix}/") for each in s3.bucket.list(s3.prefix).collect()]


def assert_holds(s3, count):
    corpus = sw.open(s3.url, storage_options=s3.options)
    assert len(corpus.series) == count
    for series in range(count):
        np.testing.assert_array_equal(corpus.read(series), positions(series, 500))
    assert verify(s3.url, storage_options=s3.options, quiet=True).complete


@pytest.mark.parametrize("share", [0, 0.1])
def test_ingest_append_and_relabel(s3, raw, share):
    s3.fault = at_random(share)
    put(s3, raw / "0.npy")
    first = sw.open(s3.url, storage_options=s3.options).version
    assert len(put(s3, raw).skipped) == 1
    odd = relabel(
        s3.url, "odd", function=lambda s: np.arange(s.rows) % 2, storage_options=s3.options, quiet=True
    )
    assert odd == [0, 1] and bool(s3.faults) == bool(share)
    assert_holds(s3, 3)
    assert sw.open(s3.url, first, storage_options=s3.options).rows == 500
    assert not any("x-amz-copy-source" in request.head.lower() for request in s3.requests)
    for key in objects(s3):
        assert "lock" not in key and b"dummy-" not in bytes(s3.bucket.get(f"{s3.prefix}/{key}").bytes())


def test_zarr_reads_what_was_written(s3, raw):
    put(s3, raw / "1.npy")
    (array,) = (key.removesuffix("/zarr.json") for key in objects(s3) if key.endswith("features/zarr.json"))
    found = zarr.open_array(zarr.storage.ObjectStore(s3.bucket, read_only=True), path=f"{s3.prefix}/{array}")
    np.testing.assert_array_equal(found[:], positions(1, 500))


def test_the_commands_take_urls(s3, raw, tmp_path, capsys):
    (tmp_path / "options.json").write_text(json.dumps(s3.options))
    inline, filed = (
        ["--storage-options", value] for value in (json.dumps(s3.options), f"@{tmp_path}/options.json")
    )
    assert not main(["ingest", str(raw), "-o", s3.url, "--label", "-1", *inline])
    assert not main(["verify", s3.url, *filed]) and not main(["info", s3.url, *filed])
    assert main(["info", s3.url, "--storage-options", json.dumps(s3.options)[:-1]])
    out, err = capsys.readouterr()
    assert "1,500" in out and "is sound" in out and "JSON" in err and "dummy-" not in out + err


@pytest.mark.parametrize("lost", [None, "partNumber=2", "POST"])
def test_a_large_file_goes_in_pieces(s3, lost):
    storage, data = open_storage(s3.url, s3.options), np.random.default_rng(0).bytes(2 * PIECE_BYTES + 5)
    s3.fault = lambda r: (
        "lose" if lost and "uploadId" in r.path and lost in r.head and not s3.faults else None
    )
    with storage.create("large") as file:
        for start in range(0, len(data), 10**6):
            file.write(memoryview(data)[start : start + 10**6])
        assert objects(s3) == []
    assert storage.read("large") == data and bool(s3.faults) == bool(lost)
    assert len({request.path for request in s3.requests if "partNumber" in request.path}) == 3


def test_a_failed_upload_leaves_nothing(s3):
    with pytest.raises(ZeroDivisionError), open_storage(s3.url, s3.options).create("large") as file:
        for _ in range(3):
            file.write(bytes(PIECE_BYTES))
        raise ZeroDivisionError
    deadline = time.monotonic() + 30
    while not any(request.method == "DELETE" and "uploadId" in request.path for request in s3.requests):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert objects(s3) == []


def test_a_server_that_dies_in_an_upload_is_an_error(s3):
    s3.fault = lambda request: "drop" if "partNumber" in request.path else None
    storage = open_storage(s3.url, s3.options | {"retry_seconds": 0.2})
    with pytest.raises(OSError, match="no complete answer"), storage.create("large") as file:
        file.write(bytes(2 * PIECE_BYTES))


@pytest.mark.parametrize(
    "last",
    [
        "/writer.lock",
        "/features/c/0/0",
        r"/index/.*/c/0",
        r"/versions/\d+/zarr.json",
        "/[0-9a-f]{32}/zarr.json",
    ],
)
def test_a_writer_cut_off_after_a_write_leaves_a_whole_version_and_a_rerun_finishes(
    s3, s3_endpoint, raw, last
):
    put(s3, raw / "0.npy")

    def fault(request):
        if doomed.faults:
            return "drop"
        return "lose" if request.method == "PUT" and re.search(f"{last}$", request.path) else None

    with (
        Proxy(s3_endpoint, fault=fault) as doomed,
        pytest.raises(sw.ShardwinError, match="no complete answer"),
    ):
        put(s3, raw, storage_options=s3.options | {"endpoint": doomed.endpoint, "retry_seconds": 0})
    with warnings.catch_warnings(action="ignore"):  # That it is incomplete.
        assert sw.open(s3.url, storage_options=s3.options).rows == (1500 if "zarr" in last else 500)
    put(s3, raw)
    assert_holds(s3, 3)
    assert len({key.split("/")[1] for key in objects(s3) if "/features/" in key}) == 2


@pytest.mark.timeout(60)
def test_ctrl_c_does_not_wait_to_tidy_up_on_a_dead_server(s3, monkeypatch):
    monkeypatch.setattr(cancellable, "_CLEANUP_SECONDS", 0.1)
    storage = open_storage(s3.url, s3.options | {"retry_seconds": 3600})
    with pytest.raises(KeyboardInterrupt), open_writer(storage):
        s3.fault = lambda request: "fail"
        raise KeyboardInterrupt
    assert objects(s3) == ["writer.lock"]


def test_verify_tells_new_damage_from_a_silent_server(s3, raw):
    put(s3, raw)
    assert_holds(s3, 3)
    s3.fault = lambda request: "fail" if request.path.endswith("features/zarr.json") else None
    with pytest.raises(sw.ShardwinError, match=r"Cannot read.*503"):
        verify(s3.url, storage_options=s3.options | {"retry_seconds": 0}, quiet=True)
    s3.fault = lambda request: None
    s3.bucket.delete(next(f"{s3.prefix}/{key}" for key in objects(s3) if "/features/c/" in key))
    with pytest.raises(sw.ShardwinError, match="is missing"):
        verify(s3.url, storage_options=s3.options, quiet=True)
    assert put(s3, raw, repair=True).ingested
    assert_holds(s3, 3)


def test_a_second_writer_is_refused_and_a_killed_one_is_succeeded(s3, raw):
    code = """
import time
from shardwin.io.opening import open_storage
from shardwin.store.write.writer import open_writer
with open_writer(open_storage(*arguments)):
    print("locked", flush=True)
    time.sleep(120)
"""
    first = launch(code, s3.url, s3.options)
    try:
        while not first.output_so_far() and not first.has_ended():
            time.sleep(0.02)
        assert first.output_so_far().startswith("locked")
        with pytest.raises(sw.ShardwinError, match=f"Another process is writing.*{first.pid}"):
            put(s3, raw)
    finally:
        first.finish(0)
    put(s3, raw)
    assert_holds(s3, 3)


def test_the_lock_of_another_machine_runs_out_unless_it_is_renewed(s3, raw, monkeypatch):
    s3.bucket.put(f"{s3.prefix}/writer.lock", json.dumps({"host": "other", "pid": os.getpid() + 1}).encode())
    with pytest.raises(sw.ShardwinError, match=r"on other.*runs out in"):
        put(s3, raw)
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.3)
    time.sleep(1.1)  # The server's times have whole seconds.
    with open_writer(open_storage(s3.url, s3.options)):
        contents = set()
        while len(contents) < 3:
            contents.add(bytes(s3.bucket.get(f"{s3.prefix}/writer.lock").bytes()))
            time.sleep(0.02)
    assert objects(s3) == []


def test_a_stalled_writer_can_neither_commit_nor_delete_after_a_takeover(s3, raw, monkeypatch):
    put(s3, raw / "0.npy")
    monkeypatch.setattr(lease, "_has_ended", lambda holder: True)
    stalled = open_storage(s3.url, s3.options)
    with open_writer(stalled) as writer:
        seen = stalled.head("zarr.json")
        with open_writer(open_storage(s3.url, s3.options)), pytest.raises(OSError, match="has changed"):
            stalled.swap("zarr.json", b"a commit that was on its way", seen)
        with pytest.raises(sw.ShardwinError, match="taken over"):
            writer.commit(writer.manifest.schema, [], [], True, {})
        put(s3, raw)
        with pytest.raises(sw.ShardwinError, match="taken over"):
            writer.sweep()
    assert_holds(s3, 3)


def test_a_server_that_ignores_conditions_is_refused(s3, raw):
    done = b'HTTP/1.1 200 OK\r\nETag: "1"\r\nContent-Length: 0\r\n\r\n'
    s3.fault = lambda request: done if "if-match" in request.head.lower() else None
    with pytest.raises(sw.ShardwinError, match="ignores conditional writes"):
        put(s3, raw)
    assert objects(s3) == []


def test_other_objects_and_missing_rights_are_named(s3, raw):
    s3.bucket.put(f"{s3.prefix}/photos/cat.jpg", b"cat")
    with pytest.raises(sw.ShardwinError, match="not a shardwin store, and holds 'photos'"):
        put(s3, raw)
    s3.fault = lambda request: answer(403, "AccessDenied") if request.method == "PUT" else None
    with pytest.raises(sw.ShardwinError, match=r"Cannot write.*AccessDenied"):
        ingest(raw, f"{s3.url}/new", storage_options=s3.options)
    assert objects(s3) == ["photos/cat.jpg"]
