"""Add a named label set, without writing any feature again."""

import argparse

from shardwin.cli.flags import add_label_flags, add_task_flags, load_function, task_keywords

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
    parser.add_argument("--reader", metavar="FILE.py:NAME", help="for --label: the reader of the ingest")
    add_task_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from shardwin.ingest import relabel

    arguments.function = load_function("--function", arguments.function)
    arguments.reader = load_function("--reader", arguments.reader)
    with task_keywords(arguments) as keywords:
        relabel(**keywords)
