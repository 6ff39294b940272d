"""Rank instruments against each other. Each batch is one day's cross-section, so the market's own move cancels."""

import numpy as np
import torch
from torch import nn

import shardwin as sw

DAYS = 600
LOOKBACK = 10

torch.manual_seed(0)
rng = np.random.default_rng(0)
market = 10 * rng.standard_normal(DAYS)


def instrument():
    """Its days, from listing to delisting, and its rows. The order flow of the last days predicts its return."""
    days = np.arange(rng.integers(DAYS // 2), rng.integers(DAYS // 2 + 50, DAYS + 1))
    flow = rng.standard_normal(len(days))
    returns = (
        market[days] + np.convolve(flow, [0, 0.6, 0.4, 0.2])[: len(days)] + rng.standard_normal(len(days))
    )
    return days, np.column_stack([flow, returns]).astype(np.float32)


days, rows = zip(*(instrument() for _ in range(150)), strict=True)
corpus = sw.from_arrays(list(rows), time=list(days), columns=["flow", "return"])
training, validation = corpus.split(at=[400], context=True)
window = sw.Window(LOOKBACK, layout="flat", target=sw.Values("return", ahead=1))
stats = training.stats()

model = nn.Linear(2 * LOOKBACK, 1)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for x, y in sw.WindowDataset(training, window, sampler=sw.CrossSections(size=64), normalize=stats):
    # RankNet: for each pair, the one with the higher return should have the higher score.
    scores = model(x)
    loss = nn.functional.binary_cross_entropy_with_logits(scores - scores.T, ((y - y.T).sign() + 1) / 2)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

correlations = []
with torch.no_grad():
    for x, y in sw.WindowDataset(
        validation, window, sampler=sw.CrossSections(), shuffle=False, normalize=stats
    ):
        if len(x) >= 10:
            ranks = torch.cat([model(x), y], 1).argsort(0).argsort(0)
            correlations.append(torch.corrcoef(ranks.T)[0, 1].item())
print(f"Mean rank correlation {np.mean(correlations):.2f} on {len(correlations)} later days")
