"""The shuffle's quality, in the batches that are really delivered, and the forecast of it."""

import numpy as np
import pytest

import shardwin as sw
from shardwin.cli.preview.epoch import forecast
from tests.stores import bursts, write_store

ROWS, SERIES, BATCH = 200_000, 10, 32


def labels_for(kind):
    rng, rows = np.random.default_rng(0), ROWS * SERIES
    if kind == "sorted":
        return np.repeat(np.arange(3, dtype=np.int32), [rows * 94 // 100, rows * 4 // 100, rows * 2 // 100])
    if kind == "one file":
        return np.concatenate([np.zeros(rows - ROWS, np.int32), bursts(rng, ROWS, (0.5, 0.2), 200)])
    return bursts(rng, rows, (0.04, 0.02), 200)


def distinct_blocks(blocks):
    return 1 + np.count_nonzero(np.diff(np.sort(blocks, axis=1), axis=1), axis=1)


@pytest.mark.parametrize("kind", ["bursts", "sorted", "one file"])
@pytest.mark.parametrize("shuffle", [True, "once"])
def test_batches_are_mixed_from_the_first_to_the_last(tmp_path, kind, shuffle):
    x, labels = [np.zeros((ROWS, 8), np.float32)] * SERIES, np.split(labels_for(kind), SERIES)
    corpus = sw.open(write_store(tmp_path, x, labels, chunk_rows=512, chunks_per_shard=1024))
    data = sw.WindowDataset(
        corpus, 64, BATCH, balance="equal", memory="10MB", shuffle=shuffle, info=True, drop_last=True
    )
    found = [
        (y.numpy().copy(), (info.series * 100 + (info.start + 63) // 8192).numpy()) for _, y, info in data
    ]
    classes, blocks = np.array(found).transpose(1, 0, 2)
    ideal = distinct_blocks(np.random.default_rng(0).permutation(blocks.ravel()).reshape(blocks.shape)).mean()
    mixing = distinct_blocks(blocks) / ideal
    spread = max((classes == c).mean(1).std() / np.sqrt(2 / 9 / BATCH) for c in range(3))
    assert min(mixing[:50].mean(), mixing.mean(), mixing[-50:].mean()) > 0.9 and spread < 1.1
    for tenth in np.array_split(classes, 10):
        np.testing.assert_allclose(np.bincount(tenth.ravel()) / tenth.size, 1 / 3, atol=0.03)
    predicted = forecast(data._pipeline.planner)
    assert predicted.mixing == pytest.approx(mixing.mean(), abs=0.03)
    assert predicted.class_spread == pytest.approx(spread, abs=0.07)


def test_the_forecast_tells_a_poor_shuffle_and_the_bytes_to_read(tmp_path):
    x, labels = (
        np.zeros((300_000, 16), np.float32),
        bursts(np.random.default_rng(0), 300_000, (0.1, 0.05), 300),
    )
    corpus = sw.open(write_store(tmp_path, [x], [labels], chunk_rows=256, chunks_per_shard=1024))
    for memory, poor in (("2MB", True), ("10MB", False), ("1GB", False)):
        data = sw.WindowDataset(corpus, 16, 128, balance="equal", memory=memory, shuffle="once")
        predicted = forecast(data._pipeline.planner)
        assert sum(len(y) for _, y in data) == sum(data.counts().kept)
        assert predicted.bytes_to_read == pytest.approx(data.report()["bytes_read"], rel=0.15)
        assert (predicted.mixing < 0.85) == poor


def test_very_few_lanes_are_logged(tmp_path, caplog):
    corpus = sw.open(write_store(tmp_path, [np.zeros((100_000, 8), np.float32)], chunk_rows=1024))
    for memory, warned in (("1MB", True), ("4MB", False), ("1GB", False)):
        caplog.clear()
        next(iter(sw.WindowDataset(corpus, 4, 64, memory=memory, shuffle="once")))
        assert ("Raise memory" in caplog.text) == warned


def test_a_class_of_a_few_groups_is_spread_over_the_epoch(tmp_path):
    labels = np.zeros(200_000, np.int32)
    labels[:4000] = 1
    corpus = sw.open(write_store(tmp_path, [np.zeros((200_000, 8), np.float32)], [labels], chunk_rows=64))
    y = np.concatenate([y for _, y in sw.WindowDataset(corpus, 1, 256, memory="700kB", shuffle="once")])
    assert all(fifth.any() for fifth in np.array_split(y, 5))
