"""A million rows of [features, targets]: flat windows for an MLP, and a masked target per step for an RNN."""

import numpy as np
import torch
from torch import nn

import shardwin as sw

torch.manual_seed(0)
rng = np.random.default_rng(0)
table = rng.standard_normal((1_000_000, 5), dtype=np.float32)
table[1:, 4] = table[1:, 0] - table[:-1, 1]  # The target needs the present row and the one before.
measured = rng.random(len(table)) < 0.9
table[~measured, 4] = -999
corpus = sw.from_arrays(table[:, :4], targets=table[:, 4:], mask=measured)
training, validation = corpus.split(0.95, 0.05)


def fit(name, parameters, window, errors):
    """`errors(x, y, mask)` gives the errors of the targets that were measured."""
    optimizer = torch.optim.Adam(parameters, lr=1e-2)
    for x, y, info in sw.WindowDataset(training, window, 256, info=True):
        loss = errors(x, y, info.mask).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    # A batch stays valid for as long as it is held, here by a list, elsewhere by a prefetch queue.
    batches = list(sw.WindowDataset(validation, window, 256, info=True, shuffle=False))
    with torch.no_grad():
        error = torch.cat([errors(x, y, info.mask) for x, y, info in batches]).square().mean()
    x, y, info = batches[0]
    print(f"{name}: x {tuple(x.shape)}, y {tuple(y.shape)}, mask {tuple(info.mask.shape)}, MSE {error:.4f}")


mlp = nn.Sequential(nn.Linear(8 * 4, 32), nn.ReLU(), nn.Linear(32, 1))
flat = sw.Window(8, stride=8, layout="flat", target=sw.Values(ahead=0))
fit("MLP", mlp.parameters(), flat, lambda x, y, mask: (mlp(x) - y)[mask[:, -1]])

rnn, head = nn.GRU(4, 16, batch_first=True), nn.Linear(16, 1)
stepwise = sw.Window(16, stride=16, target=sw.Values(ahead=0, steps="each"))
# The first step has no row before it to go by.
fit(
    "RNN",
    [*rnn.parameters(), *head.parameters()],
    stepwise,
    lambda x, y, mask: (head(rnn(x)[0]) - y)[:, 1:][mask[:, 1:]],
)
