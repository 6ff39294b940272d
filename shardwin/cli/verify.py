"""Check every chunk and the index, and say how to repair what is damaged."""

import argparse

from shardwin.cli.flags import add_several, add_task_flags, task_keywords
from shardwin.units import format_bytes

EXAMPLE = "shardwin verify corpus.zarr\nshardwin verify corpus.zarr --series monday.csv tuesday.csv"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("store", metavar="STORE")
    add_several(parser, "--series", "NAME", "check only these series, or those of these sources")
    add_task_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from shardwin.ingest import verify

    with task_keywords(arguments) as keywords:
        result = verify(**keywords)
    if not arguments.quiet:
        what = f"The named series of version {result.version} are" if arguments.series else None
        print(f"{what or f'Version {result.version} is'} sound: {format_bytes(result.bytes)} checked.")
        if not result.complete:
            print("It is incomplete: run its ingest again to finish it.")
