"""Samples as datasets and commands broadcast them, for tests that choose the figures; and a cluster."""

from contextlib import contextmanager

import distributed

_SENDER = {"source": "a", "client": "one", "process": "p"}
_COMMON = _SENDER | {"began": 0, "seconds": 1, "state": "running", "error": ""}


def dataset_sample(**figures):
    zeros = ("rank", "epoch", "batches", "bytes_read", "windows", "wait_seconds", "buffer_fill", "progress")
    usual = {"kind": "dataset", "name": "train", "ranks": 1, "total_batches": 9, "verdict": ""}
    return _COMMON | dict.fromkeys((*zeros, "windows_in_step"), 0) | usual | figures


def command_sample(**figures):
    usual = {"kind": "command", "name": "ingest", "unit": "file", "total": 2000, "total_bytes": 4 * 10**12}
    return _COMMON | usual | {"done": 0, "bytes": 0, "failed": 0, "failures": []} | figures


@contextmanager
def shared_cluster(**scheduler_options):
    """Give a client of a user's cluster, which other processes can reach."""
    addresses = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(
            n_workers=1,
            processes=False,
            protocol="tcp",
            host="127.0.0.1",
            memory_limit=0,
            scheduler_kwargs=scheduler_options,
            **addresses,
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client
