"""Record what a release gives: `python -m tests.released.record FOLDER`, with that release installed.

Users hold such files, so a folder that has been recorded is never updated to fit later code.
"""

import json
import pickle
import sys
import tempfile
from itertools import product
from pathlib import Path

import numpy as np
import torch

import shardwin as sw
from shardwin.ingest import ingest
from tests.released import programs

STORE_IN_PICKLES = "/recorded/store"
"""A pickled corpus holds its store's path. The tests put the real one in the place of this."""


def write_store(path):
    """In two versions."""
    with tempfile.TemporaryDirectory() as raw:
        for number in range(3):
            features, labels, times = programs.series(number)
            np.savez(f"{raw}/{number}.npz", x=features, label=labels, time=times)
            if number:
                ingest(raw, path, label="label", time="time", chunk_rows=32, codec="zstd", quiet=True)


def write_pickles(folder, corpus):
    stats = corpus.stats()
    views = programs.views(corpus)
    features, labels, times = programs.series(1, rows=500, columns=4)
    views["arrays"] = sw.from_arrays(features, labels, time=times, columns=programs.COLUMNS[:4])
    for view in views.values():
        assert view.series and view.class_counts  # A corpus keeps these, and so its pickle does.
    data = programs.dataset(corpus)
    held = {
        "stats": stats,
        "counts": data.counts(),
        "info": next(iter(data))[2],
        **programs.settings(),
        **views,
    }
    # Protocol 0 has no lengths, so the path can be changed.
    content = pickle.dumps(held, 0).replace(str(folder / "store").encode(), STORE_IN_PICKLES.encode())
    (folder / "objects.pickle").write_bytes(content)
    torch.save(programs.settings(), folder / "settings.pt")
    stats.save(folder / "stats.json")
    return {name: programs.with_settings(view, stats, programs.settings()) for name, view in views.items()}


def main(folder):
    write_store(folder / "store")
    corpora = {"store": sw.open(folder / "store"), "arrays": programs.from_arrays()}
    results = {"epochs": [], "resumes": [], "memory": programs.over_memory(corpora["store"])}
    places = [("store", programs.OUT_OF_CORE), ("store", programs.RESIDENT), ("arrays", programs.RESIDENT)]
    for (source, memory), name, ranks in product(places, programs.DATASETS, (1, 3)):
        if name != "single windows" or ranks == 1:
            digests = programs.two_epochs(corpora[source], name, memory, ranks)
            results["epochs"].append([source, name, memory, ranks, digests])
    for name, shuffle in product(programs.RESUMES, (True, False)):
        state = programs.interrupted(corpora["store"], name, shuffle)
        results["resumes"].append(
            [name, shuffle, state, programs.resumed(corpora["store"], name, shuffle, state)]
        )
    results["pickles"] = write_pickles(folder, corpora["store"])
    (folder / "results.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
