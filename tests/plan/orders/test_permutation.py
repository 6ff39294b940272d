from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwin.plan.orders.choice import make_order
from shardwin.plan.orders.epoch import EpochSegment
from shardwin.plan.orders.permutation import LISTED_SIZE, Bijection
from tests.plan.orders.epochs import epochs, segments, sequence, served


def z_score(counts):
    """How many deviations Pearson's statistic for equal counts lies from its mean."""
    counts = np.asarray(counts, float).ravel()
    freedom = len(counts) - 1
    return (((counts - counts.mean()) ** 2).sum() / counts.mean() - freedom) / np.sqrt(2 * freedom)


@given(
    epochs(), st.lists(segments("global", st.integers(1, 3), st.just(0)), min_size=1, max_size=3), st.data()
)
def test_every_segment_goes_on_with_the_one_sequence(epoch, chosen, data):
    alone = make_order(epoch, [EpochSegment("global", 1, 1, 1, False, 0)], 0, 0, 0)
    rest = sequence(alone, 0, epoch.first_draws[-1])
    for workers in served(epoch, chosen, data):
        places = [[rest.index(draw) for draw in draws] for draws in workers]
        taken = sorted(place for own in places for place in own)
        assert taken == list(range(len(taken))) and all(own == sorted(own) for own in places)
        rest = rest[len(taken) :]


@given(st.integers(0, 2**64 - 1), st.integers(1, 3 * LISTED_SIZE))
def test_it_is_a_permutation(key, size):
    np.testing.assert_array_equal(np.sort(Bijection(key, size)(np.arange(size))), np.arange(size))


@pytest.mark.parametrize(("size", "orders"), [(3, 6), (5, 120)])
def test_every_order_of_a_few_draws_is_as_likely(size, orders):
    seen = Counter(tuple(Bijection(key, size)(np.arange(size))) for key in range(40 * orders))
    assert len(seen) == orders and abs(z_score(list(seen.values()))) < 4


@pytest.mark.parametrize("size", [LISTED_SIZE + 1, 70_001, 5 * 10**9, 2**49 + 7])
def test_over_keys_two_neighbours_go_anywhere_and_independently(size):
    first, second = np.array([Bijection(key, size)(np.array([7, 8])) for key in range(2560)]).T
    for cells in (first * 8 // size * 8 + second * 8 // size, first % 8 * 8 + second % 8):
        assert abs(z_score(np.bincount(cells, minlength=64))) < 4


@pytest.mark.parametrize("step", [1, 2**16, 70_711, 2**32 // 70_000])
def test_beyond_32_bits_a_stretch_of_the_sequence_looks_like_independent_draws(step):
    """One of the steps is the side of the network's square."""
    size = 5 * 10**9
    draws = Bijection(1, size)(np.arange(70_000) * step)
    assert len(np.unique(draws)) == len(draws) and draws.min() >= 0 and 2**32 < draws.max() < size
    high, low = draws * 32 // size, draws % 32
    for cells in (high[1:] * 32 + high[:-1], low[1:] * 32 + low[:-1], high * 32 + low, np.diff(draws) % 1024):
        assert abs(z_score(np.bincount(cells, minlength=1024))) < 4
