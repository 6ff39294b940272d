"""Detect faults of a water pump, and score the model on recordings that it has not seen.

    python examples/pump.py SKAB/data

The data is the Skoltech Anomaly Benchmark (github.com/waico/SKAB, GPL-3.0), recorded and labelled by
I. Katser and V. Kozitsin. The folder holds other/, valve1/ and valve2/.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from torch import nn

import shardwin as sw
from shardwin.ingest import ingest

WINDOW = sw.Window(64, layout="channels")


def train(data, epochs):
    model = nn.Sequential(
        nn.Conv1d(8, 32, kernel_size=8, stride=4), nn.ReLU(), nn.Flatten(), nn.Dropout(0.3), nn.LazyLinear(2)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    for _ in range(epochs):
        for x, y in data:
            loss = nn.functional.cross_entropy(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return model.eval()


def main(skab, store):
    torch.manual_seed(0)
    sources = [skab / name for name in ("other", "valve1", "valve2")]
    ingest(sources, store, label="anomaly", time="datetime", drop="changepoint", quiet=True)
    corpus = sw.open(store)
    normal, faulty = sw.WindowDataset(corpus, WINDOW, 128).counts().available
    print(f"{len(corpus.series)} series, {corpus.rows:,} rows; windows: {normal:,} normal, {faulty:,} faulty")

    # Neighbouring windows share nearly all their rows, so whole recordings are held out.
    training, held_out = corpus.split(0.75, 0.25, by="series")
    stats = training.stats()
    data = sw.WindowDataset(training, WINDOW, 128, balance="equal", normalize=stats)
    model = train(data, epochs=4)

    results = []
    for series in held_out.series:
        recording = held_out.select(series=series)
        ((x, y),) = sw.WindowDataset(recording, WINDOW, series.rows, shuffle=False, normalize=stats)
        with torch.no_grad():
            results.append((y, data.correct_logits(model(x)).argmax(1)))
        print(f"{series.name:>14}: accuracy {(results[-1][1] == y).float().mean():.2f}")
    y, alarms = (torch.cat(column) for column in zip(*results, strict=True))
    for name, guess in (("The model", alarms), ("Always alarm", y * 0 + 1), ("Never alarm", y * 0)):
        accuracy, f1 = (guess == y).float().mean(), 2 * (y * guess).sum() / (y + guess).sum()
        print(f"{name}: accuracy {accuracy:.2f}, F1 {f1:.2f}, on {len(y):,} held-out windows")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("skab", type=Path, help="the data folder of SKAB")
    with tempfile.TemporaryDirectory() as temporary:
        main(parser.parse_args().skab, Path(temporary, "skab.zarr"))
