"""Several passes over one dataset at a time: each has its own position, and none gets another's rows."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torchdata.nodes
from torch.utils.data import DataLoader, IterableDataset

import shardwin as sw
from tests.runs import RESIDENT, ROLLING, dataset, plain, small_store
from tests.test_prefetcher import wait_until

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return small_store(tmp_path_factory.mktemp("store"))


@pytest.fixture(scope="module", params=[ROLLING, RESIDENT])
def make(store, request):
    return partial(dataset, store, 48, memory=request.param)


@pytest.fixture(scope="module")
def whole(make):
    return plain(make())


def rest_after(make, state):
    data = make()
    data.load_state_dict(state)
    return plain(data)


def test_threads_that_start_together_all_get_the_right_rows(make, whole):
    def run(data, together):
        batches = iter(data)
        together.wait()
        first = plain(batches, 1)
        together.wait()  # Or one could end the epoch before the other has begun it.
        return first + plain(batches)

    for _ in range(5):
        data = make()
        with ThreadPoolExecutor(2) as pool:
            assert list(pool.map(run, [data] * 2, [threading.Barrier(2)] * 2)) == [whole, whole]
        assert data.epoch == 1


@pytest.mark.filterwarnings("ignore:Epoch 0 is starting for the third time")
@pytest.mark.parametrize("disturb", [lambda data: next(iter(data)), sw.WindowDataset.close])
def test_a_prefetched_pass_survives_peeks_and_closes(make, whole, disturb):
    data, seen = make(), []
    with sw.Prefetcher(data, "cpu") as loader:
        for batch in loader:
            seen += plain([batch])
            disturb(data)
            if len(seen) == 7:
                state = loader.state_dict()
    assert seen == whole and rest_after(make, state) == whole[7:]


def test_two_prefetchers_side_by_side(make, whole, caplog):
    data = make()
    pairs = list(zip(sw.Prefetcher(data, "cpu"), sw.Prefetcher(data, "cpu"), strict=True))
    assert [plain(side) for side in zip(*pairs, strict=True)] == [whole, whole]
    assert "Give each pass a dataset of its own" in caplog.text


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("inner", [plain, lambda data: plain(data, 1), lambda data: data.set_epoch(5)])
def test_the_state_follows_the_outer_pass_once_that_goes_on(make, whole, inner, workers):
    data = make()
    batches = iter(data.loader(num_workers=workers))
    plain(batches, 4)
    inner(data)
    plain(batches, 3)
    assert data.epoch == 0 and rest_after(make, data.state_dict()) == whole[7:]
    assert plain(batches) == whole[7:]


@pytest.mark.parametrize("most", [1, None])
def test_a_state_between_an_inner_pass_and_the_outer_one_warns(make, most):
    data = make()
    batches = iter(data)
    plain(batches, 4)
    plain(data, most)
    with pytest.warns(sw.ShardwinWarning, match="an earlier pass over the dataset is still open"):
        data.state_dict()


@pytest.mark.parametrize("depth", [2, 99])
def test_after_a_prefetcher_the_dataset_knows_what_training_took(make, whole, depth):
    data = make()
    with sw.Prefetcher(data, "cpu", depth) as loader:
        batches = iter(loader)
        plain(batches, 3)
        wait_until(lambda: data.report(quiet=True)["batches"] == min(3 + depth, len(data)))
    assert rest_after(make, data.state_dict()) == whole[3:] and plain(data) == whole


def test_a_state_behind_someone_elses_prefetcher_is_refused_and_that_of_the_prefetcher_is_right(make, whole):
    def prefetched(data):
        return torchdata.nodes.Loader(torchdata.nodes.Prefetcher(torchdata.nodes.IterableWrapper(data), 4))

    data = make()
    loader = prefetched(data)
    batches = iter(loader)
    plain(batches, 1)
    with pytest.raises(sw.ShardwinError, match="Another thread is taking batches ahead"):
        data.state_dict()
    resumed = prefetched(make())
    resumed.load_state_dict(loader.state_dict())
    assert plain(resumed) == plain(batches) == whole[1:]


def test_a_state_after_another_thread_has_stopped_warns(make):
    data = make()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(plain, data, 2).result()
    with pytest.warns(sw.ShardwinWarning, match="all batches that another thread took"):
        assert data.state_dict()["legs"][0][-1] == 2


class Subclass(sw.WindowDataset):
    def __iter__(self):
        yield from super().__iter__()

    def __len__(self):
        return super().__len__()


def test_the_guards_see_through_a_subclass(store):
    data = Subclass(sw.open(store), 12, 16, drop_last=True)
    with pytest.warns(sw.ShardwinWarning, match="batch_size=None"):
        next(iter(DataLoader(data)))
    with pytest.warns(sw.ShardwinWarning, match=r"len\(\) of this DataLoader"):
        len(DataLoader(Subclass(sw.open(store), 12, None), 1000, num_workers=3))


class Wrapper(IterableDataset):
    """It asks the dataset for an iterator only when it is asked for a batch."""

    def __init__(self, data):
        self.data = data

    def __iter__(self):
        yield from self.data


def test_persistent_workers_behind_a_wrapper_stay_in_one_epoch_wherever_a_pass_is_left(store):
    make = partial(dataset, store, 48, memory=RESIDENT)
    data, expected = make(), make()
    epochs = [plain(expected) for _ in range(20)]
    loader = DataLoader(Wrapper(data), batch_size=None, num_workers=2, persistent_workers=True)
    for stop in range(len(data) - 7, len(data) + 1):
        epoch = data.epoch
        assert plain(loader, stop) == epochs[epoch][:stop]
        # Workers that were ahead may have finished the epoch. Either way they agree.
        batches = plain(loader)
        assert batches in epochs[epoch : epoch + 2] and data.epoch == epochs.index(batches) + 1


def test_going_round_twice_between_two_calls_of_set_epoch_warns(make):
    data = make()
    data.set_epoch(0)
    plain(data)
    plain(data, 1)
    data.set_epoch(1)
    plain(data)
    plain(data, 2)
    with pytest.warns(sw.ShardwinWarning, match=r"set_epoch\(2\) will repeat batches"):
        data.set_epoch(2)
