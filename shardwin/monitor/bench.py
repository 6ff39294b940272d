"""The loader's speed on this machine with nothing to wait for, beside the machine's limits."""

import math
from contextlib import closing
from time import perf_counter
from typing import Any

import torch

from shardwin.dataset import WindowDataset
from shardwin.errors import ShardwinError
from shardwin.monitor.forecast import forecast
from shardwin.monitor.limits import avoids_page_cache, copy_rate, disk_rate, may_be_cached


def bench(data: WindowDataset, device: torch.device, ranks: int, seconds: float) -> dict[str, Any]:
    """Run rank 0's first epoch for `seconds` after the buffer has filled. Each limit takes a tenth of that more."""
    if not 0 < seconds < math.inf:
        raise ShardwinError(f"--seconds must be a number above 0, not {seconds}.")
    planner = data._pipeline.planner
    if not len(data):
        raise ShardwinError("An epoch has no batch here. Lower --batch-size, or leave --drop-last out.")
    snapshot = planner.view.snapshot
    resident = planner.layout().resident
    run = _run(data, device, seconds)
    report = run.pop("report")
    windows = planner.shares(ranks).rank_windows(0)
    disk = disk_rate(snapshot, seconds / 10)
    copy = copy_rate(seconds / 10)
    cached = may_be_cached(snapshot)
    to_read = forecast(planner, ranks).bytes_to_read / ranks
    finished = report["windows"] == windows
    # A short run lives partly on rows that were read ahead, so the epoch is also timed by what it has to read.
    rest = (windows - report["windows"]) / run["windows_per_second"]
    if not finished and not resident and not cached:
        rest = max(rest, (to_read - report["bytes_read"]) / disk)
    return {
        "window": planner.settings.window.length,
        "batch_size": planner.settings.batch_size,
        "device": str(device),
        "batches": len(data),
        "batches_timed": report["batches"],
        **run,
        "disk_bytes_per_second": disk,
        "disk_past_page_cache": avoids_page_cache(snapshot),
        "store_may_be_cached": cached,
        "copy_bytes_per_second": copy,
        "resident": resident,
        "epoch_seconds": run["seconds"] + rest,
        "epoch_finished": finished,
        "bound": report["bound"],
        "verdict": report["verdict"],
    }


def _run(data: WindowDataset, device: torch.device, seconds: float) -> dict[str, Any]:
    """The rates leave out the time in which the buffer fills, unless the epoch ends with it."""
    began = started = perf_counter()
    first = data.report(quiet=True)
    batches: Any = iter(data)
    with data, closing(batches):
        for batch in batches:
            window_bytes = (batch if isinstance(batch, torch.Tensor) else batch[0])[0].nbytes
            del batch  # Or its memory could not be used for the next.
            if first["bound"] == "unknown":
                first = data.report(quiet=True)
                started = _synchronized(device)
            elif perf_counter() - started > seconds:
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


def _synchronized(device: torch.device) -> float:
    """The time at which the device has done all that was asked of it."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return perf_counter()
