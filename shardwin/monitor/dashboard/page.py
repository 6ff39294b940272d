"""The page at /shardwin, for one browser tab."""

from collections import Counter
from html import escape
from typing import Any

from bokeh import layouts, models, palettes, plotting
from bokeh.models.widgets import Div

from shardwin.errors import printable
from shardwin.monitor.dashboard.history import POINTS_KEPT, DatasetHistory, History

_REFRESH_MILLISECONDS = 1000
_SHOWN_CLASSES = 12
_SHARE = "class_share/"
_CURVES = {
    "read_mb_per_second": "Read, MB/s",
    "windows_per_second": "Windows/s",
    "wait_share": "Share of time that training waits",
    "buffer_fill": "Buffer fill",
    "progress": "Epoch progress",
}
_NOTHING_YET = (
    "No dataset has begun a pass. Pass this cluster's client to <code>WindowDataset(client=...)</code>. "
    "The tasks of ingest and verify are under Status."
)


class Page:
    """Only data changes after the start: to add a line, Bokeh would walk all its models, under training's GIL.

    So the curves of all datasets are the segments of one table, in which a row leads from a point to the next.
    """

    def __init__(self, history: History) -> None:
        self._history = history
        self._version = -1
        self._shown: dict[int, int] = {}
        self._labels: list[str] = []
        # Without disable_math a label between dollar signs would be typeset.
        self._summary = Div(name="summary", sizing_mode="stretch_width", disable_math=True)
        self._curves = models.ColumnDataSource(self._new_segments([]), name="curves")
        self._bars = models.ColumnDataSource(_bars([], []), name="classes")
        self._mix = _mix_plot(self._bars)

    def fill(self, document: Any) -> None:
        plots = [*(_curve_plot(name, title, self._curves) for name, title in _CURVES.items()), self._mix]
        rows = [layouts.row(plots[first : first + 3], sizing_mode="stretch_both") for first in (0, 3)]
        self.refresh()
        document.title = "shardwin"
        document.add_root(layouts.column(self._summary, *rows, sizing_mode="stretch_both"))
        document.add_periodic_callback(self.refresh, _REFRESH_MILLISECONDS)

    def refresh(self) -> None:
        if self._version == self._history.version:
            return
        self._version = self._history.version
        sources = sorted(self._history.sources.values(), key=lambda s: (s.latest["rank"], s.number))
        if (segments := self._new_segments(sources))["time"]:
            self._curves.stream(segments, POINTS_KEPT * len(sources))
        self._summary.text = _table(sources) if sources else _NOTHING_YET
        if (labels := _commonest_labels(sources)) != self._labels:
            self._labels = labels
            self._mix.x_range.end = max(len(labels), 1) - 0.5
            self._mix.xaxis.ticker.ticks = list(range(len(labels)))
            self._mix.xaxis.formatter.args = {"labels": [_short(label) for label in labels]}
        self._bars.data = _bars(sources, labels)

    def _new_segments(self, sources: list[DatasetHistory]) -> Any:
        rows = []
        for source in sources:
            points = list(source.points)
            new = source.count - self._shown.get(source.number, 0)
            for place in range(max(len(points) - new, 0), len(points)):
                rows.append((source, points[max(place - 1, 0)], points[place]))
        self._shown = {source.number: source.count for source in sources}
        rows.sort(key=lambda row: row[2].time)
        columns: dict[str, list[Any]] = {
            "dataset": [source.name for source, _, _ in rows],
            "color": [_color(source) for source, _, _ in rows],
        }
        for name in ("time", *_CURVES):
            columns[f"{name}_before"] = [getattr(before, name) for _, before, _ in rows]
            columns[name] = [getattr(point, name) for _, _, point in rows]
        return columns


def _plot(title: str, **options: Any) -> Any:
    figure: Any = plotting.figure
    plot = figure(title=title, sizing_mode="stretch_both", tools="", toolbar_location=None, **options)
    plot.min_border_left = 55
    plot.min_border_right = 20
    plot.axis.minor_tick_line_color = plot.xgrid.grid_line_color = None
    return plot


def _curve_plot(name: str, title: str, curves: Any) -> Any:
    rate = name.endswith("_per_second")
    plot = _plot(title, y_range=models.DataRange1d(start=0) if rate else (0, 1.02), x_axis_label="seconds")
    ends = "time_before", f"{name}_before", "time", name
    plot.segment(*ends, source=curves, color="color", line_width=2, line_cap="round")
    number = "0,0.[0]" if rate else "0%"
    plot.yaxis.formatter = models.NumeralTickFormatter(format=number)
    plot.add_tools(models.HoverTool(tooltips=[("dataset", "@dataset"), (title, f"@{name}{{{number}}}")]))
    return plot


def _mix_plot(bars: Any) -> Any:
    plot = _plot("Delivered class mix", x_range=(-0.5, 0.5), y_range=models.DataRange1d(start=0))
    plot.vbar(x="x", top="share", width="width", color="color", source=bars)
    plot.xaxis.axis_label = "class"
    plot.xaxis.ticker = models.FixedTicker(ticks=[])
    # The labels go in as data, so that they are neither code nor markup.
    plot.xaxis.formatter = models.CustomJSTickFormatter(args={"labels": []}, code="return labels[tick] ?? ''")
    plot.yaxis.formatter = models.NumeralTickFormatter(format="0%")
    tips = [("dataset", "@dataset"), ("class", "@label"), ("share", "@share{0.0%}")]
    plot.add_tools(models.HoverTool(tooltips=tips))
    return plot


def _shares(source: DatasetHistory) -> dict[str, float]:
    return {key.removeprefix(_SHARE): share for key, share in source.latest.items() if key.startswith(_SHARE)}


def _commonest_labels(sources: list[DatasetHistory]) -> list[str]:
    totals: Counter[str] = Counter()
    for source in sources:
        totals.update(_shares(source))
    commonest = dict(totals.most_common(_SHOWN_CLASSES))
    return [label for label in totals if label in commonest]


def _bars(sources: list[DatasetHistory], labels: list[str]) -> Any:
    bars: dict[str, list[Any]] = {name: [] for name in ("x", "share", "width", "color", "dataset", "label")}
    for place, source in enumerate(sources):
        shares = _shares(source)
        width = 0.8 / len(sources)
        for x, label in enumerate(labels):
            centre = x - 0.4 + (place + 0.5) * width
            bar = centre, shares.get(label, 0.0), width, _color(source), source.name, printable(label)
            for column, value in zip(bars.values(), bar, strict=True):
                column.append(value)
    return bars


def _table(sources: list[DatasetHistory]) -> str:
    rows = []
    for source in sources:
        latest = source.latest
        name = f'<span style="color:{_color(source)}">&#9632;</span> <b>{escape(source.name)}</b>'
        place = f"epoch {latest['epoch']}, {latest['progress']:.0%} of {latest['total_batches']:,} batches"
        cells = "".join(
            f'<td style="white-space:nowrap;padding-right:1.5em">{c}</td>' for c in (name, escape(place))
        )
        rows.append(f"<tr>{cells}<td>{escape(latest['verdict'])}</td></tr>")
    return f'<div style="max-height:11em;overflow-y:auto;font-size:14px"><table>{"".join(rows)}</table></div>'


def _short(label: str) -> str:
    text = printable(label)
    return text if len(text) <= 16 else text[:15] + "…"


def _color(source: DatasetHistory) -> str:
    return palettes.Category10[10][source.number % 10]
