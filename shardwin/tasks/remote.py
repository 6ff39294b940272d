"""One task on a cluster of other processes, and what to say when the cluster fails."""

import asyncio
import itertools
import logging
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, wait
from typing import Any

from shardwin.errors import DamagedStoreError, ShardwinError
from shardwin.storage.access import credentials_travel

log = logging.getLogger("shardwin")

_POLL_SECONDS = 0.25
_POLLS_BEFORE_NOTICE = 120


def run_remotely(client: Any, key: str, call: Callable[[], Any], closed: threading.Event) -> Any:
    """Dask runs the task again if its worker dies. Waiting ends when `closed` is set."""
    from distributed import KilledWorker

    try:
        with credentials_travel():
            future = client.submit(call, key=key, pure=False)
        return _result(client, future, closed)
    except KilledWorker as error:
        raise ShardwinError(
            f"One Dask worker after another died in the same task, most often for want of memory. See their "
            f"logs. {error}"
        ) from error
    except DamagedStoreError as error:
        raise DamagedStoreError(
            f"{error} This was on a Dask worker, which needs the store at the same path."
        ) from error
    except Exception as error:
        if closed.is_set() or (client.status == "running" and not isinstance(error, CancelledError)):
            raise
        raise ShardwinError(
            f"The Dask cluster was closed, restarted or lost ({error}). Start it again and resume."
        ) from error


def _result(client: Any, future: Any, closed: threading.Event) -> Any:
    """Not `future.result(timeout)` in a loop: each time-out aborts the transfer, so a slow one never ends."""

    async def fetch() -> Any:
        return await future

    fetching = asyncio.run_coroutine_threadsafe(fetch(), client.loop.asyncio_loop)
    try:
        for polls in itertools.count(1):
            if wait([fetching], _POLL_SECONDS).done:
                return fetching.result()
            if closed.is_set() or client.status not in ("running", "connecting"):
                raise CancelledError
            # Not an error: a cluster that scales with its load may wait long for its first machine.
            if polls == _POLLS_BEFORE_NOTICE and not client.nthreads():
                log.warning("The Dask cluster has no worker. Still waiting for one.")
    finally:
        fetching.cancel()
        future.release()
