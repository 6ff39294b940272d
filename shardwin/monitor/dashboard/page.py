"""The page at /shardwin, for one browser tab."""

from time import time
from typing import Any

from bokeh import layouts, models
from bokeh.models.widgets import Div

from shardwin.monitor.dashboard import tables
from shardwin.monitor.dashboard.charts import Charts
from shardwin.monitor.dashboard.history import SECONDS_KEPT, History, NameHistory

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
    style.filter = banner.hidden ? "" : "grayscale(1)";
    style.setProperty("--while-live", banner.hidden ? "inline" : "none");
}, 500);
</script>
"""


class Page:
    def __init__(self, history: History) -> None:
        self._history = history
        self._summary = _text(name="summary")
        self._summary.js_on_change("tags", models.CustomJS(code=_NOTE_UPDATE))
        self._mixes = _text(name="classes")
        self._times = models.Range1d(start=0, end=10)
        self._sections = layouts.column(sizing_mode="stretch_width")
        self._charts: dict[int, tuple[Charts, Any]] = {}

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
                named.number: self._charts.get(named.number) or self._section(named) for named in charted
            }
            self._sections.children = [section for _, section in self._charts.values()]
        for charts, _ in self._charts.values():
            charts.refresh()
        end = max([10, *(named.segments[-1].after["time"] for named in charted)])
        self._times.update(start=max(end - SECONDS_KEPT, 0), end=end)
        self._summary.tags = [history.viewed, history.ending]

    def _section(self, named: NameHistory) -> tuple[Charts, Any]:
        charts = Charts(named, self._times)
        title = _text(text=tables.heading(named.name))
        return charts, layouts.column(title, charts.layout, sizing_mode="stretch_width")


def _has_charts(named: NameHistory) -> bool:
    """A command's steps that count no bytes have none."""
    has_rates = named.kind == "dataset" or any(row.latest["total_bytes"] for row in named.rows.values())
    return has_rates and bool(named.segments)


def _text(**options: Any) -> Div:
    # Without disable_math a label between dollar signs would be typeset.
    return Div(sizing_mode="stretch_width", disable_math=True, stylesheets=[tables.STYLE], **options)
