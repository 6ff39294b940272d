import multiprocessing
import threading
import time
from collections import OrderedDict

import pytest
import torch

import shardwin as sw
from tests.cases import same
from tests.stores import positions


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_it_runs_ahead_by_its_depth_and_closes_its_source():
    made, ended = [], []

    def source():
        try:
            while True:
                made.append(threading.current_thread())
                yield torch.tensor(len(made))
        finally:
            ended.append(True)

    with sw.Prefetcher(
        source_of := type("Source", (), {"__iter__": lambda _: source()})(), "cpu", depth=3
    ) as loader:
        batches = iter(loader)
        assert next(batches) == 1 and loader.loader is source_of
        wait_until(lambda: len(made) == 4)
        time.sleep(0.05)
        assert len(made) == 4
    assert ended and not made[0].is_alive() and made[0] is not threading.current_thread()


def test_an_error_comes_after_the_batches_before_it():
    def source():
        yield torch.ones(1)
        raise KeyError("the loader broke")

    batches = iter(sw.Prefetcher(source(), "cpu"))
    assert next(batches) == 1
    with pytest.raises(KeyError, match="the loader broke"):
        next(batches)


def test_other_devices_get_plain_copies_in_the_same_containers():
    loader = sw.Prefetcher([OrderedDict(a=(torch.ones(2), "text"), b=[torch.ones(3)])] * 2, "meta")
    assert len(loader) == 2
    for batch in (*loader, *loader):
        assert type(batch) is OrderedDict and batch["a"][0].is_meta and batch["b"][0].is_meta
        assert batch["a"][1] == "text"
    x, info = next(iter(sw.WindowDataset(sw.from_arrays(positions(0, 50)), 4, 8, device="meta", info=True)))
    assert x.is_meta and x.shape == (8, 4, 3) and info.start.is_meta


def small():
    return sw.WindowDataset(sw.from_arrays(positions(0, 50)), 4, 8)


def test_the_state_counts_what_was_taken():
    expected, loader = list(small()), sw.Prefetcher(small().loader(), "cpu")
    batches = iter(loader)
    taken, resumed = [next(batches), next(batches)], sw.Prefetcher(small().loader(), "cpu")
    resumed.load_state_dict(loader.state_dict())
    assert same([*taken, *resumed], expected)
    with pytest.raises(sw.ShardwinError, match="A list has no state"):
        sw.Prefetcher([], "cpu").state_dict()


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: data.loader()])
def test_a_pass_that_was_only_prefetched_to_its_end_starts_again(wrap):
    data = small()
    loader = sw.Prefetcher(wrap(data), "cpu", depth=20)
    batches = iter(loader)
    next(batches)
    wait_until(lambda: data.report()["batches"] == len(data))
    del batches
    assert same(list(loader), list(small())) and data.epoch == 1


def test_a_pass_that_began_before_a_fork_says_so_in_the_child():
    loader = sw.Prefetcher(list(torch.arange(9)), "cpu")
    batches = iter(loader)
    next(batches)

    def in_child():
        with pytest.raises(sw.ShardwinError, match="began before a fork"):
            list(batches)
        assert list(loader) == list(range(9))

    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0 and list(batches) == list(range(1, 9))
