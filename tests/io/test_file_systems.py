"""SMB, Lustre and Slurm, imitated where they differ from a local disk and a whole machine."""

import errno
import fcntl
import io
import json
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest

import shardwin as sw
from shardwin.ingest import gc, ingest
from shardwin.io import files
from shardwin.io.lease import BusyError
from shardwin.io.opening import open_storage
from shardwin.store.write.writer import open_writer
from tests.ingest.helpers import contents, recording, write


@pytest.fixture
def smb(monkeypatch):
    """A `flock` is mandatory: no other descriptor can read the file. This is the list of reads that were refused."""
    refused = []
    path_open = Path.open

    class Mandatory(io.FileIO):
        def read(self, size=-1):
            if not files.try_lock(self.fileno()):
                refused.append(self.name)
                raise OSError(errno.EACCES, os.strerror(errno.EACCES))
            files.unlock(self.fileno())
            return super().read(size)

    def smb_open(path, mode="r", *more, **keywords):
        return (
            Mandatory(path)
            if mode == "rb" and path.name == "writer.lock"
            else path_open(path, mode, *more, **keywords)
        )

    monkeypatch.setattr(Path, "open", smb_open)
    return refused


def test_ingest_onto_smb(tmp_path, smb):
    out = tmp_path / "store"
    for number in range(2):
        ingest(write(tmp_path / f"{number}.npy", recording(number)), out, label=-1, quiet=True)
    gc(out, keep=1, quiet=True)
    assert smb and contents(out).rows == [40, 40] and not (out / "writer.lock").exists()


def test_a_second_writer_on_smb_is_told_to_wait(tmp_path, smb):
    source = write(tmp_path / "a.npy", recording(0))
    with open_writer(open_storage(tmp_path / "store")), pytest.raises(BusyError, match="--wait"):
        ingest(source, tmp_path / "store", quiet=True)
    assert ingest(source, tmp_path / "store", quiet=True, wait=True).ingested


def test_a_writer_on_smb_sees_that_it_has_been_succeeded(tmp_path, smb):
    storage = open_storage(tmp_path)
    lock = tmp_path / "writer.lock"
    with open_writer(storage):
        lock.unlink()
        with write(lock, json.dumps({"writer": "another"})).open("ab") as successor:
            assert files.try_lock(successor.fileno())
            with pytest.raises(sw.ShardwinError, match="taken over"):
                storage.replace("zarr.json", b"{}")
    assert [path.name for path in tmp_path.iterdir()] == ["writer.lock"]


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs Linux")
@pytest.mark.parametrize("python", ["as built", "without memfd_create"])
def test_a_temporary_folder_without_locks(tmp_path, monkeypatch, python):
    lockf = fcntl.lockf
    locked = []

    def lustre(descriptor, operation):
        locked.append(os.readlink(f"/proc/self/fd/{descriptor}"))
        if locked[-1].startswith(str(tmp_path)):
            raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
        lockf(descriptor, operation)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(fcntl, "lockf", lustre)
    if python == "without memfd_create":
        monkeypatch.delattr(os, "memfd_create", raising=False)
    x = np.arange(100, dtype=np.float32)[:, None]
    with sw.WindowDataset(sw.from_arrays(x), sw.Window(10, stride=10, target=None), 4, shuffle=False) as data:
        np.testing.assert_array_equal(np.concatenate(list(data)).reshape(x.shape), x)
    assert locked


JOB = "system.slice/slurmstepd.scope/job_7"
TASK = f"{JOB}/step_0/user/task_0"
CGROUPS = {
    "slurm": (f"0::/{TASK}", {f"{JOB}/memory.max": 2000, f"{TASK}/memory.max": "max"}),
    "a lower limit above": (f"0::/{TASK}", {f"{JOB}/memory.max": 2000, f"{TASK}/memory.max": 9000}),
    "a soft limit": (f"0::/{TASK}", {f"{TASK}/memory.high": 2000, f"{TASK}/memory.max": 9000}),
    "another job": (f"0::/{TASK}", {f"{JOB}/memory.max": 2000, f"{JOB}0/memory.max": 10}),
    "slurm, version 1": (
        "5:cpu,cpuacct:/\n4:memory:/slurm/uid_1/job_7/step_0\n0::/",
        {
            "memory/slurm/uid_1/job_7/memory.limit_in_bytes": 2000,
            "memory/memory.limit_in_bytes": 2**63 - 4096,
        },
    ),
    "container": ("0::/", {"memory.max": 2000}),
    "container, version 1": ("4:memory:/docker/4f2a", {"memory/memory.limit_in_bytes": 2000}),
}


@pytest.mark.parametrize("name", CGROUPS)
def test_the_page_cache_is_within_the_least_limit_of_the_cgroups_above(tmp_path, monkeypatch, name):
    own, limits = CGROUPS[name]
    monkeypatch.setattr(files, "_OWN_CGROUPS", write(tmp_path / "own", own + "\n"))
    monkeypatch.setattr(files, "_CGROUP_ROOT", tmp_path)
    assert not files.outgrows_page_cache(1001)
    for path, limit in limits.items():
        write(tmp_path / path, f"{limit}\n")
    assert files.outgrows_page_cache(1001) and not files.outgrows_page_cache(1000)
