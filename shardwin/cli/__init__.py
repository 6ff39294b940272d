"""The `shardwin` command. It only parses arguments, calls the library and prints."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence

from shardwin.cli import bench, info, ingest, plan, show, upkeep
from shardwin.cli.flags import Command, Once
from shardwin.errors import ShardwinError, printable

_MODULES = {"ingest": ingest, "info": info, "show": show, "plan": plan, "bench": bench}
COMMANDS = {
    name: Command(module.__doc__ or "", module.EXAMPLE, module.add_arguments, module.run)
    for name, module in _MODULES.items()
} | upkeep.COMMANDS


def main(argv: Sequence[str] | None = None) -> int:
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _complain("warning", message)
            arguments = _parser().parse_args(argv)
            vars(arguments).pop("run")(arguments)
            sys.stdout.flush()
    except ShardwinError as error:
        _complain("error", error)
        return 1
    except KeyboardInterrupt:
        print(
            "shardwin: interrupted. What was committed is safe; run the command again to go on.",
            file=sys.stderr,
        )
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or Python complains again at exit.
        return 141
    return 0


def _complain(kind: str, message: object) -> None:
    print(f"shardwin: {kind}: " + "\n".join(map(printable, str(message).split("\n"))), file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="shardwin",
        description="Shuffled, class-balanced sliding windows from time series far larger than RAM.",
        epilog="example:\n  shardwin ingest raw/ -o corpus.zarr --label -1\n  shardwin info corpus.zarr",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--version", action=_Version, nargs=0, help="show the version of shardwin", dest=argparse.SUPPRESS
    )
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        subparser = commands.add_parser(
            name,
            help=command.summary,
            description=command.summary,
            epilog="example:\n  " + command.example.replace("\n", "\n  "),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        subparser.register("action", None, Once)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        from shardwin.native.kernels import described

        print(f"shardwin {version('shardwin')} ({described()})")
        parser.exit()
