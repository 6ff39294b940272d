"""The long-horizon forecasting protocol of Time-Series-Library, on an hourly table shaped like ETTh1.

A batch has that library's four tensors: x, y, and the time marks of both. To run it on the real file, pass
pandas.read_csv("ETTh1.csv", parse_dates=["date"]) to `datasets`, or ingest the file.
"""

import numpy as np
import pandas
import torch
from torch import nn

import shardwin as sw

SEQ_LEN = 96
LABEL_LEN = 48
PRED_LEN = 96
COLUMNS = ["HUFL", "HULL", "MUFL", "MULL", "LUFL", "LULL", "OT"]
MARKS = ["month", "day", "weekday", "hour"]


def make_table(rows=17_420):
    """A daily and a weekly wave, with noise."""
    rng = np.random.default_rng(0)
    hours = np.arange(rows)[:, None] + rng.integers(24, size=7)
    waves = 5 * np.sin(hours * 2 * np.pi / 24) + 2 * np.sin(hours * 2 * np.pi / 168)
    table = pandas.DataFrame(10 + waves + rng.standard_normal((rows, 7)), columns=COLUMNS)
    return table.assign(date=pandas.date_range("2016-07-01", periods=rows, freq="h"))


def datasets(table):
    corpus = sw.from_arrays(table[COLUMNS], time=table["date"])
    # With context, the first forecast of a part begins at its first row, from the rows before it.
    train, val, test = corpus.split(rows=(8640, 2880, 2880), context=True)
    stats = train.stats()
    # The decoder gets the last LABEL_LEN rows of x again, and then those to predict.
    rows = {"ahead": 1 - LABEL_LEN, "steps": LABEL_LEN + PRED_LEN}
    target = {
        "y": sw.Values(COLUMNS, **rows, allow_overlap=True, normalize=stats),
        "x_mark": sw.Times(steps="each", calendar=MARKS),
        "y_mark": sw.Times(**rows, calendar=MARKS),
    }
    window = sw.Window(SEQ_LEN, target=target)
    return [
        sw.WindowDataset(part, window, 64, shuffle=part is train, normalize=stats)
        for part in (train, val, test)
    ]


def main():
    torch.manual_seed(0)
    train, val, test = datasets(make_table())
    model = nn.Linear(SEQ_LEN, PRED_LEN)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)

    def squared_errors(x, outputs):
        return (model(x.mT).mT - outputs["y"][:, -PRED_LEN:]) ** 2

    for x, outputs in train:
        optimizer.zero_grad()
        squared_errors(x, outputs).mean().backward()
        optimizer.step()
    for name, data in (("Validation", val), ("Test", test)):
        with torch.no_grad():
            errors = torch.cat([squared_errors(x, outputs) for x, outputs in data])
        print(f"{name}: {len(errors):,} windows, MSE {errors.mean():.3f}")


if __name__ == "__main__":
    main()
