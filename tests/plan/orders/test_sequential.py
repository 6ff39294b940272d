from hypothesis import given
from hypothesis import strategies as st

from tests.plan.orders.epochs import epochs, segments, served


@given(epochs(st.none()), st.lists(segments("sequential"), min_size=1, max_size=3), st.data())
def test_each_draw_comes_once_and_in_corpus_order(epoch, chosen, data):
    for ranks in served(epoch, chosen, data):
        draws = [draw for rank in ranks for draw in rank]
        assert draws == sorted(draws)
