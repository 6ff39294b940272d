"""The loader's speed on this machine with nothing to wait for, beside the machine's limits."""

import logging
import math
import mmap
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from time import perf_counter
from typing import Any

import numpy as np
import torch

from shardwin.cli.preview.first_epoch import FirstEpoch
from shardwin.cli.preview.reads import compare_orders, epoch_reads
from shardwin.dataset import WindowDataset
from shardwin.engine.lookahead import LookaheadSizes
from shardwin.errors import ShardwinError, printable
from shardwin.io.local import LocalStorage
from shardwin.io.storage import Storage
from shardwin.monitor.verdict import BATCHES_AHEAD, STILL_FILLING
from shardwin.plan.notices import log
from shardwin.plan.settings import ShuffleChoice, describe_shuffle
from shardwin.store.read.snapshot import Snapshot
from shardwin.util.threads import ThreadPool, core_count

_READ_BYTES = 2**22
_COPY_BYTES = 2**28
_MOST_FILES = 4096


def disk_rate(snapshot: Snapshot, seconds: float) -> float:
    """Bytes per second of large reads from random files of features, neither checked nor decoded."""
    assert snapshot.storage is not None
    files = _files(snapshot)

    def reader(number: int) -> Callable[[], int]:
        block = memoryview(mmap.mmap(-1, _READ_BYTES))
        rng = np.random.default_rng(number)

        def read() -> int:
            storage, key, size = files[rng.integers(len(files))]
            offset = int(rng.integers(max(size // _READ_BYTES, 1))) * _READ_BYTES
            return storage.read_into(key, offset, [block], once=True)

        return read

    try:
        return _rate([reader(number) for number in range(snapshot.concurrency)], seconds)
    except OSError as error:
        url = printable(snapshot.storage.url)
        raise ShardwinError(f"Cannot read {url}: {error}. Run `shardwin verify {url}`.") from error


def avoids_page_cache(snapshot: Snapshot) -> bool:
    """Whether `disk_rate` measures the storage itself. Not every file system lets a read go past the cache."""
    storage, key, _ = next(snapshot.feature_files())
    if not isinstance(storage, LocalStorage):
        return True
    try:
        os.close(os.open(f"{storage.url}/{key}", os.O_RDONLY | os.O_DIRECT))
    except (OSError, AttributeError):
        return False
    return True


def copy_rate(seconds: float) -> float:
    """Bytes per second that all cores, up to 8, copy between blocks too large for the processor's cache."""
    cores = min(core_count(), 8)

    def copier() -> Callable[[], int]:
        source, out = np.ones((2, _COPY_BYTES // cores), np.uint8)

        def copy() -> int:
            np.copyto(out, source)
            return len(out)

        return copy

    return _rate([copier() for _ in range(cores)], seconds)


def _files(snapshot: Snapshot) -> list[tuple[Storage, str, int]]:
    """Return a sample of `Snapshot.feature_files` from all over the store."""
    files = list(snapshot.feature_files())
    return files[:: -(-len(files) // _MOST_FILES)]


def _rate(jobs: list[Callable[[], int]], seconds: float) -> float:
    """Return the bytes that the jobs move in a second.

    Each job is repeated in a thread of its own, and returns the bytes that it moved.
    """

    def repeat(job: Callable[[], int]) -> int:
        moved = job()
        while perf_counter() < end:
            moved += job()
        return moved

    with ThreadPool(len(jobs), "shardwin-bench") as pool:
        end = perf_counter() + seconds
        return sum(pool.map(repeat, jobs)) / (perf_counter() - end + seconds)


def bench(
    make: Callable[[ShuffleChoice], WindowDataset],
    shuffle: ShuffleChoice,
    ranks: int,
    seconds: float,
    step_seconds: float | None = None,
) -> dict[str, Any]:
    """Run rank 0's first epoch for `seconds` after the buffer has filled. Each limit takes a tenth of that more.

    `make` gives the dataset in an order. Each of the other orders is run as long if a model's `step_seconds` are
    given, or if storage holds the true permutation back.
    """
    for flag, value in (("--seconds", seconds), ("--step-seconds", step_seconds)):
        if value is not None and not 0 < value < math.inf:
            raise ShardwinError(f"{flag} must be a number above 0, not {value}.")
    data = make(shuffle)
    planner = data._pipeline.planner
    if not len(data):
        raise ShardwinError("An epoch has no batch here. Lower --batch-size, or leave --drop-last out.")
    snapshot = planner.view.snapshot
    run = _run(data, seconds)
    disk = disk_rate(snapshot, seconds / 10)
    facts = {
        "window": planner.settings.window.length,
        "batch_size": planner.settings.batch_size,
        "shuffle": describe_shuffle(shuffle),
        "device": str(data._options.device),
        "batches": len(data),
        **_epoch(data, run, ranks, disk),
        "disk_bytes_per_second": disk,
        "disk_past_page_cache": avoids_page_cache(snapshot),
        "store_may_be_cached": snapshot.may_be_cached,
        "copy_bytes_per_second": copy_rate(seconds / 10),
    }
    is_held_back = shuffle == "global" and facts["bound"] == "disk" and not snapshot.may_be_cached
    if step_seconds is None and (facts["resident"] or not is_held_back):
        return facts
    orders = []
    for figures in compare_orders(planner, ranks):
        measured = facts
        if figures.shuffle != shuffle:
            with _without_notices():
                data = make(figures.shuffle)
                measured = _epoch(data, _run(data, seconds), ranks, disk)
        orders.append(
            {
                "shuffle": describe_shuffle(figures.shuffle),
                "windows_per_second": measured["sustained_windows_per_second"],
                "epoch_seconds": measured["epoch_seconds"],
                "requests": figures.requests,
                "variety": figures.variety,
            }
        )
    if step_seconds is None:
        return facts | {"orders": orders}
    needed = planner.settings.batch_size / step_seconds
    for order in orders:
        order["keeps_up"] = order["windows_per_second"] >= needed
    return facts | {
        "step_seconds": step_seconds,
        "needed_windows_per_second": needed,
        "orders": orders,
        "best_order": next((order["shuffle"] for order in orders if order["keeps_up"]), None),
    }


@contextmanager
def _without_notices() -> Iterator[None]:
    """Silence the warnings of datasets, which would only repeat those of the order that was asked for."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


def _epoch(data: WindowDataset, run: dict[str, Any], ranks: int, disk: float) -> dict[str, Any]:
    """Return the figures of a run, and what follows for the epoch from a disk that reads `disk` bytes a second."""
    planner = data._pipeline.planner
    report = run.pop("report")
    sample = FirstEpoch(planner, ranks)
    finished = report["windows"] == sample.windows
    sustained = run["windows_per_second"]
    rest = (sample.windows - report["windows"]) / sustained
    # A short run lives partly on rows that were read ahead, so the epoch is also timed by what it has to read.
    if not finished and not sample.layout.resident and not planner.view.snapshot.may_be_cached:
        to_read = epoch_reads(sample).bytes / ranks
        rest = max(rest, (to_read - report["bytes_read"]) / disk)
        sustained = min(sustained, sample.windows * disk / to_read)
    return {
        "batches_timed": report["batches"],
        **run,
        "sustained_windows_per_second": sustained,
        "resident": sample.layout.resident,
        "epoch_seconds": run["seconds"] + rest,
        "epoch_finished": finished,
        "bound": report["bound"],
        "verdict": report["verdict"],
    }


def _run(data: WindowDataset, seconds: float) -> dict[str, Any]:
    """Time the dataset's batches.

    The rates leave out the time in which the buffer fills, unless the epoch ends with it.
    """
    device = data._options.device
    began = started = perf_counter()
    first = data.report(quiet=True)
    warm_up = _warm_up_batches(data)
    batches: Any = iter(data)
    with data, closing(batches):
        for count, batch in enumerate(batches):
            window_bytes = (batch if isinstance(batch, torch.Tensor) else batch[0])[0].nbytes
            del batch  # Or its memory could not be used for the next.
            is_filling = not first["batches"] or first["verdict"] == STILL_FILLING
            if is_filling or (count < warm_up and perf_counter() - began < 5 * seconds):
                first = data.report(quiet=True)
                started = _synchronized(device)
            elif perf_counter() - started > seconds and count >= BATCHES_AHEAD:
                break
        ended = _synchronized(device)
        report = data.report(quiet=True)
    steady = report["batches"] > first["batches"]

    def rate(name: str) -> float:
        return float(
            (report[name] - first[name]) / (ended - started) if steady else report[name] / (ended - began)
        )

    return {
        "report": report,
        "seconds": ended - began,
        "startup_seconds": started - began,
        "windows_per_second": rate("windows"),
        "window_bytes_per_second": rate("windows") * window_bytes,
        "read_bytes_per_second": rate("bytes_read"),
        "startup_read_bytes_per_second": first["bytes_read"] / (started - began),
    }


def _warm_up_batches(data: WindowDataset) -> int:
    """Return how many batches are made in new memory, which is slow to touch, before any is used again."""
    planner = data._pipeline.planner
    layout = planner.layout()
    if not layout.direct:
        return 0
    sizes = LookaheadSizes.of(planner, layout, 1)
    return min((sizes.bundles + 1) * sizes.bundle_batches, len(data) // 4)


def _synchronized(device: torch.device) -> float:
    """Return the time at which the device has done all that was asked of it."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return perf_counter()
