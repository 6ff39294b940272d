"""What the loader costs a training loop: the slowing of a pure-Python step, and the time spent waiting."""

import statistics
import time

import pytest

from tests.benchmarks.work import WORKLOADS, Work, rate, set_cache
from tests.stream.stream_model import Model

WARM_UP = 20


def python_step(count):
    total = 0
    for number in range(count):
        total += number * number
    return total


def loop(batches, step, steps):
    """Mean seconds of a step and of the wait before it, once the buffer has filled."""
    stepping = waiting = 0.0
    for number in range(-WARM_UP, steps):
        asked = time.perf_counter()
        batch = next(batches)
        given = time.perf_counter()
        step()
        del batch
        if number >= 0:
            waiting, stepping = waiting + given - asked, stepping + time.perf_counter() - given
    return stepping / steps, waiting / steps


def rows_route_saving(folder):
    """The bytes of an epoch's batches over those that the rows route sends, on the model of streams."""
    work = Work("rows-route", gigabytes=0.6, batch=32, balance=None)
    with pytest.MonkeyPatch.context() as patch:
        model = Model("side").install(patch)
        data, finished = work.dataset(work.files(folder), device="cuda", buffer="device"), 0
        for x, y in data:
            finished += x.nbytes + y.nbytes
            model.finish()
        return finished / data.report(quiet=True)["bytes_transferred"]


def measure(folder):
    work = WORKLOADS["reference"]
    files = work.files(folder)
    set_cache([files.store()], warm=True)
    with work.dataset(files) as data:
        need = work.batch / rate(lambda: data)
        ratios, waits = [], []
        for epoch in range(5):
            data.close()
            alone, _ = loop(iter(range(99)), lambda: python_step(1_000_000), 30)
            data.set_epoch(epoch)
            beside, waited = loop(iter(data), lambda: python_step(1_000_000), 30)
            ratios.append(beside / alone)
            waits.append(waited / (beside + waited))
        stepping, waiting = loop(iter(data), lambda: time.sleep(2 * need), 500)
    return {
        "loader ms per batch": need * 1e3,
        "python step ms": alone * 1e3,
        "python step slowed by": statistics.median(ratios) - 1,
        "share waiting beside the python step": statistics.median(waits),
        "share waiting beside an idle step twice the loader's time": waiting / (stepping + waiting),
        "batch bytes / bytes sent by the rows route": rows_route_saving(folder),
    }
