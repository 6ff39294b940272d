"""Free what only older versions of a store need."""

import argparse

from shardwin.cli.flags import add_storage_flag, storage_options

EXAMPLE = "shardwin gc corpus.zarr --keep 2 --dry-run"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("store", metavar="STORE")
    parser.add_argument(
        "--keep", type=int, required=True, metavar="N", help="keep the N newest complete versions"
    )
    parser.add_argument("--dry-run", action="store_true", help="show what would be freed, and delete nothing")
    parser.add_argument("-q", "--quiet", action="store_true", help="print only warnings and errors")
    add_storage_flag(parser)


def run(arguments: argparse.Namespace) -> None:
    from shardwin.ingest import gc

    options = storage_options(arguments)
    gc(
        arguments.store,
        arguments.keep,
        dry_run=arguments.dry_run,
        storage_options=options,
        quiet=arguments.quiet,
    )
