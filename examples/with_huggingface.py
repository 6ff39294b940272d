"""Hugging Face's Trainer, with checkpoints in mid-epoch. Run it again to resume.

python examples/with_huggingface.py corpus.zarr checkpoints/
"""

import sys

import torch
from torch import nn
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

import shardwin as sw

WINDOW = 32
EPOCHS = 3
SAVE_EVERY = 10


class Classifier(nn.Module):
    def __init__(self, features, classes):
        super().__init__()
        self.head = nn.Linear(WINDOW * features, classes)

    def forward(self, past_values, labels):
        logits = self.head(past_values.flatten(1))
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


class WindowTrainer(Trainer):
    """The datasets make their own batches, and share them among the ranks."""

    def get_train_dataloader(self):
        return self.train_dataset.loader()

    def get_eval_dataloader(self, eval_dataset=None):
        return (self.eval_dataset if eval_dataset is None else eval_dataset).loader()

    def get_test_dataloader(self, test_dataset):
        return test_dataset.loader()


def as_arguments(batch, generator):
    """Return a batch as the keywords of the model's `forward`."""
    x, y = batch
    return {"past_values": x, **y}


def accuracy(outputs):
    """The outputs are those of all ranks: one for each window, in the order of the corpus."""
    return {"accuracy": (outputs.predictions.argmax(1) == outputs.label_ids).mean()}


def make_trainer(store, folder):
    corpus = sw.open(store)
    train, val = corpus.split(0.8, 0.2, by="series")
    window = sw.Window(WINDOW, target={"labels": sw.Label()})
    options = {"normalize": train.stats(), "transform": as_arguments}
    torch.manual_seed(0)
    return WindowTrainer(
        Classifier(len(corpus.columns), len(corpus.classes)),
        TrainingArguments(folder, num_train_epochs=EPOCHS, save_steps=SAVE_EVERY, report_to="none"),
        train_dataset=sw.WindowDataset(train, window, 32, balance="equal", **options),
        eval_dataset=sw.WindowDataset(val, window, 256, shuffle=False, **options),
        compute_metrics=accuracy,
    )


def main(store, folder):
    trainer = make_trainer(store, folder)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(folder))
    metrics = trainer.evaluate()  # On every rank, since each scores its own share of the windows.
    if trainer.is_world_process_zero():
        print(f"Validation loss {metrics['eval_loss']:.4f}, accuracy {metrics['eval_accuracy']:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 3 else sys.exit(__doc__)
