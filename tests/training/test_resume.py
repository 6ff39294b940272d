"""A resumed run against the unbroken one."""

import json
import os
import re
from collections import Counter
from functools import partial

import numpy as np
import pytest

import shardwin as sw
from shardwin.util.units import parse_bytes
from tests.oracle import keys_of
from tests.runs import RESIDENT, ROLLING, dataset, jitter, plain, small_store, windows
from tests.stores import bursts, positions, write_store

pytestmark = [
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
    pytest.mark.usefixtures("whole_visits"),
]

SEEDS = int(os.environ.get("SHARDWIN_SEEDS", 6))


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


ORDERS = pytest.mark.parametrize("order", ["once", True, sw.Shuffle(5)], ids=str)


def draw_rules(rng, folder, order=True):
    """A maker of datasets that agree in everything that a state insists on."""
    rows = rng.integers(1, 700, rng.integers(2, 5)) + np.array(100)
    x = [positions(i, count, 40) for i, count in enumerate(rows)]
    labels = [bursts(rng, count, (0.1, 0.05), pick(rng, 4, 30)) for count in rows]
    corpus = sw.open(write_store(folder, x, labels, chunk_rows=pick(rng, 11, 16), per_part=pick(rng, 1, 3)))
    corpus, shuffle = pick(rng, corpus, corpus.split(0.9, 0.1, by="within")[0]), rng.random() < 0.8
    balance = pick(
        rng,
        None,
        "equal",
        sw.Balance(keep={0: 0.2}, read_fraction=0.3),
        sw.Balance(keep={0: 0.1, 1: 2.5 if shuffle else 1}),
        sw.Balance(keep={0: 0.02, 1: 9 if shuffle else 0.5}),
    )
    window = sw.Window(
        pick(rng, 1, 4, 9), stride=pick(rng, 1, 1, 3), target=sw.Label(pick(rng, "last", "center"))
    )
    return partial(
        dataset, corpus, window=window, balance=balance, shuffle=shuffle and order, seed=int(rng.integers(99))
    )


class Job:
    """The ranks of one launch, on random hardware."""

    def __init__(self, rng, make, state=None):
        self.ranks, self.workers = pick(rng, 1, 1, 2, 3, 5), pick(rng, 2, 3) if rng.random() < 0.06 else 0
        self.ranks = min(self.ranks, 2) if self.workers else self.ranks
        self.size, self.drop_last = pick(rng, 7, 16, 25), rng.random() < 0.15
        make = partial(make, batch_size=self.size, drop_last=self.drop_last)
        memory = pick(rng, 190_000, 190_000, 280_000, 50_000_000)
        try:
            make(memory=memory).load_state_dict(state or make(memory=memory).state_dict())
        except sw.ShardwinError as error:  # The groups that the epoch began with can be too long for it.
            memory = parse_bytes("memory", re.search(r"began with.* minimum is (\S+),", str(error))[1])
        self.make = partial(make, memory=memory * max(self.workers, 1))
        self._prefetch = rng.random() < 0.2

    def loaders(self, state=None, **options):
        for rank in range(self.ranks):
            data = self.make(rank=rank, world_size=self.ranks, **options)
            loader = data.loader(num_workers=self.workers)
            loader = sw.Prefetcher(loader, "cpu") if self._prefetch else loader
            if state:
                loader.load_state_dict(json.loads(json.dumps(state)))
            yield loader


def run(loader, steps):
    """Some batches, and the state after them."""
    batches = iter(loader)
    return plain(batches, steps), loader.state_dict()


def first_state(make, epoch):
    data = make(memory=RESIDENT)
    data.set_epoch(epoch)
    return data.state_dict()


@ORDERS
@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_resumed_run_equals_the_unbroken_one_in_later_epochs_too(tmp_path, seed, order):
    rng = np.random.default_rng(seed)
    make = draw_rules(rng, tmp_path, order)
    job, state = Job(rng, make), first_state(make, int(rng.integers(3)))
    unbroken = [(plain(loader), plain(loader)) for loader in job.loaders(state, transform=jitter)]
    total, done = min(len(first) for first, _ in unbroken), 0
    for stop in sorted({pick(rng, 1, total - 1, total, rng.integers(total + 1)) for _ in range(2)}):
        if stop <= 0 or total != len(unbroken[0][0]):
            continue
        parts = [run(loader, stop - done) for loader in job.loaders(state, transform=jitter)]
        assert [batches for batches, _ in parts] == [first[done:stop] for first, _ in unbroken]
        assert all(other == parts[0][1] for _, other in parts)
        state, done = parts[0][1], stop
    for loader, (first, second) in zip(job.loaders(state, transform=jitter), unbroken, strict=True):
        if not done or done < total:
            assert plain(loader) == first[done:]
        assert plain(loader) == second


