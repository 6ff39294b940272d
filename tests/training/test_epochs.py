"""Epochs, abandoned passes and DataLoader workers of every kind."""

import copy
import gc
import itertools
import os
import pickle
import time
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import shardwin as sw
from tests.runs import RESIDENT, ROLLING, dataset, jitter, plain, small_store, windows

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    store, balance = (
        small_store(tmp_path_factory.mktemp("store")),
        sw.Balance(keep={0: 0.005, 1: 0.25, 2: 0.25}),
    )
    return partial(dataset, store, balance=balance, transform=jitter)


@pytest.fixture(scope="module")
def epochs(make):
    """By the number of workers, the first four epochs."""
    return {n: [plain(at_epoch(make(), epoch).loader(num_workers=n)) for epoch in range(4)] for n in (0, 2)}


def at_epoch(data, epoch):
    data.set_epoch(epoch)
    return data


def bare(data, **options):
    return DataLoader(data, batch_size=None, **options)


LOADERS = pytest.mark.parametrize("wrap", [bare, sw.WindowDataset.loader])
WORKERS = pytest.mark.parametrize(
    "options",
    [{"num_workers": 0}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}],
    ids=str,
)


def test_workers_share_the_windows_of_an_epoch_and_each_epoch_has_a_new_order(epochs):
    for alone, shared in zip(epochs[0], epochs[2], strict=True):
        assert windows(shared) == windows(alone) == sorted(set(windows(alone)))
        assert [len(keys) for keys, _ in shared] == [len(keys) for keys, _ in alone]
    assert len({str(epoch[0][0]) for epoch in epochs[2]}) == 4


@LOADERS
@WORKERS
def test_epochs_advance_peeks_do_not_and_set_epoch_reaches_workers(make, epochs, wrap, options):
    data, expected = make(), epochs[options["num_workers"]]
    assert plain(data, 2) == epochs[0][0][:2]  # The parent has read, and its threads have run.
    loader = wrap(data, **options)
    assert plain(loader) == expected[0] and data.epoch == 1
    assert plain(loader, 3) == expected[1][:3] and data.epoch == 1
    # As in zip(range(n), loader), nobody asks for more after the last batch.
    assert plain(loader, len(loader)) == expected[1] and data.epoch == 2
    assert plain(loader, 1) == expected[2][:1]
    data.set_epoch(3)
    assert plain(loader) == expected[3]
    data.set_epoch(0)
    assert plain(loader) == expected[0] and data.epoch == 1


def test_spawned_workers_follow_epochs_states_and_ranks(make, monkeypatch):
    given = make(rank=1, world_size=2).loader(num_workers=2)
    expected = [plain(given), plain(given, 5), given.state_dict(), plain(given)]
    # Only the parent can know this rank, as after init_process_group.
    monkeypatch.setattr("shardwin.dataset.detect_rank", lambda: (1, 2))
    data = make()
    plain(data, 1)
    loader = bare(data, num_workers=2, multiprocessing_context="spawn", persistent_workers=True)
    assert plain(loader) == expected[0] and data.epoch == 1
    data.load_state_dict(expected[2])
    assert plain(loader) == expected[3][5:]
    data.set_epoch(0)
    assert plain(loader) == expected[0]


def test_workers_that_are_spawned_for_each_pass(make):
    loader = make().loader(num_workers=1, multiprocessing_context="spawn")
    data = make()
    assert [plain(loader), plain(loader)] == [plain(data), plain(data)]


def test_a_pass_in_the_parent_survives_workers_that_are_forked_meanwhile(make, epochs):
    data = make()
    batches = iter(data)
    head = plain(batches, 3)
    assert plain(bare(data, num_workers=2)) == epochs[2][0]
    assert head + plain(batches) == epochs[0][0] and data.epoch == 1


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_counts_an_epoch_only_when_its_last_batch_is_taken(make, workers):
    """The whole of this epoch fits in the workers' queues."""
    loader = make(batch_size=8, balance=sw.Balance(keep={0: 0, 1: 0, 2: 0.05})).loader(num_workers=workers)
    assert len(loader) == 2
    first = plain(loader, 1)
    assert loader.dataset.epoch == 0 and plain(loader)[:1] == first and loader.dataset.epoch == 1


