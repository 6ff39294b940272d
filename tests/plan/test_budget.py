"""`memory` bounds the plan too, however many gaps, series or repeats there are."""

import os
import re
import sys
import tracemalloc
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

import shardwin as sw
from shardwin.plan import anchors
from shardwin.plan.memory import lay_out
from shardwin.store.read.reading import FieldReader
from shardwin.training import identity
from shardwin.util.units import parse_bytes
from tests.stores import positions, write_store

LAYOUT = {"chunk_rows": 1024, "block_rows": 4096, "chunks_per_shard": 256}
ROWS = 2_000_000


@contextmanager
def within(memory):
    """It sees NumPy's arrays and Python's objects, but not the buffer."""
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] <= memory
    finally:
        tracemalloc.stop()


@pytest.fixture(scope="module")
def gappy(tmp_path_factory):
    """A step of 5 before every tenth row, and of 1 before the others."""
    time = np.where(np.arange(ROWS) % 10, 1, 5).cumsum()
    x = np.arange(ROWS, dtype=np.float32)[:, None]
    return sw.open(write_store(tmp_path_factory.mktemp("gappy"), [x], time=[time], **LAYOUT))


def test_a_gap_at_every_row_is_refused_within_the_budget(gappy):
    with within(4e6), pytest.raises(sw.ShardwinError, match=r"between the 1,999,999 gaps.*Raise max_gap"):
        sw.WindowDataset(gappy, sw.Window(4, max_gap=0.5), 32, memory="4MB")


@pytest.mark.parametrize("shuffle", ["once", True, sw.Shuffle(8)])
def test_too_many_gaps_name_a_minimum_that_is_enough(gappy, shuffle):
    window = sw.Window(4, max_gap=2)
    with within(6e6), pytest.raises(sw.ShardwinError, match="list the series, gaps") as caught:
        sw.WindowDataset(gappy, window, 32, memory="6MB", shuffle=shuffle)
    least = parse_bytes("memory", re.search(r"minimum is (\S+B)", str(caught.value))[1])
    with within(least):
        data = sw.WindowDataset(gappy, window, 32, memory=least, shuffle=shuffle)
        assert all((x[:, 0] % 10 <= 6).all() for x in islice(data, 20))
        counts = data.counts()
    assert (counts.available, counts.lost_to_gaps, counts.lost_to_edges) == ([1_400_000], [599_997], [3])


def test_the_list_of_gaps_is_paid_for_out_of_the_buffer(gappy):
    options = {"memory": "3.3MB", "dtype": "float64", "shuffle": "once"}
    planner = sw.WindowDataset(
        gappy.select(stop=150_000), sw.Window(4, max_gap=2), 32, **options
    )._pipeline.planner
    free = lay_out(replace(planner.sizes, list_bytes=0), planner.settings, planner.windows, 1)
    paid = planner.layout()
    assert paid.buffer_bytes < free.buffer_bytes and paid.plan_bytes - free.plan_bytes > 250_000


@pytest.mark.parametrize("shuffle", ["once", True, sw.Shuffle(8)])
def test_a_burst_may_be_repeated_very_often(tmp_path, shuffle):
    labels = np.zeros(200_000, np.int32)
    labels[100_000:100_500] = 1
    corpus = sw.open(write_store(tmp_path, [positions(0, 200_000, 1)], [labels], **LAYOUT))
    with within(10e6):
        data = sw.WindowDataset(
            corpus, 4, 256, balance=sw.Balance(keep={1: 40_000}), memory="10MB", shuffle=shuffle
        )
        assert all(y.tolist() == labels[x[:, -1, 0].long()].tolist() for x, y in islice(data, 20))


@pytest.mark.parametrize("offset", [None, "series"])
def test_the_slabs_in_which_gaps_and_series_are_taken_change_nothing(tmp_path, monkeypatch, offset):
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 200, 30)
    x = [positions(0, rows) for rows in lengths]
    time = [rng.choice([1, 9], rows, p=[0.9, 0.1]).cumsum() for rows in lengths]
    labels = [rng.integers(3, size=rows, dtype=np.int32) for rows in lengths]
    corpus = sw.open(write_store(tmp_path, x, labels, time, per_part=7)).select(start=20, stop=300)

    def served():
        data = sw.WindowDataset(corpus, sw.Window(4, stride=3, max_gap=5, offset=offset), 64, info=True)
        return (
            data.counts(),
            data.state_dict(),
            [(i.series.tolist(), i.start.tolist(), x.tolist()) for x, _, i in data],
        )

    expected = served()
    for module, name in ((anchors, "RUNS_AT_ONCE"), (identity, "_SLAB_VALUES")):
        monkeypatch.setattr(module, name, 3)
    assert served() == expected


def test_the_labels_of_long_windows_are_read_a_few_times_only(tmp_path, monkeypatch):
    labels = np.random.default_rng(0).integers(3, size=3000).repeat(100).astype(np.int32)
    corpus = sw.open(write_store(tmp_path, [positions(0, len(labels), 1)], [labels], **LAYOUT))
    rows = []

    read = FieldReader.read

    def noting(self, wanted, *rest):
        rows.append(int(np.subtract(*wanted.bounds()[::-1]).sum()))
        read(self, wanted, *rest)

    monkeypatch.setattr(FieldReader, "read", noting)
    data = sw.WindowDataset(
        corpus, sw.Window(100_000, target=sw.Label("majority")), 2, memory="13MB", shuffle="once"
    )
    assert data._pipeline.planner.census.groups.rows < 20_000 and len(labels) < sum(rows) < 3 * len(labels)
    running = np.pad(np.eye(3, dtype=int)[labels].cumsum(0), ((1, 0), (0, 0)))
    majority = 2 - (running[100_000:] - running[:-100_000])[:, ::-1].argmax(1)
    assert data.counts().available == np.bincount(majority, minlength=3).tolist()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can keep memory from a child")
def test_a_forked_child_does_not_hold_the_buffer_and_fills_its_own(gappy):
    data = sw.WindowDataset(gappy.select(stop=10_000), 4, 64)
    first = next(iter(data))
    (table,) = data._pipeline._latest[os.getpid()][0].route.buffer._tables.values()
    assert table.any()
    if not (child := os.fork()):
        right = False
        try:
            right = not table.any() and np.array_equal(next(iter(data)).numpy(), first.numpy())
        finally:
            os._exit(0 if right else 1)
    assert os.waitpid(child, 0)[1] == 0 and table.any()
