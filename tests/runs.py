"""What the tests of ranks, epochs and resume share: a small store, datasets on it, and batches as plain values."""

import os
import runpy
import socket
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

import shardwin as sw
from tests.stores import bursts, positions, write_store

EXAMPLES = Path(__file__).parents[1] / "examples"
ROLLING, RESIDENT = "450kB", "50MB"
"""Values of `memory` with which `small_store` does not fit, for up to two workers, and with which it does."""


def small_store(path, rows=(2100, 700, 1500, 11, 3001), columns=32):
    rng = np.random.default_rng(7)
    x = [positions(i, count, columns) for i, count in enumerate(rows)]
    return write_store(path, x, [bursts(rng, count, (0.06, 0.04)) for count in rows], chunk_rows=64)


def dataset(corpus, batch_size=16, window=12, **options):
    corpus = corpus if isinstance(corpus, sw.Corpus) else sw.open(corpus)
    options = {"balance": "equal", "memory": ROLLING, "info": True} | options
    return sw.WindowDataset(corpus, window, batch_size, **options)


def jitter(batch, generator):
    x, *rest = batch
    return x + torch.rand(x.shape, generator=generator), *rest


def plain(batches, most=None):
    """Each batch as its windows, by series and start, and its bytes."""
    return [
        (
            list(zip(info.series.reshape(-1).tolist(), info.start.reshape(-1).tolist(), strict=True)),
            x.numpy().tobytes() + y.numpy().tobytes(),
        )
        for x, y, info in islice(batches, most)
    ]


def windows(batches):
    """Of `plain` batches, sorted."""
    return sorted(key for keys, _ in batches for key in keys)


def example(name):
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / f"{name}.py")))


def loopback_environment():
    """For processes whose ranks must meet on this machine only."""
    interface = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    quiet = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}
    return os.environ | quiet | {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": interface}
