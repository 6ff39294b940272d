"""How ranks share an epoch, and how a process learns its rank. test_torchrun.py has real ones."""

import multiprocessing
import pickle

import numpy as np
import pytest

import shardwin as sw
from shardwin.plan.groups import Cells, Groups
from shardwin.plan.orders.epoch import Epoch, EpochSegment, Shares
from shardwin.plan.orders.once import Lanes, schedules
from shardwin.plan.orders.remainder import Remainder
from shardwin.plan.thinning import Thinning
from shardwin.util.arithmetic import offsets
from tests.runs import RESIDENT, dataset, plain, small_store, windows

GROUPS, GROUP_ROWS = 60_000, 4096


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return small_store(tmp_path_factory.mktemp("store"))


def large_epoch():
    """246 million windows, of which about 2% and 1% are in bursts of rare classes, balanced equally."""
    rng = np.random.default_rng(0)
    counts = np.stack(
        [rng.integers(50, 501, GROUPS) * rng.poisson(rate, GROUPS) for rate in (0, 0.3, 0.15)], 1
    )
    counts[:, 0] = GROUP_ROWS - counts.sum(1)
    groups, classes = np.nonzero(counts)
    cells, quotas = Cells(groups, classes, counts[groups, classes]), np.full(3, counts[:, 2].sum())
    groups = Groups(np.array([0, GROUPS * GROUP_ROWS]), GROUP_ROWS, 1)
    return Remainder(Epoch(Thinning(cells, quotas, 1.0, 0, 0), groups, 1))


def assert_shared_fairly(left, segment):
    shares, thinning = segment.shares(left.total), left.epoch.thinning
    cells = thinning.cells
    assert shares.even and len({shares.batches(rank) for rank in range(segment.ranks)}) == 1
    ranks = [schedule.pieces for schedule in schedules(left, segment, range(segment.ranks))]
    (alone,) = schedules(left, segment, range(segment.ranks - 2, segment.ranks - 1))
    np.testing.assert_array_equal(alone.pieces.groups, ranks[-2].groups)
    assert [int(own.sizes.sum()) for own in ranks] == [shares.rank_windows(r) for r in range(segment.ranks)]
    # Laid end to end, the pieces of all ranks tile the epoch's draws: none is in two, and none is missing.
    starts = np.concatenate([offsets(left.sizes)[own.groups] + own.lows for own in ranks])
    sizes, order = np.concatenate([own.sizes for own in ranks]), starts.argsort()
    np.testing.assert_array_equal(starts[order], offsets(sizes[order])[:-1])
    assert sizes.sum() == left.sizes.sum()
    mixes = np.zeros((GROUPS, 3))
    mixes[cells.groups, cells.classes] = thinning.draws / np.diff(left.epoch.first_draws)[cells.groups]
    mix = np.array([own.sizes @ mixes[own.groups] / own.sizes.sum() for own in ranks])
    read = (
        np.array([len(np.unique(own.groups)) for own in ranks]) * segment.ranks / np.count_nonzero(left.sizes)
    )
    assert abs(mix - 1 / 3).max() < 0.04 and read.min() > 0.85 and read.max() < 1.2


def test_512_ranks_from_the_plan_alone():
    assert_shared_fairly(large_epoch(), EpochSegment("lanes", 512, 1, 64, False, 40))


def test_512_ranks_that_go_on_as_100():
    left = Lanes.left_after(large_epoch(), EpochSegment("lanes", 512, 2, 64, False, 20, done=91))
    assert left.total == left.epoch.first_draws[-1] - 512 * 64 * 91 and left.sizes.min() >= 0
    assert_shared_fairly(left, EpochSegment("lanes", 100, 1, 256, False, 40))


@pytest.mark.parametrize("drop_last", [False, True])
def test_batches_of_any_count_add_up_and_none_is_empty(drop_last):
    for count, ranks, size in np.ndindex(70, 6, 7):
        shares = Shares(count + 1, ranks := ranks + 1, size := size + 1, drop_last)
        most, least = -(-(count + 1) // (ranks * size)), (count + 1) // ranks
        assert shares.even == (drop_last or most <= least)
        sizes = [
            np.diff([shares.batch_start(r, b) for b in range(shares.batches(r) + 1)]) for r in range(ranks)
        ]
        assert all(
            own.min(initial=size) >= (size if drop_last else 1) and own.max(initial=0) <= size
            for own in sizes
        )
        assert 0 <= count + 1 - sum(map(sum, sizes)) < (ranks * size if drop_last else 1)
        assert len(set(map(len, sizes))) == 1 or not shares.even


def test_each_rank_reads_about_its_share(tmp_path):
    corpus = sw.open(small_store(tmp_path, [40_000] * 4))

    def read(**place):
        data = dataset(corpus, 256, 4, memory="8MB", shuffle="once", **place)
        counts = sum(np.bincount(y, minlength=3) for _, y, _ in data)
        return data.report(quiet=True)["bytes_read"], counts / counts.sum()

    whole, _ = read()
    for rank in range(4):
        own, mix = read(rank=rank, world_size=4)
        assert 0.2 < own / whole < 0.33 and abs(mix - 1 / 3).max() < 0.03


def test_the_rank_is_looked_up_at_use_and_arguments_come_first(store, monkeypatch):
    late, given = dataset(store, memory=RESIDENT), dataset(store, memory=RESIDENT, rank=0, world_size=1)
    whole = len(late)
    monkeypatch.setenv("WORLD_SIZE", "3")
    # As between Lightning's launch and its process group, or in a parent that is about to spawn the ranks.
    late = pickle.loads(pickle.dumps(late))
    with pytest.raises(sw.ShardwinError, match="WORLD_SIZE=3 and RANK=None"):
        len(late)
    monkeypatch.setenv("RANK", "2")
    assert len(given) == whole and len(late) == -(-whole // 3)
    assert plain(late) == plain(dataset(store, memory=RESIDENT, rank=2, world_size=3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 1}, "both rank and world_size"),
        ({"rank": 2, "world_size": 2}, "below world_size=2"),
        ({"rank": 0, "world_size": 0}, "world_size must be"),
        ({"rank": 0, "world_size": 2, "batch_size": None}, "855 windows cannot give 2 ranks.*drop_last"),
        ({"rank": 0, "world_size": 856}, "drop_last"),
    ],
)
def test_ranks_that_cannot_be_are_refused(store, options, message):
    with pytest.raises(sw.ShardwinError, match=message):
        dataset(store, **options)


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_ranks_that_are_forked_from_one_dataset_keep_their_own_epochs(store, monkeypatch):
    data, context = dataset(store, memory=RESIDENT), multiprocessing.get_context("fork")
    data.set_epoch(4)
    results, seen = context.SimpleQueue(), []

    def run():
        results.put((windows(plain(data.loader(num_workers=1))), data.epoch))

    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        (process := context.Process(target=run)).start()
        seen.append(results.get())
        process.join()
    monkeypatch.undo()
    assert [epoch for _, epoch in seen] == [5, 5] and sorted(seen[0][0] + seen[1][0]) == windows(plain(data))
