"""Threads that share a large file, and processes that share many small ones."""

import errno
import itertools
import operator
import pickle
import signal
import threading
from contextlib import ExitStack, closing

import numpy as np
import pytest

from shardwin.ingest import processes, verify
from shardwin.ingest.processes import TaskProcesses
from shardwin.ingest.sources.text.lines import Lines
from shardwin.ingest.tasks import Progress, Stopped
from shardwin.io.files import EarlyWriteback
from shardwin.store.codecs import CODECS
from shardwin.store.write.shard_writer import TaskThreads
from tests.ingest.helpers import assert_same, contents, ingested, recording, refusal, wait_long, write

pytestmark = pytest.mark.usefixtures("unsynced")


@pytest.fixture
def shared(monkeypatch, small_batches):
    """Every file is large."""
    monkeypatch.setattr("shardwin.ingest.write.commit.ALONE_FROM_BYTES", 0)
    monkeypatch.setattr("shardwin.ingest.write.part._HAND_OVER_BYTES", 0)
    monkeypatch.setattr("shardwin.store.write.part_writer._SMALL_BYTES", 0)
    monkeypatch.setattr("shardwin.io.files.STEP_BYTES", 512)


def text(rows, end="\n"):
    return end.join(["a,b,label", *(",".join(map(str, row)) for row in rows), ""])


def shards(store):
    found = (path for path in store.glob("parts/*/*/**/*") if path.is_file())
    return {path.relative_to(store).parts[2:]: path.read_bytes() for path in found}


@pytest.mark.parametrize("codec", CODECS)
def test_threads_change_no_byte(tmp_path, shared, codec):
    rows = recording(0, 900)
    rows[500, 1] = np.nan
    source = write(tmp_path / "a.csv", text(rows))
    for threads in (1, 4):
        got = ingested(
            source, tmp_path / str(threads), label="label", codec=codec, chunk_rows=16, threads=threads
        )
        np.testing.assert_array_equal(got.x, rows[:, :2])
    assert shards(tmp_path / "1") == shards(tmp_path / "4") != {}
    assert verify(tmp_path / "4").complete


def test_the_first_fault_is_reported_though_threads_read_on(tmp_path, shared):
    lines = text(recording(0, 900)).split("\n")
    lines[700] = "1,x,0"
    lines[790] = "Total,1,0"
    lines[800] = '1,"2,0'
    source = write(tmp_path / "a.csv", "\n".join(lines))
    one, many = (refusal(source, tmp_path / "s", label="label", threads=threads) for threads in (1, 8))
    assert one == many and "data row 699" in many


@pytest.mark.parametrize("after", [10, 60, 113])
def test_a_full_disk_in_a_sharing_thread(tmp_path, out, shared, monkeypatch, after):
    rows = recording(0, 900)
    source = write(tmp_path / "a.npy", rows)
    calls = itertools.count()
    real = EarlyWriteback.write
    before = set(threading.enumerate())

    def failing(sink, data):
        if threading.current_thread().name.startswith("shardwin-share") and next(calls) == after:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(sink, data)

    monkeypatch.setattr(EarlyWriteback, "write", failing)
    settings = {"label": -1, "chunk_rows": 12, "threads": 3}
    assert "Make room" in refusal(source, out, **settings)
    assert set(threading.enumerate()) <= before
    assert not contents(out).names
    np.testing.assert_array_equal(ingested(source, out, **settings).x, rows[:, :2])


def test_threads_take_only_a_few_items_ahead():
    items = iter(range(100))
    with closing(TaskThreads(3)) as threads:
        assert list(itertools.islice(threads.map(str, items), 5)) == list("01234")
    assert next(items) == 8


@pytest.mark.parametrize("size", range(1, 8))
def test_line_ends_across_the_edges_of_reads(tmp_path, size):
    path = write(tmp_path / "a.csv", b"1\r\n22\r\r\n333\r4\n\r\n5\r")
    with ExitStack() as stack:
        assert b"".join(Lines(str(path), None, stack).blocks(size)).decode() == path.read_text()


def test_processes_give_the_same_store_and_the_same_failures(tmp_path, monkeypatch):
    monkeypatch.setattr("shardwin.ingest.write.commit.PROCESSES_FROM_FILES", 0)
    monkeypatch.setattr("shardwin.ingest.write.commit.core_count", lambda: 2)
    monkeypatch.setattr("shardwin.ingest.plan.catalog.PART_FILES", 3)
    answers = []
    ask = processes._ask
    monkeypatch.setattr(processes, "_ask", lambda *given: answers.append(ask(*given)) or answers[-1])
    for number in range(5):
        write(tmp_path / f"raw/{number}.npy", recording(number, labels=(-1, -2 - number)))
    write(tmp_path / "raw/5.npy", b"broken")
    one, many = (refusal(tmp_path / "raw", tmp_path / str(n), label=-1, threads=n) for n in (1, 2))
    assert len(answers) == 4  # For each of two parts, its labels and its rows.
    assert one.replace(str(tmp_path / "1"), str(tmp_path / "2")) == many and "5.npy" in many
    assert_same(contents(tmp_path / "1"), contents(tmp_path / "2"))


def test_a_task_that_fails_in_a_process_raises_its_error_here():
    with closing(TaskProcesses()) as pool, pytest.raises(TypeError, match="Progress"):
        pool.run(abs, Progress())


def test_a_process_tells_what_its_task_has_done():
    progress = Progress()
    with closing(TaskProcesses()) as pool:
        pool.run(operator.methodcaller("file_ended", "a.npy", "it is cut short."), progress)
    assert progress.remote_news.files == 1 and "a.npy: it is cut short." in str(progress.news())


def test_a_stopped_task_ends_its_process(monkeypatch):
    started = []
    start = processes._start
    monkeypatch.setattr(processes, "_start", lambda: started.append(start()) or started[-1])
    progress = Progress()
    progress.stopped = True
    with closing(TaskProcesses()) as pool, pytest.raises(Stopped):
        pool.run(repr, progress)
    assert [process.returncode for process in started] == [-signal.SIGKILL]


def test_a_process_at_work_ends_with_its_caller():
    """The caller's death closes the process's input."""
    with processes._start() as process:
        pickle.dump(wait_long, process.stdin)
        process.stdin.close()
        assert process.wait(60) == 0
