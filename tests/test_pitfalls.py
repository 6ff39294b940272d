"""Faults that users of other loaders reported, where no test of a single stage rules them out."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.runs import small_store

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks into /proc")


@pytest.fixture
def temporary():
    """A folder with a short path. That of a socket in `tmp_path` can pass the limit of 107 bytes."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def test_a_killed_trainer_leaves_no_file_no_shared_memory_and_no_process(tmp_path, temporary):
    store = small_store(tmp_path / "store")
    code = f"""if True:
        import sys, shardwin as sw
        data = sw.WindowDataset(sw.open({str(store)!r}), 12, 16, memory="500kB")
        batches = iter(data.loader(num_workers=1, multiprocessing_context="fork"))
        next(batches), print(flush=True), sys.stdin.read()
    """
    before, pipe = set(store.rglob("*")), subprocess.PIPE
    environment = os.environ | {"TMPDIR": str(temporary)}
    with subprocess.Popen([sys.executable, "-c", code], stdin=pipe, stdout=pipe, env=environment) as trainer:
        trainer.stdout.readline()
        (worker,) = psutil.Process(trainer.pid).children()
        held = [Path(f"/proc/{pid}/maps").read_text().splitlines() for pid in (trainer.pid, worker.pid)]
        trainer.send_signal(signal.SIGKILL)
        trainer.stdout.read()  # It ends when the worker, which shares the pipe, has gone too.
    shared = {line.split(None, 5)[5] for lines in held for line in lines if "/dev/shm/" in line}
    assert not [name for name in shared if Path(name).exists()]
    # multiprocessing's own folder, for the socket by which tensors travel, has a new name in each run.
    assert not [path for path in temporary.iterdir() if not path.name.startswith("pymp-")]
    assert set(store.rglob("*")) == before


def test_the_memory_that_ingest_needs_does_not_grow_with_a_text_file(tmp_path):
    lines = (",".join(["1.5"] * 50) + ",0\n") * 5000
    for name, megabytes in (("small", 40), ("large", 200)):
        with (tmp_path / f"{name}.csv").open("w") as file:
            file.writelines([lines] * megabytes)
    code = """if True:
        import re
        from shardwin.ingest import ingest
        for name in "small", "large":
            rows = ingest(f"{name}.csv", name, label=-1, codec="lz4", threads=1, quiet=True).rows
            print(rows, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
    """
    output = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, check=True
    ).stdout
    small_rows, small_kb, large_rows, large_kb = map(int, output.split())
    assert (small_rows, large_rows) == (200_000, 1_000_000) and large_kb - small_kb < 60_000
