"""The flags that describe a dataset, which `plan` and `bench` share."""

import argparse
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from shardwin.cli.flags import add_several, add_storage_flag, storage_options
from shardwin.corpus.corpus import Corpus
from shardwin.corpus.corpus import open as open_corpus
from shardwin.errors import ShardwinError, listing
from shardwin.plan.balance import Balance, Bins, By
from shardwin.plan.rule import make_rule
from shardwin.plan.settings import Shuffle, ShuffleChoice
from shardwin.plan.strata import make_strata, spelled
from shardwin.plan.window import Default, Label, Values, Window

ITEMSIZES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}

_USUAL_WINDOW = 512
_SHUFFLES: dict[str, ShuffleChoice] = {"true": "global", "global": "global", "once": "once", "false": False}
_LABEL_RULES = ("last", "first", "center", "max", "majority", "each")


def add_dataset_flags(parser: argparse.ArgumentParser) -> Any:
    # Lets "--balance -1=2,1=1" through, which argparse would take for a flag.
    parser._negative_number_matcher = re.compile(r"^-\d")
    parser.add_argument("store", metavar="STORE")
    parser.add_argument("--version", type=int, metavar="N", help="an earlier version of the store")
    parser.add_argument("--json", action="store_true", help="print everything, as JSON")
    add_storage_flag(parser)
    group = parser.add_argument_group("windows", "As in Window, Label and Values.")
    group.add_argument("--window", type=int, metavar="ROWS", help="default: 512, or less for short series")
    group.add_argument("--stride", type=int, default=1, metavar="ROWS", help="between the starts of windows")
    group.add_argument(
        "--offset",
        choices=("series", "random"),
        help="count strides from each series' first row, or shift them in each epoch",
    )
    group.add_argument("--dilation", type=int, default=1, metavar="ROWS", help="between a window's rows")
    group.add_argument(
        "--min-length", type=int, metavar="ROWS", help="pad windows that have this many real rows"
    )
    group.add_argument("--max-gap", metavar="TIME", help="the longest step in time inside a window: 30s")
    group.add_argument(
        "--nan", choices=("error", "drop", "mask", "keep"), help="what a NaN does to a window (default: drop)"
    )
    group.add_argument(
        "--target",
        choices=(*_LABEL_RULES, "values", "none"),
        metavar="RULE",
        help=f"a label: {', '.join(_LABEL_RULES)}; or values, or none (default: last, if there are labels)",
    )
    group.add_argument("--ahead", type=int, metavar="ROWS", help="how far ahead the target is")
    group.add_argument("--label-name", metavar="NAME", help="the label set")
    add_several(group, "--values", "COLUMN", "the columns to predict (default: the stored targets)")
    group.add_argument("--steps", metavar="N", help="rows of values to predict, or each")
    group = parser.add_argument_group("the dataset", "As in WindowDataset and Balance.")
    group.add_argument("--batch-size", type=int, default=256, metavar="N", help="default: 256")
    add_several(group, "--balance", "RATIO", "equal, or a ratio by label: 0=4,1=1")
    add_several(group, "--keep", "SHARE", "the share to keep, by label: 0=0.05")
    add_several(
        group, "--by", "WHAT", "the strata: label, label:SET, series, a metadata column, or COLUMN:EDGE:EDGE"
    )
    group.add_argument("--epoch-windows", type=int, metavar="N", help="the size of an epoch")
    group.add_argument("--read-fraction", type=float, default=1.0, metavar="F", help="of the thinned groups")
    group.add_argument("--memory", default="4GB", metavar="SIZE", help="for one rank (default: 4GB)")
    group.add_argument("--dtype", choices=ITEMSIZES, default="float32", help="of x")
    group.add_argument("--ranks", type=int, default=1, metavar="N", help="the world size")
    group.add_argument("--seed", type=int, default=0, metavar="N", help="default: 0")
    group.add_argument("--drop-last", action="store_true", help="only full batches")
    order = group.add_mutually_exclusive_group()
    order.add_argument(
        "--shuffle",
        metavar="ORDER",
        help="true, a true permutation (the default); once, which reads each row once; or false",
    )
    order.add_argument(
        "--per-visit", metavar="K", help="revisit each group of chunks, for K windows each time"
    )
    order.add_argument("--no-shuffle", action="store_true", help="each window once, in order")
    return group


