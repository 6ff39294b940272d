"""The charts of one name. Each name has axes of its own, so a fast validation does not flatten training."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from bokeh import layouts, models, plotting

from shardwin.monitor.dashboard.history import CurveSegment, NameHistory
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


class Charts:
    """Only data changes after the start: to add a line, Bokeh would walk all its models, under training's GIL.

    So the curves of all ranks are the segments of one table, in which a row leads from a point to the next.
    """

    def __init__(self, named: NameHistory, times: Any) -> None:
        self._named = named
        self._curves = _CURVES[named.kind]
        self._shown = 0
        self._source = models.ColumnDataSource(self._columns([]), name=f"curves of {named.name}")
        plots = [self._plot(curve, times) for curve in self._curves]
        self.layout = layouts.row(plots, sizing_mode="stretch_width", styles=_GRID)

    def refresh(self) -> None:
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
