"""Add the checksum tables of format 2 to a store, without writing any rows again."""

import argparse

from shardwin.cli.flags import add_task_flags, task_keywords

EXAMPLE = "shardwin upgrade corpus.zarr"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("store", metavar="STORE")
    add_task_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from shardwin.ingest import upgrade

    with task_keywords(arguments) as keywords:
        upgrade(**keywords)
