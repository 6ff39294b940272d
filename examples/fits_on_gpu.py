"""A data set that fits on the GPU goes there once. Later epochs read nothing, and send no rows."""

import numpy as np
import torch
from torch import nn

import shardwin as sw

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cpu":
    print("There is no GPU here, so this runs on the CPU and the rows stay in RAM.")

torch.manual_seed(0)
steps = np.arange(50_000)
waves = np.sin(steps[:, None] / [5, 9, 14, 23]) + 0.1 * np.random.default_rng(0).standard_normal((50_000, 4))
corpus = sw.from_arrays(waves.astype(np.float32), columns=["a", "b", "c", "d"])

# From 48 rows, forecast the next 12 of two columns.
window = sw.Window(48, layout="flat", target=sw.Values(["a", "b"], ahead=1, steps=12))
data = sw.WindowDataset(corpus, window, batch_size=256, device=device, buffer="device")

model = nn.Sequential(nn.Linear(48 * 4, 12 * 2), nn.Unflatten(1, (12, 2))).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
for epoch in range(3):
    for x, y in data:
        loss = nn.functional.mse_loss(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    report = data.report(quiet=True)
    traffic = f"{report['bytes_read']:,} bytes read, {report['bytes_transferred']:,} sent"
    print(f"Epoch {epoch} on {x.device.type}: loss {loss.item():.4f}, {traffic}")
