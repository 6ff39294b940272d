"""The picture of a plan: the labels along the corpus, the class mix and the mixing along the epoch, and the orders."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.cli.preview.epoch import Preview
from shardwin.errors import ShardwinError, printable
from shardwin.plan.planner import Planner
from shardwin.plan.row_classes import LabelClasses
from shardwin.util.display import require

FORMATS = (".png", ".svg", ".pdf")

_BINS = 300
_SHOWN_CLASSES = 9


def check_plot(flag: str, path: str) -> None:
    """Raise unless a picture can be saved at `path`. Call this before the work that the picture shows."""
    require(flag, "plot", "matplotlib")
    if Path(path).suffix.lower() not in FORMATS:
        raise ShardwinError(f"{flag} takes a file that ends in {', '.join(FORMATS)}, not {path!r}.")


def save_figure(figure: Any, flag: str, path: str) -> None:
    try:
        figure.savefig(path, dpi=90)
    except OSError as error:
        raise ShardwinError(f"Cannot write {path!r}: {error.strerror}. Give {flag} another path.") from None


def draw(preview: Preview) -> Any:
    """Draw a preview. pyplot is not used, since it would pick a backend and keep the figure."""
    from matplotlib.figure import Figure

    planner = preview.planner
    ahead = preview.forecast
    rows = 4 if planner.strata.names else 2
    figure = Figure((10, 2.2 * rows + 0.3), layout="constrained")
    grid = figure.add_gridspec(rows, 3)
    *upper, lowest = (figure.add_subplot(grid[row, :]) for row in range(rows - 1))
    progress = np.concatenate([[0], (ahead.progress[1:] + ahead.progress[:-1]) / 2, [1]]) * 100
    if planner.strata.names:
        lots, names = _lots(planner)
        if planner.strata.predicted:
            _stack(upper[0], *labels_along(planner, lots), "Labels along the corpus", "row")
        else:
            _stack(upper[0], *strata_along(planner, lots), "Strata along the corpus", "row")
        upper[0].xaxis.set_major_formatter("{x:,.0f}")
        mix = ahead.class_shares_along @ np.eye(len(names))[lots]
        areas = _stack(upper[1], progress, mix, "Class mix along the epoch", "% of the epoch")
        legend = figure.legend(areas, names, title="class", loc="outside right upper", frameon=False)
        for text in legend.get_texts():
            text.set_parse_math(False)
    lowest.stairs(ahead.mixing_along, progress, baseline=None, color="black")
    lowest.axhline(1, color="gray", linestyle=":")
    lowest.set(xlim=(0, 100), ylim=(0, max(ahead.mixing_along.max(), 1) * 1.1), xlabel="% of the epoch")
    lowest.set_title("Mixing along the epoch (1 is a true shuffle)", loc="left")
    _compare(figure.add_subplot(grid[-1, :2]), figure.add_subplot(grid[-1, 2]), preview.facts)
    return figure


def _compare(variety: Any, reads: Any, facts: dict[str, Any]) -> None:
    orders = facts["orders"]
    names = [str(order["shuffle"]).replace(" per ", "\nper ") for order in orders]
    indexes = np.arange(len(orders))
    for number, batches in enumerate(facts["variety"]):
        heights = [order["variety"][batches] for order in orders]
        variety.bar(
            indexes + (number - 1) * 0.27, heights, 0.27, label=batches, color=str(0.75 - 0.3 * number)
        )
    variety.axhline(1, color="gray", linestyle=":")
    variety.set_ylim(0, 1.4)
    variety.legend(ncols=3, frameon=False, loc="upper right", borderaxespad=0)
    variety.set_title("Variety over 1, 32 and 1,024 batches (1 is a true shuffle)", loc="left")
    variety.set_xticks(indexes, names)
    bars = reads.barh(
        indexes, [order["bytes_to_read"] / facts["store_bytes"] for order in orders], color="gray"
    )
    reads.bar_label(bars, fmt="%.1f", padding=2)
    reads.margins(x=0.2)
    reads.invert_yaxis()
    reads.set_title("Reads (times the store)", loc="left")
    reads.set_yticks(indexes, [str(order["shuffle"]) for order in orders])


def labels_along(planner: Planner, lots: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Corpus rows that bound stretches of whole chunks, and in each the share of rows of each lot of classes."""
    snapshot = planner.view.snapshot
    size = planner.rule.schema.chunk_rows
    labels = planner.rule.row_classes[0]
    assert isinstance(labels, LabelClasses)
    step = -(-int(planner.chunk_starts[-1]) // _BINS)
    # Unlabelled rows have the id -1, and so fall into a last lot that is left out.
    lots = np.append(lots, lots.max() + 1)
    rows = np.zeros((-(-int(planner.chunk_starts[-1]) // step), lots[-1] + 1), np.int64)
    for first, part, summary in zip(planner.chunk_starts, snapshot.parts, snapshot.summaries, strict=False):
        index = summary.labels[labels.name]
        starts = np.arange(0, part.rows, size)
        chunks, classes, counts = index.entries.T.astype(np.int64)
        rest = np.diff(starts, append=part.rows)
        np.subtract.at(rest, chunks, counts)
        np.add.at(rows, ((first + chunks) // step, lots[classes]), counts)
        np.add.at(rows[:, lots[index.background]], (first + starts // size) // step, rest)
    totals = rows.sum(axis=1)
    return np.append(0, totals.cumsum()), rows[:, :-1] / totals[:, None]


def strata_along(planner: Planner, lots: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Return as `labels_along`, for stretches of whole groups and the shares of their windows."""
    cells = planner.census.cells
    bounds = planner.census.groups.bounds
    step = -(-len(bounds) // _BINS)
    edges = np.append(bounds[:-1:step], bounds[-1])
    windows = np.zeros((len(edges) - 1, lots.max() + 1))
    np.add.at(windows, (cells.groups // step, lots[cells.classes]), cells.counts)
    return edges, windows / np.maximum(windows.sum(axis=1, keepdims=True), 1)


def _lots(planner: Planner) -> tuple[NDArray[np.int64], list[str]]:
    """Return each class id's lot, and the lots' names. The commonest classes have their own, and the rest share one."""
    classes = planner.strata.names
    order = np.argsort(-planner.available, kind="stable")
    shown = np.sort(order[: min(_SHOWN_CLASSES, np.count_nonzero(planner.available))])
    lots = np.full(len(classes), len(shown))
    lots[shown] = np.arange(len(shown))
    names = [printable(classes[number])[:30] for number in shown.tolist()]
    return lots, names + ["others"] * (len(shown) < len(classes))


def _stack(axes: Any, edges: NDArray[Any], shares: NDArray[Any], title: str, unit: str) -> list[Any]:
    """Draw shares as stacked areas.

    The rarest class lies at the bottom, and the axis ends early if that is all that would show the rare ones.
    """
    order = np.argsort(shares.sum(axis=0), kind="stable")
    floor = np.zeros(len(shares))
    areas = {}
    for lot in order.tolist():
        rare = floor
        floor = floor + shares[:, lot]
        areas[lot] = axes.stairs(floor, edges, baseline=rare, fill=True, color=f"C{lot}", linewidth=0)
    axes.set(xlim=(edges[0], edges[-1]), ylim=(0, min(2 * rare.max(), 1) or 1), xlabel=unit)
    axes.yaxis.set_major_formatter(lambda share, _: f"{share * 100:g}%")
    axes.set_title(title, loc="left")
    return [areas[lot] for lot in sorted(areas)]
