"""A GRU that carries its state from window to window, and so remembers a cue from long before the window began."""

import numpy as np
import torch
from torch import nn

import shardwin as sw

LENGTH = 8
BATCH = 32

torch.manual_seed(0)
rng = np.random.default_rng(0)


def recording(rows):
    """A cue of +1 or -1 comes every 40 rows or so. Each row's label is the sign of the latest cue."""
    cues = rng.choice([-1, 0, 1], rows, p=[1 / 80, 39 / 40, 1 / 80])
    cues[0] = 1
    latest = np.maximum.accumulate(np.arange(rows) * (cues != 0))
    return (cues + 0.05 * rng.standard_normal(rows)).astype(np.float32), (cues[latest] > 0).astype(int)


x, labels = zip(*(recording(4000) for _ in range(20)), strict=True)
training, validation = sw.from_arrays(list(x), list(labels)).split(0.8, 0.2, by="series")
window = sw.Window(LENGTH, stride=LENGTH, target=sw.Label("each"))


def accuracy(carries_state):
    rnn, head = nn.GRU(1, 16, batch_first=True), nn.Linear(16, 2)
    optimizer = torch.optim.Adam([*rnn.parameters(), *head.parameters()], lr=2e-2)

    def outputs(data):
        state = torch.zeros(1, BATCH, 16)
        for x, y, info in data:
            # The last batches may be short. They have the first streams.
            state = state[:, : len(x)].detach() * (~info.reset & carries_state)[:, None]
            steps, state = rnn(x, state)
            yield head(steps), y

    for logits, y in outputs(
        sw.WindowDataset(training, window, BATCH, sampler=sw.Streams(windows=100), info=True)
    ):
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits.mT, y).backward()
        optimizer.step()
    ordered = sw.WindowDataset(validation, window, BATCH, sampler=sw.Streams(), shuffle=False, info=True)
    with torch.no_grad():
        return torch.cat([logits.argmax(-1) == y for logits, y in outputs(ordered)]).float().mean()


print(f"With its state carried: accuracy {accuracy(True):.2f}")
print(f"On single windows: accuracy {accuracy(False):.2f}")
