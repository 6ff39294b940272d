"""A sampler of the caller's own: its epochs, ranks, workers and resume, and what is refused."""

import json
from itertools import count, islice

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    WeightedRandomSampler,
)

import shardwin as sw
from tests.oracle import keys_of
from tests.stores import positions, write_store

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

WINDOWS = 2 * 97


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return sw.open(write_store(tmp_path_factory.mktemp("store"), [positions(i, 100) for i in range(2)]))


def dataset(corpus, sampler, batch_size=8, **options):
    return sw.WindowDataset(corpus, 4, batch_size, sampler=sampler, info=True, **options)


def rows_of(batches):
    """The row numbers in each batch, whose values must be those of its windows."""
    batches = list(batches)
    assert all(torch.equal(x[:, 0, 0], (info.series * 100_000 + info.start).float()) for x, info in batches)
    return [(info.series * 97 + info.start).tolist() for _, info in batches]


class Pairs:
    """Batches of several sizes, which repeat if it is `seeded`."""

    def __init__(self, seeded=True):
        self.seeded, self.epochs = seeded, []

    def set_epoch(self, epoch):
        self.epochs.append(epoch)

    def __iter__(self):
        rng = np.random.default_rng(self.epochs[-1] if self.seeded else None)
        for number in range(11):
            yield rng.integers(2, size=number + 3), torch.from_numpy(rng.integers(97, size=number + 3))


class SizedPairs(Pairs):
    def __len__(self):
        return 11


