"""The page at /shardwin, for one browser tab, and its charts."""

from collections.abc import Sequence
from itertools import islice
from time import time
from typing import Any

from bokeh import layouts, models, plotting
from bokeh.models.widgets import Div

from shardwin.monitor.dashboard import tables
from shardwin.monitor.dashboard.history import SECONDS_KEPT, CurveSegment, History, NameHistory
from shardwin.monitor.dashboard.tables import rank_color

_CURVES = {
    "dataset": {
        "windows_per_second": "Windows/s",
        "read_mb_per_second": "Read, MB/s",
        "wait_share": "Share of time waiting",
        "buffer_fill": "Buffer fill",
    },
    "command": {"mb_per_second": "MB/s"},
}
_GRID = {"display": "grid", "grid-template-columns": "repeat(auto-fit, minmax(min(260px, 100%), 1fr))"}
# As many digits as a tick has. A fixed number would give neighbours the same label at low rates.
_RATE_TICK = "return tick.toLocaleString('en-US', {maximumSignificantDigits: 6})"

REFRESH_SECONDS = 1

# A server that has died cannot say so. So the browser itself notes when it last heard from it.
_NOTE_UPDATE = "window.lastUpdate = {time: Date.now(), ending: cb_obj.tags[1]}"
BANNER = """
<div id="banner" role="alert" hidden
     style="position: sticky; top: 3rem; z-index: 1; padding: 8px 12px; color: white; overflow-wrap: anywhere"></div>
<script>
window.lastUpdate = {time: Date.now() + 10000, ending: ""};  // The first update may take a while.
setInterval(() => {
    const {time, ending} = window.lastUpdate;
    const seconds = Math.round((Date.now() - time) / 1000);
    const age = seconds < 120 ? `${seconds} s` : `${Math.round(seconds / 60)} min`;
    const banner = document.getElementById("banner");
    const cause = ending || "Disconnected: the process has crashed or stands still, or cannot be reached.";
    banner.hidden = !ending && seconds < 5;
    banner.textContent = `${cause} The last update was ${age} ago.`;
    banner.style.background = ending == "Ended." ? "#555" : "#b3261e";
    const {style} = document.getElementById("figures");
    style.setProperty("--once-stale", banner.hidden ? "none" : "grayscale(1)");  // Failures do not use it.
    style.setProperty("--while-live", banner.hidden ? "inline" : "none");
}, 500);
</script>
"""


class Charts:
    """The charts of one name, with axes of their own, so that a fast validation does not flatten training.

    Only their data changes after the start. To add a line, Bokeh would walk all its models under training's GIL.

    So the curves of all ranks are the segments of one table, in which a row leads from a point to the next.
    """

    def __init__(self, named: NameHistory, times: Any) -> None:
        self._named = named
        self._curves = _CURVES[named.kind]
        self._shown = 0
        self._source = models.ColumnDataSource(self._columns([]), name=f"curves of {named.name}")
        plots = [self._plot(curve, times) for curve in self._curves]
        self._heading = _text()
        charts = layouts.row(
            plots, sizing_mode="stretch_width", styles=_GRID | {"filter": "var(--once-stale, none)"}
        )
        self.layout = layouts.column(self._heading, charts, sizing_mode="stretch_width")

    def refresh(self) -> None:
        self._heading.text = tables.chart_heading(self._named)
        segments = self._named.segments
        if new := list(islice(reversed(segments), self._named.count - self._shown)):
            self._source.stream(self._columns(new[::-1]), len(segments))
        self._shown = self._named.count

    def _columns(self, segments: Sequence[CurveSegment]) -> Any:
        columns: dict[str, list[Any]] = {
            "rank": [segment.rank for segment in segments],
            "color": [rank_color(segment.rank) for segment in segments],
        }
        for name in ("time", *self._curves):
            columns[f"{name}_before"] = [segment.before[name] for segment in segments]
            columns[name] = [segment.after[name] for segment in segments]
        return columns

    def _plot(self, curve: str, times: Any) -> Any:
        is_rate = curve.endswith("_per_second")
        figure: Any = plotting.figure
        plot = figure(
            title=self._curves[curve],
            sizing_mode="stretch_width",
            height=170,
            x_range=times,
            y_range=models.DataRange1d(start=0) if is_rate else (0, 1.04),
            tools="",
            toolbar_location=None,
            min_border_left=55,
            min_border_right=25,
        )
        plot.title.text_font_style = "normal"
        plot.axis.minor_tick_line_color = None
        plot.xgrid.grid_line_color = None
        plot.xaxis.ticker = models.AdaptiveTicker(
            base=60, mantissas=[1, 2, 5, 10, 15, 20, 30], min_interval=1, desired_num_ticks=3
        )
        plot.xaxis.formatter = models.NumeralTickFormatter(format="00:00:00")
        plot.yaxis.ticker.desired_num_ticks = 4
        plot.yaxis.formatter = (
            models.CustomJSTickFormatter(code=_RATE_TICK)
            if is_rate
            else models.NumeralTickFormatter(format="0%")
        )
        ends = "time_before", f"{curve}_before", "time", curve
        plot.segment(*ends, source=self._source, color="color", line_width=2, line_cap="round")
        value = f"@{curve}{{{'0,0.[000]' if is_rate else '0.[0]%'}}}"
        ranks = [("rank", "@rank")] * (self._named.kind == "dataset")
        plot.add_tools(models.HoverTool(tooltips=[*ranks, (self._curves[curve], value)]))
        return plot


class Page:
    def __init__(self, history: History) -> None:
        self._history = history
        self._summary = _text(name="summary")
        self._summary.js_on_change("tags", models.CustomJS(code=_NOTE_UPDATE))
        self._mixes = _text(name="classes")
        self._times = models.Range1d(start=0, end=10)
        self._sections = layouts.column(sizing_mode="stretch_width")
        self._charts: dict[int, Charts] = {}

    def fill(self, document: Any) -> None:
        self.refresh()
        document.title = "shardwin"
        parts = [self._summary, self._sections, self._mixes]
        document.add_root(layouts.column(parts, sizing_mode="stretch_width"))
        document.add_periodic_callback(self.refresh, 1000 * REFRESH_SECONDS)

    def refresh(self) -> None:
        history = self._history
        history.viewed = time()
        self._summary.text = tables.summary(history, history.viewed)
        self._mixes.text = tables.class_mixes(history)
        charted = [named for named in history.names.values() if _has_charts(named)]
        if [named.number for named in charted] != list(self._charts):
            self._charts = {
                named.number: self._charts.get(named.number) or Charts(named, self._times)
                for named in charted
            }
            self._sections.children = [charts.layout for charts in self._charts.values()]
        for charts in self._charts.values():
            charts.refresh()
        end = max([10, *(named.segments[-1].after["time"] for named in charted)])
        self._times.update(start=max(end - SECONDS_KEPT, 0), end=end)
        self._summary.tags = [history.viewed, history.ending]


def _has_charts(named: NameHistory) -> bool:
    """A command's steps that count no bytes have none."""
    has_rates = named.kind == "dataset" or any(row.latest["total_bytes"] for row in named.rows.values())
    return has_rates and bool(named.segments)


def _text(**options: Any) -> Div:
    # Without disable_math a label between dollar signs would be typeset.
    return Div(sizing_mode="stretch_width", disable_math=True, stylesheets=[tables.STYLE], **options)
