"""Drop series from a store, in a new version."""

import argparse

from shardwin.cli.flags import add_task_flags, task_keywords

EXAMPLE = "shardwin remove corpus.zarr monday.csv tuesday.csv --dry-run"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("store", metavar="STORE")
    parser.add_argument("series", nargs="+", metavar="SERIES", help="names of series, or of their sources")
    parser.add_argument(
        "--dry-run", action="store_true", help="show what would be dropped, and write nothing"
    )
    add_task_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from shardwin.ingest import remove

    with task_keywords(arguments) as keywords:
        remove(**keywords)
