"""The promises of the revisiting and the global order, on a corpus of the reference kind."""

import numpy as np
import pytest
import torch

import shardwin as sw
from shardwin.cli.preview.first_epoch import FirstEpoch
from shardwin.io.tasks import Runner
from shardwin.plan.planner import Planner
from shardwin.plan.settings import Settings
from tests.benchmarks.corpora import bursty_labels
from tests.benchmarks.orders import crowded_share
from tests.stores import positions, write_store


def test_16_per_visit_reads_at_most_three_times_the_corpus(tmp_path):
    labels = [bursty_labels(np.random.default_rng(i), 100_000).astype(np.int32) for i in range(3)]
    x = [np.zeros((100_000, 200), np.float32)] * 3
    corpus = sw.open(write_store(tmp_path, x, labels, chunk_rows=512, block_rows=8192, codec="none"))
    data = sw.WindowDataset(
        corpus, 512, 32, balance="equal", shuffle=sw.Shuffle(per_visit=16), memory="150MB"
    )
    assert sum(len(y) for _, y in data) == pytest.approx(0.03 * 300_000, rel=0.15)
    assert not data._pipeline.planner.layout().resident
    assert data.report(quiet=True)["bytes_read"] / (300_000 * 800) < 3


@pytest.mark.parametrize(
    ("shuffle", "crowded"), [(sw.Shuffle(per_visit=16), False), (True, False), ("once", True)]
)
def test_a_burst_is_spread_over_the_epoch(tmp_path, shuffle, crowded):
    """A burst is crowded if half of its windows come within one tenth of the epoch."""
    labels = bursty_labels(np.random.default_rng(0), 10_000_000)
    x = np.memmap(tmp_path / "sparse", np.float32, "w+", shape=(len(labels), 200))
    settings = Settings.checked(sw.Window(512, nan="keep"), 256, "equal", shuffle, memory="600MB")
    with Runner(2) as runner:
        epoch = FirstEpoch(Planner(sw.from_arrays(x, labels)._view, settings, runner), 1)
    last_rows = epoch.starts(epoch.draws(0, epoch.windows))[0] + 511
    share = crowded_share(labels, last_rows)
    assert share > 0.2 if crowded else share <= 0.01


@pytest.mark.parametrize("balance", [None, "equal", sw.Balance(keep={0: 0.3, 1: 2.5})])
@pytest.mark.parametrize("version", [1, 2])
def test_the_global_sequence_is_the_same_in_any_memory_with_labels_that_change_on_every_row(
    tmp_path, balance, version
):
    labels = np.random.default_rng(0).choice([0, 0, 1, 2], 3000).astype(np.int32)
    corpus = sw.open(write_store(tmp_path, [positions(0, 3000, 64)], [labels], chunk_rows=32, format=version))
    sequences = []
    for memory, batch_size in (("200kB", 16), ("500kB", 50), ("1GB", 7)):
        data = sw.WindowDataset(corpus, 4, batch_size, balance=balance, shuffle="global", memory=memory)
        x, y = map(torch.cat, zip(*data, strict=True))
        assert data._pipeline.planner.layout().resident == (memory == "1GB")
        assert y.tolist() == labels[x[:, -1, 0].long()].tolist()
        sequences.append(x[:, 0, 0].tolist())
    assert sequences[0] == sequences[1] == sequences[2]
