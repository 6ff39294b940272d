"""The Dask cluster that `sw.dashboard()` starts in this process, which nothing outside the machine reaches."""

import logging
import socket
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import dask
import distributed

from shardwin.errors import ShardwinError
from shardwin.monitor.dashboard.internals import keep_on_loopback

HOST = "127.0.0.1"
USUAL_PORT = 8787

# Whatever the cluster does by the clock takes the GIL from training. Each setting is read as the cluster starts.
_QUIET = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
    "distributed.admin.tick.limit": "1h",
    "distributed.admin.system-monitor.interval": "1s",
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.diagnostics.nvml": False,
    "distributed.scheduler.work-stealing": False,
    "distributed.scheduler.active-memory-manager.start": False,
    # A debugger or a suspended laptop stops the worker and the scheduler alike, and must not end either.
    "distributed.scheduler.worker-ttl": None,
    "distributed.scheduler.idle-timeout": None,
}


class _LocalCluster(distributed.SpecCluster):
    @property
    def dashboard_link(self) -> str:
        """Dask takes the host from the scheduler's address, which is not where the dashboard listens."""
        return f"http://{HOST}:{self.scheduler_info['services']['dashboard']}/status"


@contextmanager
def local_client(port: int | None, threads: int) -> Iterator[Any]:
    if port and not _is_free(port):
        raise ShardwinError(f"Port {port} is taken or not allowed. Choose another, or 0 for any free one.")
    if port is None:
        port = USUAL_PORT if _is_free(USUAL_PORT) else 0
    keep_on_loopback(HOST)
    scheduler = {"protocol": "inproc://", "dashboard": True, "dashboard_address": f"{HOST}:{port}"}
    with tempfile.TemporaryDirectory(prefix="shardwin-") as folder:
        worker = {
            "protocol": "inproc://",
            "nthreads": threads,
            "memory_limit": 0,  # Or it would count the trainer's memory as its own, and pause.
            "dashboard_address": f"{HOST}:0",  # It serves HTTP even without a dashboard.
            "local_directory": folder,
        }
        start: Any = _LocalCluster
        with dask.config.set(_QUIET), warnings.catch_warnings():
            # Another rank that starts at the same moment may have taken it since. Dask then takes any free port.
            warnings.filterwarnings("ignore", f"Port {USUAL_PORT} is already in use")
            cluster = start(
                {"shardwin": {"cls": distributed.Worker, "options": worker}},
                {"cls": distributed.Scheduler, "options": scheduler},
                silence_logs=logging.ERROR,
            )
        connect: Any = distributed.Client
        with cluster, connect(cluster, set_as_default=False) as client:
            yield client


def _is_free(port: int) -> bool:
    try:
        socket.create_server((HOST, port)).close()
    except OSError:
        return False
    return True
