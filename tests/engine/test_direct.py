"""Windows that are read straight into their batches equal naive slices."""

import numpy as np
import pytest
import torch

import shardwin as sw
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


def dataset(corpus, window, **options):
    data = sw.WindowDataset(corpus, window, BATCH, shuffle="global", info=True, memory="3MB", **options)
    assert not data._pipeline.planner.layout().resident
    return data


@pytest.mark.parametrize("layout", ["time", "channels"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_an_output_of_two_stored_arrays(corpus, layout, dtype):
    target = sw.Values(["c3", "t1", "c0"], ahead=1, steps=2)
    window = sw.Window(LENGTH, stride=97, target=target, layout=layout)
    batches = list(dataset(corpus, window, dtype=dtype))
    assert sum(len(x) for x, _, _ in batches) == len(range(0, ROWS - LENGTH - 1, 97))
    for x, y, info in batches:
        rows = info.start.numpy()[:, None] + np.arange(LENGTH + 2)
        inputs = torch.from_numpy(FEATURES[rows[:, :LENGTH]])
        ahead = rows[:, LENGTH:]
        outputs = torch.from_numpy(np.stack([FEATURES[ahead, 3], TARGETS[ahead, 1], FEATURES[ahead, 0]], 2))
        assert torch.equal(x, (inputs.mT if layout == "channels" else inputs).to(dtype))
        assert torch.equal(y, outputs.to(y.dtype))


def test_scaling(corpus):
    window = sw.Window(LENGTH, stride=97, target=None)
    windows = 0
    for x, *_, info in dataset(corpus, window, normalize=corpus.stats()):
        rows = info.start.numpy()[:, None] + np.arange(LENGTH)
        scaled = (FEATURES[rows] - FEATURES.mean(0, np.float64)) / FEATURES.std(0, np.float64)
        np.testing.assert_allclose(x, scaled, atol=1e-4)
        windows += len(x)
    assert windows == len(range(0, ROWS - LENGTH + 1, 97))
