"""Add features or targets from functions, or fill them in for appended rows."""

import argparse
from typing import Any

from shardwin.cli.flags import add_task_flags, load_function, task_keywords
from shardwin.errors import ShardwinError

EXAMPLE = """\
shardwin add-columns corpus.zarr --features rules.py:spread
shardwin add-columns corpus.zarr --features slope=rules.py:f --targets next=rules.py:g"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("store", metavar="STORE")
    for flag in ("--features", "--targets"):
        parser.add_argument(
            flag,
            action="extend",
            nargs="+",
            metavar="[NAME=]FILE.py:FUNCTION",
            help=f"new {flag[2:]}: each function takes a series, and returns a number for each row",
        )
    parser.add_argument("--replace", action="store_true", help="work out all rows again, not only new ones")
    add_task_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from shardwin.ingest import add_columns

    arguments.features = _functions("--features", arguments.features or [])
    arguments.targets = _functions("--targets", arguments.targets or [])
    with task_keywords(arguments) as keywords:
        add_columns(**keywords)


def _functions(flag: str, references: list[str]) -> dict[str, Any]:
    """Without a name, a column has its function's."""
    functions = {}
    for text in references:
        name, reference = text.split("=", 1) if "=" in text else (text.rpartition(":")[2], text)
        if name in functions:
            raise ShardwinError(
                f"{flag} names {name!r} twice. Give each column a name of its own, as NAME=FILE.py:f."
            )
        functions[name] = load_function(flag, reference)
    return functions