@ORDERS
@pytest.mark.parametrize("seed", range(SEEDS, 3 * SEEDS))
def test_other_hardware_gets_each_remaining_window_once(tmp_path, seed, order):
    rng = np.random.default_rng(seed)
    make = draw_rules(rng, tmp_path, order)
    job, state = Job(rng, make), first_state(make, int(rng.integers(3)))
    # Under read_fraction the windows of an epoch depend on the memory that it began with.
    whole = job.make(drop_last=False)
    whole.load_state_dict(state)
    left = Counter(keys_of(whole))
    for _ in range(pick(rng, 1, 2, 2, 4)):
        # Five windows at least stay, since fewer cannot give every rank a batch.
        if (most := (left.total() - 5) // (job.ranks * job.size) - 1) < 1:
            break
        steps = pick(rng, 1, most, *rng.integers(1, most + 1, 3))
        parts = [run(loader, steps) for loader in job.loaders(state)]
        assert all(other == parts[0][1] for _, other in parts)
        taken = Counter(windows(batch for batches, _ in parts for batch in batches))
        assert taken.total() == steps * job.ranks * job.size and not taken - left
        job, state, left = Job(rng, make, parts[0][1]), parts[0][1], left - taken
    assert len(json.dumps(state)) < 2000
    loaders = list(job.loaders(state))
    rests = [list(loader) for loader in loaders]
    batches = [batch for rest in rests for batch in rest]
    keys = keys_of(batches)
    assert not Counter(keys) - left
    assert left.total() - len(keys) < (job.ranks * job.size if job.drop_last else 1)
    assert len({len(rest) for rest in rests}) == 1 if make.keywords["shuffle"] else keys == sorted(keys)
    for x, _, info in batches:
        assert 0 < len(x) <= job.size
        rows = (info.series * 100_000 + info.start)[:, None].numpy() + np.arange(x.shape[1])
        np.testing.assert_array_equal(x[:, :, 0], rows)
    (fresh, *_) = job.loaders(first_state(make, state["epoch"] + 1))
    assert plain(loaders[0]) == plain(fresh)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return small_store(tmp_path_factory.mktemp("store"))


def test_the_memories_of_these_tests_are_on_both_sides_of_fitting(store):
    lanes = [
        run(dataset(store, memory=memory, shuffle="once"), 1)[1]["legs"][0][4]
        for memory in (ROLLING, RESIDENT)
    ]
    assert lanes[0] > 1 and lanes[1] == 0


@pytest.mark.parametrize("workers", [0, 2])
def test_single_windows_resume(store, workers):
    make = partial(dataset, store, None, balance=sw.Balance(keep={0: 0.01, 1: 0.1, 2: 0.1}))
    whole = plain(make().loader(num_workers=workers))
    loader = make().loader(num_workers=workers)
    loader.load_state_dict(run(make().loader(num_workers=workers), 37)[1])
    assert plain(loader) == whole[37:]


def test_arrays_resume_and_other_arrays_are_refused():
    x, labels = positions(0, 900), bursts(np.random.default_rng(0), 900, (0.2,))
    make = partial(dataset, memory=RESIDENT)
    whole, state = plain(make(sw.from_arrays(x, labels))), run(make(sw.from_arrays(x, labels)), 3)[1]
    data = make(sw.from_arrays(x.copy(), labels))
    data.load_state_dict(state)
    assert plain(data) == whole[3:]
    with pytest.raises(sw.ShardwinError, match="data was"):
        make(sw.from_arrays(x + 1, labels)).load_state_dict(state)


@pytest.mark.parametrize("change", [{}, {"batch_size": 100, "memory": "700kB"}])
def test_resume_jumps(tmp_path, change):
    """The first batch needs one filling of the buffer at most, however late in the epoch it is."""
    corpus = sw.open(small_store(tmp_path, [60_000] * 4, 16))
    make = partial(dataset, corpus, batch_size=256, window=4, balance=None, memory="1MB", shuffle="once")
    data = make()
    states = [data.state_dict() for _ in data]
    for state in (states[len(states) // 100], states[len(states) // 2], states[-len(states) // 100]):
        with make(**change) as resumed:
            resumed.load_state_dict(state)
            next(iter(resumed))
            assert (
                0
                < resumed.report(quiet=True)["bytes_read"]
                < 2_000_000
                < data.report(quiet=True)["bytes_read"] / 7
            )
