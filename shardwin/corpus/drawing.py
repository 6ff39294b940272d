"""The picture of one series: a panel for each column, with the runs of its labels shaded."""

from typing import Any

import numpy as np

from shardwin.corpus.frames import times_at
from shardwin.corpus.outline import MOST_STRETCHES, Outline, outline
from shardwin.corpus.runs import LabelRuns, label_runs
from shardwin.corpus.spans import Ints, Spans
from shardwin.corpus.totals import rows_by_class
from shardwin.corpus.view import View
from shardwin.display import plain_text
from shardwin.extras import require
from shardwin.store.schema import UNLABELED, LabelSet

MOST_COLUMNS = 8

_COLOURS = ("C3", "C0", "C2", "C1", "C4", "C9", "C6", "C8", "C5")
_TIME_TICKS = 4


def draw_series(view: View, spans: Spans, first: int, name: str | None) -> Any:
    """`spans` are the rows to draw, of which the first has the number `first`. `name` is the label set's."""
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
    for place, axes in enumerate(panels):
        _draw_column(axes, shape, place, first)
        axes.set_ylabel(plain_text(view.column_names[place], 18), rotation=0, ha="right", va="center")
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


def _draw_column(axes: Any, shape: Outline, place: int, first: int) -> None:
    """A line through every row; or where a pixel has several, the band between their extremes."""
    lows = shape.lows[:, place]
    if shape.edges[-1] == len(lows):
        axes.plot(first + shape.edges[:-1], lows, color="0.15", linewidth=0.8, marker="." * (len(lows) < 80))
        return
    rows = np.repeat(first + shape.edges - 0.5, 2)[1:-1]
    axes.fill_between(rows, lows.repeat(2), shape.highs[:, place].repeat(2), color="0.15", linewidth=0.5)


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
