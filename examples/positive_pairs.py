"""Contrastive pretraining without labels: two windows that lie close together in a series should embed alike."""

import numpy as np
import torch
from torch import nn

import shardwin as sw

LENGTH = 32
PAIRS = 32
STEPS = 150
ROWS = 20_000

torch.manual_seed(0)
rng = np.random.default_rng(0)

# Each machine changes between four speeds every 500 rows. Its speed is the label, which training never sees.
speeds = rng.integers(4, size=(8, ROWS // 500)).repeat(500, axis=1)
signals = np.sin(np.cumsum(0.4 + 0.5 * speeds, axis=1)) + 0.7 * rng.standard_normal(speeds.shape)
training, validation = sw.from_arrays(list(signals.astype(np.float32)), list(speeds)).split(
    0.75, 0.25, by="series"
)


class Pairs:
    """A sampler whose batches are PAIRS windows, and then a near neighbour of each."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return STEPS

    def __iter__(self):
        rng = np.random.default_rng(self.epoch)
        for _ in range(STEPS):
            series = rng.choice([each.index for each in training.series], PAIRS)
            starts = rng.integers(ROWS - 3 * LENGTH, size=PAIRS)
            yield np.tile(series, 2), np.append(starts, starts + rng.integers(LENGTH, 2 * LENGTH, PAIRS))


encoder = nn.Sequential(nn.Linear(LENGTH, 128), nn.ReLU(), nn.Linear(128, 8))


def embed(x):
    return nn.functional.normalize(encoder(x))


def nearest_neighbour_accuracy():
    """How often a validation window's nearest other one, in the embedding, has the same speed."""
    x, y = sw.WindowDataset(validation, sw.Window(LENGTH, stride=100, layout="flat"), None).indexed()[:]
    similarity = (embed(x) @ embed(x).T).fill_diagonal_(-1)
    return (y[similarity.argmax(1)] == y).float().mean()


print(f"Before training: accuracy {nearest_neighbour_accuracy():.2f}")
optimizer = torch.optim.Adam(encoder.parameters(), lr=1e-2)
for x in sw.WindowDataset(training, sw.Window(LENGTH, layout="flat", target=None), sampler=Pairs()):
    anchors, positives = embed(x).chunk(2)
    # InfoNCE: each anchor must pick its own positive among all of the batch's.
    loss = nn.functional.cross_entropy(anchors @ positives.T / 0.2, torch.arange(PAIRS))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"After training: accuracy {nearest_neighbour_accuracy():.2f}")
