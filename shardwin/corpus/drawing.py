"""The picture of one series: a panel for each column, with the runs of its labels shaded."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwin.corpus.frames import LabelRuns, label_runs, times_at
from shardwin.corpus.totals import rows_by_class
from shardwin.corpus.view import Ints, Spans, View
from shardwin.store.read.snapshot import Snapshot
from shardwin.store.schema import FEATURES, MOMENTS, UNLABELED, LabelSet
from shardwin.util.display import plain_text, require

MOST_STRETCHES = 2000

_LEAST_BLOCKS = 128
"""From so many on, the blocks' stored figures are fine enough, and their rows are not read."""

_BYTES_PER_READ = 2**24

MOST_COLUMNS = 8

_COLOURS = ("C3", "C0", "C2", "C1", "C4", "C9", "C6", "C8", "C5")
_TIME_TICKS = 4


class Outline(NamedTuple):
    """The least and the greatest value in each stretch of a series, which is all that a picture can show.

    `edges` bound the stretches, counted in the rows drawn. `lows` and `highs` are NaN where none is finite.
    """

    edges: Ints
    lows: NDArray[np.float64]
    highs: NDArray[np.float64]


def outline(snapshot: Snapshot, spans: Spans, columns: list[int]) -> Outline:
    """Return the outline of some columns over the spans of one series, laid end to end."""
    total = int(spans.lengths.sum())
    size = snapshot.schema.block_rows
    step = -(-total // MOST_STRETCHES)
    ((number, _, own),) = spans.by_part(snapshot)
    part = snapshot.parts[number]
    lengths = []
    bounds = []

    def from_rows(start: int, stop: int) -> None:
        most = max(_BYTES_PER_READ // (8 * len(snapshot.schema.columns) * step), 1) * step
        for first in range(start, stop, most):
            rows = part.read(FEATURES, first, min(first + most, stop))[:, columns].astype(np.float64)
            rows[~np.isfinite(rows)] = np.nan
            add(np.ones(len(rows), np.int64), rows, rows, step)

    def from_blocks(start: int, stop: int) -> None:
        together = -(-step // size)
        most = max(_BYTES_PER_READ // (40 * snapshot.schema.value_count * together), 1) * together
        for first in range(start, stop, most):
            moments = part.read(MOMENTS, first, min(first + most, stop))[:, :, columns]
            lows, highs = np.where(moments[:, 0] > 0, [moments[:, 3], moments[:, 4]], np.nan)
            add(np.full(len(moments), size), lows, highs, together)

    def add(rows: Ints, lows: NDArray[Any], highs: NDArray[Any], together: int) -> None:
        heads = np.arange(0, len(rows), together)
        lengths.append(np.add.reduceat(rows, heads))
        bounds.append(np.stack([np.fmin.reduceat(lows, heads), np.fmax.reduceat(highs, heads)]))

    for start, stop in zip(own.starts.tolist(), own.stops.tolist(), strict=True):
        first_block = -(-start // size)
        stop_block = stop // size
        if total < _LEAST_BLOCKS * size or first_block >= stop_block:
            from_rows(start, stop)
            continue
        from_rows(start, first_block * size)
        from_blocks(first_block, stop_block)
        from_rows(stop_block * size, stop)
    return Outline(np.append(0, np.cumsum(np.concatenate(lengths))), *np.concatenate(bounds, axis=1))


def draw_series(view: View, spans: Spans, first: int, name: str | None) -> Any:
    """Return a figure of one series.

    `spans` are the rows to draw, of which the first has the number `first`. `name` is the label set's.
    """
    require("plot", "plot", "matplotlib", "pandas")
    from matplotlib import pyplot

    snapshot = view.snapshot
    labels = snapshot.label_set(name) if name is not None or snapshot.schema.label_sets else None
    columns = list(view.columns[:MOST_COLUMNS])
    shape = outline(snapshot, spans, columns)
    figure, grid = pyplot.subplots(
        len(columns), figsize=(10, 1.3 + 1.1 * len(columns)), sharex=True, squeeze=False, layout="constrained"
    )
    panels = list(grid[:, 0])
    for position, axes in enumerate(panels):
        _draw_column(axes, shape, position, first)
        axes.set_ylabel(plain_text(view.column_names[position], 18), rotation=0, ha="right", va="center")
        for join in np.cumsum(spans.lengths)[:-1]:  # The view leaves out rows here.
            axes.axvline(first + join - 0.5, color="black", linestyle=":")
    panels[-1].set(xlim=(first - 0.5, first + shape.edges[-1] - 0.5), xlabel="row")
    panels[-1].xaxis.get_major_locator().set_params(integer=True, nbins=7)
    panels[-1].xaxis.set_major_formatter("{x:,.0f}")
    if labels:
        _shade_labels(figure, panels, view, spans, first, labels)
    if snapshot.schema.time:
        _mark_times(panels[0], view, spans, first)
    title = plain_text(snapshot.series_names[spans.series[0]], 60)
    if len(columns) < len(view.columns):
        title += (
            f"  (the first {len(columns)} of {len(view.columns):,} columns; select(columns=) picks others)"
        )
    figure.suptitle(title, x=0.01, ha="left", fontsize="medium")
    return figure


def _draw_column(axes: Any, shape: Outline, position: int, first: int) -> None:
    """A line through every row; or where a pixel has several, the band between their extremes."""
    lows = shape.lows[:, position]
    if shape.edges[-1] == len(lows):
        # A line would not show a value between two NaNs, such as the predictions of windows with a stride.
        finite = np.pad(np.isfinite(lows), 1)
        marked = ~(finite[:-2] | finite[2:]) | (len(lows) < 80)
        axes.plot(first + shape.edges[:-1], lows, color="0.15", linewidth=0.8, marker=".", markevery=marked)
        return
    rows = np.repeat(first + shape.edges - 0.5, 2)[1:-1]
    axes.fill_between(rows, lows.repeat(2), shape.highs[:, position].repeat(2), color="0.15", linewidth=0.5)


def _shade_labels(
    figure: Any, panels: list[Any], view: View, spans: Spans, first: int, labels: LabelSet
) -> None:
    """The class of most of the corpus stays white. The rarest have colours, and any further ones share gray."""
    from matplotlib.patches import Patch

    runs = label_runs(view.snapshot, spans, labels)
    totals = rows_by_class(view.snapshot, Spans.whole(view.snapshot), labels)
    present = np.unique(runs.classes)
    usual = [each for each in present.tolist() if totals[each] > totals.sum() / 2]
    shaded = [
        each for each in present[np.argsort(totals[present], kind="stable")].tolist() if each not in usual
    ]

    def text(each: int) -> str:
        return "no label" if each == UNLABELED else plain_text(labels.classes[each], 30)

    lots = [
        ([each], text(each), colour)
        for each, colour in zip(shaded, _class_colours(shaded, totals), strict=False)
    ]
    if others := shaded[len(lots) :]:
        lots.append((others, f"{len(others):,} other labels", "C7"))
    keys = [Patch(facecolor="white", edgecolor="0.6") for _ in usual]
    for ids, _, colour in lots:
        bars = _bars(runs, np.isin(runs.classes, ids), spans, first)
        for axes in panels:
            axes.broken_barh(
                bars,
                (0, 1),
                transform=axes.get_xaxis_transform(),
                color=colour,
                alpha=0.35,
                zorder=2,
                linewidth=0.5,
            )
        keys.append(Patch(color=colour, alpha=0.35))
    names = [*map(text, usual), *(name for _, name, _ in lots)]
    # matplotlib would leave out a name that begins with an underscore.
    figure.legend(
        keys,
        [f" {name}" for name in names],
        loc="outside lower center",
        ncols=min(len(keys), 5),
        frameon=False,
    )


def _class_colours(shown: list[int], totals: Ints) -> list[str]:
    """While there are colours for all classes of the corpus, each keeps its own from picture to picture."""
    known = [each for each in (*range(len(totals) - 1), UNLABELED) if 0 < totals[each] <= totals.sum() / 2]
    if len(known) > len(_COLOURS):
        return list(_COLOURS)
    return [_COLOURS[known.index(each)] for each in shown]


def _bars(runs: LabelRuns, chosen: Any, spans: Spans, first: int) -> list[tuple[float, float]]:
    """The left end and the width of each. Runs that are nearer than a picture can show become one."""
    starts = spans.rows_before(runs.starts[chosen])
    stops = spans.rows_before(runs.stops[chosen])
    apart = starts[1:] - stops[:-1] > spans.lengths.sum() // MOST_STRETCHES
    starts = starts[np.append(True, apart)]
    stops = stops[np.append(apart, True)]
    return list(zip(first + starts - 0.5, stops - starts, strict=True))


def _mark_times(axes: Any, view: View, spans: Spans, first: int) -> None:
    """The axis counts rows, as the model does. So the times above it need not be evenly spaced."""
    before = np.append(0, np.cumsum(spans.lengths))
    ranks = np.unique(((np.arange(_TIME_TICKS) + 0.5) / _TIME_TICKS * before[-1]).astype(np.int64))
    span = np.searchsorted(before, ranks, "right") - 1
    times = times_at(view.snapshot, spans.starts[span] + ranks - before[span])
    axes.secondary_xaxis("top").set_ticks(first + ranks, [str(time) for time in times], fontsize="small")
