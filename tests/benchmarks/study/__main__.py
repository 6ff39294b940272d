"""Does an order train as well as a true shuffle? The same models and windows, in each order.

    python -m tests.benchmarks.study FOLDER [--mitdb RECORDS] [--skab SKAB/data]

The loader's batches are trained on as they come. The NumPy permutation and the pooled files rearrange the windows
that it drew, and cut them from arrays in RAM. Within a seed, all start from the same weights. Each run is kept in
FOLDER, so a study that was stopped goes on where it was.
"""

import argparse
import json
import logging
import tempfile
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

import shardwin as sw
from tests.benchmarks.study import cases
from tests.benchmarks.study.training import MODELS, train_and_score

SEEDS = range(5)
STUDENT_95 = 2.776  # For the mean of five differences.
PERMUTATION = "NumPy permutation"
POOLED = "Pooled files"
SHUFFLES = {
    "`True`": True,
    "8 per visit": sw.Shuffle(8),
    "16 per visit": sw.Shuffle(16),
    "32 per visit": sw.Shuffle(32),
    '`"once"`': "once",
}


class Study:
    def __init__(self, case):
        self.case = case
        self.training, self.held_out = case.split()
        self.options = {"balance": "equal", "normalize": self.training.stats()}

    @cached_property
    def validation(self):
        data = sw.WindowDataset(self.held_out, self.case.window, 1024, shuffle=False, **self.options)
        return [torch.cat(part) for part in zip(*data, strict=True)]

    def run(self, order, seed):
        memory = int(self.case.corpus_bytes * self.case.share)
        if order in SHUFFLES:
            data = self.dataset(seed, shuffle=SHUFFLES[order], memory=memory)
            epochs = []
            reads = []
            batches = self.loaded(data, epochs, reads)
        else:
            data = self.dataset(seed, shuffle=True)
            rng = np.random.default_rng(seed)
            epochs = [
                self.rearranged(rng, np.concatenate([described(*batch) for batch in data]), order)
                for _ in range(self.case.epochs)
            ]
            reads = [np.nan if order == PERMUTATION else 1.0]
            batches = self.sliced(epochs)
        scores = train_and_score(batches, self.case.epochs * len(data), seed, self.validation)
        return scores | {"reads": reads[0], "variety": self.variety(epochs[0])}

    def dataset(self, seed, **options):
        case = self.case
        return sw.WindowDataset(
            self.training, case.window, case.batch_size, seed=seed, info=True, **self.options, **options
        )

    def loaded(self, data, epochs, reads):
        """The loader's batches. Each epoch's windows are added to `epochs`, and its reads to `reads`."""
        for _ in range(self.case.epochs):
            windows = []
            for x, y, info in data:
                windows.append(described(x, y, info))
                yield x, y
            epochs.append(np.concatenate(windows))
            reads.append(data.report(quiet=True)["bytes_read"] / (0.8 * self.case.corpus_bytes))

    def rearranged(self, rng, windows, order):
        if order == PERMUTATION:
            return windows[rng.permutation(len(windows))]
        files, file_of = np.unique(windows[:, 0], return_inverse=True)
        pool = rng.permutation(len(files))[file_of] // round(len(files) * self.case.share / 0.8)
        return windows[np.lexsort([rng.random(len(pool)), pool])]

    def sliced(self, epochs):
        corpus = sw.open(self.case.store)
        stats = self.options["normalize"]
        rows = torch.cat(
            [torch.tensor((corpus.read(s) - stats.mean) / stats.std).float() for s in corpus.series]
        )
        origins = torch.tensor([0, *(series.rows for series in corpus.series)]).cumsum(0)
        windows = rows.unfold(0, self.case.window.length, 1).transpose(1, 2)
        for order in epochs:
            for batch in torch.from_numpy(order).split(self.case.batch_size):
                yield windows.index_select(0, origins[batch[:, 0]] + batch[:, 1]), batch[:, 2]

    def variety(self, windows):
        """Counted in the whole epoch, over 1, 32 and 1,024 batches."""
        places = (windows[:, 0] << 32) + windows[:, 1] // self.case.window.length
        ideal = np.random.default_rng(0).permutation(places)
        sizes = [min(batches * self.case.batch_size, len(places)) for batches in (1, 32, 1024)]
        return [distinct(places, size) / distinct(ideal, size) for size in sizes]


def described(x, y, info):
    return np.column_stack([info.series, info.start, y])


def distinct(places, size):
    stretches = np.sort(places[: len(places) // size * size].reshape(-1, size), axis=1)
    return float(1 + np.count_nonzero(np.diff(stretches, axis=1), axis=1).mean())


def compare(case, folder):
    """Each order's runs, by seed."""
    study = Study(case)
    runs = {order: [] for order in (PERMUTATION, *SHUFFLES, POOLED)}
    for seed in SEEDS:
        for number, order in enumerate(runs):
            kept = folder / f"{case.store.stem}-{number}-{seed}.json"
            if not kept.exists():
                kept.write_text(json.dumps(study.run(order, seed)))
            runs[order].append(json.loads(kept.read_text()))
    return runs


def show(case, runs):
    """The permutation's mean recall; and for the others, the difference from it with its 95% interval."""
    print(f"\n{case.title}: {case.corpus_bytes / 1e6:.1f} MB, of which {case.share:.1%} in memory\n")
    print(f"| Order | Reads | Variety | {' | '.join(MODELS)} | Loss, MLP, constant |\n" + "|---" * 8 + "|")
    best = np.array([run["recall"] for run in runs[PERMUTATION]])
    for order, own in runs.items():
        mean = {name: np.mean([run[name] for run in own], axis=0) for name in own[0]}
        gaps = np.array([run["recall"] for run in own]) - best
        margins = STUDENT_95 * gaps.std(axis=0, ddof=1) / len(SEEDS) ** 0.5
        recalls = [
            f"{gap:+.2f} ± {margin:.2f}" for gap, margin in zip(gaps.mean(axis=0), margins, strict=True)
        ]
        cells = [
            order,
            "" if order == PERMUTATION else f"{mean['reads']:.1f}",
            ", ".join(f"{value:.2f}" for value in mean["variety"]),
            *([f"{value:.2f}" for value in mean["recall"]] if order == PERMUTATION else recalls),
            f"{mean['loss'][1]:.2f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--mitdb", type=Path, help="the folder of the 48 MIT-BIH records")
    parser.add_argument("--skab", type=Path, help="the data folder of SKAB")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Adam's moments of dead units would slow each step several times.
    logging.getLogger("shardwin").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(dir=options.folder) as temporary:
        for make, source in ((cases.heartbeats, options.mitdb), (cases.pump, options.skab)):
            if source:
                case = make(Path(temporary), source)
                show(case, compare(case, options.folder))
        case = cases.drifting(Path(temporary))
        show(case, compare(case, options.folder))


if __name__ == "__main__":
    main()
