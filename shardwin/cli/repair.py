"""Rebuild a damaged index, manifest or checksum table from the store's own files."""

import argparse

from shardwin.cli.flags import add_task_flags, task_keywords

EXAMPLE = "shardwin repair corpus.zarr"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("store", metavar="STORE")
    parser.add_argument(
        "--drop-lost", action="store_true", help="leave out the parts whose index cannot be rebuilt"
    )
    add_task_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from shardwin.ingest import repair

    with task_keywords(arguments) as keywords:
        repair(**keywords)
