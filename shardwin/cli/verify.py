"""Check every chunk and the index, and name the source files to ingest again."""

import argparse

from shardwin.cli.flags import add_task_flags, task_keywords
from shardwin.units import format_bytes

EXAMPLE = "shardwin verify corpus.zarr"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("store", metavar="STORE")
    add_task_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from shardwin.ingest import verify

    with task_keywords(arguments) as keywords:
        result = verify(**keywords)
    if not arguments.quiet:
        print(f"Version {result.version} is sound: {format_bytes(result.bytes)} checked.")
        if not result.complete:
            print("It is incomplete: run its ingest again to finish it.")
