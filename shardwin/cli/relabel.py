"""Add a named label set, without writing any feature again."""

import argparse
import pkgutil
import runpy
from typing import Any

from shardwin.cli.flags import add_label_flags, add_task_flags, task_keywords
from shardwin.errors import ShardwinError

EXAMPLE = """\
shardwin relabel corpus.zarr --name faults --label-ranges faults.csv
shardwin relabel corpus.zarr --name hot --function rules.py:too_hot"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("store", metavar="STORE")
    parser.add_argument("--name", required=True, help="the label set's name, as in Label(name=...)")
    parser.add_argument("--replace", action="store_true", help="replace the label set of that name")
    add_label_flags(parser).add_argument(
        "--function", metavar="FILE.py:NAME", help="takes a series and returns its labels; or MODULE:NAME"
    )
    add_task_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from shardwin.ingest import relabel

    arguments.function = arguments.function and _load(arguments.function)
    with task_keywords(arguments) as keywords:
        relabel(**keywords)


def _load(reference: str) -> Any:
    place, _, name = reference.rpartition(":")
    try:
        return runpy.run_path(place)[name] if place.endswith(".py") else pkgutil.resolve_name(reference)
    except (OSError, KeyError, ImportError, AttributeError, ValueError) as error:
        raise ShardwinError(
            f"--function {reference!r} cannot be loaded ({error!r}). Give FILE.py:NAME or MODULE:NAME."
        ) from None
