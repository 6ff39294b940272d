"""Samples as datasets and commands broadcast them, for tests that choose the figures."""

_COMMON = {"source": "a", "client": "one", "began": 0, "seconds": 1, "state": "running", "error": ""}


def dataset_sample(**figures):
    zeros = ("rank", "epoch", "batches", "bytes_read", "windows", "wait_seconds", "buffer_fill", "progress")
    usual = {"kind": "dataset", "name": "train", "ranks": 1, "total_batches": 9, "verdict": ""}
    return _COMMON | dict.fromkeys(zeros, 0) | usual | figures


def command_sample(**figures):
    usual = {"kind": "command", "name": "ingest", "unit": "file", "total": 2000, "total_bytes": 4 * 10**12}
    return _COMMON | usual | {"done": 0, "bytes": 0, "failed": 0, "failures": []} | figures
