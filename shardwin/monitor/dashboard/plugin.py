"""The scheduler's side of the page: a plugin that hands the events of datasets and commands to a `History`."""

import asyncio
from contextlib import suppress
from importlib import import_module
from time import time
from typing import Any

from distributed import SchedulerPlugin

from shardwin.errors import ShardwinError
from shardwin.monitor.broadcast import TOPIC
from shardwin.monitor.dashboard.history import History
from shardwin.monitor.dashboard.internals import mount
from shardwin.monitor.dashboard.page import BANNER, REFRESH_SECONDS, Page


class HistoryPlugin(SchedulerPlugin):
    def __init__(self) -> None:
        self.history = History()

    def log_event(self, topic: str, msg: Any) -> None:
        if topic == TOPIC:
            self.history.add(time(), msg)

    def remove_client(self, scheduler: Any, client: str) -> None:
        self.history.disconnect(client)


def install_on(scheduler: Any) -> str | None:
    """Add the page, and return what went wrong, if anything. An exception would be logged as a fault of the cluster."""
    if TOPIC in scheduler.plugins:
        return None
    # Bokeh uses pandas as soon as it is in sys.modules, and fails if a task's pyarrow is still importing it.
    with suppress(ImportError):
        import_module("pandas")
    plugin = HistoryPlugin()
    try:
        mount(scheduler, "shardwin", lambda document: Page(plugin.history).fill(document), BANNER)
    except ShardwinError as error:
        return str(error)
    for _, sample in scheduler.get_events(TOPIC):
        plugin.log_event(TOPIC, sample)
    scheduler.add_plugin(plugin, name=TOPIC)
    return None


async def show_ending(ending: str, dask_scheduler: Any) -> None:
    """The cluster is about to close. If a page is open, it is given the time for one more update."""
    history = dask_scheduler.plugins[TOPIC].history
    history.ending = ending
    if time() - history.viewed < 3 * REFRESH_SECONDS:
        await asyncio.sleep(1.5 * REFRESH_SECONDS)
