import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shardwin.plan.orders.choice import make_order
from shardwin.plan.orders.epoch import EpochSegment
from tests.plan.orders.epochs import epoch_of, epochs, segments, sequence, served

IN_LANES = segments("lanes", st.integers(1, 2), st.integers(1, 8))


@given(epochs(), st.lists(IN_LANES | segments("permutation"), max_size=2), IN_LANES, st.data())
def test_each_draw_comes_once_whatever_served_the_epoch_before(epoch, earlier, last, data):
    assert served(epoch, [*earlier, last], data)


def test_a_round_takes_one_window_from_each_lane_and_each_class_has_its_share_of_them():
    epoch = epoch_of([[10, 0]] * 40 + [[0, 40]] * 10)
    order = make_order(epoch, [EpochSegment("lanes", 1, 1, 4, False, lanes=10)], 0, 0, 0)
    groups = np.searchsorted(epoch.first_draws, sequence(order, 0, 800), "right").reshape(-1, 10) - 1
    assert all(len(set(round_)) == 10 for round_ in groups)
    assert ((groups >= 40).sum(1) == 5).all()
    assert sorted(order.visits(0, 99).groups) == list(range(50))
