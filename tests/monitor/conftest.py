import numpy as np
import pytest

import shardwin as sw
from tests.stores import bursts, positions, write_store


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """Four series of 6,000 rows of 8 columns, 768 kB in all, with classes 0, 1 and 2."""
    rng = np.random.default_rng(0)
    x, labels = [positions(i, 6000, 8) for i in range(4)], [bursts(rng, 6000, (0.1, 0.05)) for _ in range(4)]
    return write_store(tmp_path_factory.mktemp("monitor") / "corpus.zarr", x, labels, chunk_rows=128)


@pytest.fixture(scope="session")
def noise(tmp_path_factory):
    """A corpus of the same size whose values lose nothing that matters in 16 bits."""
    x = list(np.random.default_rng(0).standard_normal((4, 6000, 8), np.float32))
    return sw.open(write_store(tmp_path_factory.mktemp("noise"), x, chunk_rows=128))


@pytest.fixture
def corpus(store):
    return sw.open(store)
