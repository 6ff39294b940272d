from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from shardwin.plan.orders.choice import make_order
from shardwin.plan.orders.epoch import EpochSegment
from tests.plan.orders.epochs import epoch_of, epochs, segments, sequence, served


def alone(epoch):
    order = make_order(epoch, [EpochSegment("permutation", 1, 1, 1, False, 0)], 0, 0, 0)
    return sequence(order, 0, epoch.first_draws[-1])


@given(epochs(), st.lists(segments("permutation"), min_size=1, max_size=3), st.data())
def test_each_draw_comes_once_and_ranks_take_turns_in_one_permutation(epoch, chosen, data):
    for rank, draws in enumerate(served(epoch, chosen, data)[0]):
        assert draws == alone(epoch)[rank :: chosen[0].ranks][: len(draws)]


def test_every_permutation_of_four_draws_is_as_likely():
    seen = Counter(tuple(alone(epoch_of([[2, 1], [0, 1]], key))) for key in range(2400))
    chi_squared = sum((count - 100) ** 2 / 100 for count in seen.values())
    assert len(seen) == 24 and chi_squared < 50  # Exceeded once in a thousand, with 23 degrees of freedom.
