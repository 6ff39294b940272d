"""Local tasks are Dask's, and its callbacks see them."""

import io
import threading

import pytest
from dask.callbacks import Callback
from dask.diagnostics import Profiler, ProgressBar

from shardwin.engine.counters import Counters
from shardwin.io.tasks import Runner
from tests.runs import dataset, plain, small_store


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return small_store(tmp_path_factory.mktemp("store"))


def test_a_profiler_has_every_read_of_two_datasets_at_once(store, monkeypatch):
    reads, add_read = [], Counters.add_read
    monkeypatch.setattr(Counters, "add_read", lambda *args: reads.append(add_read(*args)))
    first, second = dataset(store), dataset(store, seed=1)
    with Profiler() as profiler:
        list(zip(first, second, strict=True))
    assert len(profiler.results) == len(reads) > 20
    assert all(task.key.startswith("shardwin-read") for task in profiler.results)


def test_a_progress_bar_is_shown_once_and_changes_no_batch(store):
    data, out, threads = dataset(store), io.StringIO(), set(threading.enumerate())
    with ProgressBar(out=out, dt=0.01):
        assert plain(data) == plain(dataset(store, seed=0))
    assert 1 <= out.getvalue().count("\n") <= 3 and set(threading.enumerate()) <= threads


def test_a_task_runs_in_the_one_thread_that_waits_for_it():
    seen = []
    with Callback(pretask=lambda *_: seen.append(threading.current_thread())), Runner(1) as runner:
        assert [runner.submit("test", threading.current_thread).result()] == seen
        assert len([thread for thread in threading.enumerate() if thread.name.startswith("shardwin")]) == 1
