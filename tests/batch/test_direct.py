"""Windows that are read on their own are converted many at a time, and equal naive slices."""

import numpy as np
import pytest
import torch

import shardwin as sw
from shardwin.batch.conversion import Conversion
from shardwin.batch.direct import DirectBuffer
from shardwin.device import routes
from tests.stores import write_store

ROWS = 60_000
LENGTH = 12
BATCH = 64
RNG = np.random.default_rng(0)
FEATURES = RNG.standard_normal((ROWS, 24), np.float32)
TARGETS = RNG.standard_normal((ROWS, 2), np.float32)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    layout = {"chunk_rows": 256, "chunks_per_shard": 256}
    return sw.open(write_store(tmp_path_factory.mktemp("direct"), [FEATURES], targets=[TARGETS], **layout))


def dataset(monkeypatch, corpus, room, window, **options):
    monkeypatch.setattr(routes, "DirectBuffer", lambda spec, windows, _: DirectBuffer(spec, windows, room))
    data = sw.WindowDataset(corpus, window, BATCH, shuffle="global", info=True, memory="3MB", **options)
    assert not data._pipeline.planner.layout().resident
    return data


@pytest.mark.parametrize("room", [0, 20_000, 10**7], ids=["none wait", "targets wait", "all wait"])
@pytest.mark.parametrize("layout", ["time", "channels"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_an_output_of_two_stored_arrays(monkeypatch, corpus, room, layout, dtype):
    target = sw.Values(["c3", "t1", "c0"], ahead=1, steps=2)
    window = sw.Window(LENGTH, stride=97, target=target, layout=layout)
    batches = list(dataset(monkeypatch, corpus, room, window, dtype=dtype))
    assert sum(len(x) for x, _, _ in batches) == len(range(0, ROWS - LENGTH - 1, 97))
    for x, y, info in batches:
        rows = info.start.numpy()[:, None] + np.arange(LENGTH + 2)
        inputs = torch.from_numpy(FEATURES[rows[:, :LENGTH]])
        ahead = rows[:, LENGTH:]
        outputs = torch.from_numpy(np.stack([FEATURES[ahead, 3], TARGETS[ahead, 1], FEATURES[ahead, 0]], 2))
        assert torch.equal(x, (inputs.mT if layout == "channels" else inputs).to(dtype))
        assert torch.equal(y, outputs.to(y.dtype))


def test_scaling_takes_few_calls(monkeypatch, corpus):
    calls = []
    convert = Conversion.__call__
    monkeypatch.setattr(Conversion, "__call__", lambda *given: calls.append(convert(*given)))
    window = sw.Window(LENGTH, stride=97, target=None)
    windows = 0
    for x, *_, info in dataset(monkeypatch, corpus, 0, window, normalize=corpus.stats()):
        rows = info.start.numpy()[:, None] + np.arange(LENGTH)
        scaled = (FEATURES[rows] - FEATURES.mean(0, np.float64)) / FEATURES.std(0, np.float64)
        np.testing.assert_allclose(x, scaled, atol=1e-4)
        windows += len(x)
    assert 0 < len(calls) < windows / 8