def dataset_of(arguments: argparse.Namespace) -> tuple[Corpus, dict[str, Any]]:
    """The corpus, and the keywords that `WindowDataset` and `Settings.checked` have in common."""
    corpus = open_corpus(arguments.store, arguments.version, storage_options=storage_options(arguments))
    longest = max((series.rows for series in corpus.series), default=0)
    window = Window(
        max(min(_USUAL_WINDOW, longest // 4), 1) if arguments.window is None else arguments.window,
        stride=arguments.stride,
        offset=arguments.offset,
        dilation=arguments.dilation,
        target=_target(arguments),
        max_gap=_number_or_text(arguments.max_gap),
        nan=arguments.nan or "drop",
        min_length=arguments.min_length,
    )
    return corpus, {
        "window": window,
        "batch_size": arguments.batch_size,
        "balance": _balance(arguments, corpus, window),
        "shuffle": _shuffle(arguments),
        "seed": arguments.seed,
        "drop_last": arguments.drop_last,
        "memory": _number_or_text(arguments.memory),
    }


def order_flag(shuffle: bool | str) -> str:
    """The flag for an order that `describe_shuffle` has named."""
    if isinstance(shuffle, str) and shuffle.endswith(" per visit"):
        return f"--per-visit {shuffle.split()[0]}"
    return "--shuffle true" if shuffle == "global" else f"--shuffle {str(shuffle).lower()}"


def _shuffle(arguments: argparse.Namespace) -> ShuffleChoice:
    choices = "The choices are --shuffle true, --shuffle once, --shuffle false and --per-visit K, such as 16."
    if (text := arguments.per_visit) is not None:
        if not (text.isdecimal() and int(text)):
            raise ShardwinError(f"--per-visit must be a whole number of at least 1, not {text!r}. {choices}")
        return Shuffle(int(text))
    if arguments.shuffle is None:
        return False if arguments.no_shuffle else "global"
    if arguments.shuffle.lower() not in _SHUFFLES:
        raise ShardwinError(f"There is no --shuffle {arguments.shuffle!r}. {choices}")
    return _SHUFFLES[arguments.shuffle.lower()]


def _target(arguments: argparse.Namespace) -> Label | Values | Default | None:
    of_values = arguments.values is not None or arguments.steps is not None
    rule = arguments.target or ("values" if of_values else None)
    if rule == "values" and arguments.label_name is None:
        if arguments.ahead is None:
            raise ShardwinError("A target of values needs --ahead: 1 is the row after the window's last.")
        return Values(arguments.values, ahead=arguments.ahead, steps=_number_or_text(arguments.steps))
    if not of_values and arguments.ahead is None and arguments.label_name is None and rule in (None, "none"):
        return None if rule else Default.TARGET
    if of_values or rule in ("values", "none"):
        raise ShardwinError(
            "--values and --steps go with --target values, --label-name with a label, and --ahead with either."
        )
    at: Any = rule or "last"
    return Label(at, arguments.ahead or 0, arguments.label_name)


def _balance(arguments: argparse.Namespace, corpus: Corpus, window: Window) -> Balance:
    by = tuple(_stratum(text, window) for text in arguments.by or ())

    def shares(flag: str, cells: Sequence[str] | None) -> Any:
        if not cells:
            return None
        view = corpus._view
        names = make_strata(view, make_rule(view, window, by), by).names
        return _shares(flag, cells, names or view.snapshot.label_set(arguments.label_name).classes)

    ratio: Any = "equal" if arguments.balance == ["equal"] else shares("--balance", arguments.balance)
    return Balance(
        ratio, shares("--keep", arguments.keep), arguments.read_fraction, by or None, arguments.epoch_windows
    )


def _stratum(text: str, window: Window) -> By:
    """Parse one value of --by: "label", "label:SET", "COLUMN:EDGE:EDGE", "series" or a metadata column."""
    name, *rest = text.split(":")
    if name == "label" and rest:
        return Label(name=":".join(rest))
    if name == "label":
        return window.target if isinstance(window.target, Label) else Label()
    edges = [_number_or_text(each) for each in rest]
    return Bins(name, edges) if edges and not any(isinstance(edge, str) for edge in edges) else text


def _shares(flag: str, cells: Sequence[str], classes: Sequence[Any]) -> dict[Any, float]:
    labels = {spelled(label): label for label in classes}
    shares = dict[Any, float]()
    for cell in cells:
        name, _, number = cell.rpartition("=")
        share = _number_or_text(number)
        if name not in labels or labels[name] in shares or isinstance(share, str):
            form = "equal, or " * (flag == "--balance") + "LABEL=NUMBER"
            raise ShardwinError(
                f"{flag} takes {form} once for each label, not {cell!r}. The labels are {listing(classes)}."
            )
        shares[labels[name]] = share
    return shares


def _number_or_text(text: str | None) -> Any:
    for kind in (int, float):
        with suppress(ValueError):
            return None if text is None else kind(text)
    return text
