"""Copy into a store the features that it reads in place."""

import argparse

from shardwin.cli.flags import add_task_flags, task_keywords

EXAMPLE = "shardwin materialize corpus.zarr"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("store", metavar="STORE")
    add_task_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from shardwin.ingest import materialize

    with task_keywords(arguments) as keywords:
        materialize(**keywords)
