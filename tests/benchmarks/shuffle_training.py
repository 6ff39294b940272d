"""Is the shuffle good enough to train on? One model and the same windows, in different orders.

    python tests/benchmarks/shuffle_training.py --skab SKAB/data

The loader's batches are trained on as they come. The other orders rearrange the windows that it drew, and
cut them from arrays in RAM. Within a seed, all start from the same weights.
"""

import argparse
import copy
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

import shardwin as sw
from shardwin.ingest import ingest

SEEDS = range(5)
STUDENT_95 = 2.776  # For the mean of five differences.
RATE = 3e-3
GLOBAL = "true global shuffle"


@dataclass(frozen=True)
class Case:
    """Each of `loaders` is a store of the same rows, and its memory as a share of the training rows' size.

    Whole files are pooled in `share` of that size.
    """

    title: str
    loaders: dict[str, tuple[Path, float]]
    window: int
    batch_size: int
    epochs: int
    share: float


def drifting(folder, files=100, rows=40_000, features=16):
    """From the first file to the last, the sensors' levels and each class's signature turn full circle."""
    rng = np.random.default_rng(0)
    planes = np.linalg.qr(rng.standard_normal((features, 6)))[0].T.reshape(3, 2, features)
    (folder / "raw").mkdir()
    for number in range(files):
        angle = 2 * np.pi * (number + np.arange(rows) / rows) / files
        turn = np.column_stack([np.cos(angle), np.sin(angle)])
        labels = np.zeros(rows, int)
        for label, bursts in ((1, 4), (2, 2)):
            for start in rng.integers(rows, size=bursts):
                labels[start : start + 200] = label
        x = rng.standard_normal((rows, features), np.float32) + 3 * turn @ planes[0]
        for label in (1, 2):
            x[labels == label] += 0.6 * turn[labels == label] @ planes[label]
        np.save(folder / "raw" / f"{number}.npy", np.column_stack([x, labels]).astype(np.float32))
    loaders = {}
    for name, chunk_rows in (("default chunks", None), ("chunks of 128 rows", 128)):
        ingest(folder / "raw", folder / name, label=-1, chunk_rows=chunk_rows, quiet=True)
        loaders[f"{name}, 5% in memory"] = folder / name, 0.05
    return Case("A corpus that drifts", loaders, 32, 128, 2, 0.05)


def pump(folder, skab):
    """These are so small that a twentieth of them would not hold one batch; the least memory is near 30%."""
    sources, store = [skab / name for name in ("other", "valve1", "valve2")], folder / "skab.zarr"
    ingest(sources, store, label="anomaly", time="datetime", drop="changepoint", chunk_rows=64, quiet=True)
    loaders = {"40% in memory": (store, 0.4), "80% in memory": (store, 0.8), "all in memory": (store, 10)}
    return Case("The pump recordings, in chunks of 64 rows", loaders, 64, 32, 2, 0.4)


def split(store):
    return sw.open(store).split(0.8, 0.2, by="series")


def train_and_score(batches, steps, seed, validation):
    """The mean recall over the classes, at a learning rate that decays to 0 and at one that stays.

    `validation` has as many windows of each class.
    """
    torch.manual_seed(seed)
    held_x, held_y = validation
    model = nn.Sequential(
        nn.Linear(4 * held_x.shape[2], 128), nn.ReLU(), nn.Linear(128, int(held_y.max()) + 1)
    )
    models = [model, copy.deepcopy(model)]
    optimizer = torch.optim.Adam([{"params": model.parameters()} for model in models], RATE, fused=True)
    for step, (x, y) in zip(range(steps), batches, strict=True):
        optimizer.param_groups[0]["lr"] = RATE * (1 + math.cos(math.pi * step / steps)) / 2
        optimizer.zero_grad()
        x = quarters(x)
        sum(nn.functional.cross_entropy(model(x), y) for model in models).backward()
        optimizer.step()
    with torch.no_grad():
        return [(model(quarters(held_x)).argmax(1) == held_y).double().mean().item() for model in models]


