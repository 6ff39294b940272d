import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shardwin.plan import classify as sliding
from shardwin.plan.geometry import Rows


@given(st.integers(0, 2**32), st.integers(1, 70), st.integers(1, 4), st.sampled_from([1, 3, 20, 30_000]))
def test_each_figure_is_that_of_a_naive_window(seed, count, step, classes):
    rng = np.random.default_rng(seed)
    span = (count - 1) * step + 1
    size = span + int(rng.integers(150))
    labels = rng.integers(-1, classes, size).repeat(rng.integers(1, rng.choice([2, 9]), size))[:size]
    labels = labels.astype(np.int16)
    labels[rng.integers(size) :][: rng.integers(80)] = -1
    rows = Rows(5, count, step)
    windows = [labels[start : start + span : step].tolist() for start in range(size - span + 1)]
    known = [[label for label in window if label >= 0] or [-1] for window in windows]
    assert sliding.counts(labels < 0, rows).tolist() == [window.count(-1) for window in windows]
    assert sliding.highest(labels, rows).tolist() == list(map(max, known))
    assert sliding.commonest(labels, rows).tolist() == [max(k, key=lambda n: (k.count(n), n)) for k in known]
