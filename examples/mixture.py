"""Pretrain on two corpora mixed 1 to 9, for a fixed number of steps. Series shorter than the window are padded."""

import numpy as np
import torch
from torch import nn

import shardwin as sw

STEPS = 200
BATCH = 50
LENGTH = 48
HORIZON = 6

torch.manual_seed(0)
rng = np.random.default_rng(0)


def seasonal(rows):
    """At a level and a size of its own."""
    wave = np.sin((np.arange(rows) + rng.integers(12)) * np.pi / 6) + 0.1 * rng.standard_normal(rows)
    return (rng.uniform(1, 100) * (wave + 5)).astype(np.float32)


sensors = sw.from_arrays([seasonal(20_000) for _ in range(3)], columns=["value"])
shops = sw.from_arrays([seasonal(rng.integers(24, 60)) for _ in range(100)], columns=["value"])
corpus = sw.concat({"sensors": sensors, "shops": shops})

stats = corpus.stats(by="series")
window = sw.Window(LENGTH, min_length=12, target=sw.Values("value", ahead=1, steps=HORIZON, normalize=stats))
balance = sw.Balance(ratio={"sensors": 1, "shops": 9}, by="corpus", windows=STEPS * BATCH)
data = sw.WindowDataset(corpus, window, BATCH, balance=balance, normalize=stats, info=True)

model = nn.Linear(2 * LENGTH, HORIZON)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
padded = 0
for x, y, info in data:
    # The mask tells the model which zeros are padding.
    loss = nn.functional.mse_loss(model(torch.cat([x[..., 0], info.mask], 1)), y[..., 0])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    padded += int((~info.mask[:, 0]).sum())

counts = data.counts()
for name, available, kept in zip(counts.classes, counts.available, counts.kept, strict=True):
    print(f"{name}: {kept:,} draws from {available:,} windows")
print(f"{len(data)} steps, {padded:,} padded windows, loss {loss.item():.3f}")
