"""The commands that check or change an existing store. Each calls the function of its name in `shardwin.ingest`."""

import argparse
import importlib
from typing import Any

from shardwin.cli.flags import (
    Command,
    add_label_flags,
    add_several,
    add_storage_flag,
    add_task_flags,
    add_translation_flags,
    load_function,
    storage_options,
    task_keywords,
)
from shardwin.errors import ShardwinError
from shardwin.util.units import format_bytes


def _call(name: str, arguments: argparse.Namespace) -> Any:
    """Call the library's function with the arguments as its keywords. Importing it is slow, so it is done late."""
    with task_keywords(arguments) as keywords:
        return getattr(importlib.import_module("shardwin.ingest"), name)(**keywords)


def _add_store(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("store", metavar="STORE")
    add_task_flags(parser)


def _add_verify(parser: argparse.ArgumentParser) -> None:
    _add_store(parser)
    add_several(parser, "--series", "NAME", "check only these series, or those of these sources")


def _verify(arguments: argparse.Namespace) -> None:
    result = _call("verify", arguments)
    if not arguments.quiet:
        what = f"The named series of version {result.version} are" if arguments.series else None
        print(f"{what or f'Version {result.version} is'} sound: {format_bytes(result.bytes)} checked.")
        if not result.complete:
            print("It is incomplete: run its ingest again to finish it.")


def _add_repair(parser: argparse.ArgumentParser) -> None:
    _add_store(parser)
    parser.add_argument(
        "--drop-lost", action="store_true", help="leave out the parts whose index cannot be rebuilt"
    )


def _add_relabel(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--name", required=True, help="the label set's name, as in Label(name=...)")
    parser.add_argument("--replace", action="store_true", help="replace the label set of that name")
    labels = add_label_flags(parser)
    add_translation_flags(labels)
    labels.add_argument(
        "--function", metavar="FILE.py:NAME", help="takes a series and returns its labels; or MODULE:NAME"
    )
    parser.add_argument("--reader", metavar="FILE.py:NAME", help="for --label: the reader of the ingest")
    _add_store(parser)


def _relabel(arguments: argparse.Namespace) -> None:
    arguments.function = load_function("--function", arguments.function)
    arguments.reader = load_function("--reader", arguments.reader)
    _call("relabel", arguments)


def _add_columns_flags(parser: argparse.ArgumentParser) -> None:
    _add_store(parser)
    for flag in ("--features", "--targets"):
        parser.add_argument(
            flag,
            action="extend",
            nargs="+",
            metavar="[NAME=]FILE.py:FUNCTION",
            help=f"new {flag[2:]}: each function takes a series, and returns a number for each row",
        )
    parser.add_argument("--replace", action="store_true", help="work out all rows again, not only new ones")


def _add_columns(arguments: argparse.Namespace) -> None:
    arguments.features = _functions("--features", arguments.features or [])
    arguments.targets = _functions("--targets", arguments.targets or [])
    _call("add_columns", arguments)


def _functions(flag: str, references: list[str]) -> dict[str, Any]:
    """Load each function. A column that is given no name gets the name of its function."""
    functions = {}
    for text in references:
        name, reference = text.split("=", 1) if "=" in text else (text.rpartition(":")[2], text)
        if name in functions:
            raise ShardwinError(
                f"{flag} names {name!r} twice. Give each column a name of its own, as NAME=FILE.py:f."
            )
        functions[name] = load_function(flag, reference)
    return functions


def _add_remove(parser: argparse.ArgumentParser) -> None:
    _add_store(parser)
    parser.add_argument("series", nargs="+", metavar="SERIES", help="names of series, or of their sources")
    parser.add_argument(
        "--dry-run", action="store_true", help="show what would be dropped, and write nothing"
    )


def _add_gc(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("store", metavar="STORE")
    parser.add_argument(
        "--keep", type=int, required=True, metavar="N", help="keep the N newest complete versions"
    )
    parser.add_argument("--dry-run", action="store_true", help="show what would be freed, and delete nothing")
    parser.add_argument("-q", "--quiet", action="store_true", help="print only warnings and errors")
    add_storage_flag(parser)


def _gc(arguments: argparse.Namespace) -> None:
    from shardwin.ingest import gc

    keywords: dict[str, Any] = vars(arguments) | {"storage_options": storage_options(arguments)}
    gc(**keywords)


COMMANDS = {
    "verify": Command(
        "Check every chunk and the index, and say how to repair what is damaged.",
        "shardwin verify corpus.zarr\nshardwin verify corpus.zarr --series monday.csv tuesday.csv",
        _add_verify,
        _verify,
    ),
    "repair": Command(
        "Rebuild a damaged index, manifest or checksum table from the store's own files.",
        "shardwin repair corpus.zarr",
        _add_repair,
        lambda arguments: _call("repair", arguments),
    ),
    "relabel": Command(
        "Add a named label set, without writing any feature again.",
        "shardwin relabel corpus.zarr --name faults --label-ranges faults.csv\n"
        "shardwin relabel corpus.zarr --name hot --function rules.py:too_hot",
        _add_relabel,
        _relabel,
    ),
    "add-columns": Command(
        "Add features or targets from functions, or fill them in for appended rows.",
        "shardwin add-columns corpus.zarr --features rules.py:spread\n"
        "shardwin add-columns corpus.zarr --features slope=rules.py:f --targets next=rules.py:g",
        _add_columns_flags,
        _add_columns,
    ),
    "remove": Command(
        "Drop series from a store, in a new version.",
        "shardwin remove corpus.zarr monday.csv tuesday.csv --dry-run",
        _add_remove,
        lambda arguments: _call("remove", arguments),
    ),
    "gc": Command(
        "Free what only older versions of a store need.",
        "shardwin gc corpus.zarr --keep 2 --dry-run",
        _add_gc,
        _gc,
    ),
    "materialize": Command(
        "Copy into a store the features that it reads in place.",
        "shardwin materialize corpus.zarr",
        _add_store,
        lambda arguments: _call("materialize", arguments),
    ),
    "upgrade": Command(
        "Bring a store to the current format, without writing any rows again.",
        "shardwin upgrade corpus.zarr",
        _add_store,
        lambda arguments: _call("upgrade", arguments),
    ),
}
