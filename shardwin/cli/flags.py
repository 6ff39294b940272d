"""Flags that several commands share."""

import argparse
import csv
import json
import pkgutil
import re
import runpy
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from shardwin.errors import ShardwinError, ShardwinWarning, printable
from shardwin.monitor.dashboard.start import dashboard

_CONNECT_SECONDS = 15


class Command(NamedTuple):
    """One subcommand. `run` imports what is slow to load, so that `--help` stays quick."""

    summary: str
    example: str
    add_arguments: Callable[[argparse.ArgumentParser], None]
    run: Callable[[argparse.Namespace], object]


class Several(argparse.Action):
    """Values given as `a b`, as `a,b` or by repeating the flag. CSV quotes protect a comma."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        cells = [cell for row in csv.reader(values) for cell in row]
        setattr(namespace, self.dest, (getattr(namespace, self.dest) or []) + cells)


class Once(argparse.Action):
    """The action of a flag with one value. argparse's own lets the last of several win without a word."""

    # With these, the rows or their labels would not be what the first flag asked for.
    _DECISIVE = ("label", "labels_from", "label_ranges", "label_every", "function", "reader", "series_from")

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        before = getattr(namespace, self.dest, self.default)
        if option_string and before is not self.default and before != values:
            if self.dest in self._DECISIVE:
                more = " Add more label sets with `shardwin relabel`." * (
                    self.dest != "label_every" and "label" in self.dest
                )
                raise ShardwinError(f"{option_string} is given twice, and takes one value. Keep one.{more}")
            warnings.warn(
                f"{option_string} is given twice, and only the last counts.", ShardwinWarning, stacklevel=1
            )
        setattr(namespace, self.dest, values)


def load_function(flag: str, reference: str | None) -> Any:
    if reference is None:
        return None
    place, _, name = reference.rpartition(":")
    try:
        return runpy.run_path(place)[name] if place.endswith(".py") else pkgutil.resolve_name(reference)
    except Exception as error:  # The user's file may raise anything.
        raise ShardwinError(
            f"{flag} {reference!r} cannot be loaded ({error!r}). Give FILE.py:NAME or MODULE:NAME."
        ) from None


def add_several(parser: Any, flag: str, metavar: str, help: str) -> None:
    parser.add_argument(flag, action=Several, nargs="+", metavar=metavar, help=help)


def add_label_flags(parser: argparse.ArgumentParser) -> Any:
    # Lets "--classes -1,1" through, which argparse would take for a flag.
    parser._negative_number_matcher = re.compile(r"^-\d")
    group = parser.add_argument_group("labels")
    group.add_argument("--label", metavar="COLUMN", help="the column or key with each row's class")
    group.add_argument(
        "--labels-from", metavar="PATTERN", help="a file of labels for each source: 'labels/{stem}.npy'"
    )
    group.add_argument(
        "--label-ranges",
        metavar="TABLE",
        help="a table of file, start, stop (or last) and label; start_time and so on for times",
    )
    group.add_argument(
        "--label-every", type=int, metavar="N", help="each label of --label or --labels-from is for N rows"
    )
    add_several(group, "--classes", "LABEL", "all the classes, in the order of their ids")
    add_several(group, "--unlabeled", "LABEL", "labels that mean no label")
    group.add_argument(
        "--background",
        metavar="LABEL",
        help="the label of rows outside all ranges (default 0), or of files without the label column",
    )
    return group


def add_translation_flags(group: Any) -> None:
    """Add the flags that turn what a file says into labels."""
    add_several(
        group,
        "--map-labels",
        "OLD=NEW",
        "merge or rename labels: N,L,R=normal. '*' is all others, and OLD= no label",
    )
    group.add_argument(
        "--annotations",
        choices=("beats", "nearest-beat", "rhythms"),
        help="of WFDB annotations: label the marked rows, every row by its nearest beat, or by its rhythm",
    )


def add_storage_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--storage-options",
        metavar="JSON",
        help='for URLs: a JSON object such as \'{"region": "eu-west-1"}\', or @FILE with one',
    )


def storage_options(arguments: argparse.Namespace) -> dict[str, Any] | None:
    """Parse --storage-options. argparse must not, since it would print a bad value with the keys in it."""
    text = arguments.storage_options
    if text is None:
        return None
    try:
        options = json.loads(Path(text[1:]).expanduser().read_text() if text.startswith("@") else text)
    except OSError as error:
        raise ShardwinError(f"The file of --storage-options cannot be read: {error.strerror}.") from None
    except ValueError:
        options = None
    if not isinstance(options, dict):
        raise ShardwinError(
            '--storage-options takes a JSON object such as {"region": "eu-west-1"}, or @FILE.'
        )
    return options


def add_dashboard_flag(parser: Any, group: Any, help: str) -> None:
    """Add `--dashboard [PORT]`, whose value is False, True or the port."""
    group.add_argument(
        "--dashboard",
        nargs="?",
        default=False,
        type=_port,
        metavar="PORT",
        help=f"{help}, at this port (default: 8787 if it is free; 0 takes any free one)",
    )
    parse = parser.parse_known_args

    def parse_known_args(words: Sequence[str], namespace: Any = None) -> Any:
        # argparse would take any next word for the port, also the source in `--dashboard raw/`.
        pairs = pairwise([*words, ""])
        marked = [
            f"{word}=" if word == "--dashboard" and not after.isdecimal() else word for word, after in pairs
        ]
        return parse(marked, namespace)

    parser.parse_known_args = parse_known_args


def _port(text: str) -> int | bool:
    if text and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"a port is a whole number, not {text!r}")
    return int(text) if text else True


def add_task_flags(parser: argparse.ArgumentParser) -> None:
    add_storage_flag(parser)
    group = parser.add_argument_group("running")
    group.add_argument(
        "--threads", type=int, metavar="N", help="tasks at a time (default: cores + 1, up to 8)"
    )
    group.add_argument("--scheduler", metavar="ADDRESS", help="run the tasks on this Dask cluster")
    add_dashboard_flag(parser, group, "show progress and failures on a live page")
    group.add_argument("-q", "--quiet", action="store_true", help="print only warnings and errors")


@contextmanager
def task_keywords(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Yield all arguments as keywords for the library, with a `client` instead of --scheduler and --dashboard."""
    keywords: dict[str, Any] = vars(arguments) | {"storage_options": storage_options(arguments)}
    address = keywords.pop("scheduler")
    watched = keywords.pop("dashboard")
    with ExitStack() as stack:
        client = None if address is None else stack.enter_context(_connect(address))
        if watched is not False:
            port = None if watched is True else watched
            if client and port is not None:
                raise ShardwinError(
                    "With --scheduler, the page is on that cluster's dashboard. Leave the port out."
                )
            threads = None if client else keywords["threads"]
            client = stack.enter_context(dashboard(client, port=port, threads=threads))
        yield keywords | {"client": client}


def _connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise ShardwinError("--scheduler needs distributed: pip install 'shardwin[cluster]'.") from None
    try:
        return Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError) as error:
        raise ShardwinError(
            printable(f"No Dask scheduler answers at {address} ({error}). Check it.")
        ) from None
