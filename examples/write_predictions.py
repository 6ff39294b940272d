"""Run a model over the later part of some CSV files, and write its predictions back by file and row.

    python examples/write_predictions.py FOLDER

The inputs are made in FOLDER/raw, and the predictions go to FOLDER/predictions.csv.
"""

import argparse
import csv
from pathlib import Path

import numpy as np

import shardwin as sw
from shardwin.ingest import ingest

LENGTH = 10


def write_logs(folder):
    """A reading each second, with an hour missing near the end of each log."""
    folder.mkdir(parents=True)
    rng = np.random.default_rng(0)
    for name, rows in (("north", 500), ("south", 300)):
        times = np.datetime64("2024-05-17T08:00:00") + np.arange(rows).astype("timedelta64[s]")
        times[-40:] += np.timedelta64(1, "h")
        lines = [f"{time},{load:.3f}" for time, load in zip(times, rng.random(rows), strict=True)]
        (folder / f"{name}.csv").write_text("\n".join(["time,load", *lines, ""]))


def model(x):
    """The mean load over the window."""
    return x.mean((1, 2))


def main(folder):
    write_logs(folder / "raw")
    ingest(folder / "raw", folder / "logs.zarr", time="time", quiet=True)
    corpus = sw.open(folder / "logs.zarr")
    _, later = corpus.split(0.5, 0.5, by="within")
    data = sw.WindowDataset(later, sw.Window(LENGTH, max_gap="5s"), 64, shuffle=False, info=True)

    with open(folder / "predictions.csv", "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["file", "row", "time", "prediction"])
        for x, info in data:
            # info counts series and rows in the whole corpus, not in the split.
            names = [corpus.series[series].name for series in info.series.tolist()]
            last_rows = (info.start + LENGTH - 1).tolist()
            times = info.time.numpy().view("datetime64[ns]")
            writer.writerows(zip(names, last_rows, times, model(x).tolist(), strict=True))

    counts = data.counts()
    print(f"Wrote {counts.kept[0]} predictions to {folder / 'predictions.csv'}.")
    print(f"Rows without one: {counts.lost_to_edges[0]} after an edge, {counts.lost_to_gaps[0]} after a gap.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new folder to work in")
    main(parser.parse_args().folder)
