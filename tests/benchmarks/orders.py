"""The orders side by side on the reference work: speed, reads, variety and bursts. It also draws their picture."""

import logging
import statistics

import numpy as np
import torch

import shardwin as sw
from shardwin.cli.preview.first_epoch import FirstEpoch
from shardwin.cli.preview.reads import compare_orders
from shardwin.plan.settings import describe_shuffle
from tests.benchmarks.corpora import bursty_labels
from tests.benchmarks.work import WORKLOADS, in_new_process, rate, set_cache

WORK = WORKLOADS["reference"]
ROUNDS = 3


def crowded_share(labels, last_rows):
    """Of the bursts with 256 windows or more, those that have half of them within one tenth of the epoch."""
    burst_of = np.where(labels > 0, np.cumsum(np.diff(labels, prepend=0) != 0), 0)[last_rows]
    crowded = []
    for burst in np.flatnonzero(np.bincount(burst_of) >= 256)[1:]:
        when = np.flatnonzero(burst_of == burst)
        half = len(when) // 2
        crowded.append((when[half:] - when[: len(when) - half]).min() <= len(last_rows) / 10)
    assert len(crowded) >= 25, "the corpus has too few long bursts: raise SHARDWIN_GB"
    return float(np.mean(crowded))


def epoch(folder, shuffle):
    """In a new process."""
    logging.getLogger("shardwin").setLevel(logging.ERROR)
    files = WORK.files(folder)
    set_cache([files.store()], warm=True)
    data = WORK.dataset(files, shuffle=shuffle, info=True)
    last_rows = []

    def batches():
        for x, y, info in data:
            last_rows.append(info.series * files.rows + info.start + WORK.window - 1)
            yield x, y

    speed = rate(batches)
    reads = data.report(quiet=True)["bytes_read"] / (WORK.gigabytes * 1e9)
    return speed, reads, crowded_share(np.concatenate(files.labels), torch.cat(last_rows).numpy())


def measure(folder):
    planner = WORK.dataset(WORK.files(folder), shuffle="global")._pipeline.planner
    orders = compare_orders(planner, 1)
    rounds = [[in_new_process(epoch, folder, order.shuffle) for order in orders] for _ in range(ROUNDS)]
    for order, runs in zip(orders, zip(*rounds, strict=True), strict=True):
        speeds, reads, crowded = zip(*runs, strict=True)
        figures = {
            "warm windows/s": round(statistics.median(speeds)),
            "reads / corpus": round(reads[0], 2),
            "planned": round(order.bytes_to_read / (WORK.gigabytes * 1e9), 2),
            "variety": [round(value, 2) for value in order.variety.values()],
            "crowded bursts": round(crowded[0], 3),
        }
        yield str(describe_shuffle(order.shuffle)), figures
    draw(folder)


def draw(folder):
    """When each window comes, in the first rows of a corpus whose features are a sparse file."""
    from matplotlib.figure import Figure

    labels = bursty_labels(np.random.default_rng(0), 3_000_000, (0.03,))
    x = np.memmap(folder / "picture", np.float32, "w+", shape=(len(labels), 200))
    corpus = sw.from_arrays(x, labels)
    figure = Figure((10, 3.6), layout="constrained")
    shuffles = {
        "shuffle=True": True,
        "sw.Shuffle(per_visit=16)": sw.Shuffle(16),
        'shuffle="once"': "once",
    }
    for axes, (name, shuffle) in zip(figure.subplots(1, 3, sharey=True), shuffles.items(), strict=True):
        window = sw.Window(256, nan="keep")
        data = sw.WindowDataset(corpus, window, 16, balance="equal", shuffle=shuffle, memory="100MB")
        first = FirstEpoch(data._pipeline.planner, 1)
        starts = first.starts(first.draws(0, first.windows))[0]
        y = labels[starts + window.length - 1]
        when = np.linspace(0, 100, len(y))
        for label, colour, text in ((0, "#bbbbbb", "common class"), (1, "#cc3311", "rare class, in bursts")):
            axes.scatter(when[y == label], starts[y == label], 3, colour, linewidths=0, label=text)
        axes.set(title=name, xlabel="% of the epoch", xlim=(0, 100), ylim=(0, 100_000))
    figure.axes[0].set_ylabel("the window's row in the corpus")
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, markerscale=3, frameon=False
    )
    figure.savefig(folder / "orders.png", dpi=90)
    (folder / "picture").unlink()
