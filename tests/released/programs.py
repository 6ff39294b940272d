"""Programs that use only public names. A release ran them once, and every later one must give the same results."""

import hashlib
from itertools import islice

import numpy as np
import torch

import shardwin as sw

OUT_OF_CORE = "330kB"
RESIDENT = "50MB"
COLUMNS = [f"x.{column}" for column in range(32)]

THINNED = sw.Balance(keep={0: 0.1, 2: 1.5}, read_fraction=0.5)
DATASETS = {
    "every window": {},
    "equal": {"balance": "equal", "seed": 5},
    "thinned and repeated": {"balance": THINNED},
    "ratio, full batches": {"balance": sw.Balance({0: 3, 1: 1, 2: 1}), "drop_last": True},
    "in order": {"shuffle": False, "balance": sw.Balance(keep={0: 0.2})},
    "single windows": {"batch_size": None, "balance": sw.Balance(keep={0: 0.01, 1: 0.1, 2: 0.1})},
    "forecast": {
        "window": sw.Window(9, stride=7, dilation=2, target=sw.Values(["x.0", "x.3"], ahead=2, steps=3)),
        "dtype": torch.float64,
    },
    "majority, gaps": {
        "window": sw.Window(20, stride=3, target=sw.Label("majority"), max_gap=5, layout="channels"),
        "balance": "equal",
        "dtype": torch.bfloat16,
    },
}

# Ranks, workers, memory and batch size of each stretch of an interrupted epoch. The last runs to the end.
RESUMES = {
    "out of core": [(1, 0, OUT_OF_CORE, 16)] * 2,
    "resident": [(2, 0, RESIDENT, 16)] * 2,
    "ranks and workers": [(2, 2, "500kB", 16)] * 2,
    "moved": [(3, 0, OUT_OF_CORE, 16), (2, 0, RESIDENT, 25), (1, 2, "500kB", 10), (2, 0, OUT_OF_CORE, 7)],
    "moved into memory": [(2, 0, OUT_OF_CORE, 16), (3, 0, RESIDENT, 9)],
}


def series(number, rows=2400, columns=32):
    """Features, labels and times, from arithmetic alone: a random generator's stream could change."""
    row = np.arange(rows + 37 * number)
    features = (number * 4096 + row[:, None] + np.arange(columns) / 32).astype("f4")
    labels = np.select([(row + 97 * number) % 410 < 45, row % (500 + number) < 30], [1, 2])
    return features, labels, row + 10 * (row // 700)


def from_arrays():
    features, labels, times = zip(*map(series, range(3)), strict=True)
    return sw.from_arrays(features, labels, time=times, columns=COLUMNS)


def dataset(corpus, **options):
    return sw.WindowDataset(corpus, **{"window": 12, "batch_size": 16, "info": True} | options)


def digest(batches):
    total = hashlib.sha256()
    for x, y, info in batches:
        for tensor in (x, y, *info):
            total.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
            total.update(tensor.reshape(-1).view(torch.uint8).numpy().tobytes())
    return total.hexdigest()[:16]


def two_epochs(corpus, name, memory, ranks):
    """A digest for each rank."""
    datasets = [
        dataset(corpus, **DATASETS[name], memory=memory, rank=r, world_size=ranks) for r in range(ranks)
    ]
    return [digest([*data, *data]) for data in datasets]


def flip_signs(batch, generator):
    x, y, info = batch
    return x * (torch.randint(2, x.shape, generator=generator) * 2 - 1), y, info


def loaders(corpus, stretch, shuffle, state):
    ranks, workers, memory, batch_size = stretch
    options = {"memory": memory, "batch_size": batch_size, "shuffle": shuffle, "transform": flip_signs}
    options["balance"] = THINNED if shuffle else sw.Balance(keep={0: 0.1})
    for rank in range(ranks):
        loader = dataset(corpus, rank=rank, world_size=ranks, **options).loader(num_workers=workers)
        loader.set_epoch(2)
        if state is not None:
            loader.load_state_dict(state)
        yield loader


def interrupted(corpus, name, shuffle):
    """The state after five batches of each stretch but the last."""
    state = None
    for stretch in RESUMES[name][:-1]:
        loader = next(loaders(corpus, stretch, shuffle, state))
        list(islice(loader, 5))
        state = loader.state_dict()
    return state


def resumed(corpus, name, shuffle, state):
    """For each rank, a digest of the rest of the epoch and of the next."""
    return [digest([*loader, *loader]) for loader in loaders(corpus, RESUMES[name][-1], shuffle, state)]


def settings():
    return {
        "default window": sw.Window(12),
        "label window": sw.Window(20, stride=3, target=sw.Label("center", 2), max_gap=5, nan="drop"),
        "values window": DATASETS["forecast"]["window"],
        "balance": THINNED,
    }


def views(corpus):
    train, _ = corpus.select(series=[0, 2], columns=slice(30)).split(0.8, 0.2, by="within", gap=5)
    return {"whole": corpus, "split": train}


def with_settings(corpus, stats, chosen):
    """A digest for each of the windows in `chosen`, which is like `settings()`."""
    options = {"normalize": stats, "memory": OUT_OF_CORE if corpus.version else RESIDENT}
    return [
        digest(dataset(corpus, window=chosen["default window"], balance=chosen["balance"], **options)),
        digest(dataset(corpus, window=chosen["label window"], balance="equal", **options)),
        digest(dataset(corpus, window=chosen["values window"], **options)),
    ]


def over_memory(corpus):
    """The first batches under many values of `memory`, each of which gives another order; None if refused."""
    results = []
    for step in range(40):
        try:
            data = dataset(corpus, memory=int(60_000 * 1.1**step), batch_size=4 + step % 3 * 30)
        except sw.ShardwinError:
            results.append(None)
        else:
            results.append(digest(islice(data, 3)))
    return results
