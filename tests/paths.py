"""The same rows on each of the loader's ways to a batch."""

import torch

import shardwin as sw
from tests.stores import write_store

PATHS = ("direct", "rolling", "resident", "arrays")


def corpus_on(path, folder, x, labels=None, targets=None):
    """`x` and the others are lists of series."""
    if path == "arrays":
        return sw.from_arrays(x, labels, targets, columns=[f"c{i}" for i in range(x[0].shape[1])])
    return sw.open(write_store(folder, x, labels, targets=targets, chunk_rows=64))


def dataset_on(path, corpus, window, batch_size=16, **options):
    """The rolling buffer needs a corpus of a few thousand rows, or it would fit."""
    memory = {"rolling": corpus.rows * 20, "direct": corpus.rows * 30}.get(path, "100MB")
    shuffle = "once" if path == "rolling" else True
    data = sw.WindowDataset(corpus, window, batch_size, memory=memory, **{"shuffle": shuffle} | options)
    assert data._pipeline.planner.layout().resident == (path in ("resident", "arrays"))
    return data


def one_pass(data):
    """The batches of a pass, joined: a tensor for each of x and y, and the info with joined fields."""
    batches = list(data)
    if isinstance(batches[0], torch.Tensor):
        return torch.cat(batches)
    return [
        torch.cat(item)
        if isinstance(item[0], torch.Tensor)
        else type(item[0])(*map(torch.cat, zip(*item, strict=True)))
        for item in zip(*batches, strict=True)
    ]


def bytes_read(data):
    return data.report(quiet=True)["bytes_read"]
