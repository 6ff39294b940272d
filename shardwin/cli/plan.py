"""Show what an epoch will hold, read and cost, and how well it is shuffled. No feature is read."""

import argparse
import json
import sys
from collections.abc import Iterator
from typing import Any

from shardwin.cli.windows import ITEMSIZES, add_dataset_flags, dataset_of, order_flag
from shardwin.errors import printable
from shardwin.util.display import table_lines
from shardwin.util.units import format_bytes, format_duration, parse_bytes

EXAMPLE = """\
shardwin plan corpus.zarr --window 512 --batch-size 256 --balance equal --memory 24GB
shardwin plan corpus.zarr --window 64 --keep 0=0.05 --ranks 8 --plot plan.png"""

_SHOWN_CLASSES = 40
_COLUMNS = {
    "available": "available",
    "kept": "kept",
    "lost_to_edges": "lost to edges",
    "lost_to_gaps": "to gaps",
    "lost_to_nans": "to NaNs",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dataset_flags(parser)
    group = parser.add_argument_group("your storage", "For the time that each order spends reading.")
    group.add_argument(
        "--read-rate", metavar="SIZE", help="in a second (default: 1GB, or 200MB from a bucket)"
    )
    group.add_argument(
        "--request-rate", type=int, metavar="N", help="in a second (default: 50000, or 500 to a bucket)"
    )
    parser.add_argument(
        "--plot",
        nargs="?",
        const="plan.png",
        metavar="FILE",
        help="draw the labels, the class mix along the epoch and the orders (default: plan.png)",
    )


def run(arguments: argparse.Namespace) -> None:
    from shardwin.cli.preview.epoch import preview
    from shardwin.cli.preview.plot import check_plot, draw, save_figure
    from shardwin.plan.settings import Settings

    if arguments.plot is not None:
        check_plot("--plot", arguments.plot)
    corpus, keywords = dataset_of(arguments)
    settings = Settings.checked(**keywords, itemsize=ITEMSIZES[arguments.dtype])
    plan = preview(
        corpus._view,
        settings,
        arguments.ranks,
        nan_chosen=arguments.nan is not None,
        read_rate=arguments.read_rate and parse_bytes("--read-rate", arguments.read_rate),
        request_rate=arguments.request_rate,
    )
    facts = plan.facts
    print(
        json.dumps(facts, indent=2) if arguments.json else "\n".join(map(printable, _lines(facts))),
        flush=True,
    )
    for warning in facts["warnings"]:
        print(f"shardwin: warning: {printable(warning)}", file=sys.stderr)
    if arguments.plot is not None:
        save_figure(draw(plan), "--plot", arguments.plot)
        print(f"Drew {printable(arguments.plot)}.", file=sys.stderr)


def _lines(facts: dict[str, Any]) -> Iterator[str]:
    memory = facts["memory"]
    ranks = facts["ranks"]
    yield f"Windows   of {facts['window']:,} rows: {facts['windows']:,} in an epoch"
    yield from _class_lines(facts)
    each = f" on each of {ranks:,} ranks" if ranks > 1 else ""
    yield f"Batches   {facts['batches']:,} of {facts['batch_size']:,}{each}"
    when = "once, and then they stay in memory" if memory["resident"] else "in each epoch"
    times = facts["bytes_to_read"] / facts["store_bytes"]
    yield f"Reads     about {format_bytes(facts['bytes_to_read'])}, {times:.2f} times the store, {when}"
    mixed = f"{memory['groups_mixed']:,} groups of {memory['group_rows']:,} rows are mixed at a time"
    held = mixed if memory["groups_mixed"] else "the coming batches, which windows are read into"
    if not facts["shuffle"]:
        held = "rows"
    if memory["resident"]:
        held = "all rows"
    uses = {
        "buffer": f"the buffer: {held}",
        "batches": "batches cut ahead",
        "reads": "reads in flight",
        "plan": "the plan",
    }
    yield f"Memory    {format_bytes(memory['limit'])}{' for each rank' * (ranks > 1)}, of which at most"
    for name, use in uses.items():
        yield f"    {format_bytes(memory[name]):>8}  {use}"
    quality = f"mixing {facts['mixing']:.2f}, class spread {facts['class_spread']:.2f}"
    yield f"Shuffle   {quality} (a true shuffle has 1 and 1)" if facts["shuffle"] else "Shuffle   none"
    yield from _order_lines(facts)


def _order_lines(facts: dict[str, Any]) -> Iterator[str]:
    yield "Orders    variety is the distinct neighbourhoods in a run of batches; a true shuffle has 1"
    table = [["", "over 1 batch", "32", "1,024", "reads / store", "requests", "time", ""]]
    for order in facts["orders"]:
        variety = (f"{value:.2f}" for value in order["variety"].values())
        reads = f"{order['bytes_to_read'] / facts['store_bytes']:.2f}"
        table.append(
            [
                order_flag(order["shuffle"]),
                *variety,
                reads,
                f"{order['requests']:,}",
                format_duration(order["read_seconds"]),
                "this plan" * (order["shuffle"] == facts["shuffle"]),
            ]
        )
    yield from table_lines(table)
    yield (
        f"    times are of reading at {format_bytes(facts['read_rate'])}/s and {facts['request_rate']:,} requests/s; "
        "--read-rate and --request-rate take your own"
    )


def _class_lines(facts: dict[str, Any]) -> Iterator[str]:
    by_class = zip(facts["classes"], zip(*(facts[name] for name in _COLUMNS), strict=True), strict=True)
    rows = [(repr(label), counts) for label, counts in by_class if label is not None and any(counts)]
    total = "all", tuple(sum(facts[name]) for name in _COLUMNS)
    table = [["class" if facts["by"] is None else "stratum", *_COLUMNS.values()]]
    table += [[label, *(f"{n:,}" for n in counts)] for label, counts in (*rows[:_SHOWN_CLASSES], total)]
    yield from table_lines(table)
    if len(rows) > _SHOWN_CLASSES:
        yield f"    {len(rows) - _SHOWN_CLASSES:,} classes are not shown; --json lists all"
    if facts["unlabeled"]:
        yield f"    {facts['unlabeled']:,} more windows have no label"
