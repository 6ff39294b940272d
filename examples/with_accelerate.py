"""accelerate, on one process or many, with checkpoints in mid-epoch. Run it again to resume.

accelerate launch examples/with_accelerate.py corpus.zarr checkpoint/
"""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn

import shardwin as sw

WINDOW, EPOCHS, SAVE_EVERY = 32, 2, 10


def main(store, folder):
    accelerator = Accelerator()
    corpus = sw.open(store)
    data = sw.WindowDataset(
        corpus, WINDOW, 32, balance="equal", normalize=corpus.stats(), device=accelerator.device
    )
    accelerator.print(data)  # On several ranks this says what share of the windows each one gets.

    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(WINDOW * len(corpus.columns), len(corpus.classes)))
    # The data is not prepared: it is shared among the ranks, and on the device, already.
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    accelerator.register_for_checkpointing(data)
    if Path(folder).exists():
        accelerator.load_state(folder)

    for epoch in range(data.epoch, EPOCHS):
        for step, (x, y) in enumerate(data, 1):
            loss = nn.functional.cross_entropy(model(x), y)
            optimizer.zero_grad()
            accelerator.backward(loss)
            optimizer.step()
            if step % SAVE_EVERY == 0:
                accelerator.save_state(folder)
        accelerator.print(f"Epoch {epoch}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 3 else sys.exit(__doc__)
