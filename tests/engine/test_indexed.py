"""The map-style dataset in plain DataLoaders."""

import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset, default_collate

import shardwin as sw
from shardwin.ingest import ingest, remove
from tests.cases import same
from tests.stores import positions, write_store

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    rows = [positions(i, 40) for i in range(2)]
    return sw.open(write_store(tmp_path_factory.mktemp("store"), rows, [np.arange(40, dtype="i4") % 3] * 2))


@pytest.mark.parametrize(
    "target", [None, sw.Label(), {"a": sw.Label("each"), "b": sw.Values("c0", ahead=1, nan="mask")}]
)
def test_any_collate_function_gets_what_single_items_would_give(corpus, target):
    windows = sw.WindowDataset(
        corpus, sw.Window(4, target=target), 8, info=isinstance(target, dict)
    ).indexed()
    rows = [5, 60, 5, -1]
    expected = default_collate([windows[row] for row in rows])
    assert type(windows[0]) in (tuple, torch.Tensor)

    def reversed_in_place(samples):
        samples.reverse()
        return default_collate(samples)

    for loader in (
        DataLoader(Subset(windows, rows), 4),
        DataLoader(windows, 4, sampler=rows, collate_fn=lambda samples: default_collate(list(samples))),
        DataLoader(windows, 4, sampler=rows[::-1], collate_fn=reversed_in_place),
        DataLoader(pickle.loads(pickle.dumps(windows)), 4, sampler=rows, num_workers=1),
        [windows[np.array(rows)]],
    ):
        (batch,) = loader
        assert type(batch) is type(expected) and same([batch], [expected])
    assert len(list(windows)) == len(windows)


def test_the_default_collate_function_does_not_copy_the_batch(corpus):
    samples = sw.WindowDataset(corpus, 4, 8).indexed().__getitems__([1, 2])
    assert default_collate(samples)[0].data_ptr() == samples[0][0].data_ptr()
    samples = sw.WindowDataset(corpus, sw.Window(4, target=None), 8).indexed().__getitems__([1, 2])
    assert default_collate(samples).data_ptr() == samples[0].data_ptr()
    assert type(stacked := torch.stack(samples)) is torch.Tensor and torch.equal(
        stacked, default_collate(samples)
    )


@pytest.mark.parametrize(("batch_size", "axes"), [(8, 3), (None, 2)])
def test_a_transform_gets_what_it_does_in_a_pass(corpus, batch_size, axes):
    def transform(batch, generator):
        assert batch[0].ndim == axes
        return {"x": batch[0] + torch.rand(batch[0].shape, generator=generator)}

    windows = sw.WindowDataset(corpus, 4, batch_size, transform=transform).indexed()
    noise = [next(iter(DataLoader(windows, 3)))["x"][:, 0, 0] - torch.arange(3) for _ in range(2)]
    assert all(((each > 0) & (each < 1)).all() for each in noise) and not torch.equal(*noise)


def test_batches_that_are_kept_stay_as_they_were():
    windows = sw.WindowDataset(sw.from_arrays(positions(0, 600, 64)), 64, 8).indexed()
    assert torch.cat(list(DataLoader(windows, 32)))[:, 0, 0].tolist() == list(range(537))


def test_series_are_named_by_their_numbers_after_a_remove(tmp_path):
    for number in range(3):
        np.save(tmp_path / f"{number}.npy", positions(number, 6))
    ingest(sorted(tmp_path.glob("*.npy")), tmp_path / "store", quiet=True)
    remove(tmp_path / "store", "0.npy", quiet=True)
    data = sw.WindowDataset(sw.open(tmp_path / "store"), 6, 8, sampler=[([2, 1], 0)], info=True)
    assert data.windows().series.tolist() == [1, 2] and data.windows("2.npy").series.tolist() == [2]
    for x, info in (*data, data.lookup([2, 1], [0, 0]), data.indexed()[[1, 0]]):
        assert info.series.tolist() == [2, 1] and x[:, 0, 0].tolist() == [200_000, 100_000]
    with pytest.raises(sw.ShardwinError, match="no series 0"):
        data.lookup(0, 0)
