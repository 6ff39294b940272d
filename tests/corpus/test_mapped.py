"""Tensors that are mapped from files are planned and pickled as memmaps are."""

import pickle
import sys

import numpy as np
import pytest
import torch

import shardwin as sw
from tests.runs import dataset, plain
from tests.stores import bursts, positions

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which memory is mapped")

X = positions(0, 60_000, 33)
LABELS = bursts(np.random.default_rng(0), 60_000)


@pytest.fixture
def tensor(tmp_path):
    torch.save({"other": torch.zeros(9), "x": torch.tensor(X)}, tmp_path / "a.pth")
    return torch.load(tmp_path / "a.pth", mmap=True)["x"]


def batches(x):
    return plain(dataset(x if isinstance(x, sw.Corpus) else sw.from_arrays(x, LABELS), memory="6MB"))


def test_a_mapped_tensor_has_the_order_of_a_memmap(tmp_path, tensor):
    np.save(tmp_path / "a.npy", X)
    expected = batches(np.load(tmp_path / "a.npy", "r")[:, 1:])
    corpus = sw.from_arrays(tensor[:, 1:], LABELS)
    assert corpus._view.snapshot.parts[0].mapped and batches(corpus) == expected
    content = pickle.dumps(corpus)
    assert len(content) < X.nbytes / 10 and batches(pickle.loads(content)) == expected


@pytest.mark.parametrize("make", [torch.clone, lambda tensor: tensor.clone().share_memory_()])
def test_a_tensor_in_ram_is_not_mapped(tensor, make):
    assert not sw.from_arrays(make(tensor))._view.snapshot.parts[0].mapped


@pytest.mark.parametrize("change", ["written to", "deleted"])
def test_it_is_pickled_whole_if_the_file_does_not_have_its_values(tmp_path, tensor, change):
    tensor[7].neg_() if change == "written to" else (tmp_path / "a.pth").unlink()
    copy = pickle.loads(pickle.dumps(sw.from_arrays(tensor)))
    assert copy._view.snapshot.parts[0].mapped
    np.testing.assert_array_equal(copy.read(0), tensor.numpy())
