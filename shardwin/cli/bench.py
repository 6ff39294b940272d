"""Measure the loader on this machine, beside its disk and memory limits, and estimate an epoch's time."""

import argparse
import json
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

from shardwin.cli.flags import add_dashboard_flag
from shardwin.cli.windows import add_dataset_flags, dataset_of, order_flag
from shardwin.monitor.dashboard.start import dashboard
from shardwin.util.display import table_lines
from shardwin.util.units import format_bytes, format_duration

EXAMPLE = """\
shardwin bench corpus.zarr
shardwin bench corpus.zarr --window 512 --balance equal --step-seconds 0.05
shardwin bench corpus.zarr --window 512 --balance equal --memory 24GB --device cuda --dashboard"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = add_dataset_flags(parser)
    group.add_argument("--device", default="cpu", help="where batches go (default: cpu)")
    group.add_argument("--buffer", choices=("auto", "host", "device"), default="auto", help="where rows live")
    parser.add_argument(
        "--seconds", type=float, default=10, metavar="S", help="how long to run (default: 10)"
    )
    parser.add_argument(
        "--step-seconds",
        type=float,
        metavar="S",
        help="your model's time for a batch: run each order, and name the best that keeps up",
    )
    add_dashboard_flag(parser, parser, "watch it on a live page")


def run(arguments: argparse.Namespace) -> None:
    import torch

    from shardwin.cli.preview.bench import bench
    from shardwin.dataset import WindowDataset

    corpus, keywords = dataset_of(arguments)
    keywords |= {
        "device": arguments.device,
        "buffer": arguments.buffer,
        "dtype": getattr(torch, arguments.dtype),
    }
    port = None if arguments.dashboard is True else arguments.dashboard
    threads = corpus._view.snapshot.concurrency
    with nullcontext() if port is False else dashboard(port=port, threads=threads) as client:
        shuffle = keywords.pop("shuffle")
        keywords |= {"client": client, "rank": 0, "world_size": arguments.ranks}
        facts = bench(
            lambda order: WindowDataset(corpus, **keywords, shuffle=order),
            shuffle,
            arguments.ranks,
            arguments.seconds,
            arguments.step_seconds,
        )
    print(json.dumps(facts, indent=2) if arguments.json else "\n".join(_lines(facts)))


def _lines(facts: dict[str, Any]) -> Iterator[str]:
    def rate(name: str) -> str:
        return format_bytes(facts[f"{name}_bytes_per_second"]) + "/s"

    batches = f"{facts['batches_timed']:,} of {facts['batches']:,} batches of {facts['batch_size']:,} windows"
    yield f"Run       {batches} of {facts['window']:,} rows, to {facts['device']}, with no training"
    yield f"Start     {format_duration(facts['startup_seconds'])} to fill the buffer, reading {rate('startup_read')}"
    yield f"Loader    {facts['windows_per_second']:,.0f} windows/s: cuts {rate('window')}, reads {rate('read')}"
    yield f"Memory    copies {rate('copy')}"
    if not facts["disk_past_page_cache"]:
        yield f"Disk      reads {rate('disk')}, perhaps from the page cache: this file system has no direct reads"
    else:
        cached = "; this store fits in the page cache, which can be faster" * facts["store_may_be_cached"]
        yield f"Disk      reads {rate('disk')}{cached}"
    how = "measured" if facts["epoch_finished"] else "estimated"
    later = "; later ones read nothing" * facts["resident"]
    yield f"Epoch     {format_duration(facts['epoch_seconds'])}, {how}, if training keeps up{later}"
    yield "Limit     " + (facts["verdict"].partition(": ")[2] or facts["verdict"])
    if "orders" in facts:
        yield from _order_lines(facts)


def _order_lines(facts: dict[str, Any]) -> Iterator[str]:
    if "step_seconds" in facts:
        yield f"Model     takes {facts['needed_windows_per_second']:,.0f} windows/s"
    yield "Orders    from the best shuffle; a variety below 1, over 32 batches, can train worse"
    table = [["", "windows/s", "epoch", "requests", "variety", ""]]
    for order in facts["orders"]:
        table.append(
            [
                order_flag(order["shuffle"]),
                f"{order['windows_per_second']:,.0f}",
                format_duration(order["epoch_seconds"]),
                f"{order['requests']:,}",
                f"{order['variety']['32']:.2f}",
                "keeps up" * order.get("keeps_up", False),
            ]
        )
    yield from table_lines(table)
    if "step_seconds" not in facts:
        return
    if facts["best_order"] is None:
        fastest = max(facts["orders"], key=lambda order: order["windows_per_second"])
        yield f"Order     none keeps up. The model waits least with {order_flag(fastest['shuffle'])}"
    else:
        yield f"Order     {order_flag(facts['best_order'])} is the best that keeps up"
