"""The compiled way from a position in an epoch to a row, against the same in NumPy."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwin as sw
from shardwin.io.storage import ReadCost
from shardwin.io.tasks import Runner
from shardwin.native import kernels
from shardwin.plan.locate import KnownClasses, Locator
from shardwin.plan.orders.permutation import Bijection
from shardwin.plan.planner import Planner
from shardwin.plan.settings import Settings

pytestmark = pytest.mark.skipif(not kernels.engine, reason="the engine is not compiled")


def case(seed):
    """Return the labels of some series, a locator of an epoch of their windows, and some of its draws."""
    rng = np.random.default_rng(seed)
    classes = int(rng.choice([2, 3, 300]))
    run = int(rng.choice([1, 9, 700]))
    labels = [
        rng.integers(classes, size=rows).repeat(run)[:rows] * 1.0 for rows in rng.integers(20, 12_000, 3)
    ]
    for own in labels:
        own[rng.random(len(own)) < rng.choice([0, 0.01])] = np.nan
    labels[0][:15] = [0] * 5 + [1] * 10
    corpus = sw.from_arrays([np.zeros((len(own), 1), np.float32) for own in labels], labels)
    keep = {0: rng.choice([0.3, 1, 2.5]), 1: rng.choice([0.5, 1])}
    balance = sw.Balance(keep=keep, read_fraction=rng.choice([1, 0.5])) if seed % 5 else None
    window = sw.Window(3, stride=int(rng.choice([1, 2])))
    shuffle = "once" if seed % 2 else "global"
    with Runner(1) as runner:
        planner = Planner(corpus._view, Settings.checked(window, 8, balance, shuffle, seed), runner)
    epoch = planner.epoch(seed % 7, planner.census, shuffle)
    known = KnownClasses(planner.census, int(rng.choice([0, 3000, 2**20])))
    draws = rng.permutation(planner.windows)[: rng.choice([1, 50, 9999])]
    return np.concatenate(labels), Locator(known, epoch.thinning, epoch.first_draws, 2**16), draws


@given(st.integers(0, 2**64 - 1), st.sampled_from([4097, 70_001, 5 * 10**9, 2**49 + 7, 2**59]), st.booleans())
def test_the_permutation_is_that_of_numpy(key, size, avx512):
    indexes = np.random.default_rng(key).integers(size, size=1000)
    kernels.engine.pretend(True, True, avx512)
    moved = Bijection(key, size)(indexes)
    kernels.engine.pretend(True, True, True)
    with mock.patch.object(kernels, "engine", None):
        np.testing.assert_array_equal(moved, Bijection(key, size)(indexes))


@settings(max_examples=100)
@given(st.integers(0, 2**32))
def test_it_finds_the_windows_that_numpy_does_and_their_labels(seed):
    labels, locator, draws = case(seed)
    with mock.patch.object(kernels, "engine", None):
        expected = locator.find(draws, ReadCost())
    for _ in range(2):  # The second time, it has kept what classes there was room for.
        starts, classes = locator.find(draws, ReadCost())
        np.testing.assert_array_equal((starts, classes), expected)
    np.testing.assert_array_equal(np.array(locator.known.census.strata.names)[classes], labels[starts + 2])


@pytest.mark.parametrize("engine", [kernels.engine, None], ids=["compiled", "numpy"])
@pytest.mark.parametrize("label", [-1, 1, 254, 50_000])
def test_a_label_that_differs_from_the_count_is_an_error(monkeypatch, engine, label):
    monkeypatch.setattr(kernels, "engine", engine)
    for seed in range(10):
        _, locator, _ = case(seed)

        def classify(scan, cost, truly=locator.classify):
            classes = truly(scan, cost).copy()
            classes[0] = label
            return classes

        with pytest.raises(sw.ShardwinError, match="differ from those that were counted"):
            Locator(**vars(locator) | {"classify": classify}).find(np.arange(1), ReadCost())
