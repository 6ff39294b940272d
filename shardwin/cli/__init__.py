"""The `shardwin` command. It only parses arguments, calls the library and prints."""

import argparse
import importlib
import os
import sys
import warnings
from collections.abc import Sequence

from shardwin.cli.flags import Once
from shardwin.errors import ShardwinError, printable

COMMANDS = (
    "ingest",
    "info",
    "show",
    "verify",
    "repair",
    "plan",
    "bench",
    "relabel",
    "add-columns",
    "remove",
    "gc",
    "materialize",
    "upgrade",
)
"""Each is a module here with a docstring, an `EXAMPLE`, `add_arguments(parser)` and `run(arguments)`.

They import what is slow to load inside `run`.
"""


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
    modules = {name: importlib.import_module(f"{__name__}.{name.replace('-', '_')}") for name in COMMANDS}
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
    for name, module in modules.items():
        command = commands.add_parser(
            name,
            help=module.__doc__,
            description=module.__doc__,
            epilog="example:\n  " + module.EXAMPLE.replace("\n", "\n  "),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        command.register("action", None, Once)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        from shardwin.kernels import described

        print(f"shardwin {version('shardwin')} ({described()})")
        parser.exit()
