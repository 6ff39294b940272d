"""What the loader costs a training loop: the slowing of a pure-Python step, and the time spent waiting."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.benchmarks.work import WORKLOADS, Work, rate, set_cache
from tests.engine.stream_model import Model

WARM_UP = 20
FED_STEPS = 24
TRAILING_STEPS = 12
TURNS = 4
STEP_LOOPS = 500_000
"""About 20 ms."""


def python_step():
    total = 0
    for number in range(STEP_LOOPS):
        total += number * number
    return total


def loop(batches, step, count):
    """Mean seconds of a step and of the wait before it, once the buffer has filled."""
    stepping = waiting = 0.0
    for number in range(-WARM_UP, count):
        asked = time.perf_counter()
        batch = next(batches)
        given = time.perf_counter()
        step()
        del batch
        if number >= 0:
            waiting, stepping = waiting + given - asked, stepping + time.perf_counter() - given
    return stepping / count, waiting / count


def steps(batches, fed):
    """Seconds in steps, the thread's CPU seconds in them, and seconds of waiting. `fed` steps take a batch."""
    seconds = np.zeros(3)
    for number in range(FED_STEPS + TRAILING_STEPS):
        asked = time.perf_counter()
        batch = next(batches) if number < fed else None
        given, running = time.perf_counter(), time.thread_time()
        python_step()
        del batch
        seconds += time.perf_counter() - given, time.thread_time() - running, given - asked
    return seconds


def beside_python(batches):
    """A step's seconds, its slowing, the part of that off the CPU, and the share of waiting.

    The machine's speed drifts, so short turns with and without batches alternate. The trailing steps of a
    turn bear the reads that its batches set off, and all the extra time is charged to the fed steps.
    """
    loop(batches, python_step, 1)
    steps(batches, 0)
    beside, alone = np.sum([(steps(batches, FED_STEPS), steps(batches, 0)) for _ in range(TURNS)], axis=0)
    step = alone[0] / TURNS / (FED_STEPS + TRAILING_STEPS)
    slowing, running, waiting = (beside - alone) / (step * TURNS * FED_STEPS)
    return step, slowing, slowing - running, waiting


def bare_copies(size):
    """The least that any loader costs: a thread that copies `size` bytes for each batch, in one call."""
    source, out = np.ones((2, size), np.uint8)
    with ThreadPoolExecutor(1) as pool:
        while True:
            copy = pool.submit(np.copyto, out, source)
            yield None
            copy.result()


def rows_route_saving(folder):
    """The bytes of an epoch's batches over those that the rows route sends, on the model of streams."""
    work = Work("rows-route", gigabytes=0.6, batch=32, balance=None)
    with pytest.MonkeyPatch.context() as patch:
        model = Model("side").install(patch)
        data, finished = work.dataset(work.files(folder), device="cuda", buffer="device", shuffle="once"), 0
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
        rounds = np.zeros((3, 4))
        bare = np.zeros((3, 4))
        for epoch in range(3):
            bare[epoch] = beside_python(bare_copies(work.batch * work.window * work.columns * 4))
            rounds[epoch] = beside_python(iter(data))
            data.set_epoch(epoch + 1)
        stepping, waiting = loop(iter(data), lambda: time.sleep(2 * need), len(data) - WARM_UP)
    return {
        "loader ms per batch": need * 1e3,
        "python step ms": np.median(rounds[:, 0]) * 1e3,
        "python step slowed by, in three rounds": sorted(rounds[:, 1].round(3).tolist()),
        "that is ms per batch": np.median(rounds[:, 0] * rounds[:, 1]) * 1e3,
        "ms per batch beside a bare copy of its bytes": np.median(bare[:, 0] * bare[:, 1]) * 1e3,
        "of that, not running": np.median(rounds[:, 2]),
        "share waiting beside the python step": np.median(rounds[:, 3]),
        "share waiting beside an idle step twice the loader's time": waiting / (stepping + waiting),
    }
