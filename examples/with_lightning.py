"""Lightning, on one device or many, with validation and checkpoints in mid-epoch. Run it again to resume.

python examples/with_lightning.py corpus.zarr checkpoints/
"""

import sys
import warnings
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

import shardwin as sw

WINDOW = 32


class Classifier(lightning.LightningModule):
    def __init__(self, features, classes):
        super().__init__()
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(WINDOW * features, classes))

    def training_step(self, batch):
        x, y = batch
        return nn.functional.cross_entropy(self.net(x), y)

    def validation_step(self, batch):
        x, y = batch
        self.log("accuracy", (self.net(x).argmax(1) == y).float().mean(), batch_size=len(y), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def main(store, folder, **options):
    # Lightning says these of every iterable dataset. Here the length is exact, and no workers is fastest.
    warnings.filterwarnings("ignore", "Your `IterableDataset` has `__len__` defined")
    warnings.filterwarnings("ignore", "The '.*' does not have many workers")

    corpus = sw.open(store)
    train, val = corpus.split(0.8, 0.2, by="series")
    stats = train.stats()
    train_data = sw.WindowDataset(train, WINDOW, 32, balance="equal", normalize=stats)
    val_data = sw.WindowDataset(val, WINDOW, 256, shuffle=False, normalize=stats)

    torch.manual_seed(0)
    model = Classifier(len(corpus.columns), len(corpus.classes))
    saver = ModelCheckpoint(folder, every_n_train_steps=10, save_last=True, enable_version_counter=False)
    trainer = lightning.Trainer(**{"max_epochs": 3, "logger": False, "callbacks": [saver]} | options)
    last = Path(folder, "last.ckpt")
    # Through loader(), Lightning sets the epoch and keeps the data's place in its checkpoints.
    trainer.fit(model, train_data.loader(), val_data.loader(), ckpt_path=last if last.exists() else None)
    trainer.print(f"Accuracy {trainer.callback_metrics.get('accuracy')} after {trainer.global_step} steps")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 3 else sys.exit(__doc__)
