"""Keras 3's fit, with two outputs and sample weights.

KERAS_BACKEND=torch python examples/with_keras.py corpus.zarr
"""

import sys

import keras
from torch.utils.data import DataLoader

import shardwin as sw

WINDOW = 32
EPOCHS = 3


def weighted(batch, generator):
    """Keras takes a third item as the sample weights. These undo the balance."""
    x, y, info = batch
    return x, y, dict.fromkeys(y, info.weight)


def make_model(features, classes):
    inputs = keras.Input((WINDOW, features))
    hidden = keras.layers.Dense(16, activation="relu")(keras.layers.Flatten()(inputs))
    outputs = {"state": keras.layers.Dense(classes)(hidden), "next": keras.layers.Dense(features)(hidden)}
    model = keras.Model(inputs, outputs)
    model.compile(
        "adam", {"state": keras.losses.SparseCategoricalCrossentropy(from_logits=True), "next": "mse"}
    )
    return model


def datasets(corpus):
    train, val = corpus.split(0.8, 0.2, by="series")
    stats = train.stats()
    target = {"state": sw.Label(), "next": sw.Values(corpus.columns, ahead=1, normalize=stats)}
    window = sw.Window(WINDOW, target=target)
    return (
        sw.WindowDataset(train, window, 32, balance="equal", normalize=stats, info=True, transform=weighted),
        sw.WindowDataset(val, window, 256, shuffle=False, normalize=stats),
    )


def fit(model, train, val, epochs):
    # Through a plain DataLoader the dataset counts its own epochs, so a later fit goes on with new ones.
    loaders = [DataLoader(data, batch_size=None) for data in (train, val)]
    return model.fit(
        loaders[0],
        validation_data=loaders[1],
        initial_epoch=train.epoch,
        epochs=epochs,
        shuffle=False,
        verbose=2,
    )


def main(store):
    corpus = sw.open(store)
    fit(make_model(len(corpus.columns), len(corpus.classes)), *datasets(corpus), EPOCHS)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 2 else sys.exit(__doc__)
