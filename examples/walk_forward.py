"""Walk-forward validation with sample weights. Predictions go to a data frame, beside their series and target time."""

import tempfile
from pathlib import Path

import numpy as np
import pandas
import torch
from torch import nn

import shardwin as sw
from shardwin.ingest import ingest

LENGTH = 16


def make_prices(hours=2000):
    """Returns that follow the one before. Quiet hours are noisier, and get less weight."""
    rng = np.random.default_rng(0)
    times = pandas.date_range("2024-02-01", periods=hours, freq="h", tz="America/New_York")
    tables = []
    for symbol in ("AAA", "BBB"):
        weights = rng.choice([0.25, 1.0], hours)
        returns = rng.standard_normal(hours) / np.sqrt(weights)
        for hour in range(1, hours):
            returns[hour] += 0.6 * returns[hour - 1]
        tables.append(
            pandas.DataFrame({"time": times, "symbol": symbol, "return": returns, "weight": weights})
        )
    return pandas.concat(tables, ignore_index=True)


def fit(data):
    model = nn.Linear(LENGTH, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(4):
        for x, y in data:
            optimizer.zero_grad()
            (y["weight"] * (model(x) - y["return"]) ** 2).mean().backward()
            optimizer.step()
    return model.requires_grad_(False)


def predictions(prices, folder):
    prices.to_parquet(folder / "prices.parquet")
    ingest(
        folder / "prices.parquet",
        folder / "prices.zarr",
        time="time",
        series="symbol",
        targets="weight",
        quiet=True,
    )
    corpus = sw.open(folder / "prices.zarr")
    symbols = {series.index: series.metadata["symbol"] for series in corpus.series}
    target = {
        "return": sw.Values("return", ahead=1),
        "weight": sw.Values("weight", ahead=1),
        "time": sw.Times(ahead=1),
    }
    window = sw.Window(LENGTH, layout="flat", target=target)

    frames = []
    for fold, (train, val) in enumerate(
        corpus.kfold(3, by="time", gap="24h", walk_forward=True, context=True)
    ):
        model = fit(sw.WindowDataset(train, window, 64))
        for x, y, info in sw.WindowDataset(val, window, 512, shuffle=False, info=True):
            columns = {
                "fold": fold,
                "symbol": [symbols[number] for number in info.series.tolist()],
                # info.time is that of the window's last row, an hour earlier.
                "time": pandas.to_datetime(y["time"].numpy(), utc=True).tz_convert(corpus.time_zone),
                "actual": y["return"][:, 0].numpy(),
                "predicted": model(x)[:, 0].numpy(),
            }
            frames.append(pandas.DataFrame(columns))
    return pandas.concat(frames, ignore_index=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        frame = predictions(make_prices(), Path(folder))
    print(frame.head(3))
    for fold, own in frame.groupby("fold"):
        print(
            f"Fold {fold}: {len(own):,} predictions, correlation {own['actual'].corr(own['predicted']):.2f}"
        )