def quarters(x):
    """Each sensor's mean over each quarter of a window, which keeps the model small."""
    return x.unflatten(1, (4, -1)).mean(2).flatten(1)


def loaded(data, epochs, drawn):
    """The loader's batches. Each epoch's (series, start, label) are added to `drawn`."""
    for _ in range(epochs):
        windows = []
        for x, y, info in data:
            windows.append(torch.column_stack([info.series, info.start, y]))
            yield x, y
        drawn.append(torch.cat(windows).numpy())


def orders(rng, windows, files_per_pool):
    series, start, _ = windows.T
    files, file_of = np.unique(series, return_inverse=True)
    pool = rng.permutation(len(files))[file_of] // files_per_pool
    return {
        GLOBAL: windows[rng.permutation(len(windows))],
        f"whole files, {files_per_pool} pooled at a time": windows[np.lexsort([rng.random(len(pool)), pool])],
        "file order": windows[np.lexsort([start, series])],
    }


def sliced(rows, origins, epochs, case):
    windows = rows.unfold(0, case.window, 1).transpose(1, 2)
    for order in epochs:
        for batch in torch.from_numpy(order).split(case.batch_size):
            yield windows.index_select(0, origins[batch[:, 0]] + batch[:, 1]), batch[:, 2]


def compare(case):
    """Each order's two scores by seed."""
    store, _ = next(iter(case.loaders.values()))
    corpus, (training, held_out) = sw.open(store), split(store)
    stats, size = training.stats(), training.rows * len(training.columns) * 4
    options = {"balance": "equal", "normalize": stats}
    parts = zip(*sw.WindowDataset(held_out, case.window, 1024, shuffle=False, **options), strict=True)
    validation = [torch.cat(part) for part in parts]
    rows = torch.cat([torch.tensor((corpus.read(s) - stats.mean) / stats.std).float() for s in corpus.series])
    origins = torch.tensor([0, *(series.rows for series in corpus.series)]).cumsum(0)
    print(f"\n{case.title}: {size / 1e6:.1f} MB to train on", flush=True)
    scores = {GLOBAL: []}
    for seed in SEEDS:
        for name, (path, share) in case.loaders.items():
            options |= {"memory": int(size * share), "seed": seed, "info": True}
            data, drawn = sw.WindowDataset(split(path)[0], case.window, case.batch_size, **options), []
            lanes = data._pipeline.planner.layout().lanes
            name = f"shardwin, {name}" + f" ({lanes} lanes)" * (lanes > 0)
            rest = case.epochs * len(data), seed, validation
            scores.setdefault(name, []).append(train_and_score(loaded(data, case.epochs, drawn), *rest))
        rng, files_per_pool = np.random.default_rng(seed), int(len(training.series) * case.share)
        epochs = [orders(rng, windows, files_per_pool) for windows in drawn]
        for name in epochs[0]:
            batches = sliced(rows, origins, [epoch[name] for epoch in epochs], case)
            scores.setdefault(name, []).append(train_and_score(batches, *rest))
    return scores


def show(scores):
    """Mean ± std over the seeds, and the 95% interval of the difference from the global shuffle."""
    print("| Order | Decaying rate | Difference | Constant rate | Difference |\n|---|---|---|---|---|")
    for name in scores:
        cells = [name]
        for values, best in zip(
            100 * np.array(scores[name]).T, 100 * np.array(scores[GLOBAL]).T, strict=True
        ):
            gap, margin = (values - best).mean(), STUDENT_95 * (values - best).std(ddof=1) / len(SEEDS) ** 0.5
            cells.append(f"{values.mean():.1f} ± {values.std(ddof=1):.1f}")
            cells.append("" if name == GLOBAL else f"{gap - margin:+.1f} to {gap + margin:+.1f}")
        print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--skab", type=Path, help="the data folder of SKAB; without it the pump is left out")
    skab = parser.parse_args().skab
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as temporary:
        if skab:
            show(compare(pump(Path(temporary), skab)))
        show(compare(drifting(Path(temporary))))


if __name__ == "__main__":
    main()
