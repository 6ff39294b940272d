"""Record what release 73a3235 stores: `python -m tests.released.record_73a3235 FOLDER`, with that release installed.

Users hold such files, so a folder that has been recorded is never updated to fit later code.
"""

import hashlib
import json
import pickle
import sys
import tempfile
from itertools import islice, product
from pathlib import Path

import numpy as np
import torch

import shardwin as sw
from shardwin.ingest import add_columns, ingest
from tests.released import programs

FOLDER_IN_PICKLES = "/recorded"
"""A pickled corpus holds its store's path. The tests put the real folder in the place of this."""

STORES = ("copied", "compressed", "in-place", "joined")
SHUFFLES = {"true": True, "global": "global", "revisits": sw.Shuffle(per_visit=5), "false": False}
BALANCES = {"equal": "equal", "skipping": sw.Balance(keep={0: 0.1, 2: 0.9}, read_fraction=0.5)}
COLUMNS = 12

# Ranks, workers, memory and batch size of each stretch of an interrupted epoch. The last runs to the end.
RESUMES = {
    "out of core": [(1, 0, "150kB", 16)] * 2,
    "resident": [(2, 0, "50MB", 16)] * 2,
    "ranks and workers": [(2, 2, "300kB", 16)] * 2,
    "moved": [(3, 0, "150kB", 16), (2, 0, "50MB", 25), (2, 0, "170kB", 7)],
}


def write_stores(folder):
    (sources := folder / "sources").mkdir(parents=True)
    with tempfile.TemporaryDirectory() as raw:
        for number in range(3):
            features, labels, times = programs.series(number, 1500, COLUMNS)
            np.savez(f"{raw}/{number}.npz", x=features, label=labels, time=times + 2000 * number)
            np.save(sources / f"{number}.npy", np.column_stack([features, labels]).astype("f4"))
        options = {"label": "label", "time": "time", "chunk_rows": 32, "quiet": True}
        ingest(raw, folder / "copied", codec="none", **options)
        ingest(raw, folder / "compressed", codec="lz4", **options)
        ingest(raw, folder / "joined", codec="none", join_series=True, **options)
    ingest(sources, folder / "in-place", label=-1, in_place=True, chunk_rows=32, quiet=True)
    add_columns(folder / "joined", features={"twice": lambda series: 2 * series.column("x.0")}, quiet=True)


def loaders(corpus, stretch, shuffle, balance, state):
    ranks, workers, memory, batch_size = stretch
    options = {"memory": memory, "batch_size": batch_size, "shuffle": shuffle, "balance": balance}
    for rank in range(ranks):
        loader = programs.dataset(corpus, rank=rank, world_size=ranks, **options).loader(num_workers=workers)
        loader.set_epoch(2)
        if state is not None:
            loader.load_state_dict(state)
        yield loader


def interrupted(corpus, name, shuffle, balance):
    """The state after five batches of each stretch but the last."""
    state = None
    for stretch in RESUMES[name][:-1]:
        loader = next(loaders(corpus, stretch, shuffle, balance, state))
        list(islice(loader, 5))
        state = loader.state_dict()
    return state


def windows_digest(batches):
    """A digest of the windows with their values, whatever order and batches they come in."""
    windows = [
        b"".join(tensor[i].numpy().tobytes() for tensor in (x, y, *info))
        for x, y, info in batches
        for i in range(len(x))
    ]
    return f"{len(windows)} {hashlib.sha256(b''.join(sorted(windows))).hexdigest()[:16]}"


def windows_left(corpus, name, shuffle, balance, state):
    ranks = loaders(corpus, RESUMES[name][-1], shuffle, balance, state)
    return windows_digest(batch for loader in ranks for batch in loader)


def settings(stats):
    targets = {
        "next": sw.Values(["x.0"], ahead=1, steps=3, normalize=stats, nan="mask"),
        "when": sw.Times(steps=2),
        "class": sw.Label("each"),
    }
    return {
        "shuffle": sw.Shuffle(per_visit=5),
        "window": sw.Window(12, stride=2, offset="random", min_length=6, target=targets),
        "static": sw.Static(["age"]),
        "balance": sw.Balance("equal", by=("series", sw.Bins("x.1", [900.0])), windows=300),
    }


def views(folder):
    corpora = {name: sw.open(folder / name) for name in STORES}
    joined = corpora["joined"].select(columns=slice(COLUMNS))
    corpora["concat"] = sw.concat({"a": corpora["compressed"], "b": joined})
    corpora["by series"] = corpora["copied"].split(0.6, 0.4, by="series")[0]
    corpora["by time"] = corpora["joined"].split(0.6, 0.4, by="time", context=True)[1]
    return corpora


def in_order(corpus, **options):
    return programs.digest(programs.dataset(corpus, shuffle=False, **options))


def main(folder):
    write_stores(folder)
    corpora = views(folder)
    results = {"rows": {name: in_order(corpus) for name, corpus in corpora.items()}, "resumes": []}
    cases = [*product(["copied"], RESUMES, SHUFFLES, BALANCES)]
    cases += product(STORES[1:], ["out of core"], SHUFFLES, ["equal"])
    for store, name, shuffle, balance in cases:
        arguments = corpora[store], name, SHUFFLES[shuffle], BALANCES[balance]
        state = interrupted(*arguments)
        results["resumes"].append([store, name, shuffle, balance, state, windows_left(*arguments, state)])
    stats = {"stats": corpora["copied"].stats(), "stats-by-series": corpora["copied"].stats(by="series")}
    for name, own in stats.items():
        own.save(folder / f"{name}.json")
        results[name] = in_order(corpora["copied"], normalize=own)
    held = {"views": corpora, "settings": settings(stats["stats"]), **stats}
    # Protocol 0 has no lengths, so the path can be changed.
    content = pickle.dumps(held, 0).replace(str(folder).encode(), FOLDER_IN_PICKLES.encode())
    (folder / "objects.pickle").write_bytes(content)
    torch.save(settings(None), folder / "settings.pt")
    (folder / "results.json").write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