SAMPLERS = {
    "random": lambda: RandomSampler(range(WINDOWS)),
    "weighted": lambda: WeightedRandomSampler(
        torch.ones(WINDOWS), 90, generator=torch.Generator().manual_seed(1)
    ),
    "batched": lambda: BatchSampler(RandomSampler(range(WINDOWS)), 20, False),
    "pairs": SizedPairs,
    "no length": Pairs,
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_epochs_differ_and_resume_exactly_whatever_torch_s_seed_is(corpus, name):
    data = dataset(corpus, SAMPLERS[name]())
    first = rows_of(data)
    batches = iter(data)
    head = rows_of(islice(batches, 3))
    state = json.loads(json.dumps(data.state_dict()))
    rest, third = rows_of(batches), rows_of(data)
    assert len(first) == len(head + rest) == len(data) and first != head + rest != third
    resumed = dataset(corpus, SAMPLERS[name]())
    resumed.load_state_dict(state)
    assert (rows_of(resumed), rows_of(resumed)) == (rest, third)

    ranks = [dataset(corpus, SAMPLERS[name](), rank=rank, world_size=2) for rank in range(2)]
    for each in ranks:
        each.load_state_dict(state)
    moved = [batch for step in zip(*map(rows_of, ranks), strict=True) for batch in step]
    if name in ("random", "weighted"):
        assert np.array_equal(np.concatenate(moved), np.concatenate(rest))
    else:
        assert len(moved) == len(rest) // 2 * 2 and all(batch in rest for batch in moved)


def test_the_first_epoch_is_what_the_sampler_itself_gives(corpus):
    assert np.concatenate(rows_of(dataset(corpus, SAMPLERS["weighted"]()))).tolist() == list(
        SAMPLERS["weighted"]()
    )
    for options in ({}, {"num_samples": 50}, {"num_samples": 300}, {"replacement": True}):
        sampler = RandomSampler(range(WINDOWS), generator=torch.Generator().manual_seed(2), **options)
        assert np.concatenate(rows_of(dataset(corpus, sampler))).tolist() == list(sampler)
    data = dataset(corpus, sampler := SizedPairs(), None)
    assert [len(batch) for batch in rows_of(data) + rows_of(data)] == 2 * list(range(3, 14))
    assert sampler.epochs == [0, 1]


@pytest.mark.parametrize("name", ["weighted", "pairs"])
def test_workers_give_the_same_batches_and_states(corpus, name):
    alone = dataset(corpus, SAMPLERS[name]())
    loader = dataset(corpus, SAMPLERS[name]()).loader(num_workers=2, persistent_workers=True)
    assert rows_of(loader) == rows_of(alone)
    assert rows_of(islice(loader, 3)) == rows_of(islice(alone, 3))
    assert loader.state_dict() == alone.state_dict()


def test_a_sampler_that_does_not_repeat_is_an_error_at_the_resume_and_in_workers(corpus):
    data = dataset(corpus, SizedPairs(seeded=False))
    next(iter(data))
    with pytest.raises(sw.ShardwinError, match="first 1 items of epoch 0 differ"):
        dataset(corpus, SizedPairs(seeded=False)).load_state_dict(data.state_dict())
    with pytest.raises(sw.ShardwinError, match="sampler was"):
        dataset(corpus, None).load_state_dict(data.state_dict())
    batches = iter(DataLoader(dataset(corpus, SizedPairs(seeded=False)), batch_size=None, num_workers=1))
    with pytest.raises(sw.ShardwinError, match="other items each time"):
        next(batches)
    batches._shutdown_workers()  # The garbage collector would take five seconds over it.


def test_ranks_get_equally_many_whole_batches_and_none_is_left_out_for_good(corpus):
    sampler = [(0, [start, start + 1]) for start in range(5)]
    ranks = [dataset(corpus, sampler, rank=rank, world_size=3) for rank in range(3)]
    epochs = [[rows_of(each) for each in ranks] for _ in range(2)]
    assert epochs == [[[[0, 1]], [[1, 2]], [[2, 3]]], [[[0, 1]], [[3, 4]], [[4, 5]]]]
    with pytest.raises(sw.ShardwinError, match="5 batches, too few for 6 ranks"):
        len(dataset(corpus, sampler, rank=0, world_size=6))


def test_other_forms_of_a_list(corpus):
    for sampler in (
        np.array([3, 98]),
        torch.tensor([3, 98]),
        iter([3, 98]),
        [(0, 3), ("s1", 1)],
        range(3, 99, 95),
    ):
        data = dataset(corpus, sampler)
        assert rows_of(data) == rows_of(data) == [[3, 98]]
    assert [x.shape for x, _ in dataset(corpus, [3, 98], None)] == [(4, 3)] * 2


def test_a_batch_may_be_far_larger_than_batch_size_but_not_than_memory(corpus):
    large = (np.zeros(3000, int), np.arange(3000) % 97)
    sampler = [(1, [5]), large, large, (1, [6])]
    assert [len(rows) for rows in rows_of(dataset(corpus, sampler, 1, memory="700kB"))] == [1, 3000, 3000, 1]
    with pytest.raises(sw.ShardwinError, match=r"batch of 3,000 windows.*Raise it"):
        list(dataset(corpus, sampler, 1, memory="300kB"))


class Miscounted(list):
    def __len__(self):
        return 3


@pytest.mark.parametrize(
    ("sampler", "options", "message"),
    [
        ([0], {"balance": "equal"}, "sampler and balance"),
        ([0], {"shuffle": "once"}, "Leave shuffle out"),
        (DistributedSampler(range(9), 2, 0), {}, "second time"),
        (BatchSampler(DistributedSampler(range(9), 2, 0), 2, False), {}, "second time"),
        (sw.Streams, {}, r"Pass Streams\("),
        (sw.Streams(2), {"batch_size": None}, "needs a batch_size"),
        (sw.CrossSections(), {}, "needs times"),
        (5, {}, "not a int"),
        ([0], {"batch_size": ...}, "batch_size is missing"),
        ([], {}, "is empty"),
        ([0, WINDOWS], {}, "row number 194, but"),
        ([0, -1], {}, "row number -1, but"),
        ([0, 1.5], {}, "later gave another item"),
        ([0.5], {}, "first item is 0.5"),
        (np.ones(WINDOWS, bool), {}, "flatnonzero"),
        ([[0, 5], [1, 7]], {}, "may be two row numbers"),
        ((np.zeros(3, int), np.arange(3)), {}, r"zip\(series, start\)"),
        ([([0], [1]), ([], [])], {}, "Batch 1 of the sampler is empty"),
        ([([0, 1], [1, 2, 3])], {}, "equally long"),
        ([([0], [1.0])], {}, "whole number"),
        ([([2], [1])], {}, "no series 2"),
        ([([-1], [1])], {}, "no series -1"),
        ([([0], [97])], {}, "row 97 of series 's0'.*end of the series is at row 99"),
        ([([0], [-1])], {}, "before the start"),
        ([([0], [2**63 - 1])], {}, "end of the series"),
        (Miscounted([1, 2]), {}, "ended after 2 items"),
        (Miscounted([1, 2, 3, 4]), {}, "has more items"),
        (count(), {"memory": "1MB"}, "Give it a __len__"),
    ],
)
def test_refusals(corpus, sampler, options, message):
    with pytest.raises(sw.ShardwinError, match=message):
        list(dataset(corpus, sampler, **options))


def test_no_sampler_reaches_outside_the_view(corpus):
    train = corpus.select(series=[0]).split(0.5, 0.5, by="within")[0]
    assert keys_of(dataset(train, [([0], [46])])) == [(0, 46)]
    for item, message in (
        (([0], [47]), "split.*rows 0 to 49"),
        (([1], [0]), "not in this view"),
        (47, "47 rows"),
    ):
        with pytest.raises(sw.ShardwinError, match=message):
            list(dataset(train, [item]))


def test_logits_are_not_corrected_as_if_the_sampler_were_uniform():
    data = sw.WindowDataset(sw.from_arrays(positions(0, 9), np.arange(9) % 2), 1, 2, sampler=[0, 1, 1])
    with pytest.raises(sw.ShardwinError, match="sampler of your own"):
        data.correct_logits(torch.zeros(2))
