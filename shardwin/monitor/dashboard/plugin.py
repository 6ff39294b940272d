"""The scheduler's side of the page: a plugin that hands the datasets' events to a `History`."""

from functools import partial
from time import time
from typing import Any

from distributed import SchedulerPlugin

from shardwin.errors import ShardwinError
from shardwin.metrics.broadcast import TOPIC
from shardwin.monitor.dashboard.history import History
from shardwin.monitor.dashboard.internals import mount


class HistoryPlugin(SchedulerPlugin):
    def __init__(self) -> None:
        self.history = History()

    def log_event(self, topic: str, msg: Any) -> None:
        if topic == TOPIC and "epoch" in msg:
            self.history.add(time(), msg)


def install_on(scheduler: Any) -> str | None:
    """What went wrong, if anything. An exception would also be logged as a fault of the cluster."""
    if TOPIC in scheduler.plugins:
        return None
    plugin = HistoryPlugin()
    try:
        mount(scheduler, "shardwin", partial(_build, plugin.history))
    except ShardwinError as error:
        return str(error)
    for _, sample in scheduler.get_events(TOPIC):
        plugin.log_event(TOPIC, sample)
    scheduler.add_plugin(plugin, name=TOPIC)
    return None


def _build(history: History, document: Any) -> None:
    from shardwin.monitor.dashboard.page import Page

    Page(history).fill(document)
