"""Slips that get a plain message, and advice that works when it is followed."""

import threading

import numpy as np
import pytest
import torch

import shardwin as sw
from tests.stores import positions


def test_series_that_are_too_short_are_named(caplog):
    corpus = sw.from_arrays([positions(0, rows) for rows in (5, 50, 7, 8)])
    sw.WindowDataset(corpus, 8, 4)
    assert len(caplog.messages) == 1 and "2 of 4 series give no window" in caplog.text
    caplog.clear()
    sw.WindowDataset(corpus.select(series=[series.rows >= 8 for series in corpus.series]), 8, 4)
    assert not caplog.messages


def test_a_split_that_shifts_the_strides_is_named_and_the_offset_mends_it(caplog):
    corpus = sw.from_arrays(positions(0, 1000), np.arange(1000) // 100 % 3)
    later = corpus.split(0.55, 0.45, by="within")[1]

    def starts(**options):
        caplog.clear()
        data = sw.WindowDataset(later, sw.Window(100, stride=100, **options), 9, shuffle=False, info=True)
        return next(iter(data))[2].start.tolist()

    assert starts() == [550, 650, 750, 850] and 'offset="series"' in caplog.text
    assert starts(offset="series") == [600, 700, 800, 900] and not caplog.messages


@pytest.mark.parametrize(("saved", "loaded"), [("series", None), (None, "series")])
def test_a_state_knows_its_offset(saved, loaded):
    corpus = sw.from_arrays(positions(0, 100))
    first, second = (sw.WindowDataset(corpus, sw.Window(4, offset=each), 9) for each in (saved, loaded))
    with pytest.raises(sw.ShardwinError, match="window offset was"):
        second.load_state_dict(first.state_dict())


def test_arrays_are_not_told_to_ingest(tmp_path, caplog):
    x = np.memmap(tmp_path / "x", np.float32, "w+", shape=(200_000, 16))
    next(iter(sw.WindowDataset(sw.from_arrays(x), 8, 64, memory="3MB", shuffle="once")))
    assert "Raise memory" in caplog.text and "ingest" not in caplog.text


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor, lambda mask: list(np.array(mask))])
def test_select_takes_masks(kind):
    corpus = sw.from_arrays([positions(0, rows) for rows in (5, 6, 7)])
    chosen = corpus.select(series=kind([True, False, True]), columns=kind([False, True, False]))
    assert (chosen.rows, chosen.columns) == (12, corpus.columns[1:2])
    assert corpus.select(series=kind([1, 0])).rows == 11
    for mask, words in (([True, False], "each of the 3 here, not 2"), ([False] * 3, "at least one series")):
        with pytest.raises(sw.ShardwinError, match=words):
            corpus.select(series=kind(mask))


def test_lookup_takes_a_batch_or_one_of_its_windows():
    data = sw.WindowDataset(sw.from_arrays([positions(i, 30) for i in range(2)]), 4, 8, info=True)
    x, info = next(iter(data))
    assert torch.equal(data.lookup(info.series, info.start)[0], x)
    assert torch.equal(data.lookup(info.series[3], info.start[3])[0], x[3])
    with pytest.raises(sw.ShardwinError, match="start must be a whole number"):
        data.lookup(0, torch.tensor(1.5))


def test_numbers_beyond_64_bits():
    corpus = sw.from_arrays([positions(i, 30) for i in range(2)])
    huge = 10**19
    window = sw.Window(1, stride=huge, dilation=huge)
    (x,) = sw.WindowDataset(corpus, window, 8, shuffle=sw.Shuffle(huge), seed=huge)
    assert sorted(x[:, 0, 0].tolist()) == [0, 100_000]
    for window in (
        huge,
        sw.Window(2, dilation=huge),
        sw.Window(2, target=sw.Values(corpus.columns, ahead=huge)),
    ):
        with pytest.raises(sw.ShardwinError, match="longest series has 30"):
            sw.WindowDataset(corpus, window, 8)
    with pytest.raises(sw.ShardwinError, match="lower batch_size"):
        sw.WindowDataset(corpus, 2, huge)


@pytest.mark.parametrize("allowed", range(2))
def test_no_thread_to_be_had(monkeypatch, allowed):
    data = sw.WindowDataset(sw.from_arrays(positions(0, 100), np.arange(100) % 2), 4, 8)
    start = threading.Thread.start
    left = [None] * allowed

    def scarce(thread):
        if not left:
            raise RuntimeError("can't start new thread")
        left.pop()
        start(thread)

    with (
        monkeypatch.context() as patch,
        pytest.raises(sw.ShardwinError, match=r"refuses another thread.*ulimit"),
    ):
        patch.setattr(threading.Thread, "start", scarce)
        list(data)
    assert len(list(data)) == len(data)
