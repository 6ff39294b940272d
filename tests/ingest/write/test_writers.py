"""Several writers on a file system whose locks do not reach them all, and mounts that cannot sync."""

import errno
import fcntl
import json
import os
import shutil
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import shardwin as sw
from shardwin.cli import main
from shardwin.ingest import ingest, verify
from shardwin.ingest.write.commit import IngestRun
from shardwin.io import lease
from shardwin.io.opening import open_storage
from shardwin.store.write.writer import open_writer
from tests.ingest.helpers import contents, ingested, recording, refusal, write

pytestmark = pytest.mark.usefixtures("unsynced")


@pytest.fixture
def raw(tmp_path, part_per_file):
    for number in range(3):
        write(tmp_path / f"raw/{number}.npy", recording(number))
    return tmp_path / "raw"


@pytest.fixture(params=["for files only", "local to each", "refused"])
def weak_flock(request, monkeypatch):
    """Each writer is on a machine of its own, as far as it can tell."""
    flock = fcntl.flock

    def weak(file, operation):
        if request.param == "refused":
            raise OSError(errno.ENOLCK, "No locks available")
        descriptor = file if isinstance(file, int) else file.fileno()
        if request.param == "for files only" and stat.S_ISREG(os.fstat(descriptor).st_mode):
            flock(file, operation)

    machines = (f"node {number}" for number in range(10**6))
    lock = threading.Lock()

    def machine():
        with lock:
            return next(machines)

    monkeypatch.setattr(fcntl, "flock", weak)
    monkeypatch.setattr(lease, "_machine", machine)
    return request.param


def once_before(monkeypatch, owner, name, action, when=lambda *arguments: True):
    original = getattr(owner, name)

    def paused(*arguments):
        if when(*arguments):
            monkeypatch.setattr(owner, name, original)
            action()
        return original(*arguments)

    monkeypatch.setattr(owner, name, paused)


def age(lock):
    os.utime(lock, (0, 0))


def firsts(store):
    return contents(store).x[::40, 0].tolist()


def test_a_live_writers_part_is_not_swept(out, raw, weak_flock, monkeypatch):
    ingested(raw / "0.npy", out)
    refusals = []
    once_before(monkeypatch, IngestRun, "_add", lambda: refusals.append(refusal(raw / "0.npy", out)))
    ingested(raw, out)
    assert "Another process is writing" in refusals[0]
    assert firsts(out) == [0, 1000, 2000]
    assert verify(out).complete
    assert not (out / "writer.lock").exists()


@pytest.mark.parametrize("weak_flock", ["local to each", "refused"], indirect=True)
@pytest.mark.parametrize("stall", ["with its part written", "before its rename", "before a deletion"])
def test_a_writer_that_stalls_and_is_succeeded_changes_nothing(
    tmp_path, out, raw, weak_flock, monkeypatch, stall
):
    ingested(raw / "0.npy", out)

    def succeed():
        age(out / "writer.lock")
        ingested(raw / "2.npy", out)

    if stall == "with its part written":
        once_before(monkeypatch, IngestRun, "_add", succeed)
    elif stall == "before its rename":
        once_before(monkeypatch, os, "replace", succeed, lambda _, target: target == out / "zarr.json")
    else:
        once_before(
            monkeypatch, type(open_storage(out)), "list", succeed, lambda _, folder: folder == "parts"
        )
    assert "Another process" in refusal(raw / "1.npy", out)
    assert firsts(out) == [0, 2000]
    assert verify(out).complete
    assert ingested(raw, out).names == ["0.npy", "2.npy", "1.npy"]


def test_a_part_that_is_not_there_is_not_committed(out, raw, monkeypatch):
    (kept,) = ingested(raw / "0.npy", out).parts

    def sweep():
        shutil.rmtree(next(part for part in out.glob("parts/*/features") if part != out / kept).parent)

    once_before(monkeypatch, IngestRun, "_add", sweep)
    assert "is not committed" in refusal(raw / "1.npy", out)
    assert ingested(raw, out).names == ["0.npy", "1.npy", "2.npy"]


