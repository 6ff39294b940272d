"""Train a second round on the windows that the first got wrong, and compare it with one on ordinary windows.

    python examples/hard_examples.py SKAB/data [--folds 4] [--seeds 1]

The data is the Skoltech Anomaly Benchmark (github.com/waico/SKAB, GPL-3.0), recorded and labelled by
I. Katser and V. Kozitsin. The folder holds other/, valve1/ and valve2/.
"""

import argparse
import copy
import math
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import shardwin as sw
from shardwin.ingest import add_columns, ingest

WINDOW = sw.Window(64, layout="channels")
WINDOWS_PER_ROUND = 40_000
ORDINARY = sw.Balance(windows=WINDOWS_PER_ROUND)
# Of two classes, the wrong one is the likelier where the loss is above log 2. Half of the draws are of those windows.
HARD = sw.Balance("equal", by=sw.Bins("loss", [math.log(2)]), windows=WINDOWS_PER_ROUND)
SECOND_ROUNDS = {
    "ordinary": (ORDINARY, False),
    "hard, weighted": (HARD, True),
    "hard, unweighted": (HARD, False),
}


def train(model, data, rate, weighted=False):
    """With `info.weight`, the loss estimates the mean over all windows, however these are drawn."""
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=rate)
    counts = data.counts()
    for x, y, info in data:
        losses = cross_entropy(model(x), y, reduction="none")
        weights = info.weight * sum(counts.kept) / sum(counts.available) if weighted else 1
        optimizer.zero_grad()
        (weights * losses).mean().backward()
        optimizer.step()
    return model.eval()


@torch.no_grad()
def store_losses(model, data, store):
    """Give each window's loss to its row in the store, as the column "loss". A target stays out of `x`."""
    scores = store.with_name("losses.zarr")
    with sw.Predictions(data, scores, replace=True) as out:
        for x, y, info in data:
            out.add(cross_entropy(model(x), y, reduction="none"), info)
    add_columns(store, targets={"loss": sw.open(scores)}, quiet=True)


@torch.no_grad()
def accuracy(model, data):
    return torch.cat([model(x).argmax(1) == y for x, y in data]).float().mean().item()


def both_rounds(store, training, held_out, seed):
    """Return the held-out accuracy after the first round, and after each kind of second round."""
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Conv1d(8, 32, kernel_size=8, stride=4), nn.ReLU(), nn.Flatten(), nn.Dropout(0.3), nn.Linear(480, 2)
    )
    options = {"normalize": training.stats(), "info": True}
    first = sw.WindowDataset(training, WINDOW, 128, balance=ORDINARY, seed=2 * seed, **options)
    train(model, first, 2e-3)
    test = first.recipe().dataset(held_out, 1024)
    results = {"first round": accuracy(model, test)}

    store_losses(model, first.recipe().dataset(training, 1024, info=True), store)
    with_losses = sw.open(store).select(series=training.series)
    for name, (balance, weighted) in SECOND_ROUNDS.items():
        second = sw.WindowDataset(with_losses, WINDOW, 128, balance=balance, seed=2 * seed + 1, **options)
        results[name] = accuracy(train(copy.deepcopy(model), second, 5e-4, weighted), test)
    return results


def main(skab, store, folds, seeds):
    sources = [skab / name for name in ("other", "valve1", "valve2")]
    ingest(sources, store, label="anomaly", time="datetime", drop="changepoint", quiet=True)
    accuracies = defaultdict(list)
    for training, held_out in list(sw.open(store).kfold(4, by="series"))[:folds]:
        for seed in range(seeds):
            for name, value in both_rounds(store, training, held_out, seed).items():
                accuracies[name].append(100 * value)
    ordinary = accuracies.pop("ordinary")
    print(f"After an ordinary second round: accuracy {np.mean(ordinary):.1f}%")
    for name, values in accuracies.items():
        gains = np.subtract(values, ordinary)
        print(
            f"{name:>16}: accuracy {np.mean(values):.1f}%, {gains.mean():+.1f} points against that "
            f"({gains.min():+.1f} to {gains.max():+.1f}; ahead in {(gains > 0).sum()} of {len(gains)} runs)"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("skab", type=Path, help="the data folder of SKAB")
    parser.add_argument("--folds", type=int, default=4, help="how many of the four folds to run")
    parser.add_argument("--seeds", type=int, default=1, help="how many models to train on each fold")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        main(arguments.skab, Path(temporary, "skab.zarr"), arguments.folds, arguments.seeds)
