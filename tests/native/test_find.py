"""The compiled finder against the plain one, and against tables that do not fit together."""

from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwin import kernels
from shardwin.arithmetic import SLOPES, offsets, sums_by
from shardwin.errors import ShardwinError
from shardwin.select.anchors import Anchors, ClassRuns
from shardwin.select.groups import Cells
from shardwin.select.thinning import Thinning

pytestmark = pytest.mark.skipif(not kernels.find, reason="the compiled finder is not built")


def case(seed):
    """A finder and its arguments, for some groups that lie in a corpus with billions of other windows."""
    rng = np.random.default_rng(seed)
    chunk, span, count = (int(rng.choice(choices)) for choices in ([1, 7, 200], [1, 4], [1, 6]))
    pitch = chunk * span
    starts = np.arange(count) * pitch + 2**33
    anchors = Anchors(starts, rng.integers(1, pitch + 1, count), 1).within(starts, starts + pitch, pitch)
    total = anchors.moved.total
    classes = rng.integers(-1, rng.choice([1, 3, 40]), total).repeat(rng.choice([1, 9]))[:total]
    classes[0] = 0
    usable = classes >= 0
    groups = np.repeat(np.arange(count), anchors.sizes)
    own = Cells.tally(groups[usable], classes[usable], np.ones(total, np.int64)[usable])
    others = Cells(np.array([count]), np.array([0]), np.array([rng.choice([1, 5 * 10**9])]))
    cells = Cells.merge([own, others])
    available = cells.by_class(40)
    quotas = (
        available if seed % 5 == 0 else np.ceil(available * rng.choice([0, 0.3, 1, 2.5], 40)).astype(np.int64)
    )
    thinning = Thinning(cells, quotas, rng.choice([1, 0.5]), seed, seed % 7, in_time_order=bool(seed % 2))
    firsts = offsets(sums_by(cells.groups, thinning.draws, count + 1))[:-1]
    places = [rng.permutation(np.arange(a, b))[: rng.choice([1, 999])] for a, b in pairwise(firsts)]
    return thinning.finder(np.arange(count)), anchors, classes, chunk, np.concatenate(places)


@settings(max_examples=300)
@given(st.integers(0, 2**32))
def test_it_finds_what_the_plain_finder_does(seed):
    finder, anchors, classes, chunk, places = case(seed)
    if len(places):
        found = finder.find(anchors, ClassRuns.of(classes), chunk, places)
        with mock.patch.object(kernels, "find", None):
            np.testing.assert_array_equal(found, finder.find(anchors, ClassRuns.of(classes), chunk, places))


@pytest.mark.parametrize("kernel", [kernels.find, None], ids=["compiled", "plain"])
@pytest.mark.parametrize("label", [-1, 1, 50_000])
def test_a_label_that_differs_from_the_count_is_an_error(monkeypatch, kernel, label):
    monkeypatch.setattr(kernels, "find", kernel)
    for seed in range(20):
        finder, anchors, classes, chunk, places = case(seed)
        classes[0] = label
        with pytest.raises(ShardwinError, match="differ from those that were counted"):
            finder.find(anchors, ClassRuns.of(classes), chunk, places)


@settings(max_examples=300)
@given(st.integers(0, 2**32), st.sampled_from([-(2**63), -1, 0, 1, 3, 2**21, 2**52, 2**63 - 1]))
def test_no_number_in_its_tables_leads_it_outside_its_memory(seed, number):
    finder, anchors, classes, chunk, places = case(seed)
    with mock.patch.object(kernels, "find") as spy:
        finder.find(anchors, ClassRuns.of(classes), chunk, places)
    _, *tables, _, span, key, thinned, by_time = spy.find.call_args.args
    if (table := tables[seed // 70 % 5]).size:
        table.flat[seed // 350 % table.size] = number
    fence = np.full(len(places) + 2, -7)
    try:
        found = kernels.find.find(fence[1:-1], *tables, SLOPES, span, key, thinned, by_time)
    except ValueError:
        found = False
    assert fence[0] == fence[-1] == -7 and (not found or (fence[1:-1] >= 0).all())