@pytest.mark.parametrize("wait", [False, True])
def test_every_node_runs_the_same_line(out, raw, weak_flock, wait):
    start = threading.Barrier(4)

    def node(_):
        start.wait()
        try:
            return ingest(raw, out, label=-1, wait=wait, quiet=True, threads=1).ingested
        except sw.ShardwinError as error:
            assert not wait and "--wait" in str(error)
            return []

    with ThreadPoolExecutor(4) as pool:
        assert sorted(map(len, pool.map(node, range(4)))) == [0, 0, 0, 3]
    assert firsts(out) == [0, 1000, 2000]
    assert verify(out).complete


def test_every_node_waits_in_a_bucket(s3, raw):
    command = ["ingest", str(raw), "-o", s3.url, "--wait", "-q", "--storage-options", json.dumps(s3.options)]
    with ThreadPoolExecutor(3) as pool:
        keywords = {"wait": True, "quiet": True, "storage_options": s3.options}
        reports = list(pool.map(lambda _: ingest(raw, s3.url, **keywords), range(3)))
    assert sorted(len(report.ingested) for report in reports) == [0, 0, 3]
    assert main(command) == 0
    assert sw.open(s3.url, storage_options=s3.options).rows == 120


def test_a_repeated_release_spares_the_next_writers_lock(s3):
    key = f"{s3.prefix}/writer.lock"

    def fault(request):
        if s3.faults == ["lose"] and request.method != "GET" and not taken:
            taken.append(s3.bucket.put(key, b"the next writer"))
        return "lose" if request.method in ("DELETE", "POST") and not s3.faults else None

    taken = []
    with open_writer(open_storage(s3.url, s3.options)):
        s3.fault = fault
    assert bytes(s3.bucket.get(key).bytes()) == b"the next writer"


def test_the_lock_of_another_machine_runs_out_unless_it_is_renewed(out, raw, monkeypatch):
    lock = write(out / "writer.lock", json.dumps({"writer": "1", "host": "other", "pid": 7, "flock": True}))
    assert "7 on other" in refusal(raw, out)
    age(lock)
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.06)
    with open_writer(open_storage(out)):
        age(lock)
        while not lock.stat().st_mtime:
            threading.Event().wait(0.01)
    assert not lock.exists()


def test_a_writer_that_died_in_another_container_leaves_no_lock(out, raw):
    holder = {"writer": "1", "machine": lease._machine(), "pid": 1, "pids": "another", "flock": True}
    write(out / "writer.lock", json.dumps(holder))
    assert ingested(raw, out).complete


def test_a_store_that_cannot_be_written_takes_a_command_with_nothing_to_add(out, raw, monkeypatch):
    ingested(raw / "0.npy", out)
    opener = os.open

    def refusing(path, flags, *more, **keywords):
        if flags & os.O_CREAT:
            raise OSError(errno.EROFS, "Read-only file system")
        return opener(path, flags, *more, **keywords)

    monkeypatch.setattr(os, "open", refusing)
    assert len(ingest(raw / "0.npy", out).skipped) == 1
    assert "Name a folder that can be written" in refusal(raw, out)


@pytest.mark.parametrize("files_too", [False, True])
@pytest.mark.parametrize("number", [errno.EINVAL, errno.ENOTSUP])
def test_a_mount_that_cannot_sync(out, raw, monkeypatch, number, files_too):
    def fsync(descriptor):
        if files_too or stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", fsync)
    assert ingested(raw, out).rows == [40, 40, 40]


@pytest.mark.parametrize(("number", "remedy"), [(errno.EIO, "Check the path"), (errno.ENOSPC, "Make room")])
def test_a_sync_that_fails_is_an_error(out, raw, monkeypatch, number, remedy):
    def fsync(descriptor):
        raise OSError(number, os.strerror(number))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        assert remedy in refusal(raw, out)
    assert ingested(raw, out).complete