@pytest.mark.parametrize("memory", ["700kB", RESIDENT])
@pytest.mark.parametrize(("size", "drop_last"), [(7, False), (7, True), (20, False), (20, True)])
def test_len_is_exact_with_more_workers_than_batches(make, memory, size, drop_last):
    data = make(
        batch_size=size, balance=sw.Balance(keep={0: 0, 1: 0, 2: 0.05}), drop_last=drop_last, memory=memory
    )
    kept, batches = sum(data.counts().kept), plain(bare(data, num_workers=3))
    assert len(batches) == len(data) == (kept // size if drop_last else -(-kept // size)) < 3
    assert len(set(windows(batches))) == (len(data) * size if drop_last else kept) and data.epoch == 1


@pytest.mark.parametrize("memory", [ROLLING, RESIDENT])
def test_an_ordered_pass_is_the_same_with_workers_and_in_every_epoch(make, memory):
    data = make(shuffle=False, memory=memory, transform=None)
    first = plain(data)
    assert plain(bare(data, num_workers=2)) == first
    assert [key for keys, _ in first for key in keys] == sorted(set(windows(first)))


@pytest.mark.parametrize("workers", [0, 2])
def test_passes_that_keep_being_abandoned_warn(make, workers):
    loader = make().loader(num_workers=workers)
    assert plain(loader, 2) == plain(loader, 2)
    with pytest.warns(sw.ShardwinWarning, match="set_epoch"):
        plain(loader, 2)
    for epoch in (0, 0, 1, 2):
        loader.set_epoch(epoch)
        plain(loader, 1)


def test_the_warning_also_comes_from_the_workers_of_a_plain_dataloader(make):
    """Forked ones inherit this test's filter, which makes an error of it."""
    loader = bare(make(), num_workers=1, multiprocessing_context="fork")
    assert plain(loader, 2) == plain(loader, 2)
    with pytest.raises(sw.ShardwinWarning, match="set_epoch"):
        plain(loader, 2)


def test_a_few_validation_batches_at_a_time_do_not_warn(make):
    data = make(shuffle=False)
    assert len({str(plain(data, 1)) for _ in range(4)}) == 1


def fail_in_second(worker):
    if worker == 1:
        raise OSError("this worker never arrives")


def delay_first(worker):
    time.sleep(0.3 * (worker == 0))


def test_a_worker_does_not_take_the_place_of_one_that_never_arrived(make, epochs):
    data = make()

    def same_seed(start):
        return bare(data, num_workers=2, worker_init_fn=start, generator=torch.Generator().manual_seed(0))

    assert plain(same_seed(fail_in_second), 1) == epochs[2][0][:1]
    data.set_epoch(2)
    assert plain(same_seed(delay_first)) == epochs[2][2] and data.epoch == 3


class Laps(IterableDataset):
    def __init__(self, data, epochs):
        self.data, self.epochs = data, epochs

    def __iter__(self):
        for epoch in self.epochs:
            if epoch is not None:
                self.data.set_epoch(epoch)
            yield from self.data


@pytest.mark.parametrize(("told", "meant"), [([None] * 4, [0, 1, 2, 3]), ([2, 0, 3], [2, 0, 3])])
def test_a_wrapper_that_goes_round_in_workers_gets_each_epoch_once(make, epochs, told, meant):
    batches = plain(bare(Laps(make(), told), num_workers=2))
    assert sorted(batches) == sorted(itertools.chain.from_iterable(epochs[2][epoch] for epoch in meant))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda data: pickle.loads(pickle.dumps(data))])
def test_a_copy_has_its_own_epoch(make, epochs, clone):
    data = at_epoch(make(), 2)
    other = clone(data)
    assert plain(other) == epochs[0][2] and (data.epoch, other.epoch) == (2, 3)


def test_a_dataset_that_is_dropped_leaves_no_file_open(make):
    def use():
        with make() as data:
            plain(data.loader())

    def open_files():
        gc.collect()
        return len(os.listdir("/dev/fd"))

    use()
    before = open_files()
    use()
    assert open_files() <= before


def test_batches_of_batches_warn(make):
    with pytest.warns(sw.ShardwinWarning, match="batch_size=None"):
        iter(DataLoader(make()))
    x, _, info = next(iter(DataLoader(make(batch_size=None), batch_size=5)))
    assert x.shape == (5, 12, 32) and info.start.shape == (5,)


@pytest.mark.parametrize("options", [{"batch_size": 4}, {"in_order": False}])
def test_loader_refuses_what_it_could_not_count(make, options):
    with pytest.raises(sw.ShardwinError, match="takes no batch_size or in_order"):
        make().loader(**options)
