"""`report()` counts a wait only as far as it holds the GPU up. The time is the model's, not the machine's."""

import pytest

import shardwin as sw
from shardwin.engine import counters as counting
from shardwin.engine.cuda import StreamClock
from tests.engine.stream_model import Model
from tests.stores import positions


@pytest.fixture
def model(monkeypatch):
    return Model("lazy").install(monkeypatch)


@pytest.fixture
def counters(model, monkeypatch):
    """After a first batch that came at once. The host and the device share one clock."""
    monkeypatch.setattr(counting, "perf_counter", lambda: model.now)
    made = counting.Counters()
    made._waiting_since = 0.0
    made.restart("rows", StreamClock(model))
    made.end_wait(1)
    return made


def waited(counters, model):
    model.finish()
    counters.__exit__(None, None, None)
    figures = counters.figures()
    return figures.wait_seconds, {stage: seconds for stage, seconds in figures.waits.items() if seconds}


def test_a_wait_counts_from_when_the_stream_runs_dry(model, counters):
    model.train(8)
    counters.begin_wait()
    model.finish()
    assert counters.figures().wait_seconds == 0
    model.now += 2
    counters.spent("starved", 0)
    counters.end_wait(1)
    assert waited(counters, model) == (2, {"starved": 2})


def test_a_stream_that_stands_still_for_a_copy_is_waiting(model, counters):
    side = model.new_stream()
    with model.on(side):
        model.train(3)
    model.train(1)
    counters.begin_wait()
    model.now += 4
    counters.spent("transfer", 0)
    model.default.wait_event(model.mark(side))
    counters.end_wait(1)
    model.default.run_to(model.default.queued)
    assert waited(counters, model) == (3, {"transfer": 3})


def test_the_kernels_of_the_loader_do_not_pass_for_a_wait_for_rows(model, counters):
    model.train(20)
    counters.begin_wait()
    model.now += 5
    counters.spent("starved", 0)
    counters.before_kernels()
    model.train(4)
    counters.end_wait(1)
    assert waited(counters, model) == (0, {})


@pytest.mark.parametrize("buffer", ["device", "host"])
@pytest.mark.parametrize("ahead", [True, False])
def test_the_report_blames_the_loader_only_if_the_gpu_is_without_work(model, buffer, ahead):
    data = sw.WindowDataset(sw.from_arrays(positions(0, 200)), 4, 8, device="cuda", buffer=buffer)
    if ahead:
        model.train(1)
    for _ in data:
        model.finish()
        if ahead:
            model.train(1)
    report = data.report(quiet=True)
    assert (report["wait_seconds"] == 0) == ahead
    assert not ahead or report["bound"] == "nothing"
