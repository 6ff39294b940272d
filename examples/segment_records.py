"""Train a model that labels every row, and segment whole records of any length with it.

    python examples/segment_records.py FOLDER

The records are made in FOLDER/raw. The scores go to FOLDER/scores.zarr and FOLDER/scores.parquet.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn

import shardwin as sw
from shardwin.ingest import ingest


def write_records(folder):
    """Noise at 100 Hz with a burst of 12 Hz every few seconds. No record is a whole number of windows long."""
    folder.mkdir(parents=True)
    rng = np.random.default_rng(0)
    for number in range(8):
        rows = np.arange(rng.integers(3000, 6000))
        in_burst = (rows + rng.integers(700)) % 700 < 150
        signal = in_burst * np.sin(0.75 * rows) + 0.4 * rng.standard_normal(len(rows))
        table = {
            "seconds": rows / 100,
            "signal": signal.round(3),
            "state": np.where(in_burst, "burst", "rest"),
        }
        pd.DataFrame(table).to_csv(folder / f"{number}.csv", index=False)


def train(data):
    """The model takes (windows, 1, rows), and gives logits of (windows, 2, rows)."""
    model = nn.Sequential(nn.Conv1d(1, 8, 17, padding="same"), nn.ReLU(), nn.Conv1d(8, 2, 33, padding="same"))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for x, y in data:
        loss = nn.functional.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model.eval()


def main(folder):
    torch.manual_seed(0)
    write_records(folder / "raw")
    ingest(folder / "raw", folder / "records.zarr", label="state", time="seconds", quiet=True)
    training, held_out = sw.open(folder / "records.zarr").split(0.75, 0.25, by="series")
    window = sw.Window(256, stride=16, layout="channels", target=sw.Label("each"))
    data = sw.WindowDataset(training, window, 16, normalize=training.stats())
    model = train(data)

    # `cover` adds a window for the end of each record. A convolution is unsure near the edges of a window, so the
    # windows overlap by half, and each row takes the one whose middle is nearest.
    recipe = data.recipe()
    records = recipe.dataset(held_out, stride=128, cover=True, target=None, info=True)
    with sw.Predictions(records, folder / "scores.zarr", combine="center", columns=recipe.classes) as out:
        for x, info in records:
            out.add(model(x).softmax(1).transpose(1, 2), info)

    scores = sw.open(folder / "scores.zarr")
    events = scores.runs(column="burst", above=0.5).query("rows >= 20")
    print(events.head(3).to_string(index=False))
    print(f"Found {len(events)} bursts, where the labels have {len(scores.runs('burst'))}.")
    scores.to_parquet(folder / "scores.parquet")
    table = pd.read_parquet(folder / "scores.parquet")
    accuracy = ((table["burst"] > 0.5) == (table["label"] == "burst")).mean()
    print(f"Scored {table['burst'].count():,} of {held_out.rows:,} rows, with accuracy {accuracy:.3f}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new folder to work in")
    main(parser.parse_args().folder)
