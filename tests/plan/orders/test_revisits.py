import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shardwin.plan.orders.choice import make_order
from shardwin.plan.orders.epoch import EpochSegment
from shardwin.plan.orders.timetable import Timetable
from tests.plan.orders.epochs import check_interface, epoch_of, epochs, segments, sequence, served

REVISITS = segments("revisits", st.integers(1, 2), st.integers(1, 40))


@given(epochs(), st.lists(REVISITS, min_size=1, max_size=3), st.data())
def test_each_draw_comes_once(epoch, chosen, data):
    assert served(epoch, chosen, data)


def test_a_place_has_as_few_visits_as_it_can_one_in_each_share_of_the_epoch():
    epoch = epoch_of([[10, 0]] * 3000 + [[0, 300]] * 20, per_visit=16)
    order = make_order(epoch, [EpochSegment("revisits", 1, 1, 8, False, lanes=50)], 0, 0, 0)
    visits = order.visits(0, 10**6)
    assert np.bincount(visits.groups).tolist() == [1] * 3000 + [19] * 20 and visits.sizes.max() == 16
    for group in range(3000, 3020):
        when = np.flatnonzero(visits.groups == group) / len(visits)
        assert abs(when - (np.arange(19) + 0.5) / 19).max() < 0.5 / 19 + 0.03
    assert sorted(sequence(order, 0, 36_000, 999)) == list(range(36_000))
    check_interface(order, epoch, 0, 1500)


def test_a_visit_is_a_spread_sample_of_its_place():
    order = make_order(
        epoch_of([[0, 320]] * 30, per_visit=16), [EpochSegment("revisits", 1, 1, 8, False, 9)], 0, 0, 0
    )
    draws = order.visits(0, 10**6).draws().reshape(-1, 16) % 320
    assert abs(draws.std(axis=1).mean() / np.arange(320).std() - 1) < 0.05


def test_the_line_of_a_billion_visits_is_looked_up_without_a_list():
    timetable = Timetable(epoch_of([[5_000_000, 0]] * 1000, per_visit=5), 5)
    assert timetable.count > 10**9 - 1 and timetable.length > 2**32
    number = timetable.visit_at(4_500_000_001)
    visits = timetable.take(np.arange(number, number + 5000))
    assert visits.starts[0] <= 4_500_000_001 < visits.starts[1]
    np.testing.assert_array_equal(np.diff(visits.starts), visits.sizes[:-1])
