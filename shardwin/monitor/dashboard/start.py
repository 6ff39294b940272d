"""`sw.dashboard()`. This module imports nothing of the dashboard extra, so that it can say when that is missing."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any
from urllib.parse import urljoin

from shardwin.engine.counters import failure_text
from shardwin.errors import ShardwinError, whole_number
from shardwin.monitor.broadcast import send_failure
from shardwin.util.display import require

_THREADS = 8


@contextmanager
def dashboard(
    client: Any = None, *, port: int | None = None, threads: int | None = None, quiet: bool = False
) -> Iterator[Any]:
    """Watch datasets and long commands on a live page of a Dask dashboard, for the length of a `with` block.

    Args:
        client: A running `distributed.Client`, whose cluster gets the page and stays up afterwards. By default
            a cluster is started inside this process. It listens on 127.0.0.1 only.
        port: The new cluster's dashboard port, or 0 for any free one; by default 8787 if that is free.
        threads: How many tasks the new cluster runs at a time; by default 8.
        quiet: Do not print the page's link to stderr.

    Returns:
        A context manager that gives the client. Pass that as `client=` to whatever is to be watched.

    Examples:
        >>> with sw.dashboard(port=0, quiet=True) as client:
        ...     for x, y in sw.WindowDataset(sw.open("corpus.zarr"), 16, 256, client=client):
        ...         pass
    """
    require("The dashboard", "dashboard", "distributed", "bokeh")
    from shardwin.monitor.dashboard.cluster import local_client

    is_ours = client is None
    with ExitStack() as stack:
        if is_ours:
            threads = _THREADS if threads is None else threads
            client = stack.enter_context(local_client(_checked(port), whole_number("threads", threads, 1)))
        elif port is not None or threads is not None:
            raise ShardwinError(
                "port and threads are for a new cluster. Leave them out, or leave client out."
            )
        _add_page(client)
        stack.push(partial(_show_ending if is_ours else _show_failure, client))
        if not quiet:
            link = client.dashboard_link
            print(f"Dashboard: {urljoin(link, 'shardwin')} (tasks: {link})", file=sys.stderr, flush=True)
        yield client


def _add_page(client: Any) -> None:
    """Add the page to the cluster, once however many ranks ask."""
    if not hasattr(client, "run_on_scheduler") or client.status != "running":
        raise ShardwinError(f"client must be a running distributed.Client, not {client!r}.")

    # Made here, so that it travels by value: a scheduler without shardwin can then say what it lacks.
    def install(dask_scheduler: Any) -> str | None:
        try:
            from shardwin.monitor.dashboard.plugin import install_on
        except ImportError as error:
            return f"The scheduler cannot show the page ({error}). Install shardwin there, with its dashboard extra."
        return install_on(dask_scheduler)

    if problem := client.run_on_scheduler(install):
        raise ShardwinError(problem)


def _show_failure(client: Any, kind: Any, error: BaseException | None, traceback: Any) -> None:
    """The page of a shared cluster stays up and has others' rows too, so only this process's show the error."""
    if client.status == "running":
        send_failure(client, error)


def _show_ending(client: Any, kind: Any, error: BaseException | None, traceback: Any) -> None:
    if client.status != "running":
        return
    from shardwin.monitor.dashboard.plugin import show_ending

    failure = failure_text(error)
    with suppress(OSError):  # The cluster has been closed inside the block.
        client.run_on_scheduler(
            show_ending, f"Ended by {failure.removesuffix('.')}." if failure else "Ended."
        )


def _checked(port: Any) -> int | None:
    if port is not None and whole_number("port", port, 0) > 65_535:
        raise ShardwinError(f"port must be at most 65535, not {port}. 0 takes any free one.")
    return None if port is None else int(port)
