"""One task on a `distributed` cluster, and what to say when the cluster fails."""

import asyncio
import itertools
import logging
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, wait
from typing import Any

from shardwin.errors import DamagedStoreError, ShardwinError
from shardwin.storage.access import credentials_travel

log = logging.getLogger("shardwin")

_POLL_SECONDS = 0.1
_POLLS_BEFORE_NOTICE = 300

_waiting: dict[str, tuple[Callable[[], Any], Future[Any]]] = {}


def run_in_process(client: Any, key: str, call: Callable[[], Any], closed: threading.Event) -> Any:
    """On a cluster inside this process. When this returns or raises, `call` is not running and never will.

    Dask would pickle the call even here, and a read would then fill a copy of the buffer. So the task is given
    only its key, and the call and its outcome pass through memory.
    """
    from distributed import fire_and_forget

    outcome: Future[Any] = Future()
    _waiting[key] = call, outcome
    try:
        if client.status == "running":
            task = client.submit(_run_waiting, key, key=key, pure=False)
            # Or the task would count as cancelled, since its outcome is here before the scheduler hears of it.
            fire_and_forget(task)  # type: ignore[no-untyped-call]
            while not wait([outcome], _POLL_SECONDS).done:
                if closed.is_set() or client.status != "running" or task.status in ("error", "cancelled"):
                    break
        if not outcome.cancel():
            return outcome.result()
    finally:
        _waiting.pop(key, None)
    if closed.is_set():
        raise CancelledError
    raise ShardwinError(
        "The Dask cluster of client= has been closed or has dropped a task. "
        "With sw.dashboard(), use the dataset only inside the `with` block."
    )


def _run_waiting(key: str) -> None:
    call, outcome = _waiting.pop(key, (None, None))
    if call and outcome and outcome.set_running_or_notify_cancel():
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)


def run_remotely(client: Any, key: str, call: Callable[[], Any], closed: threading.Event) -> Any:
    """In another process. Dask runs the task again if its worker dies. Waiting ends when `closed` is set."""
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
