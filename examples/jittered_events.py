"""Classify a list of events. Each epoch shifts the windows a little, so the model bears a detector that is off."""

import numpy as np
import torch
from torch import nn

import shardwin as sw

LENGTH = 32
JITTER = 6

torch.manual_seed(0)
rng = np.random.default_rng(0)

# Ten recordings, each with an event every 100 rows. It is a short burst at one of two frequencies.
series, rows = (each.ravel() for each in np.mgrid[:10, 50:10_000:100])
kinds = rng.integers(2, size=len(rows))
signals = 0.2 * rng.standard_normal((10, 10_000), np.float32)
labels = np.zeros((10, 10_000), int)
for own, row, kind in zip(series, rows, kinds, strict=True):
    signals[own, row - 6 : row + 6] += np.sin(np.arange(12) * (1 + kind))
    labels[own, row - 20 : row + 20] = kind
corpus = sw.from_arrays(list(signals), list(labels))
window = sw.Window(LENGTH, layout="flat", target=sw.Label("center"))
starts = rows - LENGTH // 2
is_training = series < 8


class Events:
    """A sampler of batches of the training events, each moved by up to `jitter` rows."""

    def __init__(self, jitter):
        self.jitter = jitter
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        rng = np.random.default_rng(self.epoch)
        for events in np.array_split(rng.permutation(np.flatnonzero(is_training)), 20):
            yield series[events], starts[events] + rng.integers(-self.jitter, self.jitter + 1, len(events))


shifts = rng.integers(-JITTER, JITTER + 1, len(rows))
for jitter in (JITTER, 0):
    data = sw.WindowDataset(corpus, window, sampler=Events(jitter))
    model = nn.Sequential(nn.Linear(LENGTH, 64), nn.ReLU(), nn.Linear(64, 2))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(5):
        for x, y in data:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
    x, y = data.lookup(series[~is_training], (starts + shifts)[~is_training])
    print(
        f"Jitter of {jitter} rows: accuracy {(model(x).argmax(1) == y).float().mean():.2f} on shifted events"
    )
