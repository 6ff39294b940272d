"""Telling a cluster's scheduler how a dataset or a command is doing, as Dask events for the page at /shardwin."""

import os
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from shardwin.tasks.cluster import Cluster
from shardwin.threads import closing_at_exit

TOPIC = "shardwin"
EVERY_SECONDS = 0.5

_PATIENCE_SECONDS = 5

Sample = dict[str, Any]


class Broadcast:
    """Sends what `sample`, a bound method, gives, while that is running or has changed. It needs a cluster.

    It runs on the client's event loop, so it has no thread of its own and ends with the client or the dataset.
    It cannot wait for a pass to begin: the process of a plain DataLoader never learns that its workers have.
    """

    def __init__(self, cluster: Cluster, sample: Callable[[], Sample | None]) -> None:
        self._cluster = cluster
        self._sample = weakref.WeakMethod(sample)
        self._name = uuid.uuid4().hex
        self._sent: tuple[float, float, str] | None = None
        if client := cluster.own_client:
            client.loop.add_callback(self._tick, client)

    @contextmanager
    def during_pass(self) -> Iterator[None]:
        """Send a pass's last figures at once. A rank that was forked or spawned connects for the pass."""
        if self._cluster.address is None:
            yield
            return
        connection = ExitStack()
        client = connection.enter_context(self._cluster.connected())
        if client is not self._cluster.own_client:
            client.loop.add_callback(self._tick, client)
        connection.callback(self._send_last, client)
        with closing_at_exit(connection.close):
            yield

    async def _tick(self, client: Any) -> None:
        if self._sample() is not None and client.status == "running":
            client.loop.call_later(EVERY_SECONDS, self._tick, client)
            if sample := self._news(client):
                with suppress(OSError, RuntimeError):  # The cluster is closing; a read task will say so.
                    await client.scheduler.log_event(topic=TOPIC, msg=sample)

    def _send_last(self, client: Any) -> None:
        # On the loop's own thread, where the garbage collector may end a pass, nothing can be waited for.
        if client.status == "running" and not client.asynchronous and (sample := self._news(client)):
            with suppress(OSError, RuntimeError):
                client.sync(
                    client.scheduler.log_event, topic=TOPIC, msg=sample, callback_timeout=_PATIENCE_SECONDS
                )

    def _news(self, client: Any) -> Sample | None:
        method = self._sample()
        if method is None or (sample := method()) is None:
            return None
        mark = sample["began"], sample["seconds"], sample["state"]
        # A running pass is sent even if it stands still, which tells it from one whose process has gone.
        if mark == self._sent and sample["state"] != "running":
            return None
        self._sent = mark
        return sample | {"source": f"{self._name}-{os.getpid()}", "client": client.id}
