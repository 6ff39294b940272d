"""From raw .pth files to a trained classifier, with a fifth of the corpus in memory."""

import tempfile
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

import shardwin as sw
from shardwin.ingest import ingest

FILES, ROWS, FEATURES, WINDOW = 16, 100_000, 32, 64
MEMORY = "40MB"


def write_recordings(folder):
    """Noise, with rare bursts in which a few sensors run a little high. The last column is the label."""
    folder.mkdir()
    for number in range(FILES):
        x, labels = torch.randn(ROWS, FEATURES), torch.zeros(ROWS)
        for label, bursts in ((1, 5), (2, 3)):
            for start in torch.randint(ROWS, (bursts,)).tolist():
                labels[start : start + 400] = label
        x[labels == 1, 0:4] += 0.5
        x[labels == 2, 4:8] += 0.5
        torch.save(torch.column_stack([20 + 3 * x, labels]), folder / f"{number}.pth")


def train(data, epochs):
    model = nn.Sequential(
        nn.Conv1d(FEATURES, 16, kernel_size=8, stride=8), nn.ReLU(), nn.Flatten(), nn.LazyLinear(3)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for epoch in range(epochs):
        losses = []
        for x, y in DataLoader(data, batch_size=None):
            loss = nn.functional.cross_entropy(model(x.transpose(1, 2)), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        waiting = data.report(quiet=True)["wait_share"]
        print(f"Epoch {epoch}: loss {sum(losses) / len(losses):.3f}, {waiting:.0%} of the time spent waiting")
    return model


@torch.no_grad()
def score(model, data, training_data):
    confusion = torch.zeros(3, 3, dtype=torch.int64)
    for x, y in data:
        # The model has seen the classes in equal shares, and the real ones are far from that.
        predicted = training_data.correct_logits(model(x.transpose(1, 2))).argmax(1)
        confusion += torch.bincount(3 * y + predicted, minlength=9).view(3, 3)
    for label in range(3):
        right, true, claimed = confusion[label, label], confusion[label].sum(), confusion[:, label].sum()
        print(
            f"Class {label}: recall {right / true:.2f}, precision {right / claimed:.2f}, of {true:,} windows"
        )


def measure(data):
    began, windows, size = time.perf_counter(), 0, 0
    for x, _ in data:
        windows, size = windows + len(x), size + x.nbytes
    seconds = time.perf_counter() - began
    print(f"The loader alone: {windows / seconds:,.0f} windows/s, {size / seconds / 1e9:.2f} GB/s")


def main(folder):
    torch.manual_seed(0)
    write_recordings(folder / "raw")
    ingest(folder / "raw", folder / "corpus.zarr", label=-1)

    corpus = sw.open(folder / "corpus.zarr")
    training, validation = corpus.split(0.75, 0.25, by="series")
    options = {"batch_size": 256, "normalize": training.stats(), "memory": MEMORY}
    data = sw.WindowDataset(training, WINDOW, balance="equal", **options)
    counts = data.counts()
    print(f"\nWindows by class: {counts.available}. Each epoch takes {counts.kept}, within {MEMORY}.")
    print(data)  # The counts are of all ranks. Where there are several, this gives the share of this one.

    model = train(data, epochs=4)
    print("\nOn recordings that the model has not seen:")
    score(model, sw.WindowDataset(validation, WINDOW, shuffle=False, **options), data)
    measure(data)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
