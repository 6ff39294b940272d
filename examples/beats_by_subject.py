"""Classify heartbeats. Every subject and class counts alike in training, and each fold is scored on new subjects."""

import numpy as np
import torch
from torch import nn

import shardwin as sw

LENGTH = 32
WIDTHS = {"normal": 1.5, "ventricular": 5.0}

torch.manual_seed(0)
rng = np.random.default_rng(0)


def record(beats):
    """A signal, and a label at the peak of each beat. The other rows have none, so they give no window."""
    kinds = rng.choice(list(WIDTHS), beats, p=[0.85, 0.15])
    widths = np.array([WIDTHS[kind] for kind in kinds])[:, None]
    signal = rng.uniform(0.8, 1.2) * np.exp(-(((np.arange(40) - 20) / widths) ** 2)).ravel()
    labels = np.full(len(signal), "", object)
    labels[20::40] = kinds
    return (signal + 0.1 * rng.standard_normal(len(signal))).astype(np.float32), labels


# One subject was recorded three times, and for much longer than the others.
subjects = ["a", "a", "a", "b", "c", "d", "e", "f", "g", "h"]
signals, labels = zip(*(record(300 if subject == "a" else 100) for subject in subjects), strict=True)
corpus = sw.from_arrays(signals, labels, metadata={"subject": subjects})

beat = sw.Label("center")
window = sw.Window(LENGTH, layout="flat", target=beat)
balance = sw.Balance("equal", by=("subject", beat), windows=1200)

for fold, (train, val) in enumerate(corpus.kfold(4, group="subject")):
    data = sw.WindowDataset(train, window, 32, balance=balance)
    model = nn.Linear(LENGTH, len(corpus.classes))
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-2)
    for x, y in data:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()

    x, y = map(torch.cat, zip(*sw.WindowDataset(val, window, 256, shuffle=False), strict=True))
    right = model(x).argmax(1) == y
    recall = np.mean([right[y == label].float().mean() for label in range(len(corpus.classes))])
    held_out = sorted({series.metadata["subject"] for series in val.series})
    kept = data.counts().kept
    print(
        f"Fold {fold}: {len(kept)} strata of {max(kept)} windows; on {' and '.join(held_out)}, mean recall {recall:.2f}"
    )
