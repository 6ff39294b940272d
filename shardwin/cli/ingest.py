"""Turn raw files into a store, or add new ones to it."""

import argparse

from shardwin.cli.flags import (
    add_label_flags,
    add_several,
    add_task_flags,
    add_translation_flags,
    load_function,
    task_keywords,
)

EXAMPLE = """\
shardwin ingest raw/ -o corpus.zarr --label -1
shardwin ingest raw/ -o corpus.zarr --label -1 --in-place
shardwin ingest 'logs/*.csv' -o logs.zarr --label state --time timestamp --drop comment --dry-run"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help="files, folders or patterns")
    parser.add_argument("-o", "--out", required=True, metavar="STORE", help="the store to make or add to")
    parser.add_argument(
        "--reader",
        metavar="FILE.py:NAME",
        help="takes a path, and returns an array, a dict of them or a data frame",
    )
    _add_column_flags(parser)
    add_translation_flags(add_label_flags(parser))
    _add_text_flags(parser)
    group = parser.add_argument_group("the store")
    group.add_argument(
        "--in-place",
        action=argparse.BooleanOptionalAction,
        help="leave the features in the sources and write only the index, now and in later appends",
    )
    group.add_argument(
        "--metadata",
        metavar="TABLE",
        help="a row for each series, named by a column file or series, or by its ids",
    )
    group.add_argument(
        "--dtype", help="of the features (default: the source's; for text float32, or float64 if need be)"
    )
    group.add_argument("--chunk-rows", type=int, metavar="N", help="rows in a chunk (default: about 400 kB)")
    group.add_argument(
        "--codec",
        default="auto",
        help="none, lz4, zstd, zstd-columns, or auto: none, except in a bucket where lz4 pays",
    )
    group.add_argument("--replace", action="store_true", help="ingest again the sources that have changed")
    group.add_argument("--repair", action="store_true", help="ingest again the sources of damaged parts")
    group.add_argument("--wait", action="store_true", help="wait for another writer to end, and not fail")
    group.add_argument("--dry-run", action="store_true", help="show what was inferred, and write nothing")
    add_task_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from shardwin.ingest import ingest

    arguments.reader = load_function("--reader", arguments.reader)
    with task_keywords(arguments) as keywords:
        ingest(**keywords)


def _add_column_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "columns", "A COLUMN is a name, an array's key, or a position such as -1."
    )
    add_several(group, "--features", "COLUMN", "the features (default: all that have no other role)")
    add_several(group, "--drop", "COLUMN", "columns to leave out")
    add_several(group, "--targets", "COLUMN", "quantities to predict, kept apart from the features")
    add_several(group, "--mask", "COLUMN", "flags of 0 and 1 to keep beside each row")
    add_several(group, "--rename", "OLD=NEW", "new names, which the other flags then use. OLD may have a *")
    add_several(group, "--missing", "VALUE", "numbers or words that mean no value, such as -9999")
    group.add_argument(
        "--series",
        action="append",
        metavar="COLUMN",
        help="make a series of each id in this column, or in a,b",
    )
    group.add_argument(
        "--series-from",
        choices=("groups", "first-axis", "lists", "columns"),
        help="make a series of each group or sheet, item of an array or line of text, list, or column",
    )
    group.add_argument(
        "--join-series",
        action="store_true",
        help="make one series of each id, or of all, across files and appends",
    )
    group.add_argument("--time", action="append", metavar="COLUMN", help="the time of each row, or Date,Time")
    group.add_argument("--sort", action="store_true", help="sort the rows of each series by their time")
    group.add_argument(
        "--time-format",
        metavar="FORMAT",
        help="dayfirst, monthfirst, yearfirst, a strptime format, excel; s, ms, us, ns or epoch (any) since 1970",
    )
    group.add_argument(
        "--years-from", type=int, metavar="YEAR", help="the earliest year that two digits may stand for"
    )
    group.add_argument(
        "--freq", metavar="STEP", help="the step of series that have only a start time, such as 15min, D or M"
    )
    group.add_argument(
        "--time-reset", choices=("error", "split"), help="where time steps back: fail, or start a new series"
    )
    group.add_argument("--transpose", action="store_true", help="arrays are (channels, time)")


def _add_text_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("text", "Each is inferred unless it is given.")
    group.add_argument("--delimiter", metavar="CHAR", help="one character, 'tab' or 'space'")
    group.add_argument("--decimal", metavar="CHAR", help="the decimal mark: . or ,")
    group.add_argument("--encoding", metavar="NAME", help="such as cp1251")
    group.add_argument(
        "--header",
        type=lines,
        action="extend",
        metavar="LINE",
        help="the line with the names, 1,2 for two, or 0 for none",
    )
    group.add_argument("--rows-from", type=int, metavar="LINE", help="the line where the data begins")
    group.add_argument(
        "--footer", type=int, metavar="N", help="leave out the last N lines, blank ones included"
    )
    group.add_argument(
        "--empty-rows",
        choices=("skip", "keep"),
        help="rows of empty cells are no rows, or are missing values",
    )


def lines(text: str) -> list[int]:
    return [int(line) for line in text.split(",")]
