"""MPS and XPU on real hardware: `scripts/test tests/gpu/test_other_devices.py`. Each test skips without its device."""

import numpy as np
import pytest
import torch

import shardwin as sw
from shardwin.engine.transfer import map_tensors
from tests.cases import same
from tests.stores import positions


def make(**options):
    corpus = sw.from_arrays(positions(0, 5000), time=1.7e9 + np.arange(5000) / 1000)
    return sw.WindowDataset(corpus, 16, 32, info=True, **options)


def loaders(device):
    return make(device=device), sw.Prefetcher(make(), device)


@pytest.mark.parametrize("device", ["mps", "xpu"])
def test_a_busy_device_gets_the_batches_of_the_cpu(device):
    if not getattr(torch, device).is_available():
        pytest.skip(f"needs {device}")
    ballast = torch.ones(512, 512, device=device)
    for loader in loaders(device):
        seen = []
        for x, info in loader:
            assert x.device.type == device and info.time.is_cpu == (device == "mps")
            torch.mm(ballast, ballast)
            seen.append((x.clone(), info))
        assert same(map_tensors(torch.Tensor.cpu, seen), list(make()))


@pytest.mark.skipif(torch.xpu.device_count() < 2, reason="needs two XPUs")
def test_xpu_is_the_callers_current_device():
    with torch.xpu.device(1):
        assert {x.device.index for loader in loaders("xpu") for x, _ in loader} == {1}
