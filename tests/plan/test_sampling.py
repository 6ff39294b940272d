"""Which windows an epoch takes, and what undoes the thinning."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import shardwin as sw
from tests.oracle import keys_of
from tests.paths import bytes_read, one_pass
from tests.stores import bursts, positions, write_store

LENGTH = 8
ROLLING, RESIDENT = "120kB", "100MB"


@pytest.fixture(scope="module")
def labels():
    rng = np.random.default_rng(0)
    return [bursts(rng, rows, (0.06, 0.03)) for rows in (3000, 5, 1700, 2500)]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory, labels):
    x = [positions(i, len(some), 8) for i, some in enumerate(labels)]
    return sw.open(write_store(tmp_path_factory.mktemp("store"), x, labels, chunk_rows=32))


@pytest.fixture(scope="module")
def classes(labels):
    """Of every window, by series and start."""
    return {(i, start): int(y) for i, some in enumerate(labels) for start, y in enumerate(some[LENGTH - 1 :])}


def dataset(corpus, balance, memory=RESIDENT, batch_size=32, **options):
    return sw.WindowDataset(corpus, LENGTH, batch_size, balance=balance, memory=memory, info=True, **options)


@pytest.mark.parametrize("memory", [ROLLING, RESIDENT])
@pytest.mark.parametrize("balance", [sw.Balance(keep={0: 0.22, 1: 0.5}), sw.Balance({0: 7, 1: 1, 2: 1})])
def test_enough_epochs_in_a_row_cover_a_thinned_class(corpus, classes, balance, memory):
    data = dataset(corpus, balance, memory)
    counts = data.counts()
    needed = [-(-whole // kept) for whole, kept in zip(counts.available, counts.kept, strict=True)]
    data.set_epoch(3)
    epochs = [keys_of(data) for _ in range(max(needed))]
    assert needed[0] > 3
    for label, count in enumerate(needed):
        drawn = [{key for key in keys if classes[key] == label} for keys in epochs[:count]]
        assert set.union(*drawn) == {key for key in classes if classes[key] == label}
        assert len(set().union(*drawn[:-1])) == (count - 1) * counts.kept[label]


def test_the_kept_windows_depend_on_seed_and_epoch_but_not_on_memory_ranks_or_workers(corpus):
    def kept(memory=RESIDENT, ranks=1, workers=0, epoch=1, seed=0, batch_size=32):
        keys = []
        for rank in range(ranks):
            data = dataset(corpus, "equal", memory, batch_size, rank=rank, world_size=ranks, seed=seed)
            data.set_epoch(epoch)
            keys += keys_of(DataLoader(data, batch_size=None, num_workers=workers))
        return sorted(keys)

    expected = kept()
    assert expected == kept(ROLLING) == kept("200kB", batch_size=7) == kept(ranks=3) == kept(ROLLING, ranks=3)
    assert expected == kept("240kB", workers=2)
    assert kept(epoch=2) != expected != kept(seed=1)


@pytest.mark.parametrize("memory", [ROLLING, RESIDENT])
def test_upsampling_repeats_evenly_and_spreads_the_repeats(corpus, classes, memory):
    available = Counter(classes.values())
    keys = keys_of(dataset(corpus, sw.Balance(keep={0: 0.1, 1: 3, 2: 2.5}), memory))
    draws = Counter(keys)
    assert Counter(map(classes.get, keys)) == {
        label: round(share * available[label]) for label, share in enumerate((0.1, 3, 2.5))
    }
    assert {(label, draws[key]) for key, label in classes.items()} == {(0, 0), (0, 1), (1, 3), (2, 2), (2, 3)}
    assert sum(a == b for a, b in pairwise(keys)) < 0.05 * len(keys)


@pytest.mark.parametrize(
    "balance",
    [sw.Balance("equal"), sw.Balance(keep={0: 0.07, 2: 2.5}), sw.Balance("equal", read_fraction=0.2)],
)
def test_weighted_means_are_unbiased(corpus, labels, balance):
    def figure(y, start):
        """It differs between classes and within them."""
        return 5.0 * (y == 0) + start / 1000

    truth = np.concatenate([figure(y[LENGTH - 1 :], np.arange(len(y[LENGTH - 1 :]))) for y in labels])
    data, weighted, plain = dataset(corpus, balance, batch_size=512), [], []
    for _ in range(60):
        _, y, info = one_pass(data)
        assert info.weight.sum().item() == pytest.approx(len(truth), rel=1e-5)
        weighted.append((figure(y, info.start) * info.weight).sum().item() / len(truth))
        plain.append(figure(y, info.start).mean().item())
    assert abs(np.mean(weighted) - truth.mean()) < 3 * np.std(weighted) / 60**0.5 < 0.1
    assert abs(np.mean(plain) - truth.mean()) > 2


@pytest.mark.parametrize(
    ("shares", "outputs"), [([0.94, 0.04, 0.02], 3), ([0.95, 0.05], 2), ([0.95, 0.05], 1)]
)
def test_corrected_logits_predict_the_true_prevalence(shares, outputs):
    rng = np.random.default_rng(0)
    labels = rng.choice(len(shares), 100_000, p=shares)
    rows = (rng.standard_normal((len(labels), 2)) + np.array([[0, 0], [1, 0], [0, 1]])[labels]).astype("f4")
    data = sw.WindowDataset(sw.from_arrays(rows, labels), sw.Window(1, layout="flat"), 4096, balance="equal")
    x, y = one_pass(data)
    weights = torch.zeros(3, outputs, requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], line_search_fn="strong_wolfe")

    def model(x):
        return x @ weights[:2] + weights[2]

    def chances(logits):
        return torch.nn.functional.pad(logits, (len(shares) - outputs, 0)).softmax(1)

    def loss():
        optimizer.zero_grad()
        value = torch.nn.functional.nll_loss(chances(model(x)).log(), y)
        value.backward()
        return value.detach()

    optimizer.step(loss)
    logits, truth = model(torch.from_numpy(rows)).detach(), np.bincount(labels) / len(labels)
    assert (chances(logits).mean(0).numpy()[1:] > 5 * truth[1:]).all()
    np.testing.assert_allclose(chances(data.correct_logits(logits)).mean(0), truth, rtol=0.05)


def test_logits_of_another_shape_are_refused(corpus):
    data = dataset(corpus, "equal")
    for logits in (torch.zeros(5, 2), torch.zeros(5, 1), torch.zeros(5, 3, dtype=torch.int64)):
        with pytest.raises(sw.ShardwinError, match="last axis has its 3 classes"):
            data.correct_logits(logits)
    assert data.correct_logits(torch.zeros(5, 3, dtype=torch.bfloat16)).dtype == torch.bfloat16
    assert not dataset(corpus, None).correct_logits(np.zeros((5, 3))).any()


def test_read_fraction_reads_the_rare_groups_and_a_tenth_of_the_rest(tmp_path):
    labels = np.zeros(128_000, np.int32)
    for start in (10_000, 50_000, 90_000, 127_000):
        labels[start : start + 300] = 1
    corpus = sw.open(write_store(tmp_path, [positions(0, len(labels), 32)], [labels], chunk_rows=128))

    def read(fraction):
        data = dataset(corpus, sw.Balance({0: 4, 1: 1}, read_fraction=fraction), "3MB", 128, shuffle="once")
        _, y, info = one_pass(data)
        lasts = (info.start + LENGTH - 1).numpy()
        assert y.tolist() == labels[lasts].tolist() and len(set(lasts)) == len(y)
        assert y.bincount().tolist() == [4800, 1200]
        groups = lasts // data._pipeline.planner.census.groups.rows
        return bytes_read(data), len(set(groups)), len(set(groups[labels[lasts] == 1]))

    (whole, groups, rare), (tenth, drawn_from, _) = read(1), read(0.1)
    assert drawn_from == pytest.approx(rare + 0.1 * (groups - rare), abs=2)
    # The few rare groups are read several times, to spread their windows over the epoch.
    assert whole > labels.size * 128 and 0.1 < tenth / whole < 0.2


def test_with_read_fraction_every_window_of_a_class_is_equally_likely(tmp_path):
    labels = np.zeros(2000, np.int32)
    labels[[*range(300, 330), *range(1500, 1530)]] = 1
    corpus = sw.open(write_store(tmp_path, [positions(0, 2000)], [labels]))
    data, epochs = dataset(corpus, sw.Balance({0: 2, 1: 1}, read_fraction=0.1), batch_size=180), 400
    draws, touched = np.zeros(2000), []
    for _ in range(epochs):
        _, y, info = one_pass(data)
        assert y.bincount().tolist() == [120, 60]
        draws[info.start + LENGTH - 1] += 1
        touched.append(len((info.start // 50).unique()))
    assert np.mean(touched) < 25  # Of 40, nearly all of which 180 windows from everywhere would touch.
    common = draws[LENGTH - 1 :][labels[LENGTH - 1 :] == 0]
    chance = 120 / len(common)
    scores = (common - epochs * chance) / np.sqrt(epochs * chance * (1 - chance))
    assert np.abs(scores).max() < 4.5 and scores.std() < 1.15
    # The groups with rare windows are always read, which must not favour their other windows.
    beside = draws[[*range(290, 300), *range(330, 336), *range(1490, 1500), *range(1530, 1536)]]
    assert beside.mean() == pytest.approx(epochs * chance, rel=0.15)


def test_a_corpus_that_fits_is_read_once_and_truly_permuted(corpus, classes):
    data, places, read = dataset(corpus, None, batch_size=1024), [], []
    numbers = {key: number for number, key in enumerate(classes)}
    for _ in range(12):
        places.append([numbers[key] for key in keys_of(data)])
        read.append(bytes_read(data))
    places, count = np.array(places), len(classes)
    assert corpus.rows * 32 <= read[0] < 1.5 * corpus.rows * 32 and not any(read[1:])
    assert (np.sort(places) == np.arange(count)).all()
    # In a uniform permutation, a window says nothing of its turn, of the next one, or of the next epoch's.
    turns = np.broadcast_to(np.arange(count), places.shape)
    for first, second in ((places, turns), (places[:, 1:], places[:, :-1]), (places[1:], places[:-1])):
        table = np.bincount((first * 20 // count * 20 + second * 20 // count).ravel(), minlength=400)
        assert ((table - table.mean()) ** 2 / table.mean()).sum() == pytest.approx(19**2, abs=4 * 19 * 2**0.5)


def test_thinned_epochs_of_a_corpus_that_fits_read_nothing_twice(corpus):
    whole = dataset(corpus, None)
    one_pass(whole)
    data, read = dataset(corpus, sw.Balance(keep={0: 0.01}, read_fraction=0.3), shuffle="once"), []
    for _ in range(20):
        x, _, info = one_pass(data)
        assert torch.equal(x[:, 0, 0], (info.series * 100_000 + info.start).float())
        read.append(bytes_read(data))
    # Only the shards' own indexes are read again.
    assert read[0] < sum(read) <= 1.2 * bytes_read(whole) and not any(read[-3:])
