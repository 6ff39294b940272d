"""Rows of 9,600 inputs and 400 outputs: converted once, and loaded while the model trains."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

import shardwin as sw
from shardwin.ingest import ingest


def write_rows(path):
    """Float64 rows whose inputs and outputs both follow from eight hidden factors."""
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((1_000, 8)) @ rng.standard_normal((8, 10_000)) / 8**0.5
    np.savez(path, inputs=rows[:, :9_600], outputs=rows[:, 9_600:])


def main(folder):
    torch.manual_seed(0)
    write_rows(folder / "rows.npz")
    store = folder / "rows.zarr"
    ingest(folder / "rows.npz", store, features="inputs", targets="outputs", dtype="float32", quiet=True)

    # A window of one row, flattened, is that row.
    window = sw.Window(1, layout="flat", target=sw.Values(ahead=0))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    data = sw.WindowDataset(sw.open(store), window, batch_size=50, device=device)

    model = nn.Sequential(nn.Linear(9_600, 32), nn.LayerNorm(32), nn.Linear(32, 400)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for epoch in range(3):
        for x, y in data:
            loss = nn.functional.mse_loss(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        read = data.report(quiet=True)["bytes_read"]
        print(f"Epoch {epoch}: loss {loss.item():.4f}, {read:,} bytes read")
    print(f"x {tuple(x.shape)}, y {tuple(y.shape)}, {x.dtype}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
