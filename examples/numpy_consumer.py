"""Feed a consumer that wants NumPy arrays, as Keras's `fit` and a JAX training step do."""

import itertools

import numpy as np

import shardwin as sw


def numpy_batches(data):
    """Epoch after epoch. `.numpy()` copies nothing, and an array stays valid for as long as it is held."""
    while True:
        for x, y in data:
            yield x.numpy(), y.numpy()


def fit(batches, steps_per_epoch, epochs):
    """Logistic regression, called as Keras's `model.fit(batches, steps_per_epoch=, epochs=)` is."""
    weights = np.zeros(16 * 3, np.float32)
    for epoch in range(epochs):
        right = np.zeros(0, bool)
        for x, y in itertools.islice(batches, steps_per_epoch):
            chance = 1 / (1 + np.exp(-x @ weights))
            weights -= 0.05 * (chance - y) @ x / len(x)
            right = np.append(right, (chance > 0.5) == y)
        print(f"Epoch {epoch}: accuracy {right.mean():.3f} on {len(right):,} windows, {type(x).__name__}")


rng = np.random.default_rng(0)
labels = (np.arange(100_000) % 2_000 >= 1_800).astype(int)
rows = rng.standard_normal((100_000, 3)) + labels[:, None] - 0.5

data = sw.WindowDataset(sw.from_arrays(rows, labels), sw.Window(16, layout="flat"), 128, balance="equal")
fit(numpy_batches(data), steps_per_epoch=len(data), epochs=2)
