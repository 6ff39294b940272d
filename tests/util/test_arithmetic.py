import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shardwin.plan.groups import Cells
from shardwin.plan.orders.epoch import Shares
from shardwin.plan.thinning import Thinning
from shardwin.util.arithmetic import hashed, key_of, permuted, scaled, unhashed


@given(st.integers(1, 2**50), st.data())
def test_scaling_is_exact_where_the_product_overflows(divisor, data):
    a, b = data.draw(st.integers(0, divisor)), data.draw(st.integers(0, 2**50))
    plus = data.draw(st.integers(-divisor, divisor))
    assert scaled(*(np.array([n]) for n in (a, b, plus, divisor))).item() == (a * b + plus) // divisor


def test_the_hash_is_splitmix64_and_can_be_undone():
    assert hashed(0, np.array([1, 2])).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]
    numbers = np.random.default_rng(0).integers(0, 2**62, 1000)
    np.testing.assert_array_equal(unhashed(key_of(7), hashed(key_of(7), numbers)), numbers)
    assert len({key_of(seed, epoch) for seed in (*range(40), 2**64) for epoch in range(40)}) == 41 * 40


def test_keyed_permutations_are_whole_and_have_no_favourite_step():
    for size in (1, 2, 7, 512, 1000, 2**20):
        keys = np.full(size, key_of(size), np.uint64)
        assert np.array_equal(np.sort(permuted(keys, np.arange(size), np.full(size, size))), np.arange(size))
    keys, sizes = hashed(1, np.arange(64_000)), np.full(64_000, 64)
    first, other = (permuted(keys, np.full(64_000, place), sizes) for place in (0, 32))
    assert np.bincount(first).min() > 850 and np.bincount((other - first) % 64)[1:].max() < 64_000 / 5


def test_counts_are_exact_beyond_2_to_the_32():
    rng = np.random.default_rng(0)
    cells = Cells(np.arange(3000) // 3, np.arange(3000) % 3, rng.integers(1, 10**8, 3000))
    quotas = np.array([2**32 + 1, 12_345, 10**11 + 7])
    for fraction in (1, 0.1):
        draws = Thinning(cells, quotas, fraction, seed=1, epoch=5).draws
        assert draws.reshape(-1, 3).sum(0).tolist() == quotas.tolist()
        expected = cells.counts * (quotas / cells.by_class(3))[cells.classes]
        assert np.abs(draws - expected).max() < 1.01


@given(st.integers(1, 300), st.integers(1, 7), st.integers(1, 9), st.integers(1, 4), st.booleans())
def test_shares_tile_the_epoch(windows, ranks, size, workers, drop_last):
    shares, total = Shares(windows, ranks, size, drop_last), 0
    possible = any(count * ranks <= windows <= count * ranks * size for count in range(1, windows + 1))
    assert shares.even == (possible or drop_last)
    for rank in range(ranks):
        sizes = np.diff([shares.batch_start(rank, j) for j in range(shares.batches(rank) + 1)])
        assert shares.rank_start(rank) == total and all(0 < n <= size for n in sizes)
        assert not shares.even or shares.batches(rank) == shares.batches(0)
        for worker in range(workers):
            for batch in (len(sizes) // 2, len(sizes) - 1, len(sizes)):
                assert (
                    shares.worker_start(rank, workers, worker, batch)
                    == sizes[: max(batch, 0)][worker::workers].sum()
                )
        total += sizes.sum()
    assert 0 <= windows - total < (ranks * size if drop_last else 1)
